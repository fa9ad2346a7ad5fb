"""Wherever plain pytest fails a generated suite, testyard does not pass it, however it is run."""

import os
import random
import signal
import subprocess
import sys
from dataclasses import dataclass

import pytest
from harness import wait_for

EXAMPLES = int(os.environ.get("SUITES", "4"))
CONFTEST = """
    import os, pytest
    def pytest_runtest_logreport(report):
        if "PLAIN" in os.environ and (report.when == "call" or not report.passed):
            outcome = "xfailed" if hasattr(report, "wasxfail") else report.outcome
            print(report.nodeid.split("::")[1], outcome, file=open(os.environ["PLAIN"], "a"))
"""
HEAD = """
import ctypes
from shared import state
def leak(): subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
@pytest.fixture(autouse=True)
def interruption(request):
    if os.environ.get("STOP_AT") == request.node.name:
        hold("interrupted")
"""
# Each kind of test is a mark and a body. Most are harmless, so that one fault often decides.
HARMLESS = {
    "passes": ("", "pass"),
    "pollutes": ("", "state.add({key})"),
    "leaks": ("", "state.add({key}); leak()"),
    "skips": ("", "pytest.skip()"),
    "xfails": ("xfail", "assert 0"),
    "xfails and pollutes": ("xfail", "state.add({key}); assert 0"),
}
VICTIMS = {
    "victim": ("", "assert {key} not in state"),
    "skips unless polluted": ("", "assert {key} not in state; pytest.skip()"),
    "crashes if polluted": ("", "{key} in state and os.abort()"),
}
FAULTY = {
    "fails": ("", "assert 0"),
    "needs pollution": ("", "assert {key} in state"),
    "passes unexpectedly": ("xfail(strict=True)", "pass"),
    "crashes": ("", "os.abort()"),
    "hangs": ("timeout(0.3)", "note('hung'); ctypes.CDLL(None).sleep(600)"),
}
KINDS = HARMLESS | VICTIMS | FAULTY


@dataclass
class Case:
    name: str
    file: str
    kind: str
    key: int
    needs: "Case | None"

    @property
    def source(self):
        mark, body = KINDS[self.kind]
        needs = [self.needs.name] if self.needs else []
        marks = [f"dependency(name={self.name!r}, depends={needs}, scope='session')", mark]
        lines = [f"@pytest.mark.{one}" for one in marks if one]
        return "\n".join([*lines, f"def {self.name}(): {body.format(key=self.key)}\n"])

    @property
    def has_undeclared_dependence(self):
        other = self.needs
        while other and not (other.key == self.key and "state.add" in KINDS[other.kind][1]):
            other = other.needs
        return self.kind in VICTIMS and not other


def generate(chance):
    size, cases = chance.randint(4, 9), []
    kinds = chance.choices(list(HARMLESS), [3, 4, 2, 1, 1, 1], k=size)
    for at in chance.sample(range(1, size), chance.choice([1, 1, 2])):
        kinds[at] = chance.choice(list(chance.choice([VICTIMS, VICTIMS, FAULTY])))
    files = sorted(chance.choices("abc", k=size))
    for at, (kind, file) in enumerate(zip(kinds, files, strict=True)):
        needs = chance.choice(cases) if cases and chance.random() < 0.35 else None
        key = chance.choice([0, 0, 0, 1])
        cases.append(Case(f"test_{at}", f"test_{file}.py", kind, key, needs))
    return cases


def under_pytest(project, cases):
    """Each test's outcome, up to a crash or a hang, which counts as that test's failure."""
    env = os.environ | {"PLAIN": str(project.trace / "plain")}
    with subprocess.Popen([sys.executable, "-m", "pytest"], env=env) as process:
        wait_for(lambda: process.poll() is not None or project.notes("hung"))
        process.kill()
    outcomes = dict(line.split() for line in project.notes("plain"))
    outcomes |= {case.name: "failed" for case in cases[len(outcomes) :][:1]}
    assert ("failed" in outcomes.values()) == (process.returncode != 0)
    return outcomes


def interrupted_and_resumed(project, case):
    command = project.spawn("run", env=os.environ | {"STOP_AT": case.name})
    wait_for(lambda: project.notes("interrupted") or command.poll() is not None)
    command.send_signal(signal.SIGINT)
    project.finish(command)
    return project("resume", "--json")


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_a_suite_that_pytest_fails_does_not_pass(
    project, seed, tmp_path, monkeypatch, record_property
):
    chance = random.Random(seed)
    cases = generate(chance)
    project.write("pytest.ini", "[pytest]\naddopts = -p pytest_dependency")
    project.write("conftest.py", CONFTEST)
    project.write("shared.py", "state = set()")
    for file in {case.file for case in cases}:
        project.tests(HEAD + "".join(case.source for case in cases if case.file == file), file)
    project.commit()
    expected = under_pytest(project, cases)
    failing = [case for case in cases if expected.get(case.name) == "failed"]
    # Until it has failed once, nothing says that such a test must stay with the others.
    may_be_parted = all(case.has_undeclared_dependence for case in failing)
    record_property(
        "pytest", "passed" if not failing else "undeclared" if may_be_parted else "failed"
    )

    def check(run, is_exempt=False):
        assert run.status in (0, 1, 3), run
        assert run.status or is_exempt or not failing, (cases, run)

    alone = project.run()
    same = {"crashed": "failed", "timed_out": "failed"}
    assert {
        test: same.get(o, o) for test, o in alone.outcomes.items() if test in expected
    } == expected
    assert (alone.status == 0) == (not failing and "passed" in expected.values()), alone
    jobs = ["-j", chance.choice("23")]
    check(project.run("--reuse-test"))
    check(project.run("--reuse-test", *jobs))
    check(project.run(*jobs))

    monkeypatch.setenv("TESTYARD_HOME", str(tmp_path / "sharded"))
    check(project.run(*jobs), may_be_parted)
    monkeypatch.setenv("TESTYARD_HOME", str(tmp_path / "resumed"))
    check(interrupted_and_resumed(project, chance.choice(cases)), may_be_parted)
