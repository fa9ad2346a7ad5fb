"""What must hold on a real GPU. Each check returns what it saw, or raises."""

import shlex
from functools import cached_property
from itertools import pairwise

from trial import require

SHARDS = ("test_device[0]", "test_device[1]")
SMALL = [f"test_small[{number}]" for number in range(8)]


class NotHere(Exception):
    """This kind of GPU cannot show it."""


def token(gpu):
    return gpu["uuid"] if gpu["mig"] else str(gpu["index"])


class Checks:
    def __init__(self, trial, gpus):
        self._trial = trial
        # The last two, backwards, since a mistake in numbering hides behind GPU 0.
        self._gpus = gpus[::-1][:2]
        self._one = [token(self._gpus[0])]

    def in_order(self):
        return {
            "the probe": self.probe,
            "the CUDA check": self.cuda_check,
            "device assignment": self.assignment,
            "peak memory": self.peak,
            "an illegal access": self.illegal_access,
            "out of memory": self.out_of_memory,
            "a leaked process": self.leak,
            "a hung kernel": self.hung_kernel,
            "sharing by need": self.sharing,
            "out of memory while sharing": self.crowding,
        }

    @cached_property
    def _shards(self):
        return self._trial.run(map(token, self._gpus), *SHARDS, shards=2)

    def _seen(self):
        """What each of two shards saw, with the GPU that the probe lists under that UUID."""
        for test in SHARDS:
            facts = self._shards.expect(test, "passed")["facts"]
            gpu = next((one for one in self._gpus if one["uuid"][4:] == facts["uuid"]), None)
            require(gpu, f"{test} ran on {facts['uuid']}, which it was not allowed")
            yield facts, gpu

    def probe(self):
        for facts, gpu in self._seen():
            size, capability = gpu["memory_mib"], gpu["compute_capability"]
            agree = (
                facts["name"].startswith(gpu["name"])
                and capability in (None, facts["capability"])
                and (not size or 0.9 < facts["mib"] / size < 1.1)
            )
            require(agree, f"testyard sees {gpu}, and torch {facts}")
        return f"torch agrees on {gpu['name']}, with driver {gpu['driver']}"

    def cuda_check(self):
        self._shards.expect(SHARDS[0], "passed")
        broken = self._trial.folder / "broken"
        broken.mkdir()
        (broken / "libcuda.so.1").touch()
        setup = f"export LD_LIBRARY_PATH={shlex.quote(str(broken))}:$LD_LIBRARY_PATH"
        run = self._trial.run(self._one, "test_next", setup=setup)
        run.expect("test_next", "not_run", "infrastructure")
        require("CUDA cannot be used" in run.remarks, f"the run says: {run.remarks}")
        return "it accepts this driver, and blames no test for a broken library"

    def assignment(self):
        seen = list(self._seen())
        for facts, gpu in seen:
            require(facts["count"] == 1, f"a shard with one GPU saw {facts['count']}")
            require(facts["variable"] == token(gpu), f"{token(gpu)} became {facts['variable']}")
        first, second = sorted((facts for facts, _ in seen), key=lambda facts: facts["began"])
        if first["uuid"] != second["uuid"]:
            return "two shards each had a GPU of their own"
        require(first["ended"] <= second["began"], "two shards used one GPU at once")
        return "two shards took turns on one GPU"

    def peak(self):
        if self._gpus[0]["used_mib"] is None:
            raise NotHere("nvidia-smi does not tell how much of this GPU's memory is used")
        result = self._trial.run(self._one, "test_peak").expect("test_peak", "passed")
        mib = (result["gpu_memory"] or 0) >> 20
        require(1024 <= mib <= 3072, f"1,024 MiB and a context were sampled as {mib:,} MiB")
        return f"1,024 MiB and a context were sampled as {mib:,} MiB"

    def illegal_access(self):
        bad, after = self._then_next("test_illegal_access", "failed", "spoils the CUDA context")
        require(bad["facts"]["pid"] != after["pid"], "the next test ran in the spoilt process")
        return "it cost one test, and the next had a fresh process"

    def out_of_memory(self):
        bad, after = self._then_next("test_out_of_memory", "failed", "out of memory")
        require(bad["facts"]["pid"] == after["pid"], "pytest was restarted for nothing")
        return "it cost one test, and no restart"

    def leak(self):
        bad, after = self._then_next("test_leak", "passed")
        require(bad["leaked"], "the report names no leak")
        require(not after["server_lives"], "the leaked process still ran during the next test")
        return "it was reported, and ended before the next test"

    def hung_kernel(self):
        self._then_next("test_hung_kernel", "timed_out", timeout="3s")
        return "it timed out, and the next test could use the GPU"

    def sharing(self):
        self._require_shareable()
        if self._gpus[0]["used_mib"] is None:
            raise NotHere("nvidia-smi does not tell how much of this GPU's memory is used")
        # The quick test runs with the large one's memory cached, and must not be charged for it.
        tests = ("test_large", "test_quick", "test_small")
        first = self._trial.run(self._one, *tests, processes="auto")
        require(not any(first.expect(t, "passed")["shared"] for t in SMALL), "unmeasured, shared")
        run = self._trial.run(self._one, *tests, after=first, processes="auto")
        require(not run.expect("test_large", "passed")["shared"], "a large test shared the GPU")
        small = [run.expect(test, "passed") for test in SMALL]
        alone = [one["id"] for one in (run.expect(tests[1], "passed"), *small) if not one["shared"]]
        require(not alone, f"{', '.join(alone)} ran alone. {run.remarks}")
        spans = sorted((one["facts"]["began"], one["facts"]["ended"]) for one in small)
        require(any(b[0] < a[1] for a, b in pairwise(spans)), "no two tests ran at once")
        return f"small tests ran {small[0]['shared']} at a time, and a large one alone"

    def crowding(self):
        self._require_shareable()
        run = self._trial.run(self._one, "test_greedy", processes=2)
        widths = sorted(run.expect(f"test_greedy[{one}]", "passed")["shared"] for one in range(2))
        require(widths[0] == 0 and "out of memory" in run.remarks, f"the run says: {run.remarks}")
        require("was lost" not in run.remarks, run.remarks)
        return "the test that was refused ran again alone, and passed"

    def _require_shareable(self):
        if self._gpus[0]["compute_mode"] == "Exclusive_Process":
            raise NotHere("this GPU takes only one process at a time")

    def _then_next(self, test, outcome, reason="", **keys):
        run = self._trial.run(self._one, test, "test_next", **keys)
        bad, after = run.expect(test, outcome, reason), run.expect("test_next", "passed")
        # A second attempt would hide that the first was lost, as when memory does not come back.
        require("was lost" not in run.remarks, run.remarks)
        return bad, after["facts"]
