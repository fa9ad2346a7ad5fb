"""A pull request cannot run fewer tests than its base without a writer's word."""

import pytest
from harness import wait_for
from services.hosted import WRITER
from services.yard import Pull

pytestmark = pytest.mark.parametrize("host", ["gitea"], indirect=True)
CONFIG = """
[tests]
waivers = "waives.txt"
[[stage]]
name = "unit"
[[stage]]
name = "lint"
command = "true"
[[trigger]]
on = "push"
branch = "main"
"""
TRIGGER = '[[trigger]]\non = "pull_request"\n'
GPU = """
import lib, pytest
@pytest.mark.skipif(not lib.HAS_KERNEL, reason="no kernel")
@pytest.mark.parametrize("n", range(lib.SIZES))
def test_gpu(n): pass
"""
FILES = {"test_a.py": "def test_a(): pass\ndef test_b(): pass\n", "test_gpu.py": GPU}
FILES |= {"lib.py": "HAS_KERNEL, SIZES = True, 40\n", "waives.txt": ""}
ONE_TEST = 'name = "unit"\ntests = ["test_a.py::test_a"]'
HIDES = 'collect_ignore = ["test_gpu.py"]\n'


@pytest.fixture
def based(yard, host):
    """A repository whose `main` has passed as run 1."""

    def make(config=CONFIG):
        hosted = host({"README": "1"})
        yard.configure(hosted).start()
        base = hosted.push("main", FILES | {"testyard.toml": config})
        wait_for(lambda: "success" in [s.state for s in hosted.statuses(base, "testyard/branch")])
        return hosted

    return make


def test_hidden_tests_hold_the_gate_until_a_writer_accepts_them(based, yard, project):
    hosted = based(CONFIG + TRIGGER)
    pull = Pull(hosted, {"conftest.py": HIDES, "test_a.py": "def test_a(): pass\n"})
    comment = pull.reply("Run 2 passed")
    assert "40 tests of `unit` from run 1, `not collected`: **holds the gate**" in comment
    assert "the change edits its file\n  - `test_a.py::test_b`" in comment
    words = "Run 2 did not run 40 tests that the base runs: /bot run --accept-lost"
    assert pull.gate("error") == words
    pull.ask("/bot run", "Run 3 passed")
    pull.ask("/bot run --stage-list lint --accept-lost", "Run 4 passed")
    assert "success" not in pull.states()

    assert "**accepted**" in pull.ask("/bot run --accept-lost", "Run 5 passed")
    assert pull.gate("success")
    accepted = [one for one in yard.audit(project) if one["state"] == "accepted"][-1]
    assert (accepted["who"], accepted["run"]) == ("alice", 5) and "40 tests" in accepted["text"]
    pull.ask("/bot run", "Run 6 passed")
    assert pull.gate("success").startswith("Run 6")

    pull.push({"a.py": "1"})
    assert "40 tests" in pull.gate("error")


def test_each_way_to_run_less_is_a_loss(based):
    hosted = based()
    ways = {
        "`skipped: no kernel`": {"lib.py": "HAS_KERNEL, SIZES = False, 40\n"},
        "39 tests": {"lib.py": "HAS_KERNEL, SIZES = True, 1\n"},
        "changes pytest's options: pytest.ini": {"pytest.ini": '[pytest]\naddopts = -k "not gpu"'},
        "`waived: ": {"waives.txt": "test_a.py::test_b SKIP (a bug)\n"},
        "its stage did not run": {
            "testyard.toml": CONFIG.replace('"true"', '"true"\ntier = "post_merge"')
        },
    }
    for run, (words, change) in enumerate(ways.items(), 2):
        pull = Pull(hosted, change, branch=f"way-{run}")
        comment = pull.ask("/bot run", f"Run {run} passed")
        assert words in comment and "**holds the gate**" in comment
        assert "--accept-lost" in pull.gate("error") and "success" not in pull.states()
    pull.ask("/bot run --accept-lost", "Run 7 passed")
    assert pull.gate("success")


