"""What failed in a pull request's last run goes first in its next."""

from msgspec import structs

from testyard.core.workspace.project import Project

TESTS = """
    @pytest.mark.parametrize("n", [1, 2])
    def test_n(n):
        note("ran", f"{__name__[-1]}{n}")
        assert noted("mended") or (__name__, n) != ("test_c", 2)
"""
CONFIG = """
    [[stage]]
    name = "build"
    command = 'echo build >> "$TRACE/ran"'
    [[stage]]
    name = "unit"
    tests = ["test_a.py", "test_b.py -k 2", "test_c.py"]
    [[stage]]
    name = "scripts"
    scripts = ["*.sh"]
"""


def test_it_gets_a_trial_ahead_of_all_else_and_a_pass_counts_only_in_its_turn(project, monkeypatch):
    project.config(CONFIG)
    for name in "abc":
        project.tests(TESTS, f"test_{name}.py")
    project.write("x.sh", 'echo x >> "$TRACE/ran"')
    project.write("y.sh", 'echo y >> "$TRACE/ran"; test -e "$TRACE/mended"')
    local = Project.provenance

    def order(change, *args):
        (project.trace / "ran").write_text("")
        origin = lambda *given: structs.replace(local(*given), change=change)  # noqa: E731
        monkeypatch.setattr(Project, "provenance", origin)
        project.run("--disable-fail-fast", *args)
        return " ".join(project.notes("ran"))

    assert order("7") == "build a1 a2 c1 c2 b2 x y"
    assert order("8", "--stage-list", "scripts") == "x y"
    assert order("7", "--stage-list", "build") == "build"
    assert order("7") == "c2 a1 a2 c1 b2 y x build"
    (project.trace / "mended").write_text("\n")
    assert order("7") == "c2 a1 a2 c1 c2 b2 y x y build"
    assert order("7", "--stage-list", "scripts") == "x y"
