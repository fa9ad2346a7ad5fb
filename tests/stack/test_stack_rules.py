import pytest

INDEX = "https://wheels.example.org/whl"
CUDA_13 = "FROM nvidia/cuda:13.0.1-devel-ubuntu24.04\n"

UPGRADE = {
    "docker/Dockerfile.multi": """
        ARG BASE_IMAGE=registry.example.org/nvidia/pytorch
        ARG BASE_TAG=25.10-py3
        FROM ${BASE_IMAGE}:${BASE_TAG} AS base
        FROM base AS devel
        ARG TORCH_FROM="nowhere"
        COPY docker/common/torch.sh docker/common/tensorrt.sh ./
        RUN bash ./tensorrt.sh && bash ./torch.sh $TORCH_FROM && rm torch.sh
        COPY requirements.txt constraints.txt /tmp/
        RUN pip3 install -r /tmp/requirements.txt
        """,
    "docker/common/tensorrt.sh": 'TRT_VER="10.13.3.9"\n',
    "docker/common/torch.sh": f"""
        WANTED="2.9.0"
        from_index() {{
            # pip3 install torch --index-url {INDEX}/cu118
            pip3 install torch==${{WANTED}} torchvision==0.24.0 \\
                --index-url {INDEX}/cu128
        }}
        case "$1" in
          "nowhere") ;;
          "index") from_index ;;
          *) exit 1 ;;
        esac
        """,
    "requirements.txt": f"""
        --extra-index-url {INDEX}/cu130
        -c constraints.txt
        torch>=2.9.0a0,<=2.9.0
        triton==3.5.0; platform_machine == "x86_64"
        nvidia-nccl-cu13
        """,
    "constraints.txt": "protobuf>=4\n",
}


def edit(project, name, old, new):
    path = project.root / name
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_script_that_kept_the_old_index_is_an_error_at_its_line_until_fixed(project, found):
    assert found(UPGRADE) == ["error cuda-mismatch docker/common/torch.sh:5"]
    assert "cu128" in found.messages and "13.0 (docker/Dockerfile.multi:2)" in found.messages
    edit(project, "docker/common/torch.sh", "cu128", "cu130")
    assert found(notes=True) == []


def test_stack_shows_each_pin_with_its_line(project, tree):
    tree(UPGRADE)
    plain, mode = project("stack", "--json").json["builds"]
    pins = {one["name"]: f"{one['version']} {one['path']}:{one['line']}" for one in mode["pins"]}
    assert (plain["target"], mode["built_by"]) == ("devel", ["TORCH_FROM=index"])
    assert pins["cuda"] == "13.0 docker/Dockerfile.multi:2"
    assert pins["torch"] == "2.9.0 docker/common/torch.sh:1"
    assert pins["triton"] == "3.5.0 requirements.txt:4"
    assert pins["tensorrt"] == "10.13.3.9 docker/common/tensorrt.sh:1"
    assert "2.9.0a0" in project("stack").stdout


def test_an_index_passed_to_a_script_is_reported_where_it_is_passed(found):
    script = f"""
        TAG=${{1:-cu128}}
        pip3 install torch --index-url {INDEX}/${{TAG}}
        if [[ "$TAG" == *"cu13"* ]]; then pip3 install lib-cu13; else pip3 install lib-cu12; fi
        """
    body = "FROM nvidia/cuda:{}-devel\nCOPY in/py.sh /in/py.sh\nRUN bash /in/py.sh {}\n"
    files = {
        "docker/in/py.sh": script,
        "docker/Dockerfile.a": body.format("12.9.0", "cu126"),
        "docker/Dockerfile.b": body.format("13.0.0", "cu126"),
        "docker/Dockerfile.c": body.format("13.0.0", "nightly/cu130"),
        "docker/Dockerfile.d": body.format("12.8.0", ""),
    }
    assert found(files) == [
        "warning cuda-mismatch docker/Dockerfile.a:3",
        "error cuda-mismatch docker/Dockerfile.b:3",
        "error cuda-mismatch docker/in/py.sh:3",
    ]


