"""Waivers that the bot proposes, and their removal."""

import contextlib
import sys
from datetime import date
from unittest.mock import MagicMock

import pytest
from msgspec import structs
from services.hosted import BOT, git
from services.yard import Pull, patiently

from testyard.bot.incidents.model import Failure, Incident
from testyard.bot.repairs.waive import is_over, waivable
from testyard.bot.store.last_seen import Tally
from testyard.bot.triage import mentions_outage
from testyard.bot.waivers import editing
from testyard.bot.waivers.listing import planner_of, waivers_at, waivers_of
from testyard.bot.waivers.tallies import Round, Standing, counted, round_of, set_back
from testyard.bot.waivers.trials import next_trial
from testyard.core.engine.start import Starter
from testyard.core.model.errors import UsageError
from testyard.core.model.history import History, inner_key
from testyard.core.model.request import Request, Selection
from testyard.core.model.results import LogSpan, Outcome, Report, Result, Verdict, outside_cause
from testyard.core.workspace.project import Project
from testyard.features import read_config
from testyard.slowdowns.model import Answer, Cause

KEYS = 'bisect_budget = "2h"\nrepairs = ["revert", "waive", "unwaive"]\n'
CONFIG = """
[[stage]]
name = "quick"
command = "true"
[[stage]]
name = "nightly"
tier = "post_merge"
[[trigger]]
on = "push"
branch = "main"
run = "--post-merge"
"""
TESTS = """
import os, pathlib
def note(name):
    with open(path := pathlib.Path(os.environ["TRACE"], name), "a") as file:
        print(os.environ["TESTYARD_RUN"], file=file)
    return len(path.read_text().split())
def test_race():
    assert note("race") % 3 != 2 or os.path.exists("lock")
def test_hub():
    note("hub")
    if pathlib.Path(os.environ["TRACE"], "outage").exists():
        raise OSError("We couldn't connect to 'https://huggingface.co' to load this model")
"""
REASON, UNTIL = "flaky, https://ci.example.org/incidents/7", date(2099, 1, 31)
SKIP = f"SKIP ({REASON}, until 2099-01-31)"
HUB = "OSError: We couldn't connect to 'https://huggingface.co'"


