"""A stage's secrets are in nothing that a run keeps, and the run works as it would without."""

import shlex
import subprocess
import sys

import pytest

TOKEN = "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"
ROTATED = "hf_aZ9yX8wV7uT6sR5qP4oN3mL2kJ1iH0gFeDcBa42"
OTHER = "pä55-w'rd\\mit/ünd-Weiterem"
CONFIG = '[tests]\nsecrets = ["TOKEN", "OTHER"]\n'
READ = 'T, OTHER = os.environ["TOKEN"], os.environ["OTHER"]\n'
CASES = """
@pytest.mark.parametrize("key", [T[12:24], T[:12], T, OTHER, "<TOKEN>", None])
def test_key(key):
    note("ran", ascii(key))
    assert key != T[12:24] or noted("mended")
"""
OUTCOMES = {
    "test_key[<TOKEN:part:2>]": "failed",
    "test_key[<TOKEN:part>]": "passed",
    "test_key[<TOKEN:2>]": "passed",
    "test_key[<OTHER>]": "passed",
    "test_key[<TOKEN>]": "passed",
    "test_key[None]": "passed",
}
FAILING = "test_a.py::test_key[<TOKEN:part:2>]"


@pytest.fixture(autouse=True)
def secrets(project, monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    monkeypatch.setenv("OTHER", OTHER)
    project.config(CONFIG)


def leaks(folder, *answers):
    """The files and answers that hold eight characters of a secret."""
    spellings = [TOKEN.encode(), OTHER.encode(), OTHER.encode("unicode_escape")]
    pieces = {one[at : at + 8] for one in spellings for at in range(len(one) - 7)}
    texts = {str(file): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    texts |= {repr(answer): repr(answer).encode() for answer in answers}
    return [name for name, text in texts.items() if any(piece in text for piece in pieces)]


def test_nothing_that_is_kept_or_shown_holds_a_piece(project):
    project.tests(
        READ
        + """
@pytest.fixture(scope="module", params=[T, OTHER])
def client(request): return request.param
def test_fixture(client, tmp_path):
    (tmp_path / "key").write_text(client)
    assert not tmp_path
def test_shortened(): assert {"Authorization": "Bearer " + T} == {}
def test_diff(): assert T + OTHER == T[:20] + "x" + OTHER
def test_skip(): pytest.skip(T)
def test_metrics(record_property):
    record_property(f"time of {T[:12]} (ms)", 1)
    record_property(f"time of {T[12:]} (ms)", 2)
def test_slow_output():
    for letter in T:
        os.write(1, letter.encode())
        time.sleep(0.01)
def test_leak(): subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)", T])
@pytest.mark.parametrize("key", [T])
def test_crash(key): os.abort()
for part in (T[:12], T[12:]):
    globals()["Test_" + part] = type("Test_" + part, (), {"test_in": lambda self: None})
"""
    )
    run = project.run("-j2", "--junit", "junit.xml")
    assert run.outcomes == {
        "test_fixture[<TOKEN>]": "failed",
        "test_fixture[<OTHER>]": "failed",
        "test_shortened": "failed",
        "test_diff": "failed",
        "test_skip": "skipped",
        "test_metrics": "passed",
        "test_slow_output": "passed",
        "test_leak": "passed",
        "test_crash[<TOKEN>]": "crashed",
        "Test_<TOKEN:part>::test_in": "passed",
        "Test_<TOKEN:part:2>::test_in": "passed",
    }
    metrics = run.tests["test_a.py::test_metrics"]["metrics"]
    assert {one["name"]: one["value"] for one in metrics} == {
        "time of <TOKEN:part>": 1,
        "time of <TOKEN:part:2>": 2,
    }
    shown = [project(*line.split()) for line in ("show --all", "logs", "costs", "plan --output p")]
    assert "==> test_a.py::test_crash[<TOKEN>]" in shown[1].stdout
    assert (project.root / ".pytest_cache/v/cache/nodeids").exists()
    assert leaks(project.root, run, *shown) == []
    assert "hf_Q" not in repr([run, shown]) and "BnMq" not in repr([run, shown])


def test_ids_stay_apart_and_outlast_a_new_value_and_another_order(project, monkeypatch):
    project.tests(READ + CASES)
    assert project.run("-j2").outcomes == OUTCOMES
    monkeypatch.setenv("TOKEN", ROTATED)
    project.write("conftest.py", "def pytest_collection_modifyitems(items): items.reverse()")
    again = project.run("-j2")
    assert again.outcomes == OUTCOMES and "lost" not in again.remarks
    assert project.run("--", "-k", f"{ROTATED[12:24]} and not hf_").outcomes == {
        "test_key[<TOKEN:part:2>]": "failed"
    }


def test_reproduce_reuse_retries_and_waivers_go_by_the_masked_id(project):
    project.tests(READ + CASES)
    project.commit()
    assert project.run("--retries=1").tests[FAILING]["attempts"] == 2
    (line,) = (one for one in project("show").stdout.splitlines() if "testyard run" in one)
    words = shlex.split(line[line.index("testyard run") :])
    assert project.run(*words[2:]).outcomes == {"test_key[<TOKEN:part:2>]": "failed"}

    (project.trace / "mended").write_text("\n")
    assert project.run().status == 0
    assert set(project.run("--reuse-test").outcomes.values()) == {"reused"}

    project.config(CONFIG + 'waivers = "waives.txt"')
    project.write("waives.txt", f"{FAILING} SKIP (the hub is down)")
    assert project.run().outcomes == OUTCOMES | {"test_key[<TOKEN:part:2>]": "waived"}


def test_ranks_agree_on_the_ids(project, mpi):
    mpi.use("openmpi")
    project.config(CONFIG + 'launcher = "mpirun"\nranks = 2')
    project.tests(READ + CASES)
    assert project.run().outcomes == OUTCOMES
    assert leaks(project.root) == []


@pytest.mark.parametrize("secret", ["test_download", "my-password-1", 'https://u:p@h/{"a":[1]}'])
def test_a_word_that_a_secret_shares_with_the_source_stays_in_ids(project, monkeypatch, secret):
    monkeypatch.setenv("TOKEN", secret)
    project.tests(
        """
        @pytest.mark.parametrize("user", ["me"])
        @pytest.mark.parametrize("how", ["password", "https://hub"])
        def test_download(how, user): print(os.environ["TOKEN"])
        """,
        "test_download.py",
    )
    run = project.run()
    assert run.outcomes == {
        "test_download[password-me]": "passed",
        "test_download[https://hub-me]": "passed",
    }
    assert project("logs").stdout.count("me]\n***\n") == 2


def test_a_listed_id_stays_as_the_list_has_it(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "my-password-1")
    project.config(CONFIG + '[[stage]]\nname = "S"\ntests = ["test_a.py::test_a[password]"]')
    project.tests('@pytest.mark.parametrize("how", ["pass" + "word"])\ndef test_a(how): pass')
    assert project.run().outcomes == {"test_a[password]": "passed"}


def test_a_secret_that_setup_moves_or_writes_into_a_test_is_masked(project):
    write = "echo \"KEY = '$TOKEN'\" > conftest.py"
    project.config(CONFIG + f"setup = '''{write}; export MOVED=$TOKEN; unset TOKEN'''")
    project.tests(
        """
        @pytest.mark.parametrize("key", [os.environ["MOVED"]])
        def test_a(key):
            assert [name for name, value in os.environ.items() if key in value] == []
        """
    )
    run = project.run("--commit", project.commit())
    assert run.outcomes == {"test_a[<TOKEN>]": "failed"}
    assert "REPLACED" not in run.stdout and leaks(project.root, run) == []


def test_a_shard_in_another_ci_leaves_none(project):
    project.tests(READ + CASES)
    (shard,) = project.plan("--output", "plan.json").shards
    run = project("run-shard", "plan.json", shard, "--output", "out", "--json")
    assert run.outcomes == OUTCOMES and leaks(project.root, run) == []


def test_a_stage_masks_the_secret_of_another_that_it_inherits_from_the_shell(project, monkeypatch):
    project.config("""
        [[stage]]
        name = "hub"
        secrets = ["TOKEN", "OTHER"]
        command = "true"
        [[stage]]
        name = "unit"
        args = ["--junitxml={output_dir}/report.xml"]
    """)
    project.tests("""
        def test_a(tmp_path):
            (tmp_path / "env").write_text(os.getenv("TOKEN", "none"))
            subprocess.run(["printenv", "TOKEN"])
            assert not os.getenv("TOKEN", "none")
    """)
    run = project.run("--stage-list", "unit")
    assert "***" in project("logs").stdout and leaks(project.root, run) == []
    monkeypatch.delenv("TOKEN")
    monkeypatch.delenv("OTHER")
    project.run("--stage-list", "unit")
    assert [file.read_text() for file in project.root.rglob("env")] == ["none"]


@pytest.mark.parametrize(
    ("setup", "test"),
    [
        ("export PYTHONPATH=$TRACE/$TOKEN", "pass"),
        ("true", "sys.path.append(os.path.expandvars('$TRACE/$TOKEN')); import cached"),
    ],
)
def test_a_path_that_holds_one_is_not_recorded_and_so_nothing_is_reused(project, setup, test):
    (project.trace / TOKEN / f"built-1+{TOKEN}.dist-info").mkdir(parents=True)
    (project.trace / TOKEN / "cached.py").touch()
    project.config(CONFIG + f'setup = "{setup}"')
    project.tests(f"def test_a(): {test}")
    project.commit()
    first, again = project.run(), project.run("--reuse-test")
    assert again.outcomes == {"test_a": "passed"} and "a path that holds a secret" in again.remarks
    assert leaks(project.root, first, again) == []


def test_a_path_that_shares_a_word_with_one_is_reused(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "my-password-1")
    project.tests("def test_a(): pass", "test_password.py")
    project.commit()
    project.run()
    assert project.run("--reuse-test").outcomes == {"test_a": "reused"}


def test_an_artifact_that_is_named_after_one_is_refused(project):
    stage = '[[stage]]\nname = "S"\ncommand = "touch $TOKEN.whl"\nartifacts = ["*.whl"]'
    project.config(CONFIG + stage)
    run = project.run()
    assert (run.status, "the artifact ***.whl holds a secret" in run.remarks) == (1, True)
    assert leaks(project.root / ".testyard", run) == []


def test_a_parameter_that_holds_one_as_json_leaves_none_of_it_in_the_id(project):
    cases = '@pytest.mark.parametrize("key", [json.dumps(OTHER)])\ndef test_a(key): pass'
    project.tests(f"import json\n{READ}{cases}")
    assert project.run().outcomes == {'test_a["<OTHER>"]': "passed"}


def test_a_secret_that_is_a_number_is_no_metric(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "4830571926648")
    monkeypatch.setenv("OTHER", "1024")
    project.tests("""
        def test_a(record_property):
            record_property("account", int(os.environ["TOKEN"]))
            record_property("batch", 1024)
    """)
    metrics = project.run().tests["test_a.py::test_a"]["metrics"]
    assert [(one["name"], one["value"]) for one in metrics] == [("batch", 1024)]


def test_an_imported_report_is_masked_and_has_the_ids_of_a_run(project, tmp_path):
    project.tests(READ + CASES + "def test_time(record_property): record_property(T, 1)")
    project.commit()
    report = tmp_path / "elsewhere.xml"
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", f"--junitxml={report}"]
    subprocess.run(command, capture_output=True)
    assert TOKEN in report.read_text()
    answers = project("import", "junit", str(report)), project("show", "--json")
    assert answers[1].outcomes == OUTCOMES | {"test_time": "passed"}
    assert leaks(project.root, *answers) == []


def test_a_command_line_that_holds_a_secret_is_refused(project):
    project.tests(READ + CASES)
    for words in (["--", "-k", TOKEN], [f"test_a.py::test_key[{TOKEN}]"]):
        run = project("run", *words)
        assert run.status == 2 and "hold the value of TOKEN" in run.stderr
        assert leaks(project.root, run) == []


def test_the_dashboard_serves_no_artifact_that_may_hold_one(project, serve):
    project.config("""
        [[stage]]
        name = "keyed"
        secrets = ["TOKEN"]
        command = "echo $TOKEN > keyed"
        artifacts = ["keyed"]
        [[stage]]
        name = "packed"
        needs = ["keyed"]
        command = "gzip < keyed > packed"
        artifacts = ["packed"]
        [[stage]]
        name = "plain"
        command = "echo fine > plain"
        artifacts = ["plain"]
    """)
    assert project.run().status == 0
    site = serve()
    for name, status in (("keyed", 404), ("packed", 404), ("plain", 200)):
        assert site.get("/runs/1/artifact", shard=f"{name}-1", file=name).status_code == status
    assert site.text("/runs/1/files").count("may hold a secret") == 2
