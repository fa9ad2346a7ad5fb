"""`stack --live`, with stand-ins for torch and for nvidia-smi."""

import os

import pytest

TORCH = """
    from types import SimpleNamespace
    __version__ = {version!r}
    version = SimpleNamespace(cuda={cuda!r})
    cuda = SimpleNamespace(is_available=lambda: False)
    """


@pytest.mark.parametrize(
    ("version", "cuda", "driver", "expected"),
    [
        ("2.9.0+cu130", "13.0", "580.95.05", []),
        ("2.9.0+cpu", None, "580.95.05", ["error live-cpu-torch"]),
        ("2.9.0+cu130", "13.0", "570.124.06", ["error live-driver"]),
        ("2.9.0+cu130", "13.0", "580.10", ["warning live-driver"]),
        ("2.9.0+cu130", "13.0", "", ["note live-driver"]),
        ("2.8.0+cu128", "12.8", "580.95.05", ["error live-drift", "warning live-drift"]),
    ],
)
def test_the_real_environment_is_held_against_the_pins(
    project, monkeypatch, version, cuda, driver, expected
):
    project.write("requirements.txt", "-i https://wheels.example.org/whl/cu130\ntorch==2.9.0")
    project.write("site/torch.py", TORCH.format(version=version, cuda=cuda))
    project.write("bin/nvidia-smi", f"#!/bin/sh\necho {driver}\n").chmod(0o755)
    monkeypatch.setenv("PYTHONPATH", str(project.root / "site"))
    monkeypatch.setenv("PATH", f"{project.root / 'bin'}:{os.environ['PATH']}")
    answer = project("stack", "--live", "--json")
    assert [f"{one['severity']} {one['rule']}" for one in answer.json["findings"]] == expected
    assert answer.status == any(one.startswith("error") for one in expected)
    assert answer.json["live"]["packages"]["torch"] == version
