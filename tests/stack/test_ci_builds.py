"""Builds and cells as CI systems, Makefiles and stages ask for them."""

IMAGE = """
    ARG TOOLKIT=12.8.1
    FROM nvidia/cuda:${TOOLKIT}-devel AS ci
    ARG WHEELS=cu128
    RUN pip install torch --index-url https://wheels.example.org/whl/${WHEELS}
    """
WORKFLOW = ".github/workflows/a.yml"


def test_each_cell_is_a_build_and_excluded_ones_are_none(found):
    workflow = """
        jobs:
          build:
            strategy:
              matrix:
                toolkit: [12.8.1, 13.0.1]
                wheels: [cu128, cu130]
                exclude:
                  - {toolkit: 12.8.1, wheels: cu130}
                  - {toolkit: 13.0.1, wheels: cu128}
                include:
                  - {toolkit: 13.0.2, wheels: cu129}
            steps:
              - uses: docker/build-push-action@v6
                with:
                  build-args: |
                    TOOLKIT=${{ matrix.toolkit }}
                    WHEELS=${{ matrix.wheels || 'cpu' }}
                    WHEEL=1
                    HTTP_PROXY=none
        """
    assert found({"Dockerfile": IMAGE, WORKFLOW: workflow}) == [
        f"error cuda-mismatch {WORKFLOW}:11",
        f"warning unused-build-arg {WORKFLOW}:18",
    ]


def test_a_matrix_may_come_from_a_json_file_through_another_job(found):
    workflow = """
        jobs:
          list:
            outputs: {cells: "${{ steps.read.outputs.cells }}"}
            steps:
              - id: read
                run: echo "cells=$(jq -c .images ci/cuda.json)" >> "$GITHUB_OUTPUT"
          build:
            strategy:
              matrix:
                cuda: ${{ fromJSON(needs.list.outputs.cells) }}
            uses: ./.github/workflows/build.yml
            with:
              wheels: ${{ matrix.cuda.index }}
        """
    called = """
        on: {workflow_call: {inputs: {wheels: {required: true}}}}
        jobs:
          build:
            env: {WHEELS: "${{ inputs.wheels }}"}
            steps:
              - run: docker buildx build --build-arg WHEELS -t a .
        """
    files = {
        "Dockerfile": IMAGE,
        WORKFLOW: workflow,
        ".github/workflows/build.yml": called,
        "ci/cuda.json": '{"images": [\n {"index": "cu128"},\n {"index": "cu130"}\n]}',
    }
    assert found(files) == ["error cuda-mismatch ci/cuda.json:3"]


def test_a_cell_is_held_against_the_table_on_its_own(found):
    workflow = """
        jobs:
          test:
            strategy:
              matrix:
                include:
                  - {python_version: "3.1", pytorch: 2.10.0, cuda: 128}
                  - {python_version: 3.10, pytorch: 2.10.0, cuda: 128}
                  - {python_version: "3.10", pytorch: 2.10.0, cuda: 128}
                  - {python_version: "3.12", pytorch: 2.12.0, cuda: 128}
        #         - {python_version: "3.8", pytorch: 2.10.0, cuda: 128}
        """
    assert found({WORKFLOW: workflow}) == [
        f"error torch-python {WORKFLOW}:6",
        f"error torch-python {WORKFLOW}:7",
        f"warning cuda-build {WORKFLOW}:9",
    ]
    assert "torch 2.12.0 has no known build for CUDA 12.8" in found.messages


def test_a_job_installs_into_its_container(found):
    workflow = """
        jobs:
          test:
            container: {image: "nvidia/cuda:13.0.1-devel"}
            steps:
              - run: pip install -r ci/needs.txt
        """
    files = {WORKFLOW: workflow, "ci/needs.txt": "a-cu12"}
    assert found(files) == ["error cuda-mismatch ci/needs.txt:1"]


