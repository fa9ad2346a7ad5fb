"""What a failed test left in its tmp_path."""

from pathlib import Path

from testyard.worker.output import MAX_KEPT

TESTS = """
    def test_fails(tmp_path): (tmp_path / "diff.npy").write_text("d"); assert 0
    def test_crashes(tmp_path): (tmp_path / "dump.bin").write_text("c"); os.abort()
    def test_passes(tmp_path): (tmp_path / "fine.txt").write_text("p")
"""


def names(folder):
    return sorted(path.name for path in Path(folder).rglob("*.*") if path.is_file())


def test_it_is_kept_with_the_run_until_that_is_pruned(project):
    project.tests(TESTS)
    failed, crashed, passed = (test["tmp_path"] for test in project.run().tests.values())
    assert (names(failed), names(crashed), passed) == (["diff.npy"], ["dump.bin"], None)
    assert Path(failed).name in project("show").stdout
    assert not list(project.root.rglob("fine.txt"))
    project.tests("def test_a(): pass")
    project.run()
    assert project("prune", "--keep", "1").status == 0
    assert not Path(failed).exists()


def test_what_is_too_large_or_behind_a_link_is_left_out(project):
    project.tests(f"""
        def test_a(tmp_path):
            (tmp_path / "small.txt").write_text("x")
            (tmp_path / "link.txt").symlink_to(__file__)
            open(tmp_path / "weights.bin", "w").truncate({MAX_KEPT + 1})
            assert 0
    """)
    assert names(project.run().tests["test_a.py::test_a"]["tmp_path"]) == ["small.txt"]
    assert "some were left out" in project("show").stdout


def test_a_stage_with_secrets_keeps_none(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    project.config('[tests]\nsecrets = ["TOKEN"]')
    project.tests(TESTS)
    assert (project.run().status, list(project.root.rglob("diff.npy"))) == (1, [])


def test_a_restart_does_not_empty_basetemp(project, tmp_path):
    project.tests(TESTS)
    project.run("--", f"--basetemp={tmp_path}/keep")
    assert names(tmp_path / "keep") == ["diff.npy", "dump.bin", "fine.txt"]
