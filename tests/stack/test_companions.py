import pytest

INDEX = "https://wheels.example.org/whl"
PYTHON = "FROM python:3.12\n"
WHEEL = "https://wheels.example.org/v1/{}-cp312-cp312-linux_x86_64.whl"
FLASH = WHEEL.format("flash_attn-2.8.3+cu12torch2.7cxx11abiTRUE")
PAGE = "https://data.example.org/whl/torch-{}.html"


@pytest.fixture
def installed(found):
    """The findings of an image that runs these `pip install` commands, from its line 2 on."""

    def check(*commands, base=PYTHON, notes=False):
        lines = (one if one.startswith("RUN") else f"RUN pip install {one}" for one in commands)
        findings = found({"Dockerfile": base + "\n".join(lines)}, notes)
        return ", ".join(one.replace("Dockerfile:", "") for one in findings)

    return check


@pytest.mark.parametrize(
    ("commands", "said"),
    [
        (["torch==2.8.0 torchaudio"], "2.11.0 requires no torch, so it can be taken though"),
        (["torch==2.8.0 'torchaudio>=2.0'"], "Pin torchaudio==2.8.0"),
        (["'torch>=2.4,<2.10' torchaudio"], "Pin torchaudio==2.9.1"),
        (["torch==2.1.2 torchaudio"], "Pin the one for that torch"),
        (["torch==2.9.1 torchcodec"], "Pin torchcodec==0.9.1"),
        ([f"torch==2.8.0 torchaudio -i {INDEX}/cu128"], "Pin torchaudio==2.8.0"),
        ([f"torch==2.8.0 torchaudio -i {INDEX}/cpu"], "Pin torchaudio==2.8.0"),
        ([f"torch==2.6.0 torchaudio --extra-index-url {INDEX}/cu124"], "Pin torchaudio==2.6.0"),
        (["torch==2.8.0", "torchvision"], "which replaces torch 2.8.0 (Dockerfile:2)"),
        (["torch==2.8.0", "xformers"], "Pin xformers==0.0.32.post2"),
        (["torch==2.8.0", "torch torchaudio"], "Pin torchaudio==2.8.0"),
        (["torch==2.8.0", "--no-deps torchvision"], "is not held to its requirements"),
        (["torch==2.8.0 torchaudio==2.8.0", "-U torchaudio"], "Pin torchaudio==2.8.0"),
    ],
)
def test_a_companion_that_floats_away_warns(installed, found, commands, said):
    assert installed(*commands, notes=True).endswith(
        f"warning unpinned-companion {len(commands) + 1}"
    )
    assert said in found.messages and "should choose" not in found.messages


@pytest.mark.parametrize(
    ("pins", "version"),
    [
        ("torch==2.8.0 torchvision", "0.23.0"),
        ("torch==2.8.0 xformers", "0.0.32.post2"),
        ("torch==2.12.0 torchaudio", "2.11.1"),
        (f"torch==2.6.0 torchaudio -i {INDEX}/cu124", "2.6.0"),
    ],
)
def test_a_companion_that_the_resolver_keeps_in_step_is_a_note(installed, found, pins, version):
    assert installed(pins, notes=True) == "note unpinned-companion 2"
    assert found.messages.endswith(f"pip should choose {version}")


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        (["torch==2.8.0 torchcodec==0.8.1"], "error torch-companion 2"),
        (["torch==2.9.1 xformers==0.0.33.post1"], "error torch-companion 2"),
        ([f"torch==2.11.0 -i {INDEX}/cu126", "torchaudio==2.11.0"], "warning companion-index 3"),
        ([f"torch==2.8.0 -i {INDEX}/cu126", "torchaudio==2.8.0"], "warning companion-index 3"),
        ([f"torch==2.9.0 -i {INDEX}/cu130", "torch torchvision"], "warning companion-index 3"),
        ([f"torch==2.9.0 -i {INDEX}/cpu", "torchvision==0.24.0"], "warning companion-index 3"),
        ([f"torch==2.11.0 -i {INDEX}/rocm7.2", "torchvision==0.26.0"], "warning companion-index 3"),
        ([f"torch==2.11.0 -i {INDEX}/cu128", "torchcodec==0.14.0"], "warning companion-index 3"),
        (["torch==2.9.0", f"torchvision==0.24.0 -i {INDEX}/cu130"], "warning companion-index 3"),
        (
            [f"torch==2.9.0 -i {INDEX}/cu130", f"torchvision==0.24.0 -i {INDEX}/cu128"],
            "error companion-index 3",
        ),
        (["torch==2.8.0+cu128 torchaudio==2.8.0+cu126"], "error companion-index 2"),
        ([f"torch==2.7.0 -i {INDEX}/cu118", FLASH], "warning companion-index 3"),
        (
            ["torch==2.7.0", f"torch-scatter -f {PAGE.format('2.7.0+cpu')}"],
            "warning companion-index 3",
        ),
        (["torch==2.10.0", FLASH], "warning companion-wheel 3"),
        (["torch==2.6.0", FLASH], "error companion-wheel 3"),
        (["torch==2.0.1 torch-scatter==2.1.0+pt113cu117"], "error companion-wheel 2"),
        ([FLASH, "'torch<2.7'"], "error companion-wheel 2"),
        (["torch==2.7.0", FLASH, "torch==2.6.0"], "error companion-wheel 3"),
        (["torch==2.6.0", "vllm", FLASH], "warning companion-wheel 4"),
        ([f"torch==2.6.0 'flash-attn @ {FLASH.replace('+', '%2B')}'"], "error companion-wheel 2"),
        (["torch==2.6.0 torch-scatter==2.1.2+pt27cu128"], "error companion-wheel 2"),
        (["torch==2.8.0", WHEEL.format("cu128_torch29/a-1.0")], "error companion-wheel 3"),
        (["torch==2.8.0", f"pyg_lib -f {PAGE.format('2.7.0+cu128')}"], "warning companion-wheel 3"),
        (["torch==2.6.0", f"flashinfer -i {INDEX}/cu124/torch2.5"], "warning companion-wheel 3"),
    ],
)
def test_a_companion_for_another_torch_or_device_is_reported(installed, commands, expected):
    assert installed(*commands) == expected