@pytest.mark.timeout(600)
def test_a_flaky_test_is_waived_until_it_is_mended_and_an_outage_is_not(yard, host, project):
    hosted = host({"testyard.toml": CONFIG, "test_a.py": TESTS})
    hosted.let_bot_push()
    yard.configure(hosted, keys=KEYS).start()

    def tested(commit):
        def endings():
            return {one.state for one in hosted.statuses(commit, "testyard/branch")} - {"pending"}

        return patiently(endings, 200).pop()

    def own():
        return [one for one in hosted.all_pulls() if one.author == BOT]

    def runs_after(action, number):
        """Waits until the flaky test has run so often."""
        before = len(project.notes("race"))
        action()
        patiently(lambda: len(project.notes("race")) >= before + number, 200)

    (project.trace / "outage").touch()
    assert tested(hosted.push("main", {"notes": "1"})) == "failure"
    (project.trace / "outage").unlink()
    assert tested(hosted.push("main", {"notes": "2"})) == "failure"
    [waiver] = patiently(own, 200)
    assert waiver.title == "Waive test_a.py::test_race" and "failed 2 of 4 times" in waiver.body
    # It passes by luck, which closes the incident. Then it fails again, which opens another.
    if hosted.kind == "github":
        endings = [tested(hosted.push("main", {"notes": one})) for one in "345"]
        assert endings == ["success", "success", "failure"]
        patiently(lambda: "incident 3: flaky" in yard.log.read_text(), 200)
    assert "incident 1: environment" in yard.log.read_text() and "`/bot run`" in waiver.body
    assert hosted.gate(waiver.head) != "success"
    hosted.comment(waiver.number, "/bot run")
    patiently(lambda: hosted.gate(waiver.head) == "success", 200)
    assert [one.state for one in own()] == ["open"]

    runs_after(lambda: patiently(lambda: hosted.merge(waiver.number)), 3)
    merged = hosted.fetch("main")
    assert tested(merged) == "success"
    line = git(hosted.work, "show", f"{merged}:waivers.txt")
    assert line.startswith(f"full:nightly/test_a.py::test_race SKIP (flaky, {hosted.url}/")
    full_runs, before = len(project.notes("hub")), len(project.notes("race"))
    assert len(own()) == 1 and before == (14 if hosted.kind == "github" else 8)

    runs_after(lambda: hosted.push("main", {"lock": ""}), 8)
    yard.kill()
    yard.start()
    _, removal = patiently(lambda: own()[1:] and own(), 280)
    assert removal.title == "Remove the waiver of test_a.py::test_race"
    assert "`nightly`: 20 from run" in removal.body and "after 1 failure" in removal.body
    patiently(lambda: hosted.gate(removal.head) == "success", 200)
    assert "passes again" in yard.http.get("/waivers").text
    (listed,) = yard.http.get("/api/waivers").json()["waivers"]
    assert (listed["state"], listed["stages"][0]["name"]) == ("passes_again", "nightly")
    assert "not tested" not in yard.http.get("/commits").raise_for_status().text
    assert not git(hosted.work, "show", f"{hosted.fetch(removal.branch)}:waivers.txt")
    # Beside the trials, only the fix and the removal have been run.
    assert len(project.notes("race")) == before + 21 and len(project.notes("hub")) == full_runs + 2
    assert "incident" not in yard.log.read_text().partition("(#1): merged")[2]

    if hosted.kind == "github":
        hosted.push("main", {"lock": None, "test_a.py": TESTS.replace("% 3 != 2", "< 0")})
        patiently(lambda: [one.state for one in own()] == ["merged", "closed"], 200)


@pytest.mark.parametrize("host", ["github"], indirect=True)
def test_what_a_culprit_broke_is_waived_if_reverts_are_off(yard, host):
    tests = "import os\ndef test_a(): assert not os.path.exists('bug')\ndef test_b(): pass\n"
    hosted = host({"testyard.toml": CONFIG, "test_a.py": tests})
    hosted.let_bot_push()
    yard.configure(hosted, keys=KEYS.replace('"revert", ', "")).start()
    good = hosted.push("main", {"notes": ""})
    patiently(lambda: "success" in [one.state for one in hosted.statuses(good, "testyard/branch")])
    blamed = Pull(hosted, {"bug": ""})
    blamed.ask("/bot run", "passed")
    blamed.gate("success")
    assert hosted.merge(blamed.number)
    patiently(lambda: len(hosted.all_pulls()) == 2, 200)
    waiver = hosted.all_pulls()[1]
    assert blamed.reply(f"I opened #{waiver.number}, which waives")
    line = git(hosted.work, "show", f"{hosted.fetch(waiver.branch)}:waivers.txt")
    assert f"test_a.py::test_a SKIP (broken by {hosted.fetch('main')[:10]}, " in line
    hosted.push("main", {"bug": None})
    patiently(lambda: hosted.all_pulls()[1].state == "closed", 200)


class Tree:
    def __init__(self, root, config, files=()):
        self.root = root
        for name, text in {"testyard.toml": config, "a.py": "", **dict(files)}.items():
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_bytes(text.encode())
        self.starter = Starter(
            home=Project(root),
            repository="",
            python=sys.executable,
            read_config=read_config,
            open_database=None,
            has_history=lambda: False,
        )

    def read(self, name):
        return (self.root / name).read_bytes().decode()

    def waive(self, test, *stages):
        wanted = [editing.Wanted(stage, test, REASON, UNTIL) for stage in stages]
        editing.add(self.starter, wanted, self.root)

    def waivers(self):
        return waivers_of(self.starter, read_config(self.root))


