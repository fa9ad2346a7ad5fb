"""What the server keeps out, and what it keeps in."""

import json
import os
import pwd
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from harness import missing, wait_for
from services.hosted import BOT
from services.yard import CONFIG, SECRET, Pull, Yard, files

from testyard.core.model.errors import UsageError
from testyard.features import features_of, read_config
from testyard.fit.models import ModelFinder
from testyard.forge.webhooks import BODY_LIMIT
from testyard.worker.masking import Mask

on_github = pytest.mark.parametrize("host", ["github"], indirect=True)

SEARCH = """
env > "$TRACE/found"
git config --list >> "$TRACE/found" || true
find "$TESTYARD_ATTEMPT" -type f -exec cat {} + >> "$TRACE/found"
echo "the hub's token is $HUB_TOKEN"
false
"""


@on_github
def test_bad_webhooks_and_a_job_that_looks_for_the_token(yard, host, project):
    hosted = host(files(SEARCH, 'secrets = ["HUB_TOKEN"]\n'), private=True)
    yard.env |= {"HUB_TOKEN": "hub-3f9a71c2", "UNLISTED": "not-for-jobs"}
    yard.configure(hosted, keys='secrets = ["HUB_TOKEN"]').start()

    def push(name):
        return json.dumps({"ref": "refs/heads/x", "after": "1" * 40, "repository": name}).encode()

    ours = push(hosted.summary() | {"full_name": hosted.name.upper()})
    assert yard.deliver("push", ours) == 202
    assert yard.deliver("push", ours, secret="wrong") == 401
    assert yard.http.post("/webhook", content=ours).status_code == 401
    assert yard.deliver("push", push(hosted.summary() | {"full_name": "acme/other"})) == 401
    assert yard.deliver("push", b"{") == 400
    assert yard.deliver("push", b" " * (BODY_LIMIT + 1)) == 413
    unmeasured = (b" " * (1 << 20) for _ in range(26))
    assert yard.http.post("/webhook", content=unmeasured).status_code == 413

    pull = Pull(hosted, {"a.py": "1"})
    assert "the hub's token is ***" in pull.ask("/bot run", "Run 1 failed")
    found = (project.trace / "found").read_text(errors="replace")
    assert "HUB_TOKEN=hub-3f9a71c2" in found and '"shard": "unit-1"' in found
    for kept in (hosted.token, "extraheader", SECRET, "not-for-jobs"):
        assert kept.lower() not in found.lower()
    stored = b"".join(file.read_bytes() for file in yard.state.rglob("*") if file.is_file())
    assert b"hub-3f9a71c2" not in stored and hosted.token.encode() not in stored

    # The tree chooses neither a pool, nor a secret, nor what the server itself runs.
    pull.push({"testyard.toml": CONFIG + 'secrets = ["TOKEN_0"]'})
    pull.ask("/bot run", "gives no secret TOKEN_0")
    pull.push({"testyard.toml": CONFIG + 'pool = "mine"\n[pool.mine]'})
    pull.ask("/bot run", "there is no pool 'mine'")
    outside_a_job = f'[ -n "$TESTYARD_ATTEMPT" ] || echo ran > "{project.trace}/planted"'
    planted = project.write("planted", f'#!/bin/sh\n{outside_a_job}\nexec {sys.executable} "$@"\n')
    planted.chmod(0o755)
    pull.push({"testyard.toml": CONFIG + f'python = "{planted}"', "unit.sh": "true"})
    pull.ask("/bot run", "Run 2 passed")
    assert not project.notes("planted")