@pytest.mark.parametrize(
    "lines",
    [
        "RUN pip install nvidia-nccl-cu12",
        "RUN pip install cupy-cuda12x",
        "RUN python3 -m pip install torch==2.9.0+cu128",
        "RUN uv pip install torch --torch-backend=cu128",
        f'RUN ["pip", "install", "-i", "{INDEX}/cu128", "torch"]',
        f"RUN PIP_EXTRA_INDEX_URL={INDEX}/cu128 sudo -E pip install torch",
        f"RUN pip config set global.index-url {INDEX}/cu128 && pip install torch",
        'RUN if [ "$(uname -m)" = x86_64 ]; then pip install a-cu12; fi',
        "RUN PY=$(which python3) && $PY -m pip install a-cu12",
        "RUN conda run --no-capture-output -n tests pip install a-cu12",
        "RUN pip install torch -i https://mirror.example.org/torch-wheels/cu128",
        "COPY <<EOF /c.txt\ntorch==2.9.0+cu128\nEOF\nRUN pip install -c /c.txt torch",
        "RUN <<EOF\nset -e\npip install a-cu12\nEOF",
        'RUN <<"EOF" bash -ex\npip install a-cu12\nEOF',
        "COPY <<EOF /r.txt\na-cu12\nEOF\nRUN pip install -r /r.txt",
    ],
)
def test_each_way_to_ask_for_another_cuda_is_an_error(found, lines):
    line = next(n for n, one in enumerate(lines.split("\n"), 2) if "12" in one)
    assert found({"Dockerfile": CUDA_13 + lines}) == [f"error cuda-mismatch Dockerfile:{line}"]


@pytest.mark.parametrize(
    "lines",
    [
        "RUN pip uninstall -y a-cu12 && echo pip install a-cu12",
        "RUN if nvcc --version | grep -q 12; then pip install a-cu12; fi",
        "RUN if [ -f /old ]; then pip install a-cu12; else pip install a-cu13; fi",
        'ARG OLD=false\nRUN if [ "$OLD" = true ]; then pip install a-cu12; fi',
        'RUN case "$CUDA_VERSION" in 12*) pip install a-cu12;; esac',
        f"ARG KIND=new\nRUN case $KIND in old) pip install -i {INDEX}/cu118 torch;;"
        f" new) pip install -i {INDEX}/cu130 torch;; esac",
        "RUN pip install \"a-cu12; sys_platform == 'win32'\"",
        "COPY <<EOF /c.txt\ntorch==2.9.0+cu128\nEOF\nRUN pip install -c /c.txt numpy",
        "RUN apt-get install -y cuda-toolkit-12-8 && pip install a-cu12",
        "RUN pip install a-cu13\nFROM nvidia/cuda:12.8.1-base\nRUN pip install a-cu12",
        "ARG TAG\nFROM example.org/private:$TAG\nRUN pip install a-cu12",
    ],
)
def test_what_may_be_right_is_not_flagged(found, lines):
    assert found({"Dockerfile": CUDA_13 + lines}) == []


@pytest.mark.parametrize(
    ("pins", "expected"),
    [
        ("torch==2.9.0\ntorchvision==0.24.0\ntorchaudio==2.9.0\ntriton==3.5.0", None),
        ("torch==2.13.0\ntorchaudio==2.11.0", None),
        ("torch>=2.15\ntorchvision==0.29.1", None),
        ("torch<=2.4.0,>=2.0.0\ntorchvision<=0.19.0,>=0.15.0", None),
        ("torch>=2.5\ntorchvision==0.22.0", None),
        ("torch==2.9.0\ntorchvision==0.20.0", "error torch-companion r/requirements.txt:2"),
        ("torch==2.9.0+cu130\ntriton==3.4.0", "error torch-companion r/requirements.txt:2"),
        ("torch>=2.9\ntorchvision==0.20.0", "error torch-companion r/requirements.txt:2"),
        ("torch<=2.4.0,>=2.0\ntorchvision<=0.18.1", "warning torch-companion r/requirements.txt:2"),
        ("torch==2.9.0\ntorchvision", "note unpinned-companion r/requirements.txt:2"),
        ("torch==2.99.0\ntorchvision==0.20.0", "note unknown-version r/requirements.txt:1"),
        ("torch==2.9.0\ntorchvision==0.99.0", "note unknown-version r/requirements.txt:2"),
        (f"-i {INDEX}/cu128\ntorch==2.12.0", "warning cuda-build r/requirements.txt:2"),
        ("torch\n-r ../gone.txt", "error missing-include r/requirements.txt:2"),
    ],
)
def test_a_requirements_file_is_held_against_the_table(found, pins, expected):
    assert found({"r/requirements.txt": pins}, notes=True) == ([expected] if expected else [])


