"""`wrapper` and `verify` under launchers and in a container."""

import pytest
from services.podman import BASE
from services.slurm import POOLS

WRAPPED = """
wrapper = ["bash", "wrap.sh"]
setup = "export FROM_SETUP=yes"
verify = 'echo $FROM_SETUP $(cat "$TESTYARD_OUTPUT_DIR"/*) >> "$TRACE/judged"'
"""
RANKED = POOLS + '[tests]\npool = "h100"\ngpus = 4\nnodes = 2\nlauncher = "srun"\n' + WRAPPED
FIRST = RANKED + 'pytest_ranks = "first"\n'
WITHOUT_LAUNCHERS_VARIABLES = 'unset ${!SLURM@} ${!OMPI@} ${!PMI@}; WRAPPED=$RANK "$@"'
# The first rank runs the command, and the others serve it until it has ended.
LEADER_AND_WORKERS = f"""
    over="$TRACE/over-$SLURM_STEP_ID"
    if [ $SLURM_PROCID = 0 ]; then
        {WITHOUT_LAUNCHERS_VARIABLES}; status=$?
        touch "$over"; exit $status
    fi
    echo $RANK >> "$TRACE/workers"
    until [ -e "$over" ]; do
        if [ $RANK = 2 ] && rm "$TRACE/die" 2>/dev/null; then echo out of memory; exit 7; fi
        sleep 0.05
    done
"""
WRITES_ITS_RANK = """
    def test_writes():
        rank = os.environ["WRAPPED"]
        with open(f"{os.environ['TESTYARD_OUTPUT_DIR']}/{rank}", "w") as file:
            print(rank, file=file)
"""


def test_each_rank_is_wrapped_and_one_verify_sees_them_all(project, slurm):
    project.config(RANKED)
    project.write("wrap.sh", WITHOUT_LAUNCHERS_VARIABLES)
    project.tests(WRITES_ITS_RANK)
    run = project.run()
    assert (run.status, run.remarks, project.notes("judged")) == (0, "", ["yes 0 1 2 3"])


def test_a_rank_that_leaves_pytest_out_is_no_pass(project, slurm):
    project.config(RANKED)
    project.write("wrap.sh", 'if [ $RANK != 3 ]; then exec "$@"; fi')
    project.tests("def test_a(): pass")
    run = project.run()
    assert (run.status, run.outcomes["(verify)"]) == (1, "not_run")
    assert 'on a rank above 0; if that is meant, set pytest_ranks = "first"' in run.remarks


def test_the_first_rank_can_test_alone_and_a_workers_death_costs_that_test(project, slurm):
    project.config(FIRST + "retries = 1")
    project.write("wrap.sh", LEADER_AND_WORKERS)
    project.tests(
        WRITES_ITS_RANK
        + """
    def test_loses_a_worker():
        note("tried")
        if noted("tried") == 1:
            note("die")
            time.sleep(600)
    def test_fails_once(): note("failed"); assert noted("failed") > 1
    """
    )
    run = project.run()
    assert (run.status, run.remarks, project.notes("judged")) == (0, "", ["yes 0"]), run
    assert list(run.outcomes.values()) == ["passed", "flaky", "flaky", "passed"]
    lost = run.tests["test_a.py::test_loses_a_worker"]
    assert lost["reason"].endswith("rank 2: the wrapper exited with status 7")
    assert "out of memory" in lost["detail"]
    assert set(project.notes("workers")) == {"1", "2", "3"}
    assert not project.processes()


@pytest.mark.parametrize(
    ("others", "status", "told"),
    [
        ('exec "$@"', 2, "the wrapper starts pytest on a rank above 0"),
        (
            'until [ -e "$TRACE/over" ]; do sleep 0.1; done; sleep 1; exit 5',
            1,
            "the wrapper of rank 1 exited with status 5 outside any test",
        ),
        ("sleep 600", 1, "the wrapper of a rank above 0 did not exit"),
    ],
)
def test_the_other_ranks_must_do_their_part(project, slurm, others, status, told):
    project.config(FIRST.replace("gpus = 4", "gpus = 2") + 'import_timeout = "10s"')
    first = '"$@"; touch "$TRACE/over"'
    project.write("wrap.sh", f"if [ $RANK = 0 ]; then {first}; else {others}; fi")
    project.tests("def test_a(): pass")
    run = project.run()
    assert (run.status, told in run.remarks) == (status, True), run


def test_a_workers_error_is_not_lifted_with_the_last_tests_failure(project, slurm):
    keys = 'wrapper = ["bash", "wrap.sh"]\npytest_ranks = "first"\nretries = 1'
    project.config(RANKED.replace(WRAPPED, keys).replace("gpus = 4", "gpus = 2"))
    wrapper = """
        over="$TRACE/over-$SLURM_STEP_ID"
        if [ $RANK = 0 ]; then "$@"; touch "$over"; exit; fi
        until [ -e "$over" ]; do sleep 0.05; done
        ! rm "$TRACE/bad read"
    """
    project.write("wrap.sh", wrapper)
    project.tests("def test_a(): note('bad read')\ndef test_b(): note('b'); assert noted('b') > 1")
    run = project.run()
    assert (run.status, "the wrapper of rank 1 exited" in run.remarks) == (1, True), run


def test_they_work_under_mpirun(project, mpi):
    mpi.use("openmpi")
    project.config(f'[tests]\nranks = 2\nlauncher = "mpirun"{WRAPPED}')
    project.write("wrap.sh", WITHOUT_LAUNCHERS_VARIABLES)
    project.tests(WRITES_ITS_RANK)
    run = project.run()
    assert (run.status, project.notes("judged")) == (0, ["yes 0 1"]), run


def test_they_run_in_the_container(project, podman):
    project.config(f"""
        [tests]
        image = "{BASE}"
        setup = "touch /opt/inside"
        wrapper = ["sh", "-c", 'WRAPPED=$(ls /opt/inside | wc -l) exec "$@"', "sh"]
        verify = 'echo found $(ls /opt/inside) $(cat "$TESTYARD_OUTPUT_DIR"/*); exit 1'
    """)
    project.tests(WRITES_ITS_RANK)
    assert project.run().outcomes == {"test_writes": "passed", "(verify)": "failed"}
    assert "found /opt/inside 1" in project("show").stdout
