import pytest

from testyard.stack.revisions import added_diagnostics, image_differences, stack_diagnostics

HEAD = "ARG BASE=example.org/nvidia/pytorch:26.04-py3\nFROM ${BASE} AS tests\n"
TAIL = "COPY . /src\n"
LIBRARY = """\
ARG WITH_COMM=True
ARG COMM_COMMIT=abc123
ENV COMM_HOME=/opt/comm
ENV LD_LIBRARY_PATH=/opt/lib:$LD_LIBRARY_PATH
RUN --mount=type=bind,source=docker/comm.patch,target=/comm.patch \\
    if [ "$WITH_COMM" = "True" ]; then \\
    apt-get install -y verbs headers && \\
    # headers are for the build alone
    ln -sfn /usr/include ${COMM_HOME}/include && \\
    git clone https://user:secret@example.org/Comm.git && pushd Comm && \\
    git fetch origin $COMM_COMMIT && git checkout FETCH_HEAD && patch -p1 < /comm.patch && \\
    pip install shmem-cu13==3.4.5 && ARCHS="9.0" pip install -v . && \\
    apt-get purge -y headers && popd; \\
    fi
"""
WORKFLOW = """
    jobs:
      image:
        steps:
          - uses: docker/build-push-action@v6
            with:
              file: ./docker/Dockerfile.ci
              build-args: |
                FROM_IMAGE=example.org/nvidia/pytorch:25.09-py3
    """


@pytest.fixture
def commit(project, tree):
    def write(files):
        tree(files)
        return project.commit()

    return write


@pytest.fixture
def base(commit):
    return commit(
        {
            "docker/Dockerfile.ci": HEAD + TAIL,
            "docker/Dockerfile.other": HEAD + LIBRARY,
            "docker/comm.patch": "a\n",
            ".github/workflows/ci.yml": WORKFLOW,
        }
    )


def changes(build):
    return {(one["kind"], one["name"]): (one["before"], one["after"]) for one in build["changes"]}


def test_a_library_that_moves_into_the_image_of_ci_and_the_revert(project, commit, base):
    moved = commit({"docker/Dockerfile.ci": HEAD + LIBRARY + TAIL, "docker/Dockerfile.other": HEAD})
    ci, other = project("image-diff", base, moved, "--json").json["builds"]
    assert (ci["dockerfile"], ci["target"], ci["built_by_ci"]) == (
        "docker/Dockerfile.ci",
        "tests",
        True,
    )
    assert (other["dockerfile"], other["built_by_ci"]) == ("docker/Dockerfile.other", False)
    added = {
        ("arg", "WITH_COMM"): "True",
        ("arg", "COMM_COMMIT"): "abc123",
        ("env", "COMM_HOME"): "/opt/comm",
        ("env", "LD_LIBRARY_PATH"): "/opt/lib:${LD_LIBRARY_PATH}",
        ("pip", "shmem-cu13"): "3.4.5",
        (
            "pip",
            "Comm",
        ): "https://example.org/Comm.git at abc123, patched by docker/comm.patch, ARCHS=9.0",
        ("apt", "verbs"): "unpinned",
        ("git", "https://example.org/Comm.git"): "abc123",
        ("file", "/opt/comm/include"): "link to /usr/include",
        ("file", "docker/comm.patch"): project.git("rev-parse", "HEAD:docker/comm.patch")[:12],
    }
    assert changes(ci) == {key: (None, value) for key, value in added.items()}
    assert ci["rebuilt_from"] == {"path": "docker/Dockerfile.ci", "line": 3}
    reverted, _ = project("image-diff", moved, base, "--json").json["builds"]
    assert changes(reverted) == changes(other) == {k: (value, None) for k, value in added.items()}
    text = project("image-diff", base, moved).stdout
    assert "+ pip  shmem-cu13: 3.4.5" in text and "CI runs 1 of them" in text


def test_code_comments_and_ignored_arguments_change_no_image(project, commit, base):
    files = {
        "a.py": "",
        "docker/Dockerfile.ci": f"# why\n{HEAD}\n{TAIL}",
        ".github/workflows/ci.yml": WORKFLOW.replace("25.09", "25.10"),
    }
    assert project("image-diff", base, commit(files)).stdout == "No image changed.\n"


def test_an_argument_of_ci_changes_the_base(project, commit, base):
    after = commit({".github/workflows/ci.yml": WORKFLOW.replace("FROM_IMAGE", "BASE")})
    (build,) = project("image-diff", base, after, "--json").json["builds"]
    assert [tag[-9:] for tag in changes(build)["base", "image"]] == ["26.04-py3", "25.09-py3"]


def test_locked_versions_and_steps_that_are_not_understood_show(project, commit):
    lock = '[[package]]\nname = "a"\nversion = "{}"\nsource = {{ registry = "r" }}\n'
    image = "FROM a\nCOPY . /src\nRUN cd /src && uv sync && tune {}\n"
    first = commit({"Dockerfile": image.format(1), "uv.lock": lock.format("1.0")})
    second = commit({"uv.lock": lock.format("2.0")})
    third = commit({"Dockerfile": image.format(2)})
    (build,) = project("image-diff", first, second, "--json").json["builds"]
    assert changes(build) == {("pip", "a"): ("1.0", "2.0")}
    (build,) = project("image-diff", second, third, "--json").json["builds"]
    assert list(changes(build)) == [("run", "Dockerfile:3")]


def test_a_bare_repository_gives_differences_and_the_findings_that_are_new(project, commit, base):
    files = {
        "docker/Dockerfile.ci": f"{HEAD}RUN pip install a-cu12\n{TAIL}",
        ".github/workflows/ci.yml": f"\n\n{WORKFLOW}",
        "testyard.toml": "[",
    }
    head, bare = commit(files), project.trace / "bare.git"
    project.git("clone", "--bare", ".", str(bare))
    (difference,) = image_differences(bare, base, head)
    assert [change.name for change in difference.changes] == ["a-cu12"]
    assert [one.rule for one in stack_diagnostics(bare, base)] == ["unused-build-arg"]
    assert [one.rule for one in added_diagnostics(bare, base, head)] == [
        "cuda-mismatch",
        "unreadable",
    ]


def test_an_unknown_revision_is_wrong_use(project, base):
    answer = project("image-diff", base, "nowhere")
    assert answer.status == 2 and "'nowhere' is no commit" in answer.stderr


def test_check_with_a_base_fails_only_the_change_that_brought_the_error(project, commit, base):
    broken = commit({"docker/Dockerfile.ci": f"{HEAD}RUN pip install a-cu12\n"})
    assert project("check", "--base", base).status == 1
    assert project("check", "--base", broken).status == 0
