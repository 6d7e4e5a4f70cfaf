import subprocess
from functools import cache

import pytest

from tests.support.processes import ROOT
from tests.upgrades.releases import COMMITS, LAST, Release, unpack


@pytest.fixture(scope="session")
def release_folder(tmp_path_factory):
    @cache
    def folder(number):
        try:
            return unpack(number, tmp_path_factory.mktemp(f"release-{number}"))
        except (OSError, subprocess.CalledProcessError):
            pytest.skip(f"needs git and a clone that holds commit {COMMITS[number]}: run git fetch --unshallow")

    return folder


@pytest.fixture
def release(spawn, release_folder):
    return lambda number: Release(spawn, release_folder(number))


@pytest.fixture
def old(release):
    """The last release, which alone must work beside today's code."""
    return release(LAST)


@pytest.fixture
def new(spawn):
    return Release(spawn, ROOT)