def stages(*names, keys=""):
    return "".join(f'[[stage]]\nname = "{name}"\n{keys}\n' for name in names)


SHARED = '[tests]\nwaivers = "w.txt"\n'


@pytest.mark.parametrize(
    "case",
    ["a b", "it's", '"', "# x", "*", "]", "[[", "x] SKIP (y", "x] # y", "é中", "a::b", "x] b.py"],
)
def test_any_id_is_waived_exactly_and_every_other_byte_stays(tmp_path, case):
    before = "\ufeff# keep\r\n\r\nb.py SKIP (old)  # why\r\n"
    tree, test = Tree(tmp_path, SHARED + stages("u"), {"w.txt": before[:-2]}), f"a.py::t[{case}]"
    tree.waive(test, "u")
    tree.waive(test, "u")
    assert tree.read("w.txt").startswith(before) and tree.read("w.txt").count("\n") == 4
    _, added = tree.waivers()
    assert (added.line.paths, added.line.args, added.line.until) == ((test,), (), UNTIL)
    editing.remove(tree.starter, [added], tmp_path)
    assert tree.read("w.txt") == before


@pytest.mark.parametrize("case", ["x]\nb.py SKIP", "x\rb.py", "x\u2028y", "\u200b", "\udc80"])
def test_an_id_that_no_line_can_hold_is_refused(tmp_path, case):
    tree = Tree(tmp_path, SHARED + stages("u"), {"w.txt": ""})
    with pytest.raises(UsageError, match="no line"):
        tree.waive(f"a.py::t[{case}]", "u")
    assert tree.read("w.txt") == ""


@pytest.mark.parametrize(
    ("config", "failing", "scopes"),
    [
        (stages("H100-x", "L40S-x"), ["L40S-x"], ["full:L40S-x/"]),
        (stages("H100-x", "L40S-x"), ["L40S-x", "H100-x"], [""]),
        (stages("a", "b", "c"), ["a", "c"], ["full:a/", "full:c/"]),
        (stages("a") + stages("b", keys='tests = ["b.py"]'), ["a"], [""]),
        (stages("a") + stages("b", keys='waivers = "b.txt"'), ["a"], [""]),
        (stages("a") + stages("b", keys='command = "pytest"'), ["a"], ["full:a/"]),
        (stages("a", keys='tests = ["b.py"]'), ["a", "gone"], []),
    ],
)
def test_a_waiver_holds_only_where_the_test_failed(tmp_path, config, failing, scopes):
    tree = Tree(tmp_path, SHARED + config, {"w.txt": "", "b.txt": "", "b.py": ""})
    tree.waive("a.py::t", *failing)
    assert tree.read("w.txt") == "".join(f"{scope}a.py::t {SKIP}\n" for scope in scopes)


@pytest.mark.parametrize(
    ("config", "after", "name"),
    [
        (stages("u"), stages("u") + '\n[tests]\nwaivers = "waivers.txt"\n', "waivers.txt"),
        ("[tests] # all\r\n", '[tests] # all\r\nwaivers = "waivers.txt"\r\n', "waivers.txt"),
        (
            'tests = { retries = 1 }\n[[stage]]\nname = "u"',
            'tests = { retries = 1 }\n[[stage]]\nwaivers = "waivers.txt"\nname = "u"',
            "waivers.txt",
        ),
        (stages("u", keys='waivers = "ci/new.txt"'), None, "ci/new.txt"),
    ],
)
def test_a_stage_without_a_file_of_waivers_gets_one(tmp_path, config, after, name):
    tree = Tree(tmp_path, config)
    tree.waive("a.py::t", "u", "tests")
    assert (tree.read("testyard.toml"), tree.read(name)) == (after or config, f"a.py::t {SKIP}\n")


