"""The tree says what a pool's machines are, and the server where and how its jobs run."""

import pytest

from testyard.core.config.files import Document
from testyard.core.config.pools import read_server_pools
from testyard.core.model.errors import UsageError
from testyard.features import read_config

STAGE = """
[tests]
lists = ["lists.yml"]
waivers = "waives.txt"
[[stage]]
name = "unit"
pool = "big"
list = "unit"
"""
LISTS = """
unit:
- tests: [test_any.py]
- condition: {wildcards: {gpu: ['*h100*', '*h200*']}}
  tests: [test_hopper.py]
- condition: {terms: {fabric: nvlink}}
  tests: [test_nvlink.py]
"""
FITS = '[[requirement]]\ntests = "test_any.py"\nmemory = "100GiB"'


def on_server(project, tree, server, more=""):
    project.config(f"[pool.big]\n{tree}\n{STAGE}{more}")
    project.write("lists.yml", LISTS)
    project.write("waives.txt", "full:DGX/test_any.py SKIP (slow there)")
    config = Document(f'[pool.big]\nexecutor = "slurm"\n{server}', "/etc/testyard/server.toml")
    pools = {pool.name: pool for pool, _, _ in read_server_pools(config)}
    found = read_config(project.root, server_pools=pools)
    found.check_pools()
    return found


def test_facts_come_from_the_tree_and_nothing_else_does(project):
    tree = """gpu = "L40S"
        gpus_per_node = 4
        aliases = ["Ada"]
        facts = { fabric = "pcie" }
        simulated = true
        executor = "local"
        partition = "theirs"
        account = "theirs"
        gres = ""
        sbatch_args = ["--uid=0"]
        workdir = "/"
        runtime = "docker"
        mounts = ["/"]
        container_args = ["--privileged"]
        max_parallel = 99"""
    found = on_server(project, tree, 'partition = "ci"\nfacts = { os = "linux" }')
    alone = on_server(
        project,
        "",
        """partition = "ci"
        gpu = "L40S"
        gpus_per_node = 4
        aliases = ["Ada"]
        facts = { fabric = "pcie", os = "linux" }""",
    )
    (stage,) = found.stages
    assert found.pool(stage) == alone.pool(stage) and stage.gpus == 1
    assert [entry.id for entry in found.entries(stage)] == ["test_any.py"]


def test_the_servers_word_holds_where_it_changes_nothing_that_runs(project):
    pool = on_server(project, 'gpu = "H100"\ngpus_per_node = 8', 'gpu = "H200"\ngpus_per_node = 4')
    assert (
        pool.pools["big"] == on_server(project, "", 'gpu = "H200"\ngpus_per_node = 4').pools["big"]
    )


def test_naming_the_same_gpu_leaves_the_memory_that_the_tree_gives(project):
    found = on_server(project, 'gpu = "H100"\ngpu_memory = "94GiB"', 'gpu = "h100"', FITS)
    assert found.pools["big"].gpu_memory == 94 << 30


@pytest.mark.parametrize(
    ("key", "tree", "server", "more"),
    [
        ("gpu", '"H100"', '"L40S"', ""),
        ("gpu", '"H100"', '"H200"', FITS),
        ("gpus_per_node", "8", "4", "gpus = 8"),
        ("aliases", '["DGX"]', '["HGX"]', ""),
        ("facts.fabric", '"nvlink"', '"pcie"', ""),
    ],
)
def test_a_disagreement_that_changes_what_runs_names_both_sides(project, key, tree, server, more):
    with pytest.raises(UsageError) as raised:
        on_server(project, f"{key} = {tree}", f"{key} = {server}", more)
    said = str(raised.value)
    assert (
        f"{key} is {tree} at testyard.toml:2, but {server} under [pool.big] in the server" in said
    )
    assert "what unit runs" in said and "/etc" not in said


def test_the_trees_memory_does_not_override_the_servers_gpu(project):
    with pytest.raises(UsageError, match=r"gpu_memory is 143360 MiB at testyard\.toml:2, but"):
        on_server(project, 'gpu_memory = "140GiB"', 'gpu = "L40S"', FITS)
