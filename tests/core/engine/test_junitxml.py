"""The project's `--junitxml` has each test of the run once."""

from xml.etree import ElementTree

TESTS = """
def test_ok(record_property, record_testsuite_property):
    record_property("speed", 3)
    record_testsuite_property("gpu", "none")
    print("said")
def test_fails(): assert 0, "wrong"
def test_crash(): os.kill(os.getpid(), signal.SIGKILL)
def test_hangs(): hold("never")
def test_flaky():
    note("tries")
    assert noted("tries") > 1
def test_stops(): pytest.exit("enough")
def test_skips(): pytest.skip("not here")
@pytest.fixture
def broken():
    yield
    raise OSError
def test_twice(broken): assert 0
"""


def cases(file):
    found = list(ElementTree.parse(file).iter("testcase"))
    by_name = {f"{one.get('classname')}:{one.get('name')}": one for one in found}
    assert len(by_name) == len(found)
    return by_name


def endings(file):
    tags = ("failure", "error", "skipped")
    return {name: [c.tag for c in one if c.tag in tags] for name, one in cases(file).items()}


def test_each_ending_stands_once_with_the_projects_options(project):
    keys = "junit_family = xunit1\njunit_suite_name = unit\njunit_logging = system-out"
    project.write("pytest.ini", f"[pytest]\naddopts = --junitxml=o/r.xml --junit-prefix=p\n{keys}")
    project.tests(TESTS, "tests/test_a.py")
    project.write("tests/test_b.py", "import nothing_of_this_name")
    project.config('[[stage]]\nname = "S"\nshards = 2\nretries = 1\nretry_under = "2s"')
    project.commit()
    assert project.run("--commit", "HEAD", "-j", "2", "--timeout", "3s").status == 1
    file = project.root / "o/r.xml"
    assert endings(file) == {
        "p.tests.test_a:test_ok": [],
        "p.tests.test_a:test_fails": ["failure"],
        "p.tests.test_a:test_crash": ["error"],
        "p.tests.test_a:test_hangs": ["error"],
        "p.tests.test_a:test_flaky": [],
        "p.tests.test_a:test_stops": ["error"],
        "p.tests.test_a:test_skips": ["skipped"],
        "p.tests.test_a:test_twice": ["failure", "error"],
        "p:tests.test_b": ["error"],
    }
    (suite,) = ElementTree.parse(file).getroot()
    counts = [suite.get(key) for key in ("name", "tests", "failures", "errors", "skipped")]
    assert counts == ["unit", "9", "2", "4", "1"]
    assert suite.find("properties/property").attrib == {"name": "gpu", "value": "none"}
    ok = cases(file)["p.tests.test_a:test_ok"]
    assert ok.find("properties/property").attrib == {"name": "speed", "value": "3"}
    assert ok.get("file") == "tests/test_a.py" and "said" in ok.findtext("system-out")


def test_reused_tests_stand_in_it_and_a_broken_conftest_makes_it_red(project):
    project.write("pytest.ini", "[pytest]\naddopts = --junitxml=r.xml")
    project.write(".gitignore", "r.xml")
    project.tests("def test_ok(): pass")
    project.commit()
    assert project.run().status == 0
    (file := project.root / "r.xml").unlink()
    assert project.run("--reuse-test").outcomes == {"test_ok": "reused"}
    assert endings(file) == {"test_a:test_ok": []}
    project.write("conftest.py", "raise ImportError")
    assert project.run().status == 1
    assert endings(file)[":conftest"] == ["error"]


def test_merge_joins_it_and_is_not_green_for_a_red_run(project, tmp_path):
    options = "--junitxml=r.xml -p pytest_cov --cov=lib --cov-fail-under=100"
    project.write("pytest.ini", f"[pytest]\naddopts = {options}")
    project.write("lib.py", "def unused():\n    pass")
    for name in "ab":
        project.tests("import lib\ndef test_ok(): pass", f"test_{name}.py")
    project.config('[[stage]]\nname = "S"\nshards = 2')
    project.commit()
    plan, results = tmp_path / "plan.json", tmp_path / "results"
    project("plan", "--output", plan)
    for shard in ("S-1", "S-2"):
        assert project("run-shard", plan, shard, "--output", results).status == 0
    assert project("merge", plan, results).status == 1
    assert endings(project.root / "r.xml") == {
        "test_a:test_ok": [],
        "test_b:test_ok": [],
        "testyard:coverage of 50% is less than fail_under, 100%": ["error"],
    }