def test_a_later_command_can_break_a_pair_but_another_environment_cannot(found):
    first = "FROM python:3.12\nRUN pip install torch==2.9.0\n"
    files = {
        "a/Dockerfile": first + "RUN pip install torchvision==0.23.0 triton==3.4.0\n",
        "b/Dockerfile": first + "RUN /opt/other/bin/pip install torchvision==0.23.0\n",
    }
    assert sorted(found(files)) == [
        "error torch-companion a/Dockerfile:3",
        "warning torch-companion a/Dockerfile:3",
    ]


@pytest.mark.parametrize(
    ("then", "is_broken"),
    [
        ("pip install torch==2.9.0", True),
        ("pip install torch==2.9.0 torchvision==0.24.0", False),
        ("pip install torch==2.9.0 && pip install torchvision==0.24.0", False),
        ("pip uninstall -y torchvision && pip install torch==2.9.0", False),
        ("$OTHER_PYTHON -m pip install torch==2.9.0", False),
    ],
)
def test_a_new_torch_can_leave_its_companion_behind(found, then, is_broken):
    first = "FROM python:3.12\nRUN pip install torch==2.8.0 torchvision==0.23.0\n"
    expected = ["error torch-companion Dockerfile:2"] * is_broken
    assert found({"Dockerfile": f"{first}RUN {then}"}) == expected


@pytest.mark.parametrize(
    ("lines", "is_run"),
    [
        ("COPY get.sh /usr/bin/get\nRUN get", True),
        ("COPY get.sh /opt/bin/\nENV PATH=/opt/bin:$PATH\nRUN get.sh", True),
        ("COPY get.sh /root/\nRUN bash ~/get.sh", True),
        ("COPY get.sh /root/\nRUN bash $HOME/get.sh", True),
        ("COPY get.sh /root/\nUSER app\nRUN bash ~/get.sh", False),
        ("COPY get.sh /opt/bin/\nRUN get.sh", False),
    ],
)
def test_a_script_is_found_on_the_path_and_at_home(found, lines, is_run):
    files = {"Dockerfile": CUDA_13 + lines, "get.sh": "#!/bin/sh\npip install a-cu12"}
    assert found(files) == ["error cuda-mismatch get.sh:2"] * is_run


def test_an_upgrade_that_forgot_one_cpu_warns(found):
    step = 'RUN if [ "$(uname -m)" = x86_64 ]; then pip install a-cu12; else pip install a-cu13; fi'
    assert found({"Dockerfile": CUDA_13 + step}) == ["warning cuda-mismatch Dockerfile:2"]


def test_the_exact_pins_of_poetry_count(found):
    table = '[tool.poetry.dependencies]\npython = "^3.10"\ntorch = { version = "2.9.0" }\n'
    assert found({"pyproject.toml": table + 'torchvision = "0.24.0"'}) == []
    assert found({"pyproject.toml": table + 'torchvision = "0.20.0"'}) == [
        "error torch-companion pyproject.toml:4"
    ]


def test_torch_without_an_index_implies_a_cuda(found):
    files = {"Dockerfile": CUDA_13 + "RUN pip install torch==2.9.0"}
    assert found(files) == ["warning cuda-mismatch Dockerfile:2"]


def test_a_floor_that_shuts_out_the_torch_of_the_image_warns(found):
    files = {
        "Dockerfile": "FROM example.org/nvidia/pytorch:25.10-py3\nRUN pip install 'torch>=2.9.0'"
    }
    assert found(files) == ["warning torch-replaced Dockerfile:2"]


