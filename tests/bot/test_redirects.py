"""Addresses that have moved. Each host is a server on a port of its own."""

import json
import shutil

import pytest
from harness import missing
from services.fake_github import FakeGitHub
from services.hosted import git
from services.loopback import Server
from services.yard import Pull, files

from testyard.core.workspace.checkout import Mirror, NotFetched
from testyard.core.workspace.git import GitError, run_git
from testyard.forge.api import Token
from testyard.forge.client import Forge
from testyard.forge.errors import ForgeRefused
from testyard.forge.values import Address

pytestmark = pytest.mark.parametrize("host", ["github"], indirect=True)


class Moved(Server):
    def __init__(self, to):
        self.requests = []
        super().__init__(
            lambda one: self.requests.append(one) or (307, {"Location": to + one.target}, b"")
        )


@pytest.fixture
def moved():
    made = []
    yield lambda to: made.append(Moved(to)) or made[-1]
    for server in made:
        server.close()


@pytest.fixture
def elsewhere(tmp_path):
    site = FakeGitHub(tmp_path / "elsewhere")
    yield site
    site.close()


def test_a_submodule_whose_address_redirects_is_fetched(yard, host, moved, elsewhere, tmp_path):
    library = elsewhere.create_repository(tmp_path / "library", {"kernel.cu": "1"})
    old, hosted = moved(elsewhere.url), host(files("test -e lib/kernel.cu"), private=True)
    yard.configure(hosted).start()
    git(hosted.work, "clone", "-q", library.bare, "lib")
    modules = f'[submodule "lib"]\npath = lib\nurl = {old.url}/{library.name}.git\n'
    pull = Pull(hosted, {".gitmodules": modules})
    pull.say("/bot run")
    pull.reply("Run 1 passed")
    assert old.requests and not any(one.headers["Authorization"] for one in old.requests)


@pytest.fixture
def forge(hosted, moved, receiver):
    """One whose every answer is a redirect to `receiver`."""
    client = Forge(Address("github", moved(receiver.url).url, hosted.name), Token(hosted.token))
    yield client
    client.close()


def test_the_token_follows_no_redirect_of_the_forge(forge, receiver, tmp_path):
    with pytest.raises(ForgeRefused, match="it has moved"):
        forge.repository()
    url = forge.address.clone_url
    mirror = Mirror(tmp_path / "mirror", url, forge.git_environment)
    for call in (mirror.remote_tips, lambda: mirror.fetch("refs/heads/main", "1" * 40)):
        with pytest.raises(NotFetched, match="307"):
            call()
    # A submodule can name the repository itself, in any spelling that gets the token.
    for spelling in (f"{url}/", f"{url}/wiki", url.replace("//", "//alice@")):
        with pytest.raises(GitError, match="307"):
            run_git(mirror.path, "ls-remote", spelling, env=mirror.environment())
    assert not receiver.requests


def test_lfs_follows_a_redirect_without_the_token(forge, receiver, hosted):
    if not shutil.which("git-lfs"):
        missing("Git LFS")
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'1' * 64}\nsize 1\n"
    hosted.push("main", {"weights": pointer})
    git(hosted.work, "remote", "add", "origin", forge.address.clone_url)
    with pytest.raises(GitError):  # the receiver has no such file
        run_git(hosted.work, "lfs", "fetch", "origin", "HEAD", env=forge.git_environment())
    assert json.loads(receiver.requests[0].body)["operation"] == "download"
    assert not any(one.headers["Authorization"] for one in receiver.requests)
