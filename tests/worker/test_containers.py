"""Against real Podman."""

import socket
import sqlite3

import pytest
from harness import wait_for
from services.podman import BASE
from services.slurm import POOLS

from testyard.worker.image import inputs_digest
from testyard.worker.job import ImageBuild

DOCKERFILE = f"""
FROM {BASE} AS ci
ARG FLAVOUR
COPY docker/stack.txt /opt/stack.txt
RUN mkdir /opt/python/kernels-$FLAVOUR.dist-info && date +%N > /opt/built
FROM ci AS other
RUN false
"""
TESTS = """
    import importlib.util
    def test_inside():
        assert importlib.util.find_spec("testyard") is None
        assert os.path.exists("/opt/from-setup")
        note("seen", open("/opt/stack.txt").read() + " " + open("/opt/built").read().strip())
        note("devices", os.environ["CUDA_VISIBLE_DEVICES"])
    def test_crash(): os.abort()
    def test_after(): assert os.path.exists("/opt/from-setup")
"""


@pytest.mark.parametrize("executor", ["local", "slurm"])
def test_a_stage_runs_in_the_image_built_from_its_commit(project, podman, executor, request):
    if executor == "slurm":
        request.getfixturevalue("slurm")
    project.config(
        POOLS.replace("slurm", executor)
        + f"""
runtime = "podman"
mounts = ["{project.trace}"]
container_args = ["--env", "TRACE"]
[[stage]]
name = "Image"
pool = "h100"
dockerfile = "docker/Dockerfile"
target = "ci"
build_args = {{ FLAVOUR = "1.0" }}
[[stage]]
name = "unit"
pool = "h100"
gpus = 2
needs = ["Image"]
image = "Image"
setup = "touch /opt/from-setup"
"""
    )
    project.write("docker/Dockerfile", DOCKERFILE)
    project.tests(TESTS)
    for stack, other in [("cu128", "1"), ("cu128", "2"), ("cu130", "2")]:
        project.write("docker/stack.txt", stack)
        project.write("unrelated.txt", other)
        project.commit()
        run = project.run()
        assert run.remarks == ""
        assert list(run.outcomes.values()) == ["passed", "passed", "crashed", "passed"], run
        if executor == "slurm" and other == "1":  # as on another node, which has no cache
            podman("rmi", "--force", *podman("images", "-q", "localhost/testyard").split())
    first, second, third = project.notes("seen")
    assert first == second
    assert (first.split()[0], third.split()[0]) == ("cu128", "cu130")
    assert project.notes("devices") == ["0,1"] * 3
    with sqlite3.connect(project.root / ".testyard/testyard.db") as database:
        query = "SELECT image, packages FROM attempts JOIN environments ON environment = digest"
        rows = database.execute(query).fetchall()
    assert len({image for image, _ in rows}) == 2
    assert all(image.startswith("sha256:") and '"kernels":"1.0"' in found for image, found in rows)
    assert podman("ps", "--all", "--quiet") == ""

    # Runs 1 and 2 share an image, which goes only with the second of them.
    def images():
        archives = list(project.root.parent.glob("**/images/*/*.tar"))
        return len(archives or podman("images", "-q", "localhost/testyard").split())

    for keep, left in [(2, 2), (1, 1)]:
        assert (project("prune", "--keep", keep).status, images()) == (0, left)
    assert podman("images", "-q", BASE)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("FROM localhost/onbuild", ""),
        (
            "ARG FIRST=onbuild\nFROM localhost/${FIRST} AS a",
            f"FROM {BASE}\nCOPY --from=a /opt/kernel.txt /",
        ),
    ],
    ids=["plain", "named by an argument in an earlier stage"],
)
def test_a_file_that_the_base_images_onbuild_copies_is_an_input(
    project, podman, slurm, before, after
):
    project.write("base/Dockerfile", f"FROM {BASE}\nONBUILD COPY kernel.txt /opt/kernel.txt")
    podman("build", "--format=docker", "--tag=localhost/onbuild", "base")
    project.write("Dockerfile", f"{before}\nRUN grep sound /opt/kernel.txt\n{after}")
    project.config(f"""{POOLS}runtime = "podman"
[[stage]]
name = "Image"
pool = "h100"
dockerfile = "Dockerfile"
env = {{ BUILDAH_FORMAT = "docker" }}""")
    outcomes = []
    for text in ("sound", "sound", "broken"):
        project.write("kernel.txt", text)
        project.commit()
        outcomes.append(project.run().outcomes["Image"])
    assert outcomes == ["passed", "passed", "failed"]
    assert "have not changed" in project("logs", 2).stdout


