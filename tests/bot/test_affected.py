"""Pull requests reuse what branch runs have recorded, lend to nobody, and cannot audit."""

import pytest
from harness import wait_for
from services.yard import Pull

pytestmark = pytest.mark.parametrize("host", ["gitea"], indirect=True)
FILES = {
    "testyard.toml": '[tests]\nreuse = "affected"\ninert = ["*.md"]\n'
    '[[stage]]\nname = "unit"\ntests = ["test_soft.py", "test_native.py"]\n'
    '[[trigger]]\non = "push"\nbranch = "main"\n',
    "lib.py": "def softmax(): return 1\n",
    "test_soft.py": "import lib\ndef test_it(): assert lib.softmax()\n",
    # No recorder sees native code look for that file.
    "test_native.py": "import ctypes\n"
    "def test_it(): assert ctypes.CDLL(None).access(b'broken.md', 0)\n",
}
EDIT = {"lib.py": "def softmax(): return 2\n"}


def test_a_pull_request_reuses_and_a_branch_run_audits(yard, host, project):
    hosted = host({"README": "1"})
    yard.configure(hosted).start()

    def branch_run(files):
        head = hosted.push("main", files)

        def ended():
            return [s for s in hosted.statuses(head, "testyard/branch") if s.state != "pending"]

        return wait_for(ended)[-1].description

    def misses(*args):
        return project("misses", "--config", yard.config, "--json", *args).json["misses"]

    assert branch_run(FILES) == "Run 1 passed: 2 passed"
    comment = Pull(hosted, EDIT).ask("/bot run", "Run 2 passed")
    assert "**1 passed, 1 reused**" in comment and "1 reused, which saves " in comment
    assert "  - `test_soft.py`: `lib.py:softmax changed`" in comment

    other = Pull(hosted, EDIT | {"broken.md": ""}, branch="other")
    assert "**1 passed, 1 reused**" in other.ask("/bot run", "Run 3 passed")
    comment = other.ask("/bot run --disable-reuse-test", "Run 4 failed")
    assert "**1 passed, 1 failed**" in comment and "saves" not in comment
    assert misses() == []

    told = branch_run({"broken.md": ""})
    assert told == "Run 5 failed: 1 passed, 1 failed. Reuse would have missed test_native.py"
    (miss,) = misses("--clear", "test_native.py")
    assert (miss["run"], miss["passed_in"]) == (5, 1) and miss["cleared_by"]
