from datetime import date

import pytest

from testyard.bot.drops import coverage_of, drops
from testyard.features import read_config

CONFIG = """
[tests]
waivers = "waives.txt"
lists = ["list.txt"]
[pool.big]
gpu = "H100"
[[stage]]
name = "unit"
pool = "big"
list = "list"
"""


@pytest.fixture
def coverage(tmp_path):
    def read(entry="", waiver="", config=CONFIG):
        (tmp_path / "testyard.toml").write_text(config)
        (tmp_path / "list.txt").write_text(f"test_a.py {entry}\n")
        (tmp_path / "waives.txt").write_text(f"test_a.py {waiver}\n" if waiver else "")
        return coverage_of(read_config(tmp_path, find_gpus=lambda: None), date(2026, 1, 1))

    return read


@pytest.mark.parametrize(
    ("before", "after", "told"),
    [
        ("", "SKIP (a)", "waives"),
        ("UNSTABLE (a)", "SKIP (a)", "changes UNSTABLE to SKIP for"),
        ("UNSTABLE (a)", "XFAIL (a)", "changes UNSTABLE to XFAIL for"),
        ("XFAIL (a)", "SKIP (a)", "changes XFAIL to SKIP for"),
        ("SKIP (a, until 2026-02-01)", "SKIP (a, until 2026-03-01)", "prolongs the waiver of"),
        ("SKIP (a, until 2026-02-01)", "SKIP (a)", "prolongs the waiver of"),
        ("SKIP (a, until 2025-02-01)", "SKIP (a)", "waives"),
        ("SKIP (a)", "SKIP (another reason)", None),
        ("SKIP (a)", "UNSTABLE (a)", None),
        ("SKIP (a)", "SKIP (a, until 2026-02-01)", None),
        ("SKIP (a)", "", None),
    ],
)
@pytest.mark.parametrize("where", ["entry", "waiver"])
def test_a_weaker_marker_is_a_drop(coverage, where, before, after, told):
    found = drops(coverage(**{where: before}), coverage(**{where: after}))
    assert found == ((f"{told} test_a.py: unit",) if told else ())


def test_isolation_more_time_and_other_hardware_are_drops(coverage):
    base = coverage("TIMEOUT (10)")
    assert drops(base, coverage("TIMEOUT (10) ISOLATION")) == ("isolates test_a.py: unit",)
    for longer in ("TIMEOUT (90)", ""):
        assert drops(base, coverage(longer)) == ("gives more time to test_a.py: unit",)
    assert drops(base, coverage("TIMEOUT (5)")) == ()
    other = coverage("TIMEOUT (10)", config=CONFIG.replace("H100", "A10"))
    assert "changes gpu of the pool big: unit" in drops(base, other)


def test_a_change_to_what_may_be_reused_is_a_drop(coverage):
    build = '[[stage]]\nname = "build"\nkind = "build"\ncommand = "make"\n'
    keys = 'reuse = "affected"\ninert = ["*.cu"]\ninputs = { csrc = ["test_a.py"] }\n'
    config = CONFIG.replace("[tests]\n", f"[tests]\n{keys}") + build + 'made_from = ["csrc"]'
    assert drops(coverage(config=CONFIG + build), coverage(config=config)) == (
        *(f"changes {key}: unit" for key in ("reuse", "inert", "inputs")),  # No build takes these.
        "changes made_from: build",
    )
