import shutil
import sys

import pytest
from services.machine import ECC, GB10

BROKEN = "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."


def test_no_driver_and_no_gpu_are_no_fault(project, machine, monkeypatch):
    machine.has()
    for _ in range(2):
        answer = project("gpus")
        assert (answer.status, answer.stdout) == (0, "No NVIDIA GPU was found.\n")
        monkeypatch.setenv("PATH", "")


def test_a_broken_driver_is_told_and_does_not_stop_a_run_without_config(project, machine):
    machine.has({}, here=BROKEN)
    answer = project("gpus")
    assert (answer.status, BROKEN in answer.stderr) == (1, True)
    project.tests("def test_a(): pass")
    run = project.run()
    assert (run.status, BROKEN in run.stderr) == (0, True)


def test_unknown_fields_mig_instances_and_faults(project, machine, monkeypatch):
    machine.has(
        {},
        GB10,
        {"mig.mode.current": "Enabled", "instances": {"MIG-aa": "3g.40gb", "MIG-bb": "1c.3g.40gb"}},
        {"ecc.errors.uncorrected.volatile.total": "2"},
    )
    answer = project("gpus", "--json")
    rows = [(g["index"], g["memory_mib"], g["mig"], bool(g["fault"])) for g in answer.json["gpus"]]
    assert rows == [
        (0, 81559, None, False),
        (1, None, None, False),
        (2, None, "3g.40gb", False),
        (2, None, "1c.3g.40gb", False),
        (3, 81559, None, True),
    ]
    assert answer.status == 1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-bb,0,7,1")
    answer = project("gpus", "--json")
    assert [gpu["visible"] for gpu in answer.json["gpus"]] == [True, False, False, True, False]
    assert (answer.status, "memory unknown" in project("gpus").stdout) == (0, True)


def test_an_old_driver_without_the_newer_fields(project, machine):
    machine.has({"compute_cap": None, ECC: "2"})
    (gpu,) = project("gpus", "--json").json["gpus"]
    assert (gpu["memory_mib"], gpu["compute_capability"]) == (81559, None)
    assert "ECC" in gpu["fault"]


def bind(project, variables):
    import os

    show = [shutil.which("printenv"), "CUDA_VISIBLE_DEVICES"]
    return project.finish(project.spawn("bind", "--", *show, env=os.environ | variables))


@pytest.mark.parametrize(
    ("variables", "device"),
    [
        ({"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "OMPI_COMM_WORLD_LOCAL_RANK": "2"}, "6"),
        ({"SLURM_LOCALID": "0", "RANK": "6", "LOCAL_RANK": "1"}, "5"),
        ({"SLURM_PROCID": "6", "SLURM_LOCALID": "3"}, "7"),
        ({"PMI_RANK": "5"}, "5"),
    ],
)
def test_bind_prefers_the_launchers_local_rank(project, variables, device):
    answer = bind(project, {"CUDA_VISIBLE_DEVICES": "4,5,6,7", **variables})
    assert answer.stdout.strip() == device


def test_bind_probes_when_it_must_and_names_what_is_missing(project, machine, monkeypatch):
    machine.has({}, {})
    assert bind(project, {"RANK": "3"}).stdout == "1\n"
    assert "no rank variable" in project("bind", "--", sys.executable).stderr
    monkeypatch.setenv("RANK", "0")
    machine.has()
    assert "sees no GPU" in project("bind", "--", sys.executable).stderr


def test_a_warning_hides_no_gpu_and_a_lost_gpu_is_no_empty_machine(project, machine):
    machine.has({"inforom": "corrupt"})
    assert [gpu["fault"] for gpu in project("gpus", "--json").json["gpus"]] == [None]
    lost = "Unable to determine the device handle for GPU0: 0000:01:00.0: Unknown Error"
    machine.has({}, here=f"{lost}\nNo devices were found")
    answer = project("gpus")
    assert (answer.status, lost in answer.stderr) == (1, True)
