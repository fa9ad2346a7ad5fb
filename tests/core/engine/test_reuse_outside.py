"""Reuse sees the variables and the outside files that tests used, and what `setup` left."""

import os
import time
import zlib

import msgspec
import pytest
from msgspec import structs
from services.podman import BASE
from sqlalchemy import select, update

from testyard.core.engine.jobs import Supplier
from testyard.core.engine.reuse.inputs import Unseen
from testyard.core.engine.reuse.outside import OutsideInputs, for_job, rivals, unrecorded
from testyard.core.engine.reuse.variables import Variables
from testyard.core.engine.state import RunState
from testyard.core.store.database import Database
from testyard.core.store.runs import Runs
from testyard.core.store.schema import run_variables, stage_inputs
from testyard.worker import events as ev
from testyard.worker.outside import files


def launched(project, run):
    jobs = project.root.glob(f".testyard/runs/{run}-*/*/job.json")
    return sorted(path.parent.name for path in jobs)


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def notes(run):
    return {one["stage"]: one["message"] for one in run.json["remarks"]}


def test_each_stage_runs_again_for_what_it_used_and_for_nothing_else(
    project, tmp_path, monkeypatch
):
    hub, weights = put(tmp_path / "hub", "good"), put(tmp_path / "models/weights", "good")
    for name, value in {
        "MODELS": weights.parent,
        "BACKEND": "good",
        "CALLS": hub.parent / "c",
    }.items():
        monkeypatch.setenv(name, str(value))
    project.config(f"""
        [[stage]]
        name = "Download"
        tests = ["test_a.py::test_download"]
        setup = '''
            export FETCHED=$(cat {hub}) API_PORT=$$ WORK=$(mktemp -d) OWN=$TESTYARD_ATTEMPT/x
            export SERVER=localhost:$TESTYARD_PORT'''
        [[stage]]
        name = "Model"
        tests = ["test_a.py::test_model"]
        [[stage]]
        name = "Variable"
        tests = ["test_a.py::test_variable"]
    """)
    project.tests("""
        def test_download(): assert os.environ["FETCHED"] == "good"
        def test_model(): assert open(os.environ["MODELS"] + "/weights").read() == "good"
        def test_variable():
            open(os.environ["CALLS"], "a").write("call")
            assert os.environ["BACKEND"] == "good"
    """)
    project.commit()
    assert project.run().status == 0

    for name in ("UNREAD", "COLUMNS", "TERM", "SSH_TTY", "CI"):
        monkeypatch.setenv(name, "91")
    put(tmp_path / "c", "another call")
    run = project.run("--reuse-test")
    assert (set(run.outcomes.values()), launched(project, 2)) == ({"reused"}, ["Download-1.1"]), run

    for path in (hub, weights):
        path.write_text("bad")
    monkeypatch.setenv("BACKEND", "bad")
    run = project.run("--reuse-test", "--disable-fail-fast")
    assert set(run.outcomes.values()) == {"failed"}
    assert notes(run) == {
        "Download": "nothing is reused, since setup exported another FETCHED",
        "Model": f"nothing is reused, since {weights} has changed",
        "Variable": "nothing is reused, since the variable BACKEND has changed",
    }


def test_what_setup_fetches_counts_by_content_and_one_job_shows_it_for_a_stage(project, tmp_path):
    source, data = put(tmp_path / "source", "1"), put(tmp_path / "data", "1")
    project.config(f"""
        [[stage]]
        name = "Build"
        command = 'cat fetch* > built; echo >> $TRACE/builds'
        artifacts = ["built"]
        setup = "cp {source} fetched"
        [[stage]]
        name = "Test"
        needs = ["Build"]
        scripts = ["*.py"]
        shards = 2
        setup = "cp {data} {data}.copy; cp {data} copy; date +%N > unread"
    """)
    project.write("a.py", f"assert open('{data}.copy').read() == open('built').read()")
    project.write("b.py", "assert open('copy').read() == '1'")
    project.commit()

    def run(*flags):
        return project.run("--commit", "HEAD", "--reuse-test", "--disable-fail-fast", *flags)

    assert run().status == 0
    assert set((again := run()).outcomes.values()) == {"reused"}, again
    assert (len(launched(project, 2)), len(project.notes("builds"))) == (2, 1)
    data.write_text("2")
    assert run().outcomes == {"Build": "reused", "a.py": "failed", "b.py": "failed"}
    source.write_text("2")
    assert "setup wrote other files into the tree" in notes(run("--stage-list", "Build"))["Build"]


