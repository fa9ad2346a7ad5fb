import pytest


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """An empty Hugging Face cache."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.fixture
def fit(project):
    return lambda model, *args: project("fit", "--json", "--gpu", "L40S", "--model", model, *args)


@pytest.fixture
def findings(project):
    """Severity, place and message of each finding of one rule."""

    def run(rule):
        found = project("check", "--json", "--only", "fit").json["findings"]
        return [
            (one["severity"], f"{one['path']}:{one['line']}", one["message"])
            for one in found
            if one["rule"] == rule
        ]

    return run
