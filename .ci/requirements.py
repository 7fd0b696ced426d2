"""Prints what pyproject.toml requires, in the form of a requirements file."""

import argparse
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
groups = {"core": project["dependencies"], **project["optional-dependencies"]}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("extras", nargs="+", choices=list(groups))
parser.add_argument("--lowest", action="store_true", help="pin each package to its lower bound")
arguments = parser.parse_args()

for requirement in (each for extra in arguments.extras for each in groups[extra]):
    if arguments.lowest and ">=" not in requirement:
        sys.exit(f"{requirement} has no lower bound")
    print(requirement.replace(">=", "==") if arguments.lowest else requirement)
