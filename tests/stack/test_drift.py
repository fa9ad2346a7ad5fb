import re

import pytest

INDEX = "https://mirror.example.org/whl"
FROM = "FROM nvidia/cuda:13.0.1-devel-ubuntu24.04\n"
OLD_FROM = "FROM nvidia/cuda:12.8.1-devel-ubuntu24.04\n"
IMAGE = f"{FROM}RUN pip install flashinfer --extra-index-url {INDEX}/cu130\n"
SCRIPT = "COPY install.sh /tmp/\nRUN bash /tmp/install.sh\n"
OLD = f"RUN pip install torchao -i {INDEX}/cu128\n"
PINS = "torch==2.9.0\ntorchaudio==2.9.0\n"
WORKFLOW = f"""\
jobs:
  build:
    strategy:
      matrix:
        include:
          - {{cuda_version: 12.8.1, index: "{INDEX}/cu128"}}
          - cuda: "130"
            cuda_version: 13.0.1
            index: {INDEX}/<cu128|cu130>
    steps:
      - run: >
          docker build . --build-arg CUDA=${{{{ matrix.cuda_version }}}}
          --build-arg WHEELS=${{{{ matrix.index }}}}
"""
COUPLING = """\
[[stack.coupling]]
leader = { file = "Dockerfile", text = "BASE={}" }
followers = [{ file = "*.env", text = "SERVER={}" }]
"""

