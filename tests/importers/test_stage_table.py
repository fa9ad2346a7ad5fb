"""`import tensorrt-llm --stages`, and what both importers share."""

import tomllib

import pytest

HEADER = "stage,platform,test_list,shard_index,shard_count,gpu_count,node_count\n"
TABLE = (
    f"{HEADER}"
    "A10-PyTorch-1,a10,l0_all,1,2,1,1\n"
    "A10-PyTorch-2,a10,l0_all,2,2,1,1\n"
    "GB200-8_GPUs-2_Nodes-PyTorch-1,auto:gb200,l0_all,1,1,8,2\n"
)


def import_table(project, text, *flags):
    (project.root / "stages.csv").write_bytes(text.encode())
    return project("import", "tensorrt-llm", "--stages", "stages.csv", *flags)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("\ufeff" + TABLE, id="bom"),
        pytest.param(TABLE.replace("\n", "\r\n"), id="crlf"),
        pytest.param(TABLE.replace(",", ";"), id="semicolons"),
        pytest.param(TABLE.replace(",", "\t"), id="tabs"),
        pytest.param(TABLE.replace(",", " , "), id="padding"),
        pytest.param(TABLE.replace("\n", "\n\n,,,,,,\n"), id="blank rows"),
        pytest.param(TABLE.replace("\n", ",remark\n"), id="another column"),
        pytest.param("Our stages, in May\n\n" + TABLE, id="title"),
        pytest.param(TABLE.replace("gpu_count", "GPU Count"), id="header in words"),
        pytest.param(TABLE.replace(",8,", ",8.0,"), id="decimal"),
        pytest.param(TABLE + "# A30-CPP-1,a30,l0_all,1,1,1,1\n", id="comment"),
    ],
)
def test_a_spreadsheets_habits_change_nothing(project, text):
    clean = import_table(project, TABLE, "--print")
    assert clean.status == 0
    assert import_table(project, text, "--print").stdout == clean.stdout


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("", "1: there is no header"),
        (HEADER, "1: no stage follows the header"),
        (TABLE.replace(",gpu_count", ""), "1: the header lacks gpu_count"),
        (TABLE.replace("node_count", "node_count,stage"), "1: the header has stage twice"),
        (TABLE.replace(",8,", ",eight,"), "4: gpu_count cannot be 'eight'"),
        (TABLE.replace(",8,2", ",8"), "4: the header has 7 columns, and this row 6"),
        (TABLE.replace(",8,2", ",8,3"), "4: GB200-8_GPUs-2_Nodes-PyTorch-1 cannot spread 8 GPUs"),
        (TABLE.replace(",8,2", ",4,2"), "4: the name GB200-8_GPUs-2_Nodes-PyTorch-1 says 8 GPUs"),
        (TABLE.replace("PyTorch-2", "PyTorch-1"), "3: A10-PyTorch-1 is defined at line 2 too"),
        (TABLE.replace(",2,1,1", ",3,1,1"), "2: the shards of A10-PyTorch are not a whole set"),
        (TABLE.replace(",2,2,", ",3,2,"), "3: A10-PyTorch-2 cannot be shard 3 of 2"),
        (TABLE.replace("A10-PyTorch-2", "A10-*"), "3: 'A10-*' cannot name a stage"),
        (TABLE.replace("l0_all", ""), "2: no stage has a test list"),
    ],
    ids=lambda text: "" if "\n" in text else text,
)
def test_a_fault_is_told_with_its_line_and_a_fix(project, text, error):
    answer = import_table(project, text)
    assert answer.status == 2
    message, fix = answer.stderr.splitlines()
    assert message.startswith(f"error: stages.csv:{error}")
    assert fix
    assert not (project.root / "testyard.toml").exists()


def test_values_stay_text_whatever_they_hold(project):
    odd = 'x"\n[pool.extra]\n\\ \x7f \U0001f600'
    cell = '"{}"'.format(odd.replace('"', '""'))
    answer = import_table(project, f"{HEADER}A10-CPP-1,{cell},{cell},1,1,1,1\n", "--print")
    config = tomllib.loads(answer.stdout)
    assert list(config["pool"]) == ["A10"]
    assert config["stage"][0]["list"] == odd


def test_an_existing_config_is_replaced_only_by_force(project):
    project.config("# mine\n")
    refused = import_table(project, TABLE)
    assert refused.status == 2
    assert "--force" in refused.stderr
    printed = import_table(project, TABLE, "--print")
    assert (project.root / "testyard.toml").read_text() == "# mine\n"
    assert import_table(project, TABLE, "--force").status == 0
    assert (project.root / "testyard.toml").read_text() == printed.stdout


def test_json_holds_the_config_and_the_notes(project):
    answer = import_table(project, TABLE, "--json").json
    assert answer["format"] == 1
    assert answer["path"] == str(project.root / "testyard.toml")
    assert answer["config"] == (project.root / "testyard.toml").read_text()
    assert answer["stages"] == ["A10-PyTorch", "GB200-8_GPUs-2_Nodes-PyTorch"]
    assert answer["pools"] == ["A10", "GB200"]
    assert any("nothing is waived" in note for note in answer["notes"])


def test_the_config_goes_to_the_top_of_the_repository(project, monkeypatch):
    project.write("ci/pyproject.toml", "")
    project.write("ci/stages.csv", TABLE)
    project.commit()
    monkeypatch.chdir("ci")
    assert project("import", "tensorrt-llm", "--stages", "stages.csv").status == 0
    assert (project.root / "testyard.toml").exists()
