#!/usr/bin/env bash
# After TensorRT-LLM PR 5248: a change cuts the costliest test, and its run fails on a fault of the
# base. Seconds stand for minutes. On a server, the pull request's comment says the same.
source "$(dirname "$0")/../replay.sh"

write testyard.toml <<'END'
[pool.local]
gpu = "H100"
gpus_per_node = 4
simulated = true

[[stage]]
name = "H100-4_GPUs"
gpus = 4
budget = "10s"
shards = 1
END
write test_accuracy.py <<'END'
import time

SAMPLES = 60


def test_evaluate():
    time.sleep(SAMPLES / 20)


def test_generate():
    time.sleep(0.2)


def test_tokenizer():
    assert "<s>" == "<bos>"
END
commit "Begin"

step 1 "The main branch has a failing test, and a costly one." run
step 0 "Where do the GPU hours go?" costs
said "test_evaluate"

git switch --quiet --create fewer-samples
sed -i 's/SAMPLES = 60/SAMPLES = 7/' test_accuracy.py
commit "Evaluate fewer samples"
step 1 "The change is still red, but its speed-up shows, and so does whose failure that is." run --base main
said "the base fails 1 of these tests too"
said "clearly slower or faster than on the base"