def test_an_expired_waiver_is_renewed_in_place_and_no_link_is_written_through(tmp_path):
    old = "a.py::t SKIP (until 2020-01-01)\n# end\n"
    config = stages("u", keys='waivers = "w.txt"\nroot = "d"') + stages("v", keys='waivers = "l"')
    tree = Tree(tmp_path, config, {"w.txt": old, "d/a.py": "", "target": ""})
    (tmp_path / "l").symlink_to("target")
    tree.waive("a.py::t", "u")
    with pytest.raises(UsageError, match="is a link"):
        tree.waive("a.py::t", "v")
    assert (tree.read("w.txt"), tree.read("target")) == (f"a.py::t {SKIP}\n# end\n", "")


def test_each_kind_of_waiver_is_found_where_it_holds_and_only_its_skip_is_removed(tmp_path):
    config = '[tests]\nwaivers = "w.txt"\nlists = ["l.yml"]\n' + stages("listed", keys='list = "l"')
    config += stages("inline", keys='root = "d"\ntests = ["a.py::t", "c.py SKIP", "e.py"]')
    config += stages("script", keys='scripts = ["*.sh"]') + stages("c", keys='ctest = "build"')
    config += stages("all", keys='root = "d"')
    listed = "l:\n- tests:\n  - a.py\n  - b.py::t{} TIMEOUT (5)  # slow\n  - d -k fast\n"
    lines = "full:inline/a.py::t SKIP\na.py::u{} ISOLATION\nd -k fast SKIP\nr.sh::a.py::t SKIP\n"
    rest = "full:listed/gone.py SKIP\nb.py XFAIL\n"
    files = {"l.yml": listed.format(" SKIP (a (b))"), "d/a.py": "", "r.sh": ""}
    tree = Tree(tmp_path, config, files | {"w.txt": lines.format(" SKIP (x)") + rest})
    found = tree.waivers()
    assert [(w.line.id, p.targets) for w in found for p in w.places if p.stage != "c"] == [
        ("b.py::t", ("b.py::t",)),
        ("c.py", ("d/c.py",)),
        ("a.py::t", ("d/a.py::t",)),
        ("a.py::u", ("a.py::u",)),
        ("a.py::u", ("d/a.py::u",)),
        ("d -k fast", ("d",)),
        ("r.sh::a.py::t", ("r.sh::a.py::t",)),
    ]
    # CTest could not even be asked for one of pytest's, which would hold its removal up for good.
    assert not [w.line.id for w in found for p in w.places if p.stage == "c" and ".py" in w.line.id]
    editing.remove(tree.starter, found, tmp_path)
    assert (tree.read("w.txt"), tree.read("l.yml")) == (
        "a.py::u ISOLATION\n" + rest,
        listed.format(""),
    )
    assert tree.read("testyard.toml") == config.replace("c.py SKIP", "c.py")


def test_a_waiver_covers_a_script_as_soon_as_a_run_has_seen_its_test_there(tmp_path, monkeypatch):
    config = SHARED + stages("u") + stages("script", keys='scripts = ["r.sh"]')
    tree, runs, members = Tree(tmp_path, config, {"w.txt": "a.py::t SKIP", "r.sh": ""}), [], {}
    repo = MagicMock()
    repo.starter.private_checkout = lambda _: contextlib.nullcontext(tmp_path)
    repo.starter.read_config = tree.starter.read_config
    repo.starter.history = lambda _: History(members=members)
    monkeypatch.setattr("testyard.bot.store.baselines.latest_runs", lambda *_: runs)
    assert [one.stage for one in waivers_at(repo, "tip")[0].places] == ["u"]
    runs.append(1)
    members[inner_key("r.sh")] = ("r.sh::a.py::t",)
    assert [one.stage for one in waivers_at(repo, "tip")[0].places] == ["u", "script"]


