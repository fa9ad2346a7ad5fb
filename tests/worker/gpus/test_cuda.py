"""What CUDA itself says, where `nvidia-smi` sees nothing wrong."""

import os
import shutil

import pytest
from harness import missing
from services.machine import A100, CRASH, DGX_STATION, ECC, H200, HANG, HELD, HERE, divided
from services.podman import BASE
from services.slurm import POOLS

from testyard.worker.folder import zipapp
from testyard.worker.node import cuda

POOL = '[pool.local]\ngpu = "H100"\n'
# As a real suite does, its GPU test skips itself without CUDA. It notes the GPUs that it gets.
SUITE = """
    import ctypes, uuid
    def test_cpu(): note("ran")
    def test_gpu():
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        if driver.cuInit(0):
            pytest.skip("no CUDA")
        driver.cuDeviceGetCount(ctypes.byref(count))
        for device in range(count.value):
            driver.cuDeviceGetUuid_v2(name := ctypes.create_string_buffer(16), device)
            note("used", uuid.UUID(bytes=name.raw))
        note("variable", os.environ.get("CUDA_VISIBLE_DEVICES"))
"""


@pytest.fixture(autouse=True)
def suite(project):
    project.tests(SUITE)


def used(project, cards):
    """The GPUs that CUDA gave the tests, as `nvidia-smi` numbers them."""
    return [[card["uuid"][4:] for card in cards].index(one) for one in project.notes("used")]


def assert_refused(project, told):
    run = project.run()
    assert (run.status, project.notes("ran"), told in run.remarks) == (3, [], True), run
    return run


@pytest.mark.parametrize(
    ("config", "error", "told"),
    [
        (POOL, 802, "error 802 (system not yet initialized) (On a machine with NVSwitches"),
        ("", 803, "For tests that need no GPU, set gpus = 0"),
        (POOL + '[tests]\nsetup = "false"', 802, "error 802"),
        (POOL, CRASH, "was killed by SIGABRT"),
    ],
)
def test_cuda_that_does_not_start_is_no_pass(project, machine, config, error, told):
    machine.has({})
    machine.cuda_fails(error)
    project.config(config)
    assert_refused(project, told)


def test_a_missing_library_and_a_gpu_that_refuses_a_context(project, machine):
    machine.has({"context error": 46})
    assert_refused(project, "GPU 0 (H100 80GB HBM3): cuDevicePrimaryCtxRetain failed with error 46")
    project.config(POOL)
    machine.library.write_text("")
    assert_refused(project, "the driver's library does not load")


def test_a_driver_that_hangs_is_given_up(machine, monkeypatch, tmp_path):
    (worker := tmp_path / "worker.zip").write_bytes(zipapp())
    machine.cuda_fails(HANG)
    monkeypatch.setattr(cuda, "PATIENCE", 1)
    with pytest.raises(cuda.CudaError, match="did not answer within 1s"):
        cuda.Cuda(worker, "absent-python").devices(os.environ)


def test_cuda_is_not_asked_where_no_real_gpu_is_used(project, machine):
    machine.has({})
    machine.cuda_fails(802)
    project.config(
        POOL.replace("local", "fake")
        + """simulated = true
        [[stage]]
        name = "simulated"
        pool = "fake"
        [[stage]]
        name = "none"
        gpus = 0
        [[stage]]
        name = "hidden"
        env = { CUDA_VISIBLE_DEVICES = "" }
        """
    )
    assert (project.run().status, len(project.notes("ran"))) == (0, 3)


def test_cuda_is_asked_in_the_environment_that_setup_leaves(project, machine, monkeypatch):
    machine.has({})
    project.write("stubs/libcuda.so.1", "")
    project.config(POOL + '[tests]\nsetup = "export LD_LIBRARY_PATH=$PWD/stubs"')
    assert_refused(project, "after setup, CUDA cannot be used")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(project.root / "stubs"))
    project.config(POOL + '[tests]\nsetup = "export LD_LIBRARY_PATH=$GPU_STATE"')
    assert project.run().outcomes["test_gpu"] == "passed"


def test_on_slurm_the_tests_move_to_a_node_where_cuda_starts(project, slurm, machine):
    cards = machine.has(A100, {}, {}, {})
    machine.cuda_fails(802, "h100-1")
    pools = POOLS.replace("true", "false").replace('"H100"', '"A100-80GB"')
    project.config(pools + '[[stage]]\nname = "s"\npool = "h100"\ngpus = 1')
    run = project.run()
    assert (run.status, "h100-1: CUDA cannot be used" in run.remarks) == (0, True), run
    assert (used(project, cards), project.notes("variable")) == ([0], ["0"])


