import pytest


@pytest.fixture
def tree(project):
    """Writes files, given by name."""

    def write(files):
        for name, text in files.items():
            project.write(name, text)

    return write


@pytest.fixture
def found(project, tree):
    """The errors and warnings of a tree, as `severity rule path:line`."""

    def check(files=None, notes=False):
        tree(files or {})
        answer = project("check", "--only", "stack", "--json")
        findings = answer.json["findings"]
        assert answer.status == any(one["severity"] == "error" for one in findings)
        check.messages = "\n".join(one["message"] for one in findings)
        return [
            f"{one['severity']} {one['rule']} {one['path']}:{one['line']}"
            for one in findings
            if notes or one["severity"] != "note"
        ]

    return check