def test_what_the_base_has_dropped_since_its_run_holds_no_change(based):
    hosted = based()
    no_push = CONFIG.partition("[[trigger]]")[0]
    waiver = "test_gpu.py::test_gpu[0] SKIP (a bug)\n"
    one_test = "def test_a(): pass\n"
    hosted.push("main", {"testyard.toml": no_push, "waives.txt": waiver, "test_a.py": one_test})
    first = Pull(hosted, {"lib.py": "HAS_KERNEL, SIZES = True, 30\n"})
    first.ask("/bot run --accept-lost", "Run 2 passed")
    assert first.gate("success") and hosted.merge(first.number)
    second = Pull(hosted, {"a.py": "1"}, branch="second")
    comment = second.ask("/bot run", "Run 3 passed")
    for excuse in ("has edited its file since", "has left it out since", "its loss was accepted"):
        assert excuse in comment
    assert second.gate("success")


def test_a_run_against_a_copy_of_the_base_accepts_nothing(based):
    hosted = based()
    hosted._publish("copy", hosted.fetch("main"), WRITER)
    pull = Pull(hosted, {"conftest.py": HIDES})
    pull.ask("/bot run", "Run 2 passed")
    hosted.retarget(pull.number, "copy")
    pull.gate("pending")
    assert "The base has had no run" in pull.ask("/bot run", "Run 3 passed")
    hosted.retarget(pull.number, "main")
    assert "40 tests" in pull.gate("error")


def test_the_advice_settles_the_loss_of_a_stage_that_only_a_flag_runs(based):
    nightly = '[[stage]]\nname = "nightly"\ntier = "post_merge"\ncommand = "true"\n'
    hosted = based(f'{CONFIG}run = "--post-merge"\n{nightly}')
    pull = Pull(hosted, {"testyard.toml": CONFIG})
    pull.ask("/bot run --post-merge", "Run 2 passed")
    pull.ask(pull.gate("error").partition(": ")[2], "Run 3 passed")
    assert pull.gate("success")


def test_a_red_base_is_not_mended_by_skipping_but_may_be_by_a_waiver(based):
    hosted = based()
    red = {"lib.py": "HAS_KERNEL = True\n", "test_a.py": "def test_a(): pass\ndef test_b(): 1 / 0"}
    base = hosted.push("main", red)
    wait_for(lambda: "failure" in [s.state for s in hosted.statuses(base, "testyard/branch")])
    waiver = "test_a.py::test_b SKIP (a bug)\n"
    pull = Pull(hosted, {"lib.py": "HAS_KERNEL, SIZES = False, 40\n", "waives.txt": waiver})
    assert "it fails on the base\n  - `test_a.py::test_b`" in pull.ask("/bot run", "Run 3 passed")
    assert "41 tests" in pull.gate("error")
    pull.push({"lib.py": FILES["lib.py"]})
    pull.ask("/bot run", "Run 4 passed")
    assert pull.gate("success")


def test_a_pass_under_other_options_does_not_stand_in(based):
    other = '[[stage]]\nname = "triton"\nenv = { TRITON = "1" }\n'
    hosted = based(CONFIG + other)
    lib = "import os\nHAS_KERNEL, SIZES = not os.getenv('TRITON'), 40\n"
    pull = Pull(hosted, {"lib.py": lib})
    assert "40 tests of `triton`" in pull.ask("/bot run", "Run 2 passed") and pull.gate("error")
    renamed = Pull(
        hosted, {"testyard.toml": (CONFIG + other).replace('"unit"', '"new"')}, branch="b"
    )
    comment = renamed.ask("/bot run", "Run 3 passed")
    assert "no run of `new`" in comment and "runs it alike" in comment and renamed.gate("success")


def test_a_script_that_runs_less_holds_the_gate_even_when_it_is_reused(based):
    hosted = based(
        CONFIG.replace('"true"', '"pytest test_a.py"').replace('name = "unit"', ONE_TEST)
    )
    hides = "def pytest_collection_modifyitems(items): del items[1:]\n"
    pull = Pull(hosted, {"conftest.py": hides})
    for run in (2, 3):
        comment = pull.ask("/bot run", f"Run {run} passed")
        assert "**holds the gate**\n  - `lint::test_a.py::test_b`" in comment
    assert "reused" in comment and "success" not in pull.states()
