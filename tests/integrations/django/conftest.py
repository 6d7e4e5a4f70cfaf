import shutil
from pathlib import Path

import pytest

from tests.integrations.sites import copy_example


@pytest.fixture
def project(tmp_path):
    """The example site with the files of ./project laid over it, in the folder that processes start in."""
    copy_example("django_site", tmp_path)
    shutil.copytree(Path(__file__).with_name("project"), tmp_path, dirs_exist_ok=True)
