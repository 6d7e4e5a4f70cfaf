"""Prints pip constraints that hold each of the package's requirements at its lower bound."""

import re
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in requirements:
            bound = re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement)
            assert bound, f"{requirement} has no lower bound"
            print(f"{bound[1]}=={bound[2]}")
    print("gunicorn==21.2.0")  # No requirement, but stopping/servers.py relies on names that it does not document.
