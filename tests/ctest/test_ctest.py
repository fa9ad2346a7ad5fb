"""Stages with `ctest`, against the real CMake, CTest and GoogleTest."""

import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from harness import missing

from testyard.core.config.entries import parse_line
from testyard.core.model.errors import Source
from testyard.worker.ctest.googletest import steady_name

STAGE = '[[stage]]\nname = "cpp"\nctest = "build"\n'
FIXTURE = """
sh(use "test -f db" FIXTURES_REQUIRED db)
sh(setup "touch db" FIXTURES_SETUP db)
sh(cleanup "rm db" FIXTURES_CLEANUP db)
"""
UNIT = """
#include <gtest/gtest.h>
TEST(Sum, Adds) {}
TEST(Sum, Crashes) { abort(); }
TEST(Sum, Fails) { FAIL() << "one too many"; }
TEST(Sum, Skips) { GTEST_SKIP() << "no GPU"; }
TEST(Sum, DISABLED_Off) {}
struct P : testing::TestWithParam<const char*> {};
TEST_P(P, Works) {}
INSTANTIATE_TEST_SUITE_P(Words, P, testing::Values("a b", "x/y::z"));
struct Shape { const char* name; };
struct Q : testing::TestWithParam<Shape> {};
TEST_P(Q, Works) {}
INSTANTIATE_TEST_SUITE_P(Bytes, Q, testing::Values(Shape{"square"}));
"""


def outcomes(answer):
    return {name: test["outcome"] for name, test in answer.tests.items()}


def test_googletest_and_properties_give_ctests_own_outcomes(project, cmake, tmp_path):
    if not (shutil.which("c++") and os.path.exists("/usr/include/gtest/gtest.h")):
        missing("GoogleTest")
    project.write("unit.cpp", UNIT)
    project.write("sub/CMakeLists.txt", 'sh(twin "exit 1")')
    cmake(
        FIXTURE
        + r"""
enable_language(CXX)
include(CTest)
find_package(GTest REQUIRED)
include(GoogleTest)
add_executable(unit unit.cpp)
target_link_libraries(unit GTest::gtest_main)
gtest_discover_tests(unit)
add_test(NAME no_case COMMAND unit --gtest_filter=Renamed.*)
add_test(NAME skipped_case COMMAND unit --gtest_filter=Sum.Skips --gtest_color=yes)
add_test(NAME one_case COMMAND unit --gtest_filter=Sum.Skips:Sum.Adds)
file(WRITE ${CMAKE_BINARY_DIR}/CTestCustom.cmake "set(CTEST_CUSTOM_PRE_TEST \"touch before\")")
sh(prepared "test -f before")
sh(read "rm written" DEPENDS write)
sh(write "touch written")
sh(broken "exit 1" FIXTURES_SETUP broken)
sh(blocked true FIXTURES_REQUIRED broken)
sh(will_fail "exit 1" WILL_FAIL ON)
sh(skip "exit 77" SKIP_RETURN_CODE 77)
sh(hang "exec sleep 60" TIMEOUT 0.2)
sh(liar "seq -f '1/1 Test #%g: liar ...   Passed    0.00 sec' 40 && exit 1")
sh("odd (a+b) é #1 ***Failed." true)
sh(twin true)
add_subdirectory(sub)
add_test(NAME missing COMMAND /no/such)
"""
    )
    unbuilt = project.run("--", "-R", "^write$")
    assert outcomes(unbuilt) == {"write": "passed", "unit_NOT_BUILT": "failed"}
    subprocess.run(["cmake", "--build", "build"], check=True, capture_output=True)
    expected = {
        **dict.fromkeys(("use", "setup", "cleanup", "read", "write", "will_fail"), "passed"),
        **dict.fromkeys(("Sum.Adds", "twin", "odd (a+b) é #1 ***Failed."), "passed"),
        **dict.fromkeys(('Words/P.Works/"a b"', 'Words/P.Works/"x/y::z"'), "passed"),
        **dict.fromkeys(("Sum.Fails", "broken", "liar", "twin[#2]", "missing"), "failed"),
        **dict.fromkeys(("Sum.Skips", "Sum.Off", "skip", "no_case", "skipped_case"), "skipped"),
        **dict.fromkeys(("Bytes/Q.Works/0", "one_case", "prepared"), "passed"),
        "Sum.Crashes": "crashed",
        "hang": "timed_out",
        "blocked": "not_run",
    }
    for slots in (2, 1):
        project.config(f"{STAGE}shards = {slots}")
        run = project.run("-j", slots)
        assert (run.status, outcomes(run)) == (1, expected)
        assert len({one["shard"] for one in run.tests.values()}) == slots
        assert "NOT_BUILT" not in run.remarks
    assert "no GPU" in run.tests["Sum.Skips"]["reason"]
    assert "one too many" in project("logs", "Sum.Fails").stdout
    assert not list((project.root / "build").glob("Testing/Temporary/*"))

    own = tmp_path / "own.xml"
    subprocess.run(["ctest", "--output-junit", own], cwd="build", capture_output=True)
    cases = ElementTree.parse(own).iter("testcase")
    passes = {case.get("name") for case in cases if case.get("status") == "run"}
    passes = {re.sub("8-byte object .*", "0", name) for name in passes} - {
        "no_case",
        "skipped_case",
    }
    assert passes == {name for name in expected if expected[name] == "passed"}


