import pytest

TESTS = "def test_fp8(): pass\ndef test_fp8_kv(): pass\n"


@pytest.fixture(autouse=True)
def tests(project):
    project.write("tests/test_a.py", TESTS)


def test_every_malformed_line_and_unreadable_file_is_reported(project, listed, check):
    listed(
        "a.py::t[",
        "tests/test_a.py",
        "a.py TIMEOUT (soon)",
        waivers=["tests/test_a.py", "a.py SKIP ("],
        more='[[stage]]\nname = "B"\ntests = ["x [", "y ("]\n[[stage]]\nname = "C"\nlist = "bad"',
    )
    project.write("ci/bad.yml", "bad:\n- tests: [\n")
    (project.root / "ci/latin.txt").write_bytes(b"\n\xe9")
    found = check()
    places = ["ci/unit.txt:1", "ci/unit.txt:3", *["testyard.toml:9"] * 2]
    assert [at for _, at in found.at("malformed-line")] == [*places, "waives.txt:1", "waives.txt:2"]
    assert found.at("unreadable-file") == [("error", "ci/bad.yml:3"), ("error", "ci/latin.txt:2")]
    assert not found.of("missing-list") + found.of("empty-stage")


def test_a_missing_file_of_waivers_is_an_error(project, listed, check):
    listed("tests")
    (project.root / "waives.txt").unlink()
    assert check().at("unreadable-file") == [("error", "testyard.toml:3")]


def test_missing_unused_and_twice_defined_lists(project, listed, check):
    listed("tests", more='    [[stage]]\n    name = "B"\n    list = "nighly"')
    project.write("ci/more.yml", "nightly:\n- tests: [tests/test_gone.py]\nunit: []")
    found = check()
    assert "did you mean nightly?" in found.said("missing-list")
    assert found.at("missing-list") == [("error", "testyard.toml:9")]
    assert found.at("unused-list") == [("warning", "ci/more.yml:1")]
    assert found.at("duplicate-list") == [("error", "ci/more.yml:3")]
    assert found.at("stale-entry") == [("warning", "ci/more.yml:2")]


def test_blocks_and_stages_that_do_not_meet(project, check):
    project.config("""
        [tests]
        lists = ["l0.yml"]
        [[stage]]
        name = "Torch"
        list = "l0"
        backend = "torch"
        [[stage]]
        name = "Cpp"
        list = "l0"
        backend = "cpp"
        after = ["Torch-1", "Trch"]
        [[stage]]
        name = "Scripts"
        scripts = ["*.sh"]
        [[stage]]
        name = "Elsewhere"
        root = "absent"
    """)
    project.write(
        "l0.yml",
        """
        l0:
        - condition: {terms: {backend: torch}}
          tests: [tests]
        - condition: {terms: {backend: jax}}
          tests: [tests]
        """,
    )
    found = check()
    assert found.at("unmatched-block") == [("warning", "l0.yml:4")]
    assert "needs backend = jax (not torch)" in found.said("unmatched-block")
    assert found.at("empty-stage") == [("error", f"testyard.toml:{line}") for line in (8, 13, 16)]
    assert found.at("unmatched-after") == [("warning", "testyard.toml:11")]
    assert "did you mean Torch?" in found.said("unmatched-after")
    assert not found.of("duplicate-entry")


def test_entries_that_a_stage_gets_twice(listed, check):
    listed(
        "tests/test_a.py",
        "./tests/test_a.py",
        "tests/test_a.py::test_fp8",
        "tests/test_a.py::test_fp8_kv TIMEOUT (90)",
        "full:A10/tests/test_a.py ISOLATION",
    )
    expected = [("warning", "ci/unit.txt:2"), ("warning", "ci/unit.txt:3")]
    assert check().at("duplicate-entry") == expected


@pytest.mark.parametrize(
    ("first", "second", "needless"),
    [
        ("@::test_fp8 SKIP (a)", "@::test_fp8 SKIP (b)", [2]),
        ("@::test_fp8 SKIP", "@ SKIP", [1]),
        ("full:A10/@ SKIP", "@ SKIP", [1]),
        ("@::test_fp8 SKIP", "@::test_fp8_kv SKIP", []),
        ("@::test_fp8 SKIP", "full:A10/@ SKIP", []),
        ("@::test_fp8 SKIP", "@ SKIP (until 2999-01-01)", []),
        ("@::test_fp8 XFAIL", "@::test_fp8 TIMEOUT (5)", []),
    ],
)
def test_a_waiver_is_needless_if_another_says_it_all(listed, check, first, second, needless):
    listed("tests", waivers=[line.replace("@", "tests/test_a.py") for line in (first, second)])
    assert [one["line"] for one in check().of("duplicate-waiver")] == needless


def test_an_expired_waiver_warns_and_keeps_nothing_out(listed, check):
    listed("tests", waivers=["tests/test_a.py SKIP (until 2020-01-31)"])
    assert [(one["rule"], one["severity"]) for one in check()] == [("expired-waiver", "warning")]


def test_scopes_are_held_against_names_aliases_and_sms(project, listed, check):
    scopes = ["A10", "A10-Unit", "sm90", "Hopper", "sm80", "a10", "a10"]
    waivers = [f"full:{scope}/tests/test_a.py::test_fp8 XFAIL" for scope in scopes]
    listed("tests", waivers=waivers, more='    pool = "p"\n    [pool.p]')
    site = project.write("site.toml", '[pool.p]\ngpu = "H100"\naliases = ["Hopper"]')
    found = check("--site", site)
    assert [one["line"] for one in found.of("unscopable-waiver")] == [5, 6]
    assert "did you mean A10?" in found.said("unscopable-waiver")


def test_a_waiver_of_a_folder_or_of_options_must_equal_an_entry(listed, check):
    waivers = ["tests SKIP", 'tests -k "fp8" SKIP']
    listed("tests/test_a.py", "tests -k fp8", waivers=waivers)
    found = check()
    assert found.at("unscopable-waiver") == [("warning", "waives.txt:1")]
    assert found.at("stale-waiver") == [("error", "waives.txt:2")]
    listed("tests", 'tests -k "fp8"', waivers=waivers)
    found = check()
    assert not found.of("unscopable-waiver") + found.of("stale-waiver")


def test_a_waiver_that_is_only_a_prefix_is_stale(listed, check):
    listed("tests", waivers=["tests/test_a.py::test_fp SKIP"])
    (finding,) = check()
    assert (finding["rule"], finding["severity"]) == ("stale-waiver", "error")
    assert finding["message"].endswith("did you mean test_fp8?")


def test_inputs_that_match_nothing(project, check):
    project.write("csrc/moe.cu", "")
    project.tests("def test_a(): pass")
    project.config("""
        [tests]
        inert = ["*.toml", "doc/**"]
        [tests.inputs]
        "csrc/*.cu" = ["test_a.py::test_a"]
        "crsc/**" = ["test_a.py"]
        "csrc/moe.cu" = ["test_b.py"]
        [[stage]]
        name = "a"
        [[stage]]
        name = "b"
    """)
    assert sorted(check().at("unmatched-input")) == [
        ("error", "testyard.toml:6"),
        ("warning", "testyard.toml:2"),
        ("warning", "testyard.toml:5"),
    ]
