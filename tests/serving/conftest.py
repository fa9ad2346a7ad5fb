import shutil

import pytest
from harness import REPOSITORY
from services.bench import Bench


@pytest.fixture
def bench(project):
    return Bench(project)


@pytest.fixture
def example(project):
    """The project is `examples/serving`."""
    litter = shutil.ignore_patterns("__pycache__", ".testyard", "dist")
    shutil.copytree(
        REPOSITORY / "examples/serving", project.root, ignore=litter, dirs_exist_ok=True
    )
    return project