def test_a_container_that_sees_every_gpu_uses_its_own(project, podman, machine, monkeypatch):
    """As a privileged one does. The wrapper stands in for CDI, which brings in the driver."""
    cards = machine.has({}, {}, {})
    shutil.copy(HERE / "nvidia_smi.py", machine.folder)
    smi = 'exec /usr/bin/python3 -IS "$GPU_STATE/nvidia_smi.py" "$@"'
    (machine.folder / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
    (machine.folder / "podman").write_text(f"""#!/bin/bash
        driver=(-v "$GPU_STATE:$GPU_STATE" -e GPU_STATE -e "PATH=$GPU_STATE:/usr/bin")
        for word; do
            [[ $word = --device=nvidia.com/* ]] && words+=("${{driver[@]}}") || words+=("$word")
        done
        exec {shutil.which("podman")} "${{words[@]}}"
    """)
    (machine.folder / "podman").chmod(0o755)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    stage = f'mounts = ["{project.trace}"]\n[tests]\nimage = "{BASE}"'
    project.config(f'{POOL}container_args = ["--env=TRACE"]\n{stage}')
    assert_refused(project, "the driver's library does not load")
    project.config(f'{POOL}container_args = ["--env=TRACE", "--env=LD_LIBRARY_PATH"]\n{stage}')
    assert (project.run().status, used(project, cards)) == (0, [2])
    assert project.notes("variable") == ["2"]


@pytest.mark.parametrize(
    ("card", "pool", "told"),
    [
        (divided("3g.40gb", "2g.20gb", "1g.10gb", "1g.10gb"), POOL, "is the MIG instance 3g.40gb"),
        (divided(*["1g.10gb"] * 4), "", "give the pool their gpu_memory"),
        (divided(*["1c.7g.80gb"] * 4), POOL, "finds 1 GPUs where nvidia-smi shows 4"),
    ],
)
def test_four_slices_of_one_card_are_not_four_gpus(project, machine, card, pool, told):
    machine.has(card)
    project.config(pool + "[tests]\ngpus = 4")
    assert_refused(project, told)


def test_a_pool_of_slices_gives_one_to_each_bound_rank(project, slurm, machine):
    (card,) = machine.has(divided("1g.10gb", "1g.10gb") | {"driver_version": "550.54.15"})
    config = POOLS.replace("true", "false") + 'gpu_memory = "10GiB"\n[[stage]]\nname = "s"\n'
    # Slurm names instances by UUID, which its placeholder GPUs here do not have.
    names = ",".join(card["instances"])
    config += f'pool = "h100"\ngpus = 2\nenv = {{ CUDA_VISIBLE_DEVICES = "{names}" }}\n'
    project.config(config + 'launcher = "srun"\nbind = true')
    assert project.run().status == 0
    assert {f"MIG-{one}" for one in project.notes("used")} == set(card["instances"])


@pytest.mark.parametrize(
    "config", ["", "[tests]\ngpus = 4", '[pool.local]\ngpu = "A100-80GB"\n[tests]\ngpus = 4']
)
def test_the_display_card_of_a_dgx_station_is_passed_over(project, machine, config):
    cards = machine.has(*DGX_STATION)
    project.config(config)
    assert (project.run().status, used(project, cards)) == (0, [0, 1, 2, 4])
    assert project.notes("variable") == ["0,1,2,4"], "vLLM reads it as integers"


def test_a_shard_inside_another_ci_passes_over_the_display_card_too(project, machine):
    cards = machine.has(*DGX_STATION)
    project.config('[pool.local]\ngpu = "A100-80GB"\n[[stage]]\nname = "s"\ngpus = 4')
    project("plan", "--output", "plan.json")
    assert project("run-shard", "plan.json", "s-1", "--output", "out").status == 0
    assert used(project, cards) == [0, 1, 2, 4]


@pytest.mark.parametrize(("pool", "card"), [(POOL, 2), ("", 1)])
def test_a_lease_takes_the_pools_model(project, machine, pool, card):
    cards = machine.has(A100, H200, {})
    project.config(pool + "[tests]\ngpus = 1")
    assert (project.run().status, used(project, cards)) == (0, [card])


@pytest.mark.parametrize("setup", ["true", "export CUDA_DEVICE_ORDER=FASTEST_FIRST"])
def test_the_users_own_numbers_lead_to_the_gpu_that_was_checked(
    project, machine, monkeypatch, setup
):
    cards = machine.has(A100, {})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    project.config(POOL + f'[tests]\nsetup = "{setup}"')
    assert (project.run().status, used(project, cards)) == (0, [1])
    assert project.notes("variable") == ["1" if setup == "true" else cards[1]["uuid"]]


@pytest.mark.parametrize("number", [1, 2])
def test_uuids_take_over_where_cuda_counts_otherwise(project, machine, monkeypatch, number):
    cards = machine.has({"unknown to CUDA": True}, {}, {"context error": 46 * (number == 1)})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", str(number))
    project.config(POOL)
    assert (project.run().status, used(project, cards)) == (0, [number])


def test_setup_cannot_take_other_gpus_than_the_shards(project, machine):
    machine.has({}, {})
    project.config(POOL + '[tests]\nsetup = "export CUDA_VISIBLE_DEVICES=1"')
    run = project.run()
    assert (run.status, project.notes("ran"), "GPUs are 0" in run.remarks) == (1, [], True)
    project.config('[tests]\nsetup = "export CUDA_VISIBLE_DEVICES=1"')
    assert (project.run().status, project.notes("variable")) == (0, ["1"])


def test_an_old_driver_does_not_pass_one_card_for_another(project, machine):
    machine.has(A100 | {"compute_cap": None})
    project.config(POOL)
    assert_refused(project, "its compute capability is 8.0, and the pool's is 9.0")


def test_another_model_is_named_and_lends_no_pass(project, machine):
    machine.has(H200)
    project.config(POOL)
    project.commit()
    run = project.run()
    assert (run.status, "GPU 0 (H200) of" in run.remarks) == (0, True)
    machine.has({})
    assert set(project.run("--reuse-test").outcomes.values()) == {"passed"}


def test_a_card_that_another_program_holds_exclusively_is_passed_over(project, machine):
    cards = machine.has(HELD, {})
    project.config(POOL)
    run = project.run()
    assert (run.status, used(project, cards), run.remarks) == (0, [1], "")


def test_without_gpus_the_cards_that_cannot_be_used_are_hidden_and_named(project, machine):
    full, unknown = {"context error": 2}, {"unknown to CUDA": True}
    cards = machine.has({ECC: "2"}, HELD, full, {}, unknown)
    run = project.run()
    assert (run.status, used(project, cards)) == (0, [2, 3])
    assert [n for n in range(5) if f"do not get GPU {n}" in run.remarks] == [0, 1, 4]


def test_the_only_card_is_hidden_too_if_it_is_faulty(project, machine, monkeypatch):
    machine.has(divided())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2")
    project.tests("def test_a(): assert os.environ['CUDA_VISIBLE_DEVICES'] == ''")
    run = project.run()
    assert (run.status, "it has no instance" in run.remarks) == (0, True)
    assert "CUDA_VISIBLE_DEVICES=0,2 names 1 of" in run.remarks


def test_a_command_is_checked_only_if_it_names_gpus(project, machine):
    machine.has({})
    machine.cuda_fails(802)
    stage = '[[stage]]\nname = "{}"\ncommand = "true"\n'
    named = stage.format("names") + 'env = { CUDA_VISIBLE_DEVICES = "0" }'
    project.config(stage.format("sees") + named)
    run = project.run()
    assert (run.status, run.outcomes) == (3, {"sees": "passed", "names": "not_run"})


@pytest.mark.parametrize(
    ("keys", "devices", "status"),
    [
        ("gpus = 2", "0", 1),
        ("gpus = 2", "1", 1),
        ('gpus = 1\nwrapper = ["env", "CUDA_VISIBLE_DEVICES="]', None, 1),
        ('gpus = 1\nwrapper = ["env", "-u", "CUDA_DEVICE_ORDER"]', None, 1),
        ('gpus = 2\nlauncher = "mpirun"\nbind = true', "1", 1),
        ('gpus = 2\nlauncher = "mpirun"', "{2 - int(os.environ['LOCAL_RANK'])}", 0),
        ("gpus = 2", "2,1", 0),
        ("", "", 0),
    ],
)
def test_pytest_keeps_the_shards_gpus(project, machine, keys, devices, status):
    if "mpirun" in keys and not shutil.which("mpirun"):
        missing("mpirun")
    machine.has(A100, {}, {})
    project.config(f"{POOL if keys else ''}[tests]\n{keys}")
    if devices is not None:
        project.write(
            "conftest.py", f'import os\nos.environ["CUDA_VISIBLE_DEVICES"] = f"{devices}"'
        )
    project.tests("def test_a(monkeypatch): monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')")
    run = project.run()
    assert (run.status, "the shard's GPUs are 1" in run.remarks) == (status, bool(status)), run
    assert ("passed" in run.outcomes.values()) != bool(status)
