import re

import pytest

INDEX = "https://wheels.example.org/whl"
WORKSPACE = '[workspace]\nplatforms = ["linux-64", "osx-arm64"]\n'
FEATURES = f"""{WORKSPACE}\
[dependencies]
python = "3.12.*"
[feature.old.pypi-dependencies]
torch = {{ version = "==2.8.0", index = "{INDEX}/cu128" }}
torchvision = {{ version = "==0.23.0", index = "{INDEX}/cu128" }}
[feature.new.pypi-dependencies]
torch = {{ version = "==2.9.0", index = "{INDEX}/cu130" }}
[feature.vision.pypi-dependencies]
torchvision = "==0.24.0"
[environments]
old = ["old"]
"""


@pytest.fixture(params=["pixi.toml", "pyproject.toml"])
def checked(request, found):
    """The findings of a manifest, in each of its two forms."""

    def check(text, more=None):
        name = request.param
        text = text if name == "pixi.toml" else re.sub(r"(?m)^\[", "[tool.pixi.", text)
        return [one.replace(f"{name}:", "") for one in found({name: text} | (more or {}))]

    return check


def test_features_meet_only_in_an_environment(checked):
    assert checked(FEATURES + 'new = ["new"]') == []
    assert checked(FEATURES + 'new = { features = ["new", "vision"] }') == [
        "warning companion-index 11"
    ]


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ('torchaudio = "*"', ["warning unpinned-companion 5"]),
        ('torchvision = { version = "==0.22.0" }', ["error torch-companion 5"]),
        (
            'a = { url = "https://a.org/a-1+torch2.9-cp312-cp312-linux.whl" }',
            ["error companion-wheel 5"],
        ),
        ('torchvision = {\n  version = "==0.22.0",\n}', ["error torch-companion 6"]),
        ("torchaudio = { extras = [] }", ["warning unpinned-companion 5"]),
        ('torchaudio = { git = "https://example.org/audio" }', []),
        ('[target.osx-arm64.pypi-dependencies]\ntorchvision = "==0.22.0"', []),
        ('[target.linux.pypi-dependencies]\ntorchvision = "==0.22.0"', ["error torch-companion 6"]),
        ('torchvision = "==0.22.0"\n[target.linux-64.pypi-dependencies]\ntorch = "==2.7.0"', []),
        ('torchvision = "==0.22.0"\n[dependencies]\npytorch = "2.7.0"', []),
        ('torchvision = "==0.22.0"\n[pypi-options.dependency-overrides]\ntorch = "==2.7.0"', []),
        ('[dependencies]\npython = ">=3.8,<3.9"', ["error torch-python 6"]),
        (
            '[environments.a.pypi-dependencies]\ntorchvision = "==0.22.0"',
            ["error torch-companion 6"],
        ),
        (
            "[environments.a]\nno-default-feature = true\n"
            'pypi-dependencies.torchvision = "==0.22.0"',
            [],
        ),
        (
            '[environments.a]\nplatforms = ["osx-arm64"]\n'
            'pypi-dependencies.torchvision = "==0.22.0"',
            [],
        ),
        (
            f'[dependencies]\ncuda-version = ">=13.0,<14"\n'
            f'[pypi-options]\nindex-url = "{INDEX}/cu128"',
            ["warning cuda-mismatch 8"],
        ),
    ],
)
def test_a_manifest_is_checked_at_its_lines(checked, rest, expected):
    assert checked(f'{WORKSPACE}[pypi-dependencies]\ntorch = "==2.8.0"\n{rest}') == expected


def test_a_lock_file_holds_what_is_unpinned(checked):
    text = f'{WORKSPACE}[pypi-dependencies]\ntorch = "==2.8.0"\ntorchaudio = "*"'
    assert checked(text, {"pixi.lock": "version: 6\n"}) == []


def test_an_image_gets_only_the_environment_that_it_installs(checked):
    image, text = (
        "FROM nvidia/cuda:13.0.1-base\nCOPY . .\nRUN pixi install",
        FEATURES + 'new = ["new"]',
    )
    assert checked(text, {"Dockerfile": f"{image} --locked -e new"}) == []
    assert checked(text, {"Dockerfile": f"{image} -e old"}) == [
        "error cuda-mismatch 6",
        "error cuda-mismatch 7",
    ]


def test_the_extras_of_a_project_are_features(found):
    text = """\
[project]
dependencies = ["torch==2.8.0"]
optional-dependencies.vision = ["torchvision"]
[tool.pixi.workspace]
platforms = [{ name = "gpu", platform = "linux-64", cuda = "12" }]
[tool.pixi.target.gpu.pypi-dependencies]
torch = { index = "https://wheels.example.org/whl/cpu" }
[tool.pixi.environments]
"""
    assert found({"pyproject.toml": text}) == []
    assert found({"pyproject.toml": text + 'a = ["vision"]'}) == [
        "warning companion-index pyproject.toml:3"
    ]