def test_gitlab_jobs_reach_a_build_through_templates_and_scripts(project, found):
    pipeline = """
        .build:
          variables: {STAGE: ci}
          script: [bash ci/build.sh]
        images:
          extends: [.build]
          parallel:
            matrix:
              - {CUDA: 12.8.1}
              - {CUDA: 13.0.1}
        """
    script = 'MORE=("--build-arg TOOLKIT=$CUDA")\ndocker build --target $STAGE ${MORE[@]} .'
    files = {"Dockerfile": IMAGE, ".gitlab-ci.yml": pipeline, "ci/build.sh": script}
    assert found(files) == ["error cuda-mismatch Dockerfile:3"]
    assert ".gitlab-ci.yml:9" in found.messages
    builds = project("stack", "--json").json["builds"]
    assert [one["built_by"][0] for one in builds if one["built_by_ci"]] == [
        "images (12.8.1)",
        "images (13.0.1)",
    ]


def test_make_targets_are_builds_with_their_own_variables(found):
    makefile = (
        "WHEELS ?= cu128\nTOOLKIT ?=\n%_build:\n\t@docker build \\\n"
        "\t  $(if $(TOOLKIT), --build-arg TOOLKIT=$(TOOLKIT)) --build-arg WHEELS=$(WHEELS) \\\n"
        "\t  -f Dockerfile ..\nnew_%: TOOLKIT = 13.0.1\n"
    )
    files = {"docker/Dockerfile": IMAGE, "docker/Makefile": makefile}
    assert found(files) == ["error cuda-mismatch docker/Makefile:1"]
    assert found({"docker/Makefile": makefile + "new_%: WHEELS = cu130\n"}) == []


def test_a_command_within_groovy_is_read(found):
    files = {"Jenkinsfile": '\n\nsh "pip3 install torch==2.9.0 torchvision==0.20.0"\n'}
    assert found(files) == ["error torch-companion Jenkinsfile:2"]


def test_a_stage_is_a_build_that_ci_runs(project, found):
    project.config("""
        [template.image]
        dockerfile = "Dockerfile"
        [[stage]]
        name = "Image"
        extends = "image"
        target = "ci"
        build_args = { WHEELS = "cu130" }
        """)
    assert found({"Dockerfile": IMAGE}) == ["error cuda-mismatch testyard.toml:7"]
    build = project("stack", "--json").json["builds"][0]
    assert (build["built_by_ci"], build["built_by"]) == (True, ["stage Image"])


def test_defaults_that_ci_overrides_only_warn(project, found):
    project.config('[[stage]]\nname = "I"\ndockerfile = "Dockerfile"\nbuild_args.WHEELS = "cu128"')
    files = {"Dockerfile": IMAGE.replace("=cu128", "=cu118")}
    assert found(files) == ["warning cuda-mismatch Dockerfile:3"]


def test_a_follower_must_equal_its_leader(project, found):
    project.config("""
        [[stack.coupling]]
        reason = "both systems test one image"
        leader = { file = "docker/.dev", text = "pytorch:{}" }
        followers = [{ file = "ci/*.yml", text = "TYPE: dev BASE: *pytorch:{}" }]
        """)
    cells = "- TYPE: lts\n  BASE: a/pytorch:25.09-py3\n- TYPE: dev\n  BASE: a/pytorch:{}-py3\n"
    files = {"docker/.dev": "a/pytorch:26.04-py3", "ci/build.yml": cells.format("26.02")}
    assert found(files) == ["error coupling ci/build.yml:4"]
    assert "26.02 must follow docker/.dev:1, which has 26.04: both" in found.messages
    assert found({"ci/build.yml": cells.format("26.04")}) == []
    assert found({"docker/.dev": "moved"}) == ["warning coupling testyard.toml:1"]


def test_a_follower_may_take_any_value_that_an_earlier_job_builds(project, found):
    project.config("""
        [[stack.coupling]]
        leader = { file = "ci.yml", under = "base:", text = "cuda: {}" }
        followers = [{ file = "ci.yml", under = "cloud:", text = "cuda: {}" }]
        """)
    jobs = "base:\n  - cuda: 124\n  - cuda: 126\n# - cuda: 121\ncloud:\n  - cuda: {}\n"
    assert found({"ci.yml": jobs.format(121)}) == ["error coupling ci.yml:6"]
    assert found({"ci.yml": jobs.format(126)}) == []
