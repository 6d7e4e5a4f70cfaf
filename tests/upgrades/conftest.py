import subprocess

import pytest

from tests.support.processes import ROOT
from tests.upgrades.releases import RELEASE_1, Release, unpack_release_1


@pytest.fixture(scope="session")
def release_1_folder(tmp_path_factory):
    try:
        return unpack_release_1(tmp_path_factory.mktemp("release-1"))
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git and a clone that holds commit {RELEASE_1}: run git fetch --unshallow")


@pytest.fixture
def old(spawn, release_1_folder):
    return Release(spawn, release_1_folder)


@pytest.fixture
def new(spawn):
    return Release(spawn, ROOT)