MARK = r"<([\w.]+)\|([\w.]+)>"  # what the fix changes, and into what
DRIFTED = {
    "an index that an upgrade of the image left behind": {
        "Dockerfile": f"{FROM}RUN pip install torch==2.9.0 -i {INDEX}/<cu128|cu130>\n"
    },
    "an index": {"Dockerfile": f"{IMAGE}RUN pip install torch==2.9.0 -i {INDEX}/<cu128|cu130>\n"},
    "a line of a script with a BOM and CRLF": {
        "Dockerfile": IMAGE + SCRIPT,
        "install.sh": f"\ufeffpip install torch==2.9.0+<cu128|cu130> -i {INDEX}/<cu128|cu130>"
        "  # was cu128\r\necho done",
    },
    "a tie that the rest of the repository breaks": {
        "Dockerfile": f"{FROM}ENV PIP_INDEX_URL={INDEX}/<cu128|cu130>\nRUN pip install torch\n",
        "requirements.txt": f"--extra-index-url {INDEX}/cu130\ntorch\n",
    },
    "an index in a matrix cell": {
        "Dockerfile": "ARG CUDA\nFROM nvidia/cuda:$CUDA-devel-ubuntu24.04\nARG WHEELS\n"
        "RUN pip install torch -i $WHEELS\n",
        ".github/workflows/images.yml": WORKFLOW,
    },
    "old Mac line ends": {
        "requirements.txt": f"{PINS}torchvision==<0.23.0|0.24.0>".replace("\n", "\r")
    },
    "a variable with one use": {
        "Dockerfile": f"{IMAGE}ARG TAG=<cu128|cu130>\nRUN pip install torch -i {INDEX}/$TAG\n"
    },
    "one of several tags on a line": {
        "Dockerfile": f"{FROM}RUN pip install torch==2.9.0+cu130 torchvision==0.24.0+<cu128|cu130>"
    },
    "a companion": {"requirements.txt": f"{PINS}torchvision==<0.23.0|0.24.0>  # 0.23.0\n"},
    "an old torch": {
        "Dockerfile": f"{FROM}RUN pip install torch==<2.8.0|2.9.0> torchaudio==2.9.0 "
        "torchvision==0.24.0\n"
    },
    "a pin and an index": {
        "Dockerfile": f"{IMAGE}COPY requirements.txt /\nRUN pip install -r /requirements.txt\n",
        "requirements.txt": f"-i {INDEX}/<cu128|cu130>\n{PINS}torchvision==<0.23.0|0.24.0>\n",
    },
    "pyproject.toml": {
        "pyproject.toml": "[project]\ndependencies = "
        '["torch==2.9.0", "torchaudio==2.9.0", "torchvision==<0.25.0|0.24.0>"]\n'
    },
    "an index among uv's sources": {
        "Dockerfile": f"{FROM}COPY . .\nRUN uv sync\n",
        "pyproject.toml": '[project]\ndependencies = ["torch==2.9.0"]\n'
        '[tool.uv.sources]\ntorch = { index = "gpu" }\n'
        f'[[tool.uv.index]]\nname = "gpu"\nurl = "{INDEX}/<cu128|cu130>"\nexplicit = true\n',
    },
    "a follower": {
        "testyard.toml": COUPLING,
        "Dockerfile": "ARG BASE=25.10\n",
        "a.env": "SERVER=<25.08|25.10>\n",
    },
}
UNCLEAR = {
    "a tie, whose index may begin an upgrade": {
        "Dockerfile": f"{OLD_FROM}RUN pip install torch==2.9.0 -i {INDEX}/cu130\n"
    },
    "a tie of pins": {"requirements.txt": "torch==2.9.0\ntorchvision==0.23.0\n"},
    "two outliers": {"Dockerfile": f"{IMAGE}{OLD}RUN pip install b -i {INDEX}/cu126\n"},
    "an old image": {"Dockerfile": FROM + OLD + OLD},
    "a script that is right for another image": {
        "Dockerfile": IMAGE + SCRIPT,
        "old.Dockerfile": f"FROM nvidia/cuda:12.8.1-devel-ubuntu24.04\n{SCRIPT}",
        "install.sh": f"pip install torch -i {INDEX}/cu128\n",
    },
    "a script that an unknown image runs too": {
        "Dockerfile": IMAGE + SCRIPT,
        "other.Dockerfile": f"FROM registry.example.org/base:7\n{SCRIPT}",
        "install.sh": f"pip install torch -i {INDEX}/cu128\n",
    },
    "no such build": {"Dockerfile": f"{IMAGE}RUN pip install 'torch>=2.7,<2.9' -i {INDEX}/cu128\n"},
    "a variable with another use": {
        "Dockerfile": f"{IMAGE}ARG TAG=cu128\nRUN pip install torch -i {INDEX}/$TAG\n"
        "RUN curl -O https://example.org/tool-$TAG.tar\n"
    },
    "a package's name": {"Dockerfile": f"{IMAGE}RUN pip install nvidia-nccl-cu12\n"},
    "a package's name on the index's line": {
        "Dockerfile": f"{FROM}RUN pip install torch==2.9.0 nvidia-nccl-cu12 -i {INDEX}/cu128\n"
    },
    "no such build of a companion": {
        "Dockerfile": f"{IMAGE}RUN pip install torchvision==0.23.0 -i {INDEX}/cu128\n"
    },
    "an index for an old torch": {
        "Dockerfile": f"{FROM}RUN pip install flashinfer -i {INDEX}/cu124/torch2.5\n"
    },
    "a file that is named for its CUDA": {
        "Dockerfile": f"{FROM}COPY . .\nRUN pip install -r requirements/cu128.txt\n",
        "requirements/cu128.txt": f"-i {INDEX}/cu128\ntorch==2.9.0\n",
    },
    "a branch that is named for its CUDA": {
        "Dockerfile": f"{FROM}COPY install.sh /\nRUN bash /install.sh old-12.8\n",
        "install.sh": f"case $1 in\n  old-12.8)\n    pip install torch -i {INDEX}/cu128;;\nesac\n",
    },
    "an index that is named for its CUDA": {
        "Dockerfile": f"{FROM}COPY . .\nRUN uv sync\n",
        "pyproject.toml": '[project]\ndependencies = ["torch==2.9.0"]\n'
        '[tool.uv.sources]\ntorch = { index = "torch-cu128" }\n'
        f'[[tool.uv.index]]\nname = "torch-cu128"\nurl = "{INDEX}/cu128"\n',
    },
    "a newer torch": {"requirements.txt": "torch==2.9.0\ntorchaudio==2.8.0\ntorchvision==0.23.0\n"},
    "an edit that brings another finding": {
        "Dockerfile": "FROM python:3.9\n"
        "RUN pip install torch==2.8.0 torchaudio==2.9.0 torchvision==0.24.0\n"
    },
    "hashes": {"requirements.txt": f"{PINS}torchvision==0.23.0 \\\n  --hash=sha256:00\n"},
    "a compiled file": {
        "requirements.txt": f"# This file was autogenerated by uv\n{PINS}torchvision==0.23.0\n"
    },
    "a lock file": {
        "pyproject.toml": "[project]\ndependencies = "
        '["torch==2.9.0", "torchaudio==2.9.0", "torchvision==0.23.0"]\n',
        "uv.lock": "",
    },
    "a conda file": {
        "environment.yml": "channels: [pytorch]\n"
        "dependencies: [pytorch==2.5.1, torchaudio==2.5.1, torchvision==0.19.0]\n"
    },
    "a conda command": {
        "Dockerfile": f"{FROM}RUN conda install -c pytorch pytorch==2.5.1 torchaudio==2.5.1 "
        "torchvision==0.19.0\n"
    },
    "the pip list of a conda file": {
        "Dockerfile": f"{FROM}COPY . .\nRUN conda env create\n",
        "environment.yml": f"name: cu128\ndependencies:\n- pip: [-i {INDEX}/cu128, torch==2.9.0]\n",
    },
    "a pixi feature": {
        "Dockerfile": f"{FROM}COPY . .\nRUN pixi install -e cu128\n",
        "pixi.toml": 'workspace.platforms = ["linux-64"]\nenvironments.cu128 = ["gpu"]\n'
        f'[feature.gpu.pypi-dependencies]\ntorch = {{ index = "{INDEX}/cu128" }}\n',
    },
    "an index that torch would leave without its companion": {
        "Dockerfile": f"{FROM}COPY . .\nRUN uv sync\n",
        "pyproject.toml": '[project]\ndependencies = ["torch==2.9.0", "torchaudio==2.9.0"]\n'
        '[tool.uv.sources]\ntorch = { index = "gpu" }\n'
        f'[[tool.uv.index]]\nname = "gpu"\nurl = "{INDEX}/cu128"\nexplicit = true\n',
    },
    "an index that uv chooses for an extra that is named for its CUDA": {
        "Dockerfile": f"{FROM}COPY . .\nRUN uv sync --extra cu128\n",
        "pyproject.toml": '[project.optional-dependencies]\ncu128 = ["torch==2.9.0"]\n'
        '[tool.uv.sources]\ntorch = { index = "gpu", extra = "cu128" }\n'
        f'[[tool.uv.index]]\nname = "gpu"\nurl = "{INDEX}/cu128"\nexplicit = true\n',
    },
    "two followers": {
        "testyard.toml": COUPLING,
        "Dockerfile": "ARG BASE=25.10\n",
        "a.env": "SERVER=25.08\n",
        "b.env": "SERVER=25.08\n",
    },
}


@pytest.mark.parametrize("name", [*DRIFTED, *UNCLEAR])
def test_only_a_lone_outlier_is_aligned(project, found, name):
    files = (DRIFTED | UNCLEAR)[name]
    before = found({path: re.sub(MARK, r"\1", text) for path, text in files.items()})
    assert before
    project("check", "--fix", "--only", "stack")
    for path, text in files.items():
        assert (project.root / path).read_bytes().decode() == re.sub(MARK, r"\2", text)
    left = found()
    assert left == before if name in UNCLEAR else not [one for one in left if "error" in one]