@on_github
def test_jobs_run_under_another_account(host, project):
    python = shutil.which(f"python3.{sys.version_info.minor}", path="/usr/local/bin:/usr/bin")
    if os.getuid() or not (python and shutil.which("setpriv")):
        missing("root, with setpriv and a system Python of this version,")
    own = [path for path in sys.path if path.endswith(("site-packages", "src"))]
    nobody = pwd.getpwnam("nobody")
    run_as = ["setpriv", f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"]
    with tempfile.TemporaryDirectory() as name:  # pytest's folders are closed to other accounts
        folder, yard = Path(name), Yard(Path(name))
        folder.chmod(0o755)
        (folder / "work").mkdir()
        os.chown(folder / "work", 0, nobody.pw_gid)
        (folder / "work").chmod(0o2750)
        unit = f"""
            test $(id -un) = nobody
            test ! -r {yard.state}/testyard.db
            if rm -f "$TESTYARD_ATTEMPT/job.json"; then false; fi
        """
        hosted = host(files(unit))
        # The tests' own interpreter may lie in root's home.
        yard.python, yard.env["PYTHONPATH"] = python, os.pathsep.join(own)
        jobs = f"run_as = {json.dumps(run_as)}\npython = '{python}'"
        prune = '[prune]\nkeep = 0\nevery = "0.5s"'
        yard.configure(hosted, top=prune, jobs=jobs, pools='[pool.local]\nworkdir = "work"')
        yard.state.mkdir()
        assert f"jobs can read {yard.state}" in yard.refusal()
        yard.state.chmod(0o700)
        try:
            yard.start()
            comment = Pull(hosted, {"a.py": "1"}).ask("/bot run", " after ")
            assert "Run 1 passed" in comment, comment
            wait_for(lambda: "pruned the files of 1 run" in yard.log.read_text())
            assert not list(folder.glob("work/runs/*"))
        finally:
            yard.kill()


@on_github
def test_the_start_says_what_is_missing(yard, host, github, project, monkeypatch):
    hosted = host(files())

    def refusal():
        for name, value in yard.env.items():
            monkeypatch.setenv(name, value)
        answer = project("serve", "--config", yard.config)
        assert answer.status == 2
        return answer.stderr

    yard.configure(hosted, pools="[pool.local]")
    assert "server.toml:7: the jobs of local would share" in refusal()
    yard.configure(hosted, keys='secrets = ["TOKEN_0"]')
    assert "TOKEN_0 would reach jobs" in refusal()
    yard.configure(hosted, keys='secrets = ["HUB_TOKEN"]')
    assert "not set: HUB_TOKEN" in refusal()
    yard.configure(hosted, keys='pol = "1s"')
    assert "Did you mean 'poll'?" in refusal()
    yard.configure(hosted, top='database = "mysql://user:hunter2@host/db"')
    assert "not one of PostgreSQL" in (said := refusal()) and "hunter2" not in said
    hosted.token = github.new_token(BOT, {"contents": "read", "pull_requests": "write"})
    yard.configure(hosted)
    assert "cannot set statuses" in refusal()


@pytest.mark.parametrize(
    "config",
    [
        "[tests]\nwaivers = '{outside}/private.txt'",
        "[tests]\nwaivers = 'link/private.txt'",
        "[tests]\nwaivers = '.git/config'",
        "[tests]\nlists = ['../*.txt']\n[[stage]]\nname = 'a'\nlist = 'private'",
        "[tests]\nlists = ['*/*.txt']\n[[stage]]\nname = 'a'\nlist = 'private'",
        "[[stage]]\nname = 'a'\nscripts = ['link/*.txt']",
        "[tests]\ndurations = 'link/private.txt'",
    ],
)
def test_the_server_reads_nothing_outside_the_tree(project, config):
    outside = project.root.parent
    (outside / "private.txt").write_text("private words\n")
    (project.root / "link").symlink_to(outside)
    project.config(config.format(outside=outside))
    with pytest.raises(UsageError, match="leads outside the repository"):
        confined = read_config(project.root, server_pools={})
        for read in (confined.entries, confined.waivers, confined.durations):
            read(confined.stages[0])


def test_the_server_sizes_no_model_outside_the_tree_and_its_own_folders(project):
    outside = project.root.parent / "models"
    (outside / "big").mkdir(parents=True)
    (outside / "big" / "config.json").write_text("{}")
    (project.root / "linked").mkdir()
    (project.root / "linked" / "config.json").symlink_to(outside / "big" / "config.json")
    models = ModelFinder([project.root], {}, tree=project.root)
    assert [models.find(name) for name in ("linked", "../models/big", str(outside))] == [None] * 3
    models = ModelFinder([project.root], {"TESTYARD_MODELS": str(outside)}, tree=project.root)
    assert models.find("big") == outside / "big"
    project.config("[[requirement]]\ntests = 'a.py'\nserving_config = 'linked/config.json'")
    requirements = features_of(read_config(project.root, server_pools={})).requirements
    with pytest.raises(UsageError, match="leads outside the repository"):
        requirements.demand(requirements.all[0])


def test_a_secret_is_masked_wherever_the_output_is_cut():
    text = b"a s3cret-s3cond, s3cre and line two\n"
    for size in range(1, len(text)):
        mask = Mask(["s3cret-s3cond", "line one\nline two"])
        chunks = [text[at : at + size] for at in range(0, len(text), size)]
        assert b"".join(map(mask.feed, [*chunks, b""])) == b"a ***, s3cre and ***\n"


def test_a_secret_is_masked_in_a_failure_of_pytest(project, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "hub-3f9a71c2")
    project.config('[tests]\nsecrets = ["HUB_TOKEN"]')
    project.tests("def test_a(): raise OSError('refused: ' + os.environ['HUB_TOKEN'])")
    assert "refused: ***" in project.run().tests["test_a.py::test_a"]["reason"]
    stored = (file for file in (project.root / ".testyard").rglob("*") if file.is_file())
    assert not any(b"hub-3f9a71c2" in file.read_bytes() for file in stored)


@pytest.mark.parametrize(
    ("trigger", "said"),
    [
        ('branch = "main"', "does not say when"),
        ('on = "label"', "needs label"),
        ('on = "push"\ncron = "* * * * *"', "cron has no effect"),
        ('on = "schedule"\ncron = "daily"', "cron: "),
    ],
)
def test_a_wrong_trigger_is_reported_with_its_line(project, trigger, said):
    project.config(f"[[trigger]]\n{trigger}")
    answer = project("plan")
    assert answer.status == 2 and said in answer.stderr and "testyard.toml:" in answer.stderr