@pytest.mark.parametrize(
    ("results", "targets", "expected"),
    [
        ({"a.py::t": "passed", "a.py::u": "passed", "b.py::t": "failed"}, (), Round.PASSED),
        ({"a.py::t": "passed"}, ("a.py::t",), None),
        ({"a.py::t": "failed"}, ("a.py::t",), Round.FAILED),
        ({"a.py::t": "passed", "a.py::u": "flaky"}, (), Round.FAILED),
        ({"a.py::t": "passed", "a.py::u": "skipped"}, (), Round.SKIPPED),
        ({"a.py::t": "passed", "a.py::u": "not_run"}, (), None),
        ({"a.py::t": "passed", "a.py::u": "reused"}, (), None),
        ({"a.py::t": "passed", "a.py::u": "crashed"}, (), None),  # in an outage
        ({"conftest.py": "failed"}, (), Round.FAILED),
        ({"b.py::t": "passed"}, (), Round.ABSENT),
    ],
)
def test_a_broad_waiver_passes_only_if_all_its_tests_really_do(
    tmp_path, results, targets, expected
):
    tree = Tree(tmp_path, SHARED + stages("u"), {"w.txt": "a.py SKIP"})
    request = Request(selection=Selection(waived=True), targets=targets)
    plan = planner_of(tree.starter, read_config(tmp_path), request).plan()
    tests = tuple(
        Result(test, "u", Outcome(end), reason=HUB * (end == "crashed"))
        for test, end in results.items()
    )
    [place] = tree.waivers()[0].places
    assert round_of(place, plan, Report(verdict=Verdict.PASSED, tests=tests)) is expected


def test_trials_stop_at_a_failure_and_at_the_proof_and_keep_to_the_budget(tmp_path):
    lines = "a.py::good SKIP\na.py::half SKIP\na.py::lucky SKIP\na.py::racy SKIP (Flaky)\n"
    waivers = Tree(tmp_path, SHARED + stages("x", "y"), {"w.txt": lines}).waivers()
    tallies, runs = {}, dict.fromkeys(("good", "half", "lucky", "racy"), 0)
    standing = Standing(waivers, tallies, ())

    def settle(tip, fails):
        """Returns the tests that are mended, and how often each has run."""
        runs.update(dict.fromkeys(runs, 0))
        while due := next_trial(standing, tip, 100, 100, 0):
            for one in due:
                runs[name := one.place.entry[6:]] += 1
                round = Round.FAILED if fails(name, one) else Round.PASSED
                tallies[one.key] = structs.replace(counted(one.tally, round, 1, tip), gpu_seconds=9)
        return [w.line.id[6:] for w in waivers if standing.is_mended(w)], [*runs.values()]

    def at_first(name, one):
        return (name, one.place.stage) == ("half", "y") or (name, one.tally.passes) == ("lucky", 9)

    assert settle("1", at_first) == (["good", "racy"], [20, 2, 19, 40])
    assert next_trial(standing, "2", 8, 100, 0) == []
    assert len(next_trial(standing, "2", 20, 100, 0)) == 2
    # What has failed needs 20 passes, or three times as many as it once had by luck.
    mended = ["half", "lucky", "racy"]
    assert settle("2", lambda name, _: name == "good") == (mended, [1, 39, 45, 2])

    one, key = Standing(waivers[:1], tallies, ()), waivers[0].key(waivers[0].places[0])
    tallies[key] = Tally(commit="2", misses=2)
    assert not next_trial(one, "2", 100, 100, 60) and next_trial(one, "2", 100, 100, 86400)

    # It passes by itself, and fails each time that its removal is run, which is twice.
    tallies[key], week = Tally(), 7 * 86400
    for now, until in ((0, week), (week, 3 * week)):
        tallies[key] = structs.replace(tallies[key], passes=10)
        for run in (1, 2):
            tallies[key] = counted(set_back(tallies[key], now), Round.FAILED, run, "2")
        assert not next_trial(one, "3", 9, 9, until - 1) and next_trial(one, "3", 9, 9, until)


