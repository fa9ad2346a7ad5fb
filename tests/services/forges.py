"""Fixtures that run a test on both forges. A conftest takes them all with `import *`."""

import itertools

import pytest

from services.fake_github import github
from services.gitea import gitea
from services.loopback import Receiver

__all__ = ["gitea", "github", "host", "hosted", "receiver"]


@pytest.fixture(params=["github", "gitea"])
def host(request, tmp_path):
    """Makes a `Hosted` repository whose `main` holds these files.

    For one forge alone: `@pytest.mark.parametrize("host", ["gitea"], indirect=True)`.
    """
    site, made, numbers = request.getfixturevalue(request.param), [], itertools.count()

    def create(files=None, *, private=False):
        work = tmp_path / f"hosted-{next(numbers)}"
        made.append(site.create_repository(work, files or {"README": "1\n"}, private=private))
        return made[-1]

    yield create
    for repository in made:
        repository.close()


@pytest.fixture
def hosted(host):
    return host()


@pytest.fixture
def receiver():
    server = Receiver()
    yield server
    server.close()