@pytest.mark.parametrize(
    "commands",
    [
        ["torch torchaudio torchvision torchcodec"],
        ["'torch>=2.4' torchaudio"],
        ["torch==2.8.0 'torchaudio<2.9'"],
        ["torch==2.8.0 torchaudio -i $MIRROR"],
        ["torch==2.99.0 torchaudio"],
        ["torch==2.8.0 torchaudio==2.8.0", "torch torchaudio"],
        ["torch==2.8.0 torchaudio", "torchaudio==2.8.0"],
        ["torch==2.8.0 torchaudio", "RUN pip uninstall -y torchaudio"],
        ["torch==2.8.0", "RUN /opt/other/bin/pip install torchaudio"],
        [f"RUN uv pip install torch==2.6.0 torchaudio --extra-index-url {INDEX}/cu124"],
        [f"torch==2.9.0 torchvision -i {INDEX}/cu130", "torchvision==0.24.0"],
        [f"torch==2.8.0 -i {INDEX}/cu126", "torchvision==0.23.0 torchcodec==0.7.0"],
        [f"torch==2.8.0 -i {INDEX}/cu128", "torchaudio==2.8.0"],
        [f"torch==2.13.0 -i {INDEX}/cu132", "torchaudio==2.11.1"],
        [f"torch==2.9.0 -i {INDEX}/cu130", "torchvision==0.24.0 -i https://own.example.org/pkgs"],
        [f"torch --extra-index-url {INDEX}/cu126", "torchvision"],
        ["torch==2.8.0+cu126 torchaudio==2.8.0"],
        ["torch==2.8.0 torchcodec==0.8.1", "torchcodec==0.7.0"],
        ["torch==2.7.1", FLASH],
        ["torch==2.8.0", FLASH, "torch==2.7.0"],
        ["torch", FLASH],
        ["torch==$TORCH", FLASH],
        ["torch==2.8.0", "RUN if [ -f /a ]; then pip install torch==2.7.0; fi", FLASH],
        ["torch==2.8.0 flash-attn torch-scatter"],
        ["torch==2.10.0 torch-scatter==2.1.2+pt210cu128"],
        ["torch==2.7.0 natten==0.17.5+torch270cu126"],
        ["torch==2.9.0 xformers==0.0.30+5d4b92a5"],
        ["torch==2.11.0 https://example.org/fa3-3.0+cu13torch2.9-cp39-abi3-linux_x86_64.whl"],
        ["torch==2.8.0", WHEEL.format("flash_attn-2.8.3+cu12torch25.06cxx11abiTRUE")],
        ["torch==2.8.0", WHEEL.format("open_clip_torch-2.4.0")],
        ["torch==2.8.0 git+https://example.org/a/b@torch2.1"],
        ["torch==2.8.0", f"pyg_lib -f {PAGE.format('2.7.0')} -f {PAGE.format('2.8.0')}"],
    ],
)
def test_a_companion_that_may_be_right_is_left_alone(installed, commands):
    assert installed(*commands) == ""


