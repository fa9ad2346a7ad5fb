"""Runs each tool on each commit, and holds its results against the full runs'."""

import argparse
import json
import re
import sys
from collections import Counter
from statistics import mean
from typing import Any

from affected_projects import Clone, Project, Tests, file_of
from measuring import show_ratio

TOOLS = ["pytest", "testmon", "testyard"]
_FULL_RUN_EVERY = 6  # commits
_CAUSES = {
    "no Python file": "a file that is not Python",
    "outside its functions": "a module, outside its functions' bodies",
    "a docstring": "a docstring alone",
    r"\.py:\S+ changed": "a function's body",
    r"\.py (changed|is new|is gone)$": "a Python file that was read, added or deleted",
}


def replay(project: Project, tools: list[str], chosen: argparse.Namespace) -> None:
    plain, age, full = Clone(project, "pytest", chosen), _FULL_RUN_EVERY, 0.0
    for commit in plain.commits:
        age += 1
        for tool in tools:
            clone = Clone(project, tool, chosen)
            if (path := clone.work / f"{commit}.json").exists():
                continue
            if tool != "pytest" and age >= _FULL_RUN_EVERY and commit != plain.commits[0]:
                # The machine's speed drifts, so an old full run is no measure for this one.
                plain.check_out(commit)
                age, full = 0, _pytest(plain)["processor"]
            clone.check_out(commit)
            plugin = ["-p", "testmon.pytest_testmon", "--testmon"] if tool == "testmon" else []
            result = _both_configs(clone) if tool == "testyard" else _pytest(clone, *plugin)
            if tool == "pytest":
                age, full = 0, result["processor"]
            print(f"  {commit[:9]}, {tool}: {result['processor']:.1f} s", file=sys.stderr)
            path.write_text(json.dumps(result | {"full": full}))


def _pytest(clone: Clone, *args: str) -> dict[str, Any]:
    usage, tests = clone.pytest(*args, *clone.files())
    return {"status": usage.status, "processor": usage.processor, "tests": tests}


def _both_configs(clone: Clone) -> dict[str, Any]:
    """If `inert` changes nothing in the plan, one run counts for both."""
    clone.configure(clone.files())
    without, with_inert = clone.reused_files(), {}
    clone.configure(clone.files(), inert=clone.project.inert)
    if clone.reused_files() != without:
        clone.save_state()
        with_inert = _testyard(clone)
        clone.restore_state()
        clone.clean()
    clone.configure(clone.files())
    return _testyard(clone) | {"inert": with_inert}


def _testyard(clone: Clone) -> dict[str, Any]:
    usage, run = clone.timed_testyard("run", "--affected", "-j", "1")
    tests = {test["id"]: {"outcome": test["outcome"]} for test in run["tests"]}
    units = run["affected"][0]["units"]
    return {"status": usage.status, "processor": usage.processor, "tests": tests, "units": units}


def report(project: Project, chosen: argparse.Namespace) -> None:
    full = _results(Clone(project, "pytest", chosen))
    if len(full) < 2:
        return
    print(
        f"\n{project.name}: {len({file_of(test) for test in full[-1]['tests']})} files,"
        f" {len(full[-1]['tests'])} tests, {mean(_seconds(one['tests']) for one in full):.1f} s"
        f" of tests in a run of {mean(one['processor'] for one in full):.1f} s,"
        f" {sum(one['status'] != 0 for one in full)} runs failed"
    )
    wanted = [one["tests"] for one in full]
    for tool in TOOLS[1:]:
        results = _results(Clone(project, tool, chosen))[: len(full)]
        if len(results) > 1:
            _report_tool(tool, results, wanted, 0.45)
        if len(results) > 1 and tool == "testyard":
            _report_tool("with inert", [one | one["inert"] for one in results], wanted, 0.35)


def _report_tool(
    tool: str, results: list[dict[str, Any]], full: list[Tests], target: float
) -> None:
    shares, differing, causes, known = [], [], Counter[str](), results[0]["tests"]
    for result, wanted in zip(results[1:], full[1:], strict=False):
        if tool == "testmon":
            ran = dict.fromkeys(result["tests"], "")
            known = {test: one for test, one in known.items() if test in wanted} | result["tests"]
        else:
            units, known = result["units"], result["tests"]
            reused = {file for unit in units if unit["reused"] for file in unit["files"]}
            reasons = {file: unit["reason"] for unit in units for file in unit["files"]}
            ran = {test: reasons[file_of(test)] for test in wanted if file_of(test) not in reused}
        parts = {t: wanted[t]["seconds"] / _seconds(wanted) for t in ran.keys() & wanted.keys()}
        shares.append(sum(parts.values()))
        for test, part in parts.items():
            causes[_cause(ran[test])] += part / (len(results) - 1)
        differing += {test for test, _ in _outcomes(known) ^ _outcomes(wanted)}
    ratio = mean(result["processor"] / result["full"] for result in results[1:])
    print(f"{tool}, {len(shares)} commits: {len(differing)} outcomes differ", *differing[:5])
    show_ratio("  the share of the tests' time that ran", mean(shares), target)
    show_ratio("  processor time, to the full run's", ratio, 0.6)
    for cause, share in causes.most_common() if tool != "testmon" else ():
        print(f"    {share:6.1%} {cause}")


def _results(clone: Clone) -> list[dict[str, Any]]:
    paths = (clone.work / f"{commit}.json" for commit in clone.commits)
    return [json.loads(path.read_text()) for path in paths if path.exists()]


def _seconds(tests: Tests) -> float:
    return sum(test["seconds"] for test in tests.values())


def _outcomes(tests: Tests) -> set[tuple[str, str]]:
    return {(test, one["outcome"].replace("reused", "passed")) for test, one in tests.items()}


def _cause(reason: str) -> str:
    return next((cause for words, cause in _CAUSES.items() if re.search(words, reason)), reason)
