from datetime import date

import pytest

from testyard.checks.context import CheckContext
from testyard.checks.run import run_checks
from testyard.core.model.history import History, Peak, Timing
from testyard.core.model.request import Request
from testyard.core.model.stage import FoundGpus
from testyard.core.planning.planner import Planner
from testyard.features import read_config

TEST = "test_a.py::test_x"
CONFIG = """
[pool]
l40s = { gpu = "L40S" }
h100 = { gpu = "H100" }
h200 = { gpu = "H200" }
[[stage]]
name = "all"
pool = ["l40s", "h100", "h200"]
tests = ["test_a.py"]
"""
REQUIREMENT = f'[[requirement]]\ntests = "{TEST}"\n'
TOTALS = {"L40S": 46068, "H100": 81559, "H200": 143771}


@pytest.fixture
def warned(project):
    """The plan and the findings, given the GiB that the test used on each GPU, or "oom"."""
    project.tests("def test_x(): pass")

    def run(more="", **seen):
        def history_of(hardware):
            used = seen.get(gpu := hardware.removeprefix("1x "))
            if used in (None, "oom"):
                return History(out_of_memory={TEST: 1} if used else {})
            return History({TEST: Timing((1,))}, peaks={TEST: Peak((used << 10,), TOTALS[gpu])})

        project.config(CONFIG + more)
        plan = Planner(read_config(project.root), Request(), history_of, date.min).plan()
        context = CheckContext(project.root, project.root, None, history_of, date.min)
        return plan, run_checks(context, ["fit"])

    return run


@pytest.mark.parametrize(
    ("seen", "pools"),
    [
        ({"H100": 60}, ["l40s"]),
        ({"H100": 30}, []),
        ({"H100": 72}, []),  # it fills the card
        ({"H100": 60, "H200": 105}, []),  # three quarters of either
        ({"H100": 72, "H200": 72}, ["l40s"]),
        ({"H100": 60, "L40S": 40}, []),
        ({"H100": "oom"}, ["l40s", "h100"]),
        ({"H100": "oom", "L40S": 20}, ["h100"]),
    ],
)
def test_a_measurement_warns_and_leaves_nothing_out(warned, seen, pools):
    plan, findings = warned(**seen)
    assert [(one.stage, one.severity) for one in plan.remarks] == [
        (f"{pool}-all", "note") for pool in pools
    ]
    assert [(one.rule, one.severity) for one in findings] == [("may-not-fit", "warning")] * len(
        pools
    )
    assert not any(stage.left_out or stage.unfit_inside for stage in plan.stages)


def test_a_declaration_replaces_the_warning(warned):
    assert "it used 60 GiB of one GPU on 1x H100" in warned(H100=60)[0].remarks[0].detail
    for keys, rules in (("fills_gpu = true", []), ('memory = "60GiB"', ["unfit"])):
        plan, findings = warned(REQUIREMENT + keys, H100=60)
        assert (plan.remarks, [one.rule for one in findings]) == ((), rules)


@pytest.mark.parametrize(("used", "drifts"), [(7, True), (17, False), (40, True)])
def test_a_declaration_far_from_the_peak_is_flagged(warned, used, drifts):
    _, findings = warned(REQUIREMENT + 'memory = "19GiB"', H100=used)
    assert [one.rule for one in findings] == ["requirement-drift"] * drifts


def test_running_out_of_memory_is_remembered_until_the_test_passes(project):
    project.config('[pool.local]\ngpu = "L40S"\nsimulated = true\ngpus_per_node = 1')
    project.tests("""
        def test_x():
            if not noted("fixed"):
                raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        def test_quotes_it():
            expected = "CUDA out of memory"
            assert noted("fixed")
    """)
    assert project.run().status == 1
    remarks = project.plan().remarks
    assert f"{TEST}: it ran out of GPU memory in its last run" in remarks
    assert "test_quotes_it" not in remarks
    project.trace.joinpath("fixed").write_text("\n")
    assert project.run().status == 0
    assert project.plan().remarks == ""


def test_the_gpus_found_on_this_machine_count(project):
    project.config(REQUIREMENT + 'memory = "46GiB"')
    for mib, patterns in ((46068, [TEST]), (49140, [])):
        found = FoundGpus("L40S", 1, mib << 20, "8.9")
        config = read_config(project.root, find_gpus=lambda found=found: found)
        plan = Planner(config, Request(), lambda _: History(), date.min).plan()
        assert list(plan.stages[0].unfit_inside) == patterns