def test_the_extras_of_a_project_are_stacks_of_their_own(found):
    pyproject = f"""
        [project]
        name = "a"
        [project.optional-dependencies]
        old = ["torch==2.7.0", "torchvision==0.22.0"]
        new = ["torch==2.9.0", "torchvision==0.24.0"]
        [tool.uv.sources]
        torch = [{{ index = "old", extra = "old" }}, {{ index = "new", extra = "new" }}]
        torchvision = [{{ index = "old", extra = "old" }}, {{ index = "new", extra = "new" }}]
        [[tool.uv.index]]
        name = "old"
        url = "{INDEX}/cu126"
        explicit = true
        [[tool.uv.index]]
        name = "new"
        url = "{INDEX}/cu130"
        explicit = true
        """
    image = CUDA_13 + "COPY . /src\nWORKDIR /src\nRUN uv sync --extra "
    assert found({"pyproject.toml": pyproject, "Dockerfile": image + "new"}) == []
    assert found({"Dockerfile": image + "old"}) == ["error cuda-mismatch pyproject.toml:11"]


def test_an_include_must_be_in_the_image(project, found):
    fixed = UPGRADE | {"docker/common/torch.sh": ""}
    assert found(fixed) == []
    assert found({".dockerignore": "*.txt\n!req*"}) == ["error missing-include requirements.txt:2"]
    edit(project, "docker/Dockerfile.multi", " constraints.txt", "")
    assert found({".dockerignore": ""}) == ["error missing-include requirements.txt:2"]
    assert "/tmp/constraints.txt" in found.messages


@pytest.mark.parametrize(
    "lines",
    [
        "COPY a/requirements.txt b/limits.txt /r/\nRUN pip install -r /r/requirements.txt",
        "COPY a /r\nRUN echo x > /r/limits.txt && pip install -r /r/requirements.txt",
        "RUN --mount=source=a,target=/r --mount=source=b/limits.txt,target=/r/limits.txt "
        "pip install -r /r/requirements.txt",
        "COPY a b /r/\nRUN git clone https://example.org/x.git && cd x && "
        "pip install -r needs.txt -r /r/requirements.txt",
    ],
)
def test_an_include_may_arrive_in_other_ways(found, lines):
    files = {
        "a/requirements.txt": "-c limits.txt",
        "b/limits.txt": "",
        "Dockerfile": CUDA_13 + lines,
    }
    assert found(files) == []


@pytest.mark.parametrize(
    ("others", "severity"),
    [
        ({}, "error"),
        ({"README.md": "Write limits.txt first."}, "warning"),
        ({"Makefile": "limits.txt:\n\tpip freeze > $@"}, None),
        ({".gitignore": "limits.txt"}, None),
    ],
)
def test_copying_an_include_does_not_make_it_exist(found, others, severity):
    steps = "COPY requirements.txt limits.txt /tmp/\nRUN pip install -r /tmp/requirements.txt"
    files = {"Dockerfile": CUDA_13 + steps, "requirements.txt": "-c limits.txt"}
    expected = [f"{severity} missing-include requirements.txt:1"] if severity else []
    assert found(files | others) == expected


def test_with_no_config_a_subfolder_sees_the_whole_repository(project, tree, found, monkeypatch):
    tree(UPGRADE)
    project.commit()
    monkeypatch.chdir(project.root / "docker")
    assert found() == ["error cuda-mismatch docker/common/torch.sh:5"]
    assert project("stack", "--json").json["builds"][0]["dockerfile"] == "docker/Dockerfile.multi"


def test_a_rich_base_image_may_bring_the_file(found):
    line = "\nRUN pip install -c /etc/pip/constraint.txt a"
    assert found({"Dockerfile": "FROM example.org/nvidia/pytorch:25.10-py3" + line}) == []
    assert found({"Dockerfile": "FROM python:3.12" + line}) == [
        "error missing-include Dockerfile:2"
    ]


def test_a_script_is_followed_through_the_one_that_dispatches_to_it(project, found):
    dispatcher = """
        HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
        torch=0
        while [[ $# -gt 0 ]]; do
            case $1 in --torch) torch=1; shift 1;; *) exit 1;; esac
        done
        if [ $torch -eq 1 ]; then bash $HERE/torch.sh $TORCH_FROM; fi
        """
    image = f"""{CUDA_13}ARG TORCH_FROM
        RUN --mount=type=bind,source=docker/common,target=/common bash /common/all.sh --torch
        """
    files = UPGRADE | {"docker/common/all.sh": dispatcher, "docker/Dockerfile.multi": image}
    assert found(files) == ["error cuda-mismatch docker/common/torch.sh:5"]


