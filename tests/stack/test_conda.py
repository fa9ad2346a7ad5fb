import pytest

from testyard.stack.conda import parse_spec
from testyard.stack.text import Text

INDEX = "https://wheels.example.org/whl"


def environment(*lines, channel="pytorch"):
    """Its first dependency is on line 4."""
    listed = "".join(f"  {one}\n" for one in lines)
    return f"name: tests\nchannels: [{channel}]\ndependencies:\n{listed}"


@pytest.mark.parametrize(
    ("spec", "version", "build", "channel"),
    [
        ("pytorch", "unpinned", None, None),
        ("pytorch=2.5", "==2.5.*", None, None),
        ("pytorch=2.5.1", "2.5.1", None, None),
        ("pytorch==2.5", "2.5", None, None),
        ("pytorch 2.5", "2.5", None, None),
        ("pytorch 2.5*", "==2.5.*", None, None),
        ("pytorch >= 2.4, <2.6", "<2.6,>=2.4", None, None),
        ("pytorch=2.5.1=py3.11_cuda12.4_0", "2.5.1", "py3.11_cuda12.4_0", None),
        ("pytorch 2.5.* *cuda*", "==2.5.*", "*cuda*", None),
        ("pytorch=*=*cuda*", "unpinned", "*cuda*", None),
        ("pytorch * *cuda*", "unpinned", "*cuda*", None),
        ("conda-forge::pytorch-gpu>=2.5", ">=2.5", None, "conda-forge"),
        ("pytorch[version='>=2.4,<2.6', build=cuda*]", "<2.6,>=2.4", "cuda*", None),
        ("pytorch=2.5|2.6", "pytorch=2.5|2.6", None, None),
    ],
)
def test_a_specification_means_what_it_does_to_conda(spec, version, build, channel):
    package = parse_spec(Text(spec))
    assert (package.name, package.version) == ("torch", version)
    assert (package.build, package.index) == (build, channel)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["- pytorch=2.5.1", "- torchvision=0.20.1", "- torchaudio"], None),
        (["- pytorch=2.5", "- torchvision=0.19"], "error torch-companion 5"),
        (["- pytorch=2.5", "- torchvision=0.19  # [osx]"], None),
        (["- python=3.8", "- pytorch=2.5.1"], "error torch-python 4"),
        (["- pytorch-cuda=12.4", "- cuda-toolkit=11.8"], "warning cuda-mismatch 5"),
        (["- pytorch", "- conda-forge::torchvision"], "warning companion-index 5"),
        (["- pytorch=2.5.1=*cuda12.4*", "- torchvision=*=py311_cpu"], "warning companion-index 5"),
        (
            ["- pytorch=2.4", "- pytorch-scatter=2.1.2=py311_torch_2.1.0_cu121"],
            "warning companion-wheel 5",
        ),
        (["- pytorch=2.5.1", "- pip:", "  - torchaudio"], "warning unpinned-companion 6"),
        (["- pytorch=2.5", "- pip:", "  - torchvision==0.19.0"], "error torch-companion 6"),
        (
            ["- pytorch=2.5.1", "- pytorch-cuda=11.8", "- pip:", "  - torchvision==0.20.1"],
            "warning companion-index 7",
        ),
        (
            ["- torchvision", "- pip:", f"  - -i {INDEX}/cu128", "  - torch"],
            "warning companion-index 4",
        ),
        (
            ["- cuda-version=12.8", "- pip:", f"  - -i {INDEX}/cu130", "  - torch"],
            "warning cuda-mismatch 6",
        ),
        (["- cudatoolkit=11.8", "- pip:", "  - nvidia-cublas-cu12==12.4.5.8"], None),
    ],
)
def test_an_environment_file_is_checked_at_its_lines(found, lines, expected):
    findings = found({"environment.yml": environment(*lines)})
    assert [one.replace("environment.yml:", "") for one in findings] == [expected] * bool(expected)


def test_conda_forge_builds_a_companion_for_earlier_torches_too(found):
    def pair(torch, vision):
        text = environment(f"- pytorch={torch}", f"- torchvision={vision}", channel="conda-forge")
        return found({"conda/gpu.yaml": text})

    assert pair("2.8.0", "0.24.0") == pair("2.7.1", "0.22.0") == []
    assert pair("2.8.0", "0.22.0") == ["warning torch-companion conda/gpu.yaml:5"]


def test_the_pip_list_includes_files_beside_the_environment(found):
    files = {
        "ci/env.yml": environment("- pytorch=2.5.1", "- pip:", "  - -r pins.txt"),
        "ci/pins.txt": "numpy\ntorchvision==0.19.0\n",
    }
    assert found(files) == ["error torch-companion ci/pins.txt:2"]


@pytest.mark.parametrize(
    "command",
    [
        "conda env create -f gpu.yml",
        "mamba env update -n base --file gpu.yml",
        "micromamba create -y -f gpu.yml",
    ],
)
def test_an_image_is_held_against_the_file_that_it_installs(found, command):
    files = {
        "Dockerfile": f"FROM nvidia/cuda:13.0.1-base\nCOPY gpu.yml .\nRUN {command}",
        "gpu.yml": environment("- pip:", f"  - --extra-index-url {INDEX}/cu128", "  - torch"),
    }
    assert found(files) == ["error cuda-mismatch gpu.yml:5"]


def test_conda_environments_in_one_image_are_kept_apart(found):
    image = "FROM a\nRUN conda create -n a pytorch=2.5.1 -c pytorch\n"
    image += "RUN conda run -n {} pip install torchvision==0.19.0"
    assert found({"Dockerfile": image.format("a")}) == ["error torch-companion Dockerfile:3"]
    assert found({"Dockerfile": image.format("b")}) == []


def test_stack_shows_the_pins_of_an_environment_file(project, tree):
    tree(
        {"environment.yml": environment("- python=3.11", "- pytorch=2.5.1", "- pytorch-cuda=12.4")}
    )
    (stack,) = project("stack", "--json").json["elsewhere"]
    pins = [(one["name"], one["version"], one["line"]) for one in stack["pins"]]
    assert pins == [("cuda", "12.4", 6), ("python", "3.11", 4), ("torch", "2.5.1", 5)]


def test_other_yaml_with_dependencies_is_passed_over(found):
    chart = "dependencies:\n  - name: pytorch\n    version: 1.0\n"
    assert found({"envs/Chart.yaml": chart}, notes=True) == []


def test_image_diff_shows_what_conda_installs(project, tree):
    tree({"Dockerfile": "FROM a\nCOPY env.yml .\nRUN conda env create -f env.yml"})
    for version in ("2.4.1", "2.5.1"):
        tree({"env.yml": environment(f"- pytorch={version}")})
        project.commit()
    (build,) = project("image-diff", "HEAD~", "HEAD", "--json").json["builds"]
    assert {"kind": "conda", "name": "torch", "before": "2.4.1", "after": "2.5.1"} in build[
        "changes"
    ]
