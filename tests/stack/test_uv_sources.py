import pytest

INDEX = "https://wheels.example.org/whl"
FLASH = "https://example.org/flash_attn-2.8.3+cu13torch{}-cp312-cp312-linux_x86_64.whl"
INDEXES = f"""
[[tool.uv.index]]
name = "new"
url = "{INDEX}/cu130"
explicit = true
[[tool.uv.index]]
name = "old"
url = "{INDEX}/cu128"
explicit = true
"""
PROJECT = """\
[project]
name = "a"
dependencies = [
  "torch==2.9.0",
  "torchvision==0.24.0",
  "flash-attn",
]
[tool.uv.sources]
torch = { index = "new" }
"""
LINUX, MAC = "marker = \"sys_platform == 'linux'\"", "marker = \"sys_platform == 'darwin'\""


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("", ["warning companion-index pyproject.toml:5"]),
        ('torchvision = { index = "new" }', []),
        ('TorchVision.index = "new"', []),
        (f'torchvision = [{{ index = "old", {MAC} }}, {{ index = "new", {LINUX} }}]', []),
        (f'torchvision = {{ index = "new", {MAC} }}', ["warning companion-index pyproject.toml:5"]),
        ('torchvision = { index = "old" }', ["error companion-index pyproject.toml:5"]),
        ('torchvision = { git = "https://example.org/vision" }', []),
        ('torchvision = { index = "elsewhere" }', []),
    ],
)
def test_each_package_has_its_own_index(found, source, expected):
    assert found({"pyproject.toml": PROJECT + source + INDEXES}) == expected


def test_an_index_that_is_not_explicit_serves_every_package(found):
    assert found({"pyproject.toml": PROJECT + INDEXES.replace("explicit = true", "", 1)}) == []


def test_a_wheel_among_the_sources_is_reported_at_its_address(found):
    sources = f"""torchvision = {{ index = "new" }}
flash-attn = [
  {{ url = "{FLASH.format("2.7")}", {MAC} }},
  {{ url = "{FLASH.format("2.8")}", {LINUX} }},
]"""
    text = PROJECT + sources + INDEXES
    assert found({"pyproject.toml": text}) == ["warning companion-wheel pyproject.toml:13"]
    assert found({"pyproject.toml": text.replace("torch2.8", "torch2.9")}) == []


EXTRAS = f"""\
[project]
name = "a"
[project.optional-dependencies]
old = ["torch==2.9.0", "torchvision==0.24.0"]  # "torchvision==0.24.0"
new = ["torch==2.9.0", "a[vision]"]
vision = ["torchvision==0.24.0"]
[dependency-groups]
old = ["torchaudio==2.8.0"]
gpu = ["torch==2.9.0"]
dev = [{{ include-group = "gpu" }}]
[tool.uv.sources]
torch = [
  {{ index = "old", extra = "old" }},
  {{ index = "new", extra = "new" }},
  {{ index = "old", group = "gpu" }},
]
torchvision = {{ index = "old", extra = "old" }}
{INDEXES}"""


def test_a_source_holds_for_its_extra_or_group_alone(found):
    assert found({"pyproject.toml": EXTRAS}) == ["warning companion-index pyproject.toml:6"]
    image = "FROM nvidia/cuda:13.0.1-base\nCOPY . .\nRUN uv sync"
    assert "error cuda-mismatch pyproject.toml:25" in found({"Dockerfile": image})
    assert len(found({"Dockerfile": f"{image} --no-dev"})) == 1


def test_a_member_inherits_the_sources_of_its_workspace(found):
    root = '[tool.uv.workspace]\nmembers = ["libs/*"]\n'
    files = {"pyproject.toml": root + INDEXES, "libs/a/pyproject.toml": PROJECT}
    assert found(files) == ["warning companion-index libs/a/pyproject.toml:5"]
    root += '[tool.uv.sources]\ntorchvision = { index = "new" }'
    assert found({"pyproject.toml": root + INDEXES}) == []


def test_a_lock_file_settles_an_unpinned_companion(found):
    lock = '[[package]]\nname = "torchaudio"\nversion = "{}"\n'
    project = '[project]\ndependencies = ["torch==2.8.0", "torchaudio"]'
    assert found({"pyproject.toml": project, "uv.lock": lock.format("2.8.0")}, notes=True) == []
    assert found({"uv.lock": lock.format("2.11.0")}) == [
        "warning unpinned-companion pyproject.toml:2"
    ]
    assert "uv.lock has 2.11.0" in found.messages


def test_a_string_keeps_its_line_among_quoted_keys_and_long_strings(found):
    text = (
        '[project]\ndescription = """\n"torchvision==0.20.0" # \'\n"""\n'
        '[project."optional-dependencies"]\n'
        "'a.b' = [\n'torch==2.9.0', # it's \"\n\"torchvision==0.20.0; os_name != \\\"nt\\\"\"]\n"
    )
    assert found({"pyproject.toml": text}) == ["error torch-companion pyproject.toml:8"]
