"""A build that says what it is made from, and wheels as the files that they install."""

import zipfile

import pytest

from testyard.core.engine.affected.made_from import outdated
from testyard.core.engine.affected.wheels import installed_from
from testyard.worker.contents.wheel import EMPTY, FAULTS, MAX_HASHED

BUILD = """
    [[stage]]
    name = "build"
    kind = "build"
    command = "mkdir -p out; cat csrc/* | rev > out/lib.so; python -m zipfile -c out/a.whl pkg"
    made_from = ["csrc/**", "!csrc/*.md"]
    artifacts = ["out"]
"""


def test_a_build_serves_other_commits_until_what_it_holds_changes(project):
    project.config(BUILD)
    project.write("pkg/mod.py", "A = 1")
    project.write("csrc/a.c", "12")

    def build(name, text):
        project.write(name, text)
        project.commit()
        run = project.run("--reuse-test", "--commit", "HEAD")
        assert run.status == 0, run
        return run.outcomes["build"], run.remarks

    assert build("README.md", "1") == ("passed", "")
    assert build("README.md", "2") == ("reused", "")
    project("show", "--artifacts", project.trace)
    assert (project.trace / "build-1/out/lib.so").read_text().strip() == "21"
    assert build("csrc/a.c", "34") == ("passed", "")
    outcome, note = build("pkg/mod.py", "A = 2")
    assert outcome == "passed"
    assert "its artifact out/a.whl holds pkg/mod.py, which has changed" in note


def test_products_that_lie_unnamed_in_the_working_tree_need_an_equal_tree(project):
    use = '[[stage]]\nname = "use"\nneeds = ["build"]\ncommand = "true"'
    project.config(BUILD.replace('artifacts = ["out"]', use))
    for name in ("pkg/mod.py", "csrc/a.c", ".gitignore"):
        project.write(name, "out")
    project.commit()
    assert project.run("--reuse-test").outcomes["build"] == "passed"
    project.write("pkg/mod.py", "A = 2")
    assert project.run("--reuse-test").outcomes["build"] == "passed"


TREE = {"src/pkg/mod.py": "1 a", "src/pkg/__init__.py": f"1 {EMPTY}", "LICENSE": "1 b"}
TREE |= {"tests/__init__.py": f"1 {EMPTY}", "src/pkg/big.bin": "1 c", "csrc/a.h": "1 d"}
PACKED = {"pkg/renamed.py": "a", "pkg/__init__.py": EMPTY, "pkg/big.bin": "by checksum"}
PACKED |= {"pkg-1.dist-info/LICENSE": "b", "pkg/include/a.h": "d"}


@pytest.mark.parametrize(
    ("path", "identity", "is_outdated"),
    [
        ("src/pkg/mod.py", "1 z", True),
        ("src/pkg/mod.py", "2 a", True),
        ("src/pkg/mod.py", None, True),
        ("src/pkg/__init__.py", "1 z", True),
        ("src/pkg/big.bin", "1 z", True),
        ("src/pkg/deep/new.py", "1 z", True),
        ("LICENSE", "1 z", True),
        ("tests/__init__.py", "1 z", False),
        ("NEWS.md", "1 z", False),
        ("csrc/notes.md", "1 z", False),
    ],
)
def test_a_copy_outdates_its_build(path, identity, is_outdated):
    new = {name: one for name, one in (TREE | {path: identity}).items() if one}
    packed = [("it", *one) for one in PACKED.items()]
    why = outdated(packed, TREE, new, {"csrc/a.h"})
    assert path in why if is_outdated else why == ""


@pytest.fixture
def wheel(tmp_path):
    def make(members={}, version="1.0"):  # noqa: B006
        path = tmp_path / f"{len([*tmp_path.iterdir()])}.whl"
        usual = {"pkg/mod.py": "A = 1\n", "@.dist-info/METADATA": f"Version: {version}\n\nText"}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, text in (usual | {"@.data/scripts/tool.py": "1"} | members).items():
                archive.writestr(name.replace("@", f"pkg-{version}"), text)
        return installed_from(path)

    return make


def test_a_wheel_is_named_as_it_is_installed(wheel, project):
    project.write("mod.py", "A = 1\n")
    blob = project.git("hash-object", "mod.py")
    found = wheel({"@.data/platlib/pkg/other.py": "A = 1\n"})
    assert found.files.pop("pkg-1.0.dist-info/METADATA").startswith("read ")
    assert found.files == {"pkg/mod.py": blob, "pkg/other.py": blob}
    large = [wheel({"pkg/a.so": "0" * MAX_HASHED + end}).files["pkg/a.so"] for end in "112"]
    assert large[0] == large[1] != large[2]
    for name in ("@.data/purelib/pkg/mod.py", "../mod.py"):
        with pytest.raises(FAULTS):
            wheel({name: ""})


def test_what_changes_a_wheels_installation(wheel):
    before = wheel().installation
    assert wheel({"pkg/mod.py": "2", "pkg/new.py": ""}, version="2.0").installation == before
    for name, text in {
        "@.dist-info/METADATA": "Requires-Dist: torch\n",
        "@.dist-info/WHEEL": "Tag: cp312-abi3-any\n",
        "@.dist-info/entry_points.txt": "[pytest11]",
        "@.data/scripts/tool.py": "2",
        "other.py": "",
    }.items():
        assert wheel({name: text}).installation != before, name
    assert wheel({"a.pth": "one"}).installation != wheel({"a.pth": "two"}).installation
    hook = {"a.pth": "import pkg.mod"}
    assert wheel(hook).installation != wheel(hook | {"pkg/mod.py": "2"}).installation