def test_waivers_retries_and_targets_go_by_exact_names(project, cmake):
    cmake(
        """
sh(flaky "test -f db && test -f tried || ! touch tried" FIXTURES_REQUIRED db)
sh(setup "touch db" FIXTURES_SETUP db)
sh(cleanup "rm db" FIXTURES_CLEANUP db)
sh(late "test -f again || ! touch again" FIXTURES_SETUP late)
sh(after_late true FIXTURES_REQUIRED late)
sh(server "exit 1" FIXTURES_SETUP server)
sh(client true FIXTURES_REQUIRED server)
sh(a "exit 1")
sh(mended true FIXTURES_REQUIRED db)
sh(a/b true)
sh(a::b true DEPENDS a/b)
sh("c (d) #1" "exit 1" FIXTURES_REQUIRED db)
sh(slow "sleep 0.2" TIMEOUT 0.01 FIXTURES_REQUIRED db)
sh(hang "exec sleep 60")
sh(last true)
"""
    )
    lines = ["a SKIP", "'c (d) #1' XFAIL (bug)", "slow TIMEOUT (1)", "server SKIP", "mended SKIP"]
    project.write("waives.txt", "\n".join([*lines, "hang TIMEOUT (0.002)"]))
    project.config(f'[tests]\nargs = ["-k", "x"]\n{STAGE}waivers = "waives.txt"\nretries = 1')
    assert outcomes(project.run()) == {
        **dict.fromkeys(("setup", "cleanup", "after_late", "a/b", "a::b", "slow"), "passed"),
        "last": "passed",
        "flaky": "flaky",
        "late": "flaky",
        "a": "waived",
        "mended": "waived",
        "c (d) #1": "xfailed",
        "server": "waived",
        "client": "not_run",
        "hang": "timed_out",
    }
    # An expected failure does not stop the run.
    stopped = project.run("-x", "--retries", 0)
    assert outcomes(stopped)["slow"] == "passed" and outcomes(stopped)["hang"] == "timed_out"
    assert outcomes(stopped)["last"] == "not_run"
    named = outcomes(project.run("flaky", "a::b"))
    assert named.keys() == {"flaky", "setup", "cleanup", "a::b", "a/b"}
    waived = project("run", "--waived").stdout
    assert "passing now (1)\n  mended\n" in waived and "5 tests: 3 passed, 2 failed" in waived
    check = project("check", "--json")
    assert check.status == 0 and "waives.txt" not in check.stdout
    assert "waived" in project("which", "a").stdout
    assert "waived" not in project("which", "a/b").stdout


