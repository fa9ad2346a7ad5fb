"""CUDA that breaks while the tests run."""

import pytest
from harness import wait_for
from services.slurm import POOLS

POOL = '[pool.local]\ngpu = "H100"\n'
BREAK = """
    def break_cuda():
        node = os.environ.get("SLURMD_NODENAME", "here")
        if not noted("broken"):
            note("broken", node)
            with open(f"{os.environ['GPU_STATE']}/cuda-error-{node}", "w") as file:
                file.write("999")
            return True
"""


def test_only_failures_count_since_cuda_last_answered(project, machine):
    machine.has({})
    project.config(POOL + "[tests]\nretries = 1")
    project.tests(
        BREAK
        + """
    def test_checked(): pass
    def test_crashes():
        note("tries")
        if noted("tries") == 1:
            os.abort()
    def test_unchecked(): pass
    def test_breaks(): assert not break_cuda()
    """
    )
    run = project.run()
    assert list(run.outcomes.values()) == ["passed", "crashed", "not_run", "failed"], run
    assert "CUDA could not be used on" in run.tests["test_a.py::test_breaks"]["reason"]


def test_a_retry_without_cuda_lifts_no_failure(project, machine):
    machine.has({})
    project.config("[tests]\nretries = 1")
    project.tests(
        BREAK + "    def test_a(): note('tries'); assert noted('tries') > 1 and break_cuda()"
    )
    assert project.run().outcomes == {"test_a": "failed"}


def test_a_cancelled_run_lends_no_such_pass(project, machine):
    machine.has({})
    project.config(POOL)
    project.tests(BREAK + "    def test_a(): break_cuda()\n    def test_b(): hold('held')")
    project.commit()
    command = project.spawn("run")
    wait_for(lambda: project.notes("held"))
    project("cancel")
    project.finish(command)
    project.release("held")
    (machine.folder / "cuda-error-here").unlink()
    assert set(project.run("--reuse-test").outcomes.values()) == {"passed"}


def test_on_slurm_the_tests_run_again_on_another_node(project, slurm, machine):
    machine.has({}, {}, {}, {})
    project.config(POOLS.replace("true", "false") + '[tests]\npool = "h100"')
    project.tests(
        BREAK + "    def test_a(): break_cuda(); note('on', os.environ['SLURMD_NODENAME'])"
    )
    run = project.run()
    first, second = project.notes("on")
    assert (run.status, f"{first}: after tests had run" in run.remarks) == (0, True)
    assert first != second


@pytest.mark.parametrize(("error", "status"), [(46, 0), (214, 3)])
def test_a_card_that_is_still_held_is_not_broken(project, machine, error, status):
    machine.has({})
    project.config(POOL)
    project.tests(f"""
        def test_a():
            path = os.environ["GPU_STATE"] + "/cuda-PCI_BUS_ID"
            text = open(path).read().replace(" 0 9.0", " {error} 9.0")
            open(path, "w").write(text)
    """)
    assert project.run().status == status


def test_a_job_that_is_killed_keeps_only_what_cuda_has_answered_for(project, slurm, machine):
    machine.has({}, {}, {}, {})
    project.config(POOLS.replace("true", "false") + '[tests]\npool = "h100"\nisolate = "test"')
    project.tests(
        BREAK
        + """
    def test_checked(): note("checked")
    def test_crashes(): os.abort()
    def test_unchecked():
        if break_cuda():
            pytest.skip("no CUDA")
    def test_held():
        if not noted("held"):
            hold("held")
    """
    )
    command = project.spawn("run", "--json")
    project.held("held")
    slurm.call("scancel", "--me", "--full", "--signal=KILL")
    run = project.finish(command)
    assert list(run.outcomes.values()) == ["passed", "crashed", "passed", "passed"], run
    assert len(project.notes("checked")) == 1