class Bench:
    """A stored run, for which a test makes up the footprints."""

    def __init__(self, project):
        project.config('[[stage]]\nname = "s"\ncommand = "true"')
        project.write(".gitignore", "*.dat")
        project.write("data/tracked", "")
        project.commit()
        assert project.run().status == 0
        self.home, self.database = project.root / ".testyard", Database(project.root / ".testyard")
        self.run = Runs(self.database).get(1)
        self.stage, self.secrets = self.run.plan.stages[0], {}

    def configure(self, pool=None, **keys):
        config = structs.replace(self.stage.config, **keys)
        pool = structs.replace(self.stage.pool, **pool or {})
        self.stage = structs.replace(self.stage, config=config, pool=pool)

    def inputs(self, variables=None):
        self.state = RunState(self.run, [])
        variables = variables or Variables(self.home, self.run, secrets=self.secrets)
        return OutsideInputs(self.run, Supplier(self.home, self.state, variables))

    def facts(self, seen=None, since=None, inputs=None, **used):
        inputs = inputs or self.inputs()
        footprint = ev.Footprint("s", since or time.time_ns(), **used)
        events = self.state.by_stage["s"][0].events
        events.footprints["s"].append(footprint)
        events.stamped.update({fact: {one} for fact, one in (seen or {}).items()})
        return inputs.of(self.stage, [footprint], {"", "data", "data/tracked"})

    def change(self, facts):
        inputs = self.inputs()
        return "; ".join(filter(None, (inputs.change(self.stage, *one) for one in facts.items())))


@pytest.fixture
def bench(project):
    yield (bench := Bench(project))
    bench.database.close()


def test_which_variables_count(bench, monkeypatch):
    def changes(name, **used):
        facts = bench.facts(**used)
        with monkeypatch.context() as patch:
            patch.setenv(name, "another")
            return bench.change(facts)

    assert changes("NCCL_ALGO") == "the variable NCCL_ALGO has changed"
    assert not changes("NEW") and not changes("CUDA_VISIBLE_DEVICES", has_all_variables=True)
    for used in ({"has_all_variables": True}, {"gap": "why"}, {"variables": ["NEW"]}):
        assert changes("NEW", **used) == "the variable NEW has changed"
    for name in ("SSH_TTY", "GITHUB_RUN_ID", "COLUMNS"):
        assert changes(name, variables=[name]) and not changes(name, has_all_variables=True)
    assert not changes("SLURM_JOB_ID", variables=["SLURM_JOB_ID"])

    of_commit, of_all = bench.facts(variables=["TESTYARD_COMMIT"]), bench.facts(gap="why")
    origin = structs.replace(bench.run.provenance, commit="another")
    bench.run = structs.replace(bench.run, provenance=origin)
    assert bench.change(of_commit) and not bench.change(of_all)

    bench.configure({"container_args": ("--env", "PASSED")}, image="image")
    assert changes("PASSED", gap="why") and not changes("NEW", variables=["NEW"], gap="why")


def test_a_secret_counts_and_nothing_stored_tells_of_it(bench):
    bench.configure(secrets=("TOKEN",))
    bench.secrets["TOKEN"] = "hf_QzAb12Cd34"
    facts = bench.facts(variables=["TOKEN"])
    assert not bench.change(facts) and "QzAb" not in str(facts)
    for used in ({"variables": ["hf_QzAb12Cd34"]}, {"probed": ["/hf_QzAb12Cd34/x"]}):
        with pytest.raises(Unseen, match=r"whose name holds a secret$"):
            bench.facts(**used)
    key = bench.home / "reuse.key"
    assert key.stat().st_mode & 0o077 == 0
    key.rename(bench.home / "away")
    assert bench.facts(variables=["TOKEN"])["variable TOKEN"] != facts["variable TOKEN"]
    (bench.home / "away").replace(key)
    bench.secrets["TOKEN"] = "rotated"
    assert bench.change(facts) == "the variable TOKEN has changed"


def test_a_run_that_is_resumed_from_another_shell(bench, monkeypatch):
    def owner(is_first=False):
        (variables := Variables(bench.home, bench.run)).note_owner(bench.database, is_first)
        return bench.inputs(variables)

    owner(is_first=True)
    with monkeypatch.context() as patch:
        patch.setenv("BACKEND", "other")
        owner()
    assert bench.facts(inputs=owner(), variables=["HOME"])
    with pytest.raises(Unseen, match="resumed with another BACKEND"):
        bench.facts(inputs=owner(), variables=["BACKEND"])
    with bench.database.write() as connection:  # as for a run that an older testyard began
        connection.execute(run_variables.delete())
    with pytest.raises(Unseen, match="resumed with unknown variables"):
        bench.facts(inputs=owner())


