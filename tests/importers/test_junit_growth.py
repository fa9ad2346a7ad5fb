"""The work of `import junit` grows with its input. Steps are counted, since times vary."""

from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import Engine, event

from testyard.core.workspace import git
from testyard.importers.junit.node_ids import ModuleFiles


@pytest.fixture
def steps():
    """Grows by one for each hundred instructions that SQLite carries out."""
    taken = []

    def watch(connection, _):
        connection.set_progress_handler(lambda: taken.append(1), 100)

    event.listen(Engine, "connect", watch)
    yield taken
    event.remove(Engine, "connect", watch)


def write_build(project, folder, number, inside="", name="t"):
    began = datetime.now(UTC) - timedelta(minutes=1000 - number)
    project.write(
        f"../{folder}/r.xml",
        f'<testsuite name="s" timestamp="{began.isoformat()}">'
        f'<testcase classname="C" name="{name}" time="1">{inside}</testcase></testsuite>',
    )


@pytest.mark.parametrize(("commits", "names"), [(1, 1), (1000, 1), (1, 1000)])
def test_a_build_costs_the_database_no_more_for_those_before_it(project, steps, commits, names):
    project.commit()
    costs = []
    for batch in range(3):
        for number in range(batch * 40, batch * 40 + 40):
            folder = f"{batch}/{number % commits + 1:040x}/{number}"
            write_build(project, folder, number, name=f"t{number % names}")
        steps.clear()
        answer = project("import", "junit", "--json", f"../{batch}/{{commit}}/{{build}}")
        assert len(answer.json["runs"]) == 40
        costs.append(len(steps))
    assert 0 < costs[2] < 1.15 * costs[1]


def test_among_many_builds_of_a_commit_only_the_pass_after_a_failure_is_a_flake(project):
    project.commit()
    for number in range(30):
        write_build(project, f"b/{number}", number, "<failure/>" * (number in (3, 25)))
    project("import", "junit", "../b/{build}")
    assert [one["flakes"] for one in project("costs", "--json").json["flaky"]] == [2]


def test_git_walks_the_history_once_for_all_commits(project, monkeypatch):
    commits = [project.commit() for _ in range(3)]
    project.git("checkout", "-qb", "side")
    commits += [project.commit(), "f" * 40]
    project.git("checkout", "-q", "main")
    for number, commit in enumerate(commits):
        write_build(project, f"b/{commit}", number)
    asked, run_git = [], git.run_git

    def watched(folder, *args, **options):
        asked.append(args[0])
        return run_git(folder, *args, **options)

    monkeypatch.setattr(git, "run_git", watched)
    runs = project("import", "junit", "--json", "../b/{commit}").json["runs"]
    assert [run["branch"] for run in runs] == ["main"] * 3 + [None] * 2
    assert asked.count("rev-list") + asked.count("merge-base") == 1


def test_a_module_is_found_without_going_through_all_of_its_name():
    looks = []

    class Watched(str):
        def startswith(self, prefix):
            looks.append(self)
            return super().startswith(prefix)

    files = ModuleFiles([Watched(f"tests/m{n}/test_a.py") for n in range(500)], ".")
    assert files.find(["m499", "test_a"], ["tests"]) == "tests/m499/test_a.py"
    assert files.find(["m498", "test_a"], ["src"]) == "tests/m498/test_a.py"
    assert len(looks) == 2
