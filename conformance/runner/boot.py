"""What a worker's Python runs first, by its path: `boot.py TASK ...`. It needs only Python 3.10.

In another environment than the runner's, it makes `moespec` the runner's own package, and lends nothing else.
"""

import json
import os
import platform
import runpy
import sys
import sysconfig
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from typing import Any

VARIABLE = "MOESPEC_PACKAGE"
MARK = "moespec-environment "
_OPTIONAL = ("ml_dtypes", "mpi4py", "torch")


class _Lender:
    """It goes before every other finder, so that a moespec which is installed there is not mixed in."""

    def __init__(self, folders: list[str]) -> None:
        self._parents = [os.path.dirname(folder) for folder in folders]

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        ours = name.partition(".")[0] == "moespec"
        return PathFinder.find_spec(name, path or self._parents) if ours else None


def describe() -> dict[str, Any]:
    """What the runner has to know of an environment. Nothing is imported from it."""
    from importlib.metadata import distributions, entry_points

    installed = (each for name in ("numpy", "ml_dtypes") for each in distributions(name=name))
    points = entry_points(group="moespec.backends")
    return {
        "scripts": sysconfig.get_path("scripts"),
        "modules": [name for name in ("numpy", *_OPTIONAL) if find_spec(name)],
        "versions": {
            "python": platform.python_version(),
            **{each.name.lower().replace("-", "_"): each.version for each in reversed(list(installed))},
        },
        "backends": [(each.name, each.value) for each in points if each.dist and each.dist.name != "moespec"],
    }


def _borrow(folders: list[str], version: str) -> None:
    sys.meta_path.insert(0, _Lender(folders))
    vars(import_module("moespec")).update(__path__=folders, __version__=version)


def _main(task: str, *arguments: str) -> None:
    if task == "describe":
        print(f"\n{MARK}{json.dumps(describe())}")
    elif task == "torchrun":
        del sys.argv[1]
        runpy.run_module("torch.distributed.run", run_name="__main__", alter_sys=True)
    else:
        worker = import_module("moespec.conformance.runner.worker")
        sys.exit((worker.joined if task == "joined" else worker.main)(*arguments))


# A process that an adapter spawns runs this file again under the second name.
if __name__ in ("__main__", "__mp_main__") and VARIABLE in os.environ:
    _borrow(*json.loads(os.environ[VARIABLE]))
if __name__ == "__main__":
    # The files beside this one must not shadow what an adapter imports.
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(os.path.realpath(__file__))]
    _main(*sys.argv[1:])
