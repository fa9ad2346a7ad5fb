import pytest
from services.yard import Pull, files

pytestmark = pytest.mark.parametrize("host", ["github"], indirect=True)

IMAGE = '[[stage]]\nname = "image"\ndockerfile = "Dockerfile"\non_request = true\n'
DOCKERFILE = """FROM nvidia/cuda:{}-devel-ubuntu24.04
RUN pip install torch==2.9.0 --index-url https://wheels.example.org/whl/cu128
"""


def test_the_comment_shows_what_a_change_does_to_the_images_that_ci_builds(yard, host):
    old, new = DOCKERFILE.format("12.8.1"), DOCKERFILE.format("13.0.0")
    hosted = host(files(config=IMAGE) | {"Dockerfile": old, "Dockerfile.dev": "FROM a:1\n"})
    yard.configure(hosted).start()
    pull = Pull(hosted, {"Dockerfile.dev": "FROM a:2\n"})
    assert "####" not in pull.ask("/bot run", "Run 1 passed")

    pull.push({"Dockerfile": new})
    comment = pull.ask("/bot run", "Run 2 passed")
    assert "nvidia/cuda:12.8.1-devel-ubuntu24.04 -> nvidia/cuda:13.0.0-devel" in comment
    assert "Dockerfile:2: error: " in comment
    assert "Dockerfile.dev" not in comment