def test_an_image_of_the_whole_tree_is_not_built_again_for_testyards_own_files(project, podman):
    project.config('[[stage]]\nname = "Image"\ndockerfile = "Dockerfile"')
    project.write("Dockerfile", f"FROM {BASE}\nCOPY . /src\nRUN test ! -e /src/private")
    project.write(".dockerignore", "private")
    project.write("private", "")
    assert [project.run().status for _ in range(2)] == [0, 0]
    assert len(podman("images", "-q", "localhost/testyard").split()) == 1


def test_a_container_has_the_shared_memory_that_nccl_needs_unless_the_pool_says(project, podman):
    stage = (
        '[[stage]]\nname = "{0}"\npool = "{0}"\ncommand = "df -B1M --output=size /dev/shm >{0}"\n'
    )
    with socket.socket() as registry:  # so that a pull, if one is tried, goes nowhere
        registry.bind(("127.0.0.1", 0))
        image = f"127.0.0.1:{registry.getsockname()[1]}/ci:1"
        podman("tag", BASE, image)
        project.config(
            f'[tests]\nimage = "docker://{image}"\n'  # as a site with pyxis may write it
            '[pool.own]\ncontainer_args = ["--shm-size", "100m"]\n'
            + "".join(map(stage.format, ("local", "own")))
        )
        run = project.run()
    assert run.status == 0, run
    usual, own = (int((project.root / name).read_text().split()[1]) for name in ("local", "own"))
    assert (usual >= 1024, own) == (True, 100)


@pytest.mark.parametrize("how", ["cancel", "kill the supervisor"])
def test_the_container_ends_with_its_attempt(project, podman, how):
    project.config(f'[[stage]]\nname = "s"\nimage = "{BASE}"\ncommand = "touch began; sleep 600"')
    command = project.spawn("run")
    wait_for((project.root / "began").exists)
    command.kill()
    if how == "cancel":
        assert project("cancel").status == 0
        assert podman("ps", "--quiet") == ""
    else:
        from testyard.worker import processes

        (pid,) = (p.pid for p in project.processes() if "supervise" in processes.command_of(p.pid))
        processes.send(pid, 9)
        wait_for(lambda: podman("ps", "--quiet") == "")


@pytest.mark.parametrize(
    ("instruction", "reads_other"),
    [
        ("COPY --chown=1 requirements*.txt \\\n  docker /opt/", False),
        ("COPY --from=build other /opt/\nRUN --mount=type=cache,target=/c true", False),
        ("copy . /opt", True),
        ("ONBUILD COPY other /opt", True),
        ("ADD $WHAT /opt", True),
        ('COPY ["other", "/opt"]', True),
        ("RUN --mount=type=bind,target=/src make", True),
        ("RUN cat <<EOF\nplain\nEOF", False),
        ("RUN echo $[1<<n]\nCOPY other /opt", True),
        ("RUN echo $[1<<n]\nCOPY other /opt\nn", True),
    ],
)
def test_an_images_inputs_are_what_it_can_read(project, instruction, reads_other):
    project.write("Dockerfile", f"FROM x\nCOPY requirements.txt /\n{instruction}\n")
    digests = []
    for name in ("requirements.txt", "other", "requirements.txt"):
        project.write(name, str(len(digests)))
        digests.append(inputs_digest(ImageBuild("Dockerfile"), project.root))
    assert (digests[0] != digests[1], digests[1] != digests[2]) == (reads_other, True)
