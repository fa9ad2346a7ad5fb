import pytest

ONE_STAGE = """
    [tests]
    lists = ["ci/*.txt", "ci/*.yml"]
    waivers = "waives.txt"
    [[stage]]
    name = "A10-Unit"
    list = "unit"
"""


class Findings(list):
    def of(self, rule):
        return [one for one in self if one["rule"] == rule]

    def at(self, rule):
        return [(one["severity"], f"{one['path']}:{one['line']}") for one in self.of(rule)]

    def said(self, rule):
        return "\n".join(one["message"] for one in self.of(rule))


@pytest.fixture
def check(project):
    def run(*args):
        answer = project("check", "--json", *args)
        findings = Findings(answer.json["findings"])
        assert answer.status == any(one["severity"] == "error" for one in findings), answer
        return findings

    return run


@pytest.fixture
def listed(project):
    """Gives the project one stage with these entries and waivers."""

    def write(*entries, waivers=(), more=""):
        project.config(ONE_STAGE + more)
        project.write("ci/unit.txt", "".join(f"{line}\n" for line in entries))
        project.write("waives.txt", "".join(f"{line}\n" for line in waivers))

    return write