def test_no_tests_is_no_pass(project, cmake):
    assert "there is no build/CTestTestfile.cmake" in project.run().remarks
    cmake(
        """
sh(a true LABELS gpu)
sh(off true DISABLED ON)
sh(setup true FIXTURES_SETUP data)
sh(skip "exit 7" SKIP_RETURN_CODE 7 FIXTURES_REQUIRED data)
"""
    )
    assert outcomes(project.run("--", "-L", "gpu")) == {"a": "passed"}
    for args, said in (
        (["--", "-R", "nosuch"], "no tests found"),
        (["a", "nosuch"], "no tests found in nosuch"),
        (["--", "-LE", "gpu"], "all its tests skipped"),
        (["--", "-E", "("], "could not list"),
        (["-k", "a"], "-k means nothing"),
    ):
        run = project("run", *args)
        assert run.status and said in run.stdout + run.stderr, run
    project.config(f'{STAGE}args = ["--label-regx", "gpu"]')
    assert "testyard.toml:4" in project("run").stderr

    project.tests("def test_a(): pass")
    project.config(f'{STAGE}[[stage]]\nname = "py"')
    assert project.plan("--", "-k", "a").stages == project.plan("test_a.py").stages == ["py"]
    assert project.plan("--", "-L", "gpu").stages == ["cpp"]

    # A generator of several configurations writes this, for a ctest that is given none.
    project.write("build/CTestTestfile.cmake", "add_test(a NOT_AVAILABLE)")
    unnamed = project("run", "a")
    assert unnamed.status and re.search(
        '"-C", "Release"|-C <config>', unnamed.stdout + unnamed.stderr
    )


def test_locks_hold_between_shards(project, cmake):
    alone = "mkdir {0} && sleep 0.15 && rmdir {0}"
    locked = (f'sh(locked{n} "{alone.format("gpu")}" RESOURCE_LOCK gpu)' for n in range(4))
    serial = (f'sh(serial{n} "{alone.format("gpu")}" RUN_SERIAL ON)' for n in range(2))
    cmake("\n".join((*locked, *serial)))
    run = project.run("-j", 2)
    assert run.status == 0 and len({one["shard"] for one in run.tests.values()}) == 2, run


def test_reuse_and_failures_follow_the_build(project, cmake, tmp_path, monkeypatch):
    tool = tmp_path / "tool"
    tool.write_text("#!/bin/sh\n")
    tool.chmod(0o755)
    text = f"""
sh(a "test $GTEST_FILTER || exit ${{A}}" SKIP_RETURN_CODE 7)
add_test(NAME a/b COMMAND {tool})
if(EXTRA)
  sh(extra "exit 1")
endif()
"""
    cmake(text, "-DA=0")
    project.commit()
    project.run()
    assert set(outcomes(project.run("--reuse-test")).values()) == {"reused"}
    tool.write_text("#!/bin/sh\ntrue\n")
    assert set(outcomes(project.run("--reuse-test")).values()) == {"passed"}

    cmake(None, "-DA=1", "-DEXTRA=ON")
    with monkeypatch.context() as patch:
        patch.setenv("GTEST_FILTER", "Other.*")
        assert outcomes(project.run())["a"] == "passed"
    assert outcomes(project.run("--reuse-test"))["a"] == "failed"
    with monkeypatch.context() as patch:
        patch.setenv("GTEST_FILTER", "Other.*")
        assert project.run("a", "a/b").status == 0
    assert outcomes(project.run("--lf", "-x")) == {"a": "failed", "extra": "not_run"}

    cmake(None, "-DA=7", "-DEXTRA=OFF")
    run = project.run()
    assert run.status == 3 and "a failed in run" in run.remarks and "extra failed" in run.remarks
    assert "lost 1 test" in run.remarks
    project.run("--accept-lost")
    assert project.run().status == 0


