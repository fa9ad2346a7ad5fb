"""The work of `import junit` grows with its input. Steps are counted, since times vary."""

from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import Engine, event


@pytest.fixture
def steps():
    """Grows by one for each hundred instructions that SQLite carries out."""
    taken = []

    def watch(connection, _):
        connection.set_progress_handler(lambda: taken.append(1), 100)

    event.listen(Engine, "connect", watch)
    yield taken
    event.remove(Engine, "connect", watch)


def write_build(project, folder, number, inside=""):
    began = datetime.now(UTC) - timedelta(minutes=1000 - number)
    project.write(
        f"../{folder}/r.xml",
        f'<testsuite name="s" timestamp="{began.isoformat()}">'
        f'<testcase classname="C" name="t" time="1">{inside}</testcase></testsuite>',
    )


@pytest.mark.parametrize("commits", [1, 1000])
def test_a_build_costs_the_database_no_more_for_those_before_it(project, steps, commits):
    project.commit()
    costs = []
    for batch in range(3):
        for number in range(batch * 40, batch * 40 + 40):
            write_build(project, f"{batch}/{number % commits + 1:040x}/{number}", number)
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
