#!/usr/bin/env bash
# After Megatron-Bridge PR 3729: a change to the CI image makes one test five times slower.
# As there, the test is one of several that a launch script runs.
# To need no container runtime, `setup` takes the Dockerfile's ENV lines in place of the image.
source "$(dirname "$0")/../replay.sh"

write testyard.toml <<'END'
[pool.local]
gpu = "H100"
gpus_per_node = 2
simulated = true

[[stage]]
name = "H100-MoE"
gpus = 2
scripts = ["L0_*.sh"]
budget = "3s"
shards = 1
setup = "source <(sed -n 's/^ENV /export /p' Dockerfile)"
END
write .github/workflows/image.yml <<'END'
on: push
jobs:
  image:
    runs-on: ubuntu-latest
    steps:
      - run: docker build .
END
write Dockerfile <<'END'
FROM nvcr.io/nvidia/pytorch:25.10-py3
ENV DISPATCH_ROUNDS=1
END
write L0_Launch_moe.sh <<'END'
set -xeuo pipefail
python -m pytest -v -s -x --tb=short test_moe.py
END
write test_moe.py <<'END'
import os
import time


def test_router():
    pass


def test_dispatch():
    time.sleep(0.3 * int(os.environ["DISPATCH_ROUNDS"]))
END

echo "# Twenty-four commits land. Six of them get a run."
for number in $(seq 1 24); do
    write "notes/$number.md" <<<"An innocent change."
    if ((number == 14)); then
        sed -i 's/ROUNDS=1/ROUNDS=5/' Dockerfile
        commit "Move the dispatcher into the image"
    else
        commit "Change $number"
    fi
    if ((number <= 3 || number >= 22)); then testyard run 2>&1 | tail -n 1; fi
done

step 0 "What has become slower, and what else differs?" slowdowns
said "L0_Launch_moe.sh::test_moe.py::test_dispatch"
said "DISPATCH_ROUNDS: 1 -> 5"
step 0 "Measure both ends again, search, and confirm by a revert." bisect test_moe.py::test_dispatch
said "Move the dispatcher into the image"
