"""Tests that passed before, and now skip or are gone though their file is unchanged."""

import shutil

import pytest

GPU = '[pool.local]\ngpu = "H100"\nsimulated = true\ngpus_per_node = 2\n[tests]\ngpus = 1\n'
KERNELS = """
    import cudalib
    if cudalib.STATE == "absent":
        pytest.skip("no cudalib", allow_module_level=True)
    @pytest.mark.parametrize("n", range(10 if cudalib.STATE == "fewer" else 50))
    def test_kernel(n):
        if cudalib.STATE == "old":
            pytest.skip("needs sm100" if n < 45 else "needs fp4")
        if cudalib.STATE == "xfail":
            pytest.xfail("unsupported")
"""


@pytest.fixture
def run_with(project, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    project.config(GPU)
    project.tests("def test_cpu(): pass", "test_cpu.py")
    project.tests(KERNELS, "test_gpu.py")

    def run_with(state, *flags):
        project.write("cudalib.py", f"STATE = {state!r}")
        project.commit()
        return project.run(*flags)

    assert run_with("fine").status == 0
    return run_with


def messages(run):
    words = " that passed before on this hardware"
    return [one["message"].replace(words, "") for one in run.json["remarks"]]


def test_on_gpus_they_make_the_run_incomplete_and_are_grouped_by_reason(run_with):
    for state, told in {
        "absent": ["lost 50 tests: skipped: no cudalib"],
        "old": ["lost 45 tests: skipped: needs sm100", "lost 5 tests: skipped: needs fp4"],
        "fewer": ["lost 40 tests: they are no longer collected"],
        "xfail": ["lost 50 tests: xfailed: unsupported"],
    }.items():
        run = run_with(state)
        assert (run.status, messages(run)) == (3, told)
    run = run_with("fine")
    assert (run.status, run.remarks) == (0, "")


def test_they_stay_lost_through_shards_reuse_and_an_edit_until_accepted(project, run_with):
    assert run_with("absent").status == 3
    assert [run_with("absent", *flags).status for flags in (["-j", 2], ["--reuse-test"])] == [3, 3]
    project.tests(KERNELS + "    # edited", "test_gpu.py")
    assert run_with("absent").status == 3
    run = run_with("absent", "--accept-lost")
    assert (run.status, run.json["partial"]) == (0, False)
    assert messages(run) == ["accepted the loss of 50 tests: skipped: no cudalib"]
    assert [run_with(state).status for state in ("absent", "fine", "absent")] == [0, 0, 3]


def test_a_waiver_answers_for_them(project, run_with):
    project.config(GPU + 'waivers = "waives.txt"')
    project.write("waives.txt", "test_gpu.py::test_kernel SKIP (no cudalib)")
    assert run_with("absent").status == 0


def test_a_hook_that_deselects_or_ignores_them_loses_them(project, run_with):
    project.write("conftest.py", "collect_ignore = ['test_gpu.py']")
    assert messages(run_with("fine")) == ["lost 50 tests: they are no longer collected"]


def test_editing_deleting_or_not_asking_for_their_file_loses_none(project, run_with):
    for flags in (["test_cpu.py"], ["--", "-k", "cpu"]):
        run = run_with("fine", *flags)
        assert (run.status, run.remarks) == (0, "")
    project.tests("def test_renamed(): pass", "test_gpu.py")
    assert run_with("fine").status == 0
    (project.root / "test_gpu.py").unlink()
    assert run_with("fine").status == 0


def test_without_gpus_they_are_a_note(project, run_with):
    project.config("")
    assert run_with("old").remarks == "", "other hardware has passed nothing yet"
    run_with("fine")
    run = run_with("absent")
    assert (run.status, messages(run)) == (0, ["lost 50 tests: skipped: no cudalib"])


def test_gpus_that_break_do_not_let_their_stage_pass_on_the_cpu(project, machine, monkeypatch):
    project.tests("def test_a(): pass")
    machine.has({}, here="Failed to initialize NVML: Driver/library version mismatch")
    assert project.run().status == 0, "nothing says yet that it needs a GPU"
    machine.has({})
    assert project.run().status == 0
    machine.has({}, here="Failed to initialize NVML: Driver/library version mismatch")
    run = project.run()
    assert (run.status, "version mismatch" in run.remarks) == (3, True)
    machine.has({"ecc.errors.uncorrected.volatile.total": "2"})
    assert project.run().status == 3
    machine.has({})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert project.run().status == 3
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.tests("def test_a(): pass\ndef test_b(): pytest.skip()")
    run = project.run()
    assert (run.status, "has no GPU here; 1 test skipped" in run.remarks) == (0, True)


def test_a_stage_whose_tests_are_all_marked_not_to_run_is_no_pass(project):
    project.tests("@pytest.mark.xfail(run=False)\ndef test_a(): pass")
    assert project.run().status == 1


def test_an_older_pass_on_the_same_tree_does_not_hide_them(project):
    project.config(GPU)
    project.tests("noted('gone') and pytest.importorskip('flash_attn')\ndef test_a(): pass")
    project.tests("def test_b(): pass", "test_b.py")
    project.commit()
    assert project.run().status == 0
    (project.trace / "gone").write_text("\n")
    for flags in (["--timeout", "5m"], ["--reuse-test"], ["--reuse-from", 1]):
        assert project.run(*flags).status == 3


def test_a_verbose_runs_passes_count_and_subtests_that_all_skip_are_lost(project):
    project.config(GPU)
    project.tests("""
        import unittest
        class Test(unittest.TestCase):
            def test_shapes(self):
                for size in (1, 2):
                    with self.subTest(size=size):
                        if size <= noted("old"):
                            self.skipTest("needs sm100")
    """)
    assert project.run("--", "-v").status == 0
    (project.trace / "old").write_text("\n\n")
    assert messages(project.run()) == ["lost 1 test: all its subtests skipped: needs sm100"]
    (project.trace / "old").write_text("\n")
    assert project.run().status == 0


def test_a_file_that_is_not_checked_out_is_not_deleted(project):
    project.config(GPU)
    project.tests("def test_a(): pass")
    project.tests("def test_b(): pass", "sparse/test_b.py")
    project.tests("def test_c(): pass", "lib/test_c.py")
    for command in (["init"], ["add", "."], ["commit", "-m", "first"]):
        project.git(*command, cwd=project.root / "lib")
    project.commit()
    assert project.run().status == 0
    project.git("update-index", "--skip-worktree", "sparse/test_b.py")
    for name in ("lib", "sparse"):
        shutil.rmtree(project.root / name)
    (project.root / "lib").mkdir()
    assert messages(project.run()) == ["lost 2 tests: they are no longer collected"]


def test_ids_that_hold_the_private_copys_path_are_those_of_the_working_tree(project):
    project.config(GPU)
    project.tests("@pytest.mark.parametrize('n', [pytest.param(1, id=__file__)])\ndef test_a(n): 1")
    project.commit()
    runs = [project.run(*flags) for flags in ([], ["--commit", "HEAD"])]
    assert (runs[1].remarks, runs[1].outcomes) == ("", runs[0].outcomes)


def test_a_parameter_of_one_branch_is_not_lost_on_another_that_never_had_it(project, run_with):
    assert run_with("fewer", "--accept-lost").status == 0
    project.git("checkout", "-b", "more")
    assert run_with("fine").status == 0
    project.git("checkout", "main")
    assert [run_with(state).status for state in ("fewer", "fine", "fewer")] == [0, 0, 3]


def test_a_branch_that_only_left_a_test_out_can_still_lose_it(project):
    project.config(GPU)
    project.tests("def test_a(): pass\nif not noted('gone'):\n    def test_b(): pass")
    project.commit()
    for branch, flags in (("main", ["test_a.py::test_a"]), ("other", [])):
        project.git("checkout", "-B", branch)
        assert project.run(*flags).status == 0
    project.git("checkout", "main")
    (project.trace / "gone").write_text("\n")
    assert project.run().status == 3