def test_a_build_folder_works_at_another_path(project, cmake, tmp_path, monkeypatch):
    if not shutil.which("cc"):
        missing("a C compiler")
    project.write("value.c", "int value(void) { return 0; }")
    project.write("data", "")
    project.write("cases/one", "")
    main = (
        '#include <stdio.h>\nint value(void);\nint main() { return value() || !fopen(DATA, "r"); }'
    )
    project.write("main.c", main)
    project.config(
        '[[stage]]\nname = "make"\nkind = "build"\nartifacts = ["build", "bin"]\n'
        f'command = "cmake -B build && cmake --build build"\n{STAGE}needs = ["make"]\nshards = 2\n'
        'args = ["-E", "outside"]\n'
        '[[stage]]\nname = "bin"\nctest = "build"\nneeds = ["make"]\nargs = ["-R", "outside"]'
    )
    cmake(
        """
enable_language(C)
add_library(value SHARED value.c)
set_target_properties(value PROPERTIES VERSION 1.2 SOVERSION 1)
add_executable(main main.c)
target_link_libraries(main value)
add_compile_definitions(DATA="${CMAKE_SOURCE_DIR}/data")
file(MAKE_DIRECTORY ${CMAKE_BINARY_DIR}/empty)
add_test(NAME main COMMAND main WORKING_DIRECTORY empty)
file(MAKE_DIRECTORY ${CMAKE_BINARY_DIR}/out)
file(CREATE_LINK ${CMAKE_SOURCE_DIR}/cases ${CMAKE_BINARY_DIR}/cases SYMBOLIC)
sh(relative "test -f ../data -a -f cases/one -a -d out")
add_executable(outside main.c)
target_link_libraries(outside value)
set_target_properties(outside PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_SOURCE_DIR}/bin)
add_test(NAME outside COMMAND outside)
"""
    )
    project.commit()
    passed = {"make": "passed", "main": "passed", "relative": "passed"}
    assert outcomes(project.run("--commit", "HEAD")) == passed | {"outside": "passed"}

    # As another CI does it. What lies at the builder's path then fails, and must not be tested.
    clone, plan, results = tmp_path / "clone", tmp_path / "plan.json", tmp_path / "results"
    project.git("clone", ".", str(clone))
    project("plan", "--output", plan)
    project("run-shard", plan, "make-1", "--output", results)
    for name in ("build", "bin"):
        shutil.copytree(name, clone / name, symlinks=True)
    before = (clone / "build/main").read_bytes()
    monkeypatch.chdir(clone)
    refused = project("run-shard", plan, "bin-1", "--output", results)
    assert refused.status and "a test would use" in refused.stderr, refused
    for name in ("data", "build/libvalue.so.1.2"):
        (project.root / name).unlink()
    for shard in ("cpp-1", "cpp-2"):
        project("run-shard", plan, shard, "--output", results)
    assert outcomes(project("merge", "--json", plan, results)) == passed | {"outside": "not_run"}
    assert (clone / "build/main").read_bytes() == before


def test_no_other_build_stands_in_for_the_one_to_test(project, cmake, tmp_path):
    project.config(
        """
[[stage]]
name = "make"
kind = "build"
matrix = { status = [1, 0] }
command = "cmake -B build -DSTATUS={matrix.status}"
artifacts = ["build"]

[[stage]]
name = "cpp"
matrix = { status = [1, 0] }
needs = ["make-{matrix.status}"]
after = ["make"]
ctest = "build"

[[stage]]
name = "stale"
ctest = "ELSEWHERE"
""".replace("ELSEWHERE", str(tmp_path / "elsewhere"))
    )
    cmake('sh(a "exit ${STATUS}")', "-DSTATUS=0", "-B", tmp_path / "elsewhere")
    project.commit()
    run = project("run", "--disable-fail-fast", "-j", 2)
    assert re.search(r"cpp-1 +failed +1 failed\n +cpp-0 +passed +1 passed", run.stdout), run
    assert "was not built from this job's copy" in run.stdout + run.stderr


@pytest.mark.parametrize(
    ("value", "steady"),
    [
        ("8-byte object <0C-71 53-FE FA-55 00-00>.gpu", "3.gpu"),
        ('(0x55fafe53710c pointing to "a", 2)', "3"),
        ("3  # GetParam() = (1, 200-byte object <00-01 ... 5F-...", "3"),
        ("(0x10, 2)", "(0x10, 2)"),
    ],
)
def test_a_name_that_holds_addresses_gets_its_cases_index(value, steady):
    command = ["unit", "--gtest_filter=All/P.Works/3"]
    assert steady_name(f"my.All/P.Works/{value}", command) == f"my.All/P.Works/{steady}"


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("'a (b # SKIP' SKIP (why)", "a (b # SKIP"),
        ("""full:H100/'it'"'"'s' SKIP (why) # note""", "it's"),
        (r'"P/\"x\"" SKIP (why)', 'P/"x"'),
        ('"a.py" -k "x" SKIP (why)', '"a.py" -k "x"'),
    ],
)
def test_quotes_keep_a_name_to_the_letter(line, name):
    entry = parse_line(line, Source("waives.txt", 1))
    assert (entry.id, entry.skip) == (name, "why")