def incident(conclusion, *tests, **fields):
    failures = tuple(Failure(stage="u", test=test) for test in tests)
    known = {"repository": "", "branch": "", "cause": "", "bad": "", "latest": "", "pipeline": 1}
    answer = Answer(conclusion=conclusion, reason="")
    return Incident(failures=failures, answer=answer, opened=0, run=1, **known, **fields)


def test_only_what_the_evidence_covers_is_waived_and_no_outage_or_mass_failure():
    def waived(one, *others):
        return [failure.test for failure in waivable(one, [one, *others])]

    two, many = ("a.py::t", "a.py::u"), [f"b.py::t{number}" for number in range(9)]
    assert waived(incident(Cause.FLAKY, *two, closed=1)) == ["a.py::t"]
    assert waived(incident(Cause.PAIR, *two), incident(Cause.FLAKY, *many[1:])) == [*two]
    assert not waived(incident(Cause.CULPRIT, *two), incident(Cause.FLAKY, *many))
    assert not waived(incident(Cause.CULPRIT, "a.py"))
    assert not waived(incident(Cause.CULPRIT, *two, same_as=1))
    assert not waived(incident(Cause.FLAKY, *two, is_outage=True))
    assert not any(waived(incident(one, *two)) for one in (Cause.ENVIRONMENT, Cause.INCONCLUSIVE))


def test_an_outage_is_known_in_the_words_of_each_library_and_in_a_servers_log(tmp_path):
    outages = [
        "HTTPSConnectionPool(host='cas-bridge.xethub.hf.co', port=443): Read timed out.",
        "HTTPSConnectionPool(host='example.org', port=443): (104, 'Connection reset by peer')",
        "CAS service error : Reqwest Error: error decoding response body, domain: no-url",
        "ConnectionError: Couldn't reach 'openai/gsm8k' on the Hub (ReadTimeout)",
        "RuntimeError: An error occurred while downloading using `hf_transfer`.",
        "500 Server Error: Internal Server Error for url: https://example.org/m",
        "Server error '503 Service Unavailable' for url 'https://example.org/m'",
        'Could not connect to the endpoint URL: "https://models.s3.amazonaws.com/x"',
        "An error occurred (SlowDown) when calling the GetObject operation",
        "Cannot connect to host example.org:443 ssl:default",
        "curl: (22) The requested URL returned error: 503",
    ]
    own = [
        "HTTPConnectionPool(host='node7', port=8000): Read timed out.",
        "HTTPSConnectionPool(host='localhost', port=8443): Read timed out.",
        "500 Server Error: Internal Server Error for url: http://node7:8000/v1",
        "Client error '404 Not Found' for url 'https://example.org/m'",
        "CAS service error : Reqwest Error: HTTP status client error (401 Unauthorized)",
        "Cannot connect to host node7:4430 ssl:default",
    ]
    for line in (*outages, *own):
        size = (tmp_path / "log").write_text(f"(server) {line}\n" + "shutting down\n" * 99)
        output = (LogSpan(str(tmp_path / "log"), 0, size),)
        result = Result("a.py::t", "u", Outcome.FAILED, reason="no server", output=output)
        assert bool(outside_cause(line)) == mentions_outage(result) == (line in outages), line
    failures = (Failure(stage="u", test="a.py::t", mentions_outage=True),)
    for cause in (Cause.FLAKY, Cause.CULPRIT):
        assert not waivable(structs.replace(incident(cause), failures=failures), [])


def test_a_flaky_test_is_over_only_once_it_is_waived_gone_or_steady():
    passes = [Outcome.PASSED] * 11
    assert not is_over([*passes, Outcome.FLAKY, *passes, Outcome.FAILED, *passes, Outcome.REUSED])
    for last in (Outcome.PASSED, Outcome.WAIVED, None):
        assert is_over([*passes, last, Outcome.FAILED])