def test_a_wheel_that_find_happens_to_list_first_warns(found):
    script = """
        W=$(find build -name "a-*.whl" 2>/dev/null | head -1)
        W=$(find build -name "a-*.whl" | sort -V | head -1)
        L=$(find build -name "*.log" | head -1)
        # find . -name '*.whl' | head -1
        """
    assert found({"ci/install.sh": script}) == ["warning arbitrary-wheel ci/install.sh:1"]


def test_staging_images_are_told_by_patterns(project, found):
    files = {
        "ci/tags.properties": "# OLD=example.org/a-staging:1\nIMAGE=example.org/a-staging:2\n",
        "ci/Test.groovy": 'def image = "example.org/a:pr-7"\n',
    }
    assert found(files) == ["warning staging-image ci/tags.properties:2"]
    project.config('[stack]\nstaging = ["*:pr-*"]')
    assert found() == ["warning staging-image ci/Test.groovy:1"]


def test_a_project_extends_the_facts(project, found):
    image = (
        f"FROM example.org/own:1\nRUN pip install torch==3.0.0 torchvision==0.24.0 -i {INDEX}/cu130"
    )
    assert found({"Dockerfile": image}) == []
    project.config("""
        [[stack.torch]]
        version = "3.0.0"
        torchvision = ["1.0.0"]
        python_min = "3.12"
        [[stack.image]]
        name = "example.org/own:*"
        cuda = "14.0"
        python = "3.11"
        """)
    assert found() == [
        "error torch-python Dockerfile:1",
        "error cuda-mismatch Dockerfile:2",
        "error torch-companion Dockerfile:2",
    ]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("[stack]\nstagin = []", "testyard.toml:2: unknown key 'stagin'"),
        ('\n\n[[stack.torch]]\nversion = "new"', "testyard.toml:2: version: 'new' is no version"),
        ("[[stack.cuda]]\nversion = '14.0'", "needs min_driver"),
        (
            "[[stack.coupling]]\nleader = {file='a', text='b'}\n"
            "followers = [{file='a', text='{}'}]",
            "marks no value",
        ),
    ],
)
def test_a_wrong_table_is_wrong_use(project, config, words):
    project.config(config)
    answer = project("check")
    assert answer.status == 2 and words in answer.stderr


def test_silence_needs_the_rule_and_a_reason(project, found):
    def with_comment(comment):
        return found({"Dockerfile": f"{CUDA_13}# {comment}\nRUN pip install \\\n  a-cu12\n"})

    error = "error cuda-mismatch Dockerfile:4"
    assert with_comment("testyard: ignore[cuda-mismatch] it brings its own runtime") == []
    assert with_comment("testyard: ignore[coupling] another rule") == [error]
    assert with_comment("testyard: ignore[cuda-mismatch]") == [
        "warning bad-silence Dockerfile:2",
        error,
    ]
    project.config('[stack]\nexclude = ["Dockerfile"]')
    assert found() == []


def test_what_cannot_be_read_is_a_note_and_nothing_is_run(project, found):
    files = {
        "Dockerfile": f"{CUDA_13}RUN touch ran $(touch ran) && pip install a-cu12\nRUN if ((\n",
        "Dockerfile.open": "FROM a\nRUN <<EOF\n",
        ".github/workflows/a.yml": "jobs: [\n",
        ".gitlab-ci.yml": "a0: &a0 [x]\n"
        + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
        "a/pyproject.toml": "project = 1",
        "b/pyproject.toml": "[",
        "Makefile": "A = $(A) $(shell touch ran)\nall:\n\tpip install $(A)\n",
        "loop.sh": "f() { f; f; f; f; }; f; pip install a",
    }
    project.write("requirements.txt", "").write_bytes(b"\0\xff")
    findings = found(files, notes=True)
    assert [one for one in findings if "note unreadable" not in one] == [
        "error cuda-mismatch Dockerfile:2"
    ]
    noted = {one.split()[2].partition(":")[0] for one in findings}
    assert noted == {*files, "requirements.txt"} - {"Makefile"}
    assert not list(project.root.rglob("ran"))