def test_a_wheel_is_held_against_the_torch_of_the_base_image(installed):
    base = "FROM pytorch/pytorch:2.8.0-cuda12.8-cudnn9-devel\n"
    assert installed(FLASH, "torchaudio", base=base) == "warning companion-wheel 2"
    assert installed("torch==2.7.0", FLASH, base=base) == ""


def test_the_tag_is_reported_where_it_was_typed(installed):
    wheel = FLASH.replace("2.7", "${BUILT}")
    assert (
        installed("RUN BUILT=2.9\\\n && pip install torch==2.8.0 " + wheel)
        == "error companion-wheel 2"
    )


def test_a_list_is_judged_with_the_index_of_the_command_that_installs_it(found):
    assert found({"requirements.txt": "torch==2.6.0\ntorchaudio\n"}) == [
        "warning unpinned-companion requirements.txt:2"
    ]
    image = f"{PYTHON}COPY . .\nRUN pip install -r requirements.txt -i {INDEX}/cu124"
    assert found({"Dockerfile": image}) == []


def test_each_fault_can_be_silenced(installed):
    comment = "RUN true\n# testyard: ignore[{}] it is meant\nRUN pip install {}"
    first = f"torch==2.8.0 -i {INDEX}/cu126"
    assert installed(first, comment.format("companion-wheel", FLASH)) == ""
    assert installed(first, comment.format("companion-index", "torchaudio==2.8.0")) == ""


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        (["torchcodec==0.8.1"], "warning torch-companion 2"),
        (["'torch>=2.4' torchcodec==0.8.1"], "warning torch-companion 2"),
        (["--no-deps torchvision==0.23.0"], "warning torch-companion 2"),
        (["torchaudio==2.11.0"], "warning torch-companion 2"),
        (["torchcodec"], "warning unpinned-companion 2"),
        (["torch torchcodec"], "warning unpinned-companion 2"),
        (["torch", FLASH.replace("2.7", "2.8")], "warning companion-wheel 3"),
        (["torchcodec==0.5 torchvision torchaudio"], ""),
        (["torchvision==0.23.0 torchcodec==0.7.0"], ""),
        (["torchvision==0.23.0", FLASH.replace("2.7", "2.8")], ""),
        (["-U torch torchcodec"], ""),
        (["RUN PATH=/venv/bin:$PATH pip install torch torchcodec"], ""),
        (["RUN pip uninstall -y torch", "torch torchcodec"], ""),
        (["'torch>=2.9' torchcodec"], ""),
        (["RUN /opt/other/bin/pip install torchcodec"], ""),
    ],
)
def test_a_companion_is_held_against_a_base_images_torch_that_stays(installed, commands, expected):
    base = "FROM pytorch/pytorch:2.7.0-cuda12.8-cudnn9-devel\n"
    assert installed(*commands, base=base) == expected


def test_a_prerelease_in_the_base_image_says_nothing_of_companions(installed):
    assert installed("torchcodec==0.2.0", base="FROM nvcr.io/nvidia/pytorch:25.06-py3\n") == ""


@pytest.mark.parametrize(
    ("pins", "expected"),
    [
        ("torchvision==0.23.0 torchaudio==2.7.0", "error torch-companion 2"),
        ("'torch>=2.4' torchvision==0.23.0 torchcodec==0.8.1", "error torch-companion 2"),
        ("torch torchvision==0.23.0 torchaudio", "warning unpinned-companion 2"),
        ("torch torchaudio==2.8.0 torchcodec", "warning unpinned-companion 2"),
        ("torch torchaudio==2.8.0 torchvision", ""),
        ("torchvision==0.27.0 torchaudio==2.11.0", ""),
        ("torchvision==0.23.0 torchaudio==2.99.0", ""),
        ("torchvision==0.24.0 xformers==0.0.30+5d4b92a5", ""),
    ],
)
def test_companions_are_held_against_each_other_if_torch_is_open(installed, pins, expected):
    assert installed(pins) == expected


def test_uv_sync_does_not_keep_the_torch_of_the_base_image(found):
    image = "FROM pytorch/pytorch:2.7.0-cuda12.8-cudnn9-devel\nCOPY . .\nRUN uv sync"
    project = '[project]\nname = "a"\ndependencies = ["torch", "torchcodec"]'
    assert found({"Dockerfile": image, "pyproject.toml": project}) == []
