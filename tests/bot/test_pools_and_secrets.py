"""What the server takes from a tree's pools, and what it says of a stage's secrets."""

import pytest
from services.yard import CONFIG, TRUSTED, Pull, files

on_gitea = pytest.mark.parametrize("host", ["gitea"], indirect=True)

TOKEN = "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"
CLUSTER = """
[pool.big]
executor = "slurm"
gres = "gpu:h100"
gpus_per_node = 2
trusted = true
"""


@on_gitea
def test_a_job_gets_the_gpu_that_only_the_tree_names(slurm, yard, host, project, machine):
    machine.has({}, {}, {}, {})
    pool = 'pool = "big"\n[pool.big]\ngpu = "H100"\ngres = ""\npartition = "none"\n'
    hosted = host(files('scontrol show job $SLURM_JOB_ID > "$TRACE/job"', pool))
    yard.configure(hosted, pools=CLUSTER)
    yard.config.write_text(yard.config.read_text().replace('"TRACE"', '"TRACE", "GPU_STATE"'))
    yard.start()
    pull = Pull(hosted, {"a.py": ""})
    assert "Run 1 passed" in pull.ask("/bot run", " after ")
    assert "gpu:h100:1" in "".join(project.notes("job"))

    pull.push({"testyard.toml": f"{CONFIG}gpus = 4\n{pool}gpus_per_node = 4"})
    said = pull.ask("/bot run", "two descriptions")
    assert "gpus_per_node is 4 at testyard.toml:11, but 2 under" in said
    assert str(yard.config.parent) not in said and pull.gate("error")


@on_gitea
def test_a_base_that_disagrees_with_the_server_still_guards_its_stages(yard, host):
    trigger = '[[trigger]]\non = "pull_request"\n'
    big = '[[stage]]\nname = "big"\ncommand = "false"\npool = "big"\ngpus = 4\n'
    hosted = host(files(config=f"{big}[pool.big]\ngpus_per_node = 4\n{trigger}"))
    yard.configure(hosted, pools=TRUSTED + CLUSTER).start()
    pull = Pull(hosted, {"testyard.toml": CONFIG + trigger})
    assert "drops the stage: big" in pull.reply("changes what is tested")


@on_gitea
def test_a_comment_and_the_pages_hold_no_piece_of_a_secret(yard, host):
    tests = """
import os, pytest
@pytest.mark.parametrize("token", [os.environ["HF_TOKEN"]])
def test_download(token): assert token == "other"
"""
    hosted = host({"testyard.toml": '[tests]\nsecrets = ["HF_TOKEN"]', "test_a.py": tests})
    yard.env |= {"HF_TOKEN": TOKEN, "PROXY": yard.url.replace("//", "//bot:4f9a71c2@")}
    top, keys = f'[dashboard]\nurl = "{yard.url}"', 'secrets = ["HF_TOKEN", "PROXY"]'
    yard.configure(hosted, top=top, keys=keys).start()
    comment = Pull(hosted, {"a.py": ""}).ask("/bot run", "Run 1 failed")
    assert "test_download[<HF_TOKEN>]" in comment and f"{yard.url}/runs/1" in comment
    pages = [yard.http.get(path).text for path in ("/runs/1", "/api/runs/1", "/runs/1/tests")]
    assert all("test_download" in page for page in pages)
    assert not any(end in text for end in ("hf_Q", "BnMq") for text in (comment, *pages))