def test_which_files_count(bench, project, tmp_path, monkeypatch):
    def changes(name, **used):
        facts = bench.facts(**used)
        assert not bench.change(facts)
        (path := project.root / name).parent.mkdir(exist_ok=True)
        with path.open("a") as file:
            file.write("more")
        return bench.change(facts)

    folder = put(tmp_path / "m/a/config.json", "").parent.parent
    config, weights, log = (f"{folder}/a/{one}" for one in ("config.json", "w.gguf", "calls"))
    assert changes(weights, probed=[weights]) == f"{weights} has changed"
    for used in ({"probed": [weights]}, {"read": [config]}, {"read": [str(folder)]}):
        assert changes(weights, **used)
    assert changes(f"{folder}/new", listed=[str(folder)])
    assert not changes(f"{folder}/new", listed=[str(folder)])
    assert not changes(f"{folder}/newer", probed=[str(folder)])
    assert not changes(log, read=[log], written=[log])
    assert changes("data/x.dat", listed=["data"]) and changes("data/x.dat", read=["data/x.dat"])
    assert not changes("data/tracked", read=["data/tracked", "<wheel>/x", "/proc/uptime"])
    for path in (config, f"{folder}/removed"):
        with pytest.raises(Unseen, match="was written while run 1 used it"):
            bench.facts(read=[path], since=1)

    monkeypatch.setenv("MODELS", str(folder))
    monkeypatch.setenv("CALLS", log)
    assert changes(weights, variables=["MODELS"]) == "what MODELS names has changed"
    assert changes(weights, programs=["sh"]) and not changes(weights)
    assert not changes(config, variables=["MODELS"])
    assert changes(log, variables=["CALLS"])
    since = os.stat(log).st_ctime_ns - 1
    monkeypatch.delenv("MODELS")
    assert not changes(log, variables=["CALLS"], read=[log], programs=["sh"], since=since)

    os.mkfifo(pipe := tmp_path / "pipe")
    assert bench.facts(read=[str(pipe)])[f"read {pipe}"] == "special"
    monkeypatch.setattr(files, "MAX_BELOW", 1)
    with pytest.raises(Unseen, match="which has over 1 files"):
        bench.facts(read=[str(folder)])
    monkeypatch.setenv("MODELS", str(folder))
    put(tmp_path / "m/top.pt", "")
    assert changes(weights, variables=["MODELS"], read=[config])
    with pytest.raises(Unseen, match="MODELS names too many files"):
        bench.facts(variables=["MODELS"])

    bench.configure({"mounts": (f"{folder}:/models",)}, image="image")
    assert changes(weights, read=["/models/a/w.gguf"]) and not changes(weights, read=[weights])


def test_a_job_checks_the_files_that_this_machine_does_not_see_alike(bench, tmp_path):
    bench.configure({"executor": "slurm"})
    shared = put(tmp_path / "shared", "")
    stamp = files.Viewer().view("read", str(shared)).stamp
    seen = {f"read {shared}": ev.Seen(stamp), "read /raid/w": ev.Seen("5 5")}
    facts = bench.facts(seen, read=[str(shared), "/raid/w"])
    assert (list(for_job(facts).values()), facts[f"read {shared}"]) == (["5 5"], stamp)
    other = bench.facts({"read /raid/w": ev.Seen("6 6")}, read=["/raid/w"])
    assert sorted(for_job(facts | other).values()) == ["5 5", "6 6"]
    assert any(map(rivals(facts), other)) and not any(map(rivals(facts), facts))
    with pytest.raises(Unseen, match="/raid/w, which no job has stamped"):
        bench.facts(read=["/raid/w"])

    events = (shard := bench.state.by_stage["s"][0]).events
    events.collections["s"], events.launches["s"] = ev.Collected("s", "", 1, 0, ["t"]), 1
    assert not list(unrecorded(shard))
    events.launches["s"] = 2
    assert list(unrecorded(shard)) == ["t"]


def test_a_record_without_these_facts_lends_no_pass(bench, project):
    with bench.database.write() as connection:
        record = msgspec.json.decode(
            zlib.decompress(connection.scalar(select(stage_inputs.c.record)))
        )
        del record["outside"]
        packed = zlib.compress(msgspec.json.encode(record))
        connection.execute(update(stage_inputs).values(record=packed))
    run = project.run("--reuse-test")
    assert (run.outcomes, "older testyard" in run.remarks) == ({"s": "passed"}, True)


def test_what_setup_writes_into_a_container_is_checked_there(project, podman, tmp_path):
    weights = put(tmp_path / "hub/weights", "1")
    project.config(f"""
        [pool.local]
        mounts = ["{weights.parent}:/hub"]
        [tests]
        image = "{BASE}"
        setup = "cp /hub/weights /fetched"
    """)
    project.tests("def test_a(): assert open('/fetched').read() == '1'")
    project.commit()
    assert project.run().status == 0
    weights.write_text("2")
    run = project.run("--reuse-test")
    assert (run.status, "since /fetched has changed" in run.remarks) == (1, True)
