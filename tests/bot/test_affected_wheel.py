"""On real Gitea and Slurm, a pull request runs only what it affects in its wheel."""

import pip
import pytest
from harness import PRELUDE
from services.yard import TRUSTED, Pull, patiently

CLUSTER = '[pool.cluster]\nexecutor = "slurm"\ngres = ""\ntrusted = true\n'
CONFIG = """
[[stage]]
name = "Build"
kind = "build"
command = "sh build.sh"
artifacts = ["dist/*.whl"]

[[stage]]
name = "Unit"
pool = "cluster"
needs = ["Build"]
install = "wheel"
reuse = "affected"
tests = ["tests/test_add.py", "tests/test_mul.py", "tests/test_neg.py"]
waivers = "waives.txt"
shards = 2

[[trigger]]
on = "push"
branch = "main"
"""
# Each commit gets a version of its own, as with setuptools-scm.
BUILD = r"""
name=kernels-1.0+g$TESTYARD_COMMIT
mkdir dist src/$name.dist-info && cd src/$name.dist-info
printf 'Metadata-Version: 2.1\nName: kernels\nVersion: %s\n' ${name#*-} > METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > WHEEL
touch RECORD && cd .. && python -m zipfile -c ../dist/$name-py3-none-any.whl *
"""
NAMES = ("add", "mul", "neg")
KERNELS = "".join(f"def {name}():\n    return '{name}'\n" for name in NAMES)
TEST = "import kernels\ndef test_it():\n    note('ran', kernels.{}())\n"


@pytest.mark.parametrize("host", ["gitea"], indirect=True)
def test_an_edit_runs_only_its_tests_and_a_waiver_only_what_it_frees(
    slurm, yard, host, project, packages
):
    (packages / "pip").symlink_to(*pip.__path__)  # which spares each job a pip of its own
    files = {f"tests/test_{name}.py": PRELUDE + TEST.format(name) for name in NAMES}
    files |= {"src/kernels/__init__.py": KERNELS, "build.sh": BUILD, "testyard.toml": CONFIG}
    hosted = host(files)
    yard.configure(hosted, pools=TRUSTED + CLUSTER).start()
    base = hosted.push("main", {"waives.txt": "tests/test_neg.py::test_it SKIP (bug)\n"})

    def states():
        return {one.state for one in hosted.statuses(base, "testyard/branch")} - {"pending"}

    assert patiently(states) == {"success"}
    assert sorted(project.notes("ran")) == ["add", "mul"]
    jobs = len(slurm.jobs_of(project))

    edit = Pull(hosted, {"src/kernels/__init__.py": KERNELS.replace("'mul'", "'edited'")})
    comment = edit.ask("/bot run", " after ")
    assert edit.gate("success"), comment
    assert project.notes("ran")[2:] == ["edited"], comment
    assert len(slurm.jobs_of(project)) == jobs + 1

    freed = Pull(hosted, {"waives.txt": ""}, branch="free")
    comment = freed.ask("/bot run", " after ")
    assert freed.gate("success"), comment
    assert project.notes("ran")[3:] == ["neg"], comment
    assert len(slurm.jobs_of(project)) == jobs + 2
