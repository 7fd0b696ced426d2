"""Finding a backend's class from NAME, FILE.py[:CLASS] or MODULE:CLASS, and reading its claims."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Mapping, Sequence, Set
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from .backend import Backend, Unavailable

GROUP = "moespec.backends"
# The launcher of a backend that overrides `run_ranks`.
IN_PROCESS = "in-process"


def registered() -> list[str]:
    """The names of the installed adapters. Nothing is imported."""
    return sorted(entry_points(group=GROUP).names)


def find_backend(spec: str) -> type[Backend]:
    """Import the class. This runs the vendor's code, so the runner does it in a worker only."""
    source, _, name = spec.rpartition(":")
    if spec.endswith(".py"):
        found = _only_backend(_import_file(Path(spec)), spec)
    elif not source:
        found = _load_registered(spec)
    else:
        module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
        found = getattr(module, name, None)
        if found is None:
            offered = ", ".join(key for key, value in vars(module).items() if _is_backend(value)) or "none"
            raise Unavailable(f"{source} has no class '{name}'; its backends: {offered}")
    if not _is_backend(found):
        raise Unavailable(f"{spec} is not a subclass of moespec.conformance.Backend")
    backend: type[Backend] = found
    if backend.run is Backend.run and backend.run_ranks is Backend.run_ranks:
        raise Unavailable(f"{backend.__name__} needs a method `run(self, op, inputs, attrs)`")
    return backend


def _only_backend(module: ModuleType, source: str) -> Any:
    own = {
        key: value
        for key, value in vars(module).items()
        if _is_backend(value) and value.__module__ == module.__name__
    }
    if len(own) != 1:
        raise Unavailable(f"give {source}:CLASS; its backends: {', '.join(own) or 'none'}")
    return own.popitem()[1]


def _is_backend(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Backend) and value is not Backend


def target_of(name: str, points: Sequence[tuple[str, str]]) -> str:
    """The MODULE:CLASS that has this name, among pairs of both."""
    matches = {target for each, target in points if each == name}
    if len(matches) > 1:
        raise Unavailable(f"several packages register that name; give one of {', '.join(sorted(matches))}")
    if not matches:
        names = ", ".join(sorted({each for each, _ in points}))
        raise Unavailable(f"no backend has that name; give FILE.py:CLASS, MODULE:CLASS or one of {names}")
    return matches.pop()


def _load_registered(name: str) -> Any:
    target = target_of(name, [(each.name, each.value) for each in entry_points(group=GROUP)])
    return EntryPoint(name, target, GROUP).load()


def _import_module(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = Path(os.path.expanduser(path))
    if not path.is_file():
        raise Unavailable(f"there is no file {path}")
    path = path.resolve()
    # The file may import its neighbours. It gets a name of its own, since it could be called torch.py.
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"moespec_adapter_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except ImportError as error:
        if "relative import" not in str(error):
            raise
        return _import_from_package(path)
    return module


def _import_from_package(path: Path) -> ModuleType:
    root = next(folder for folder in path.parents[1:] if not (folder / "__init__.py").exists())
    # First, so that an installed copy of the package cannot take the place of the file that was named.
    sys.path.insert(0, str(root))
    return importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))


def declared_by(backend: Backend | type[Backend]) -> dict[str, Any]:
    """What the adapter says of itself, as JSON for `Claims`. A class has no device to describe."""
    if not isinstance(getattr(backend, "name", None), str):
        raise Unavailable("the adapter needs a `name` that is a string")
    backend_class = backend if isinstance(backend, type) else type(backend)
    device = {} if isinstance(backend, type) else backend.describe()
    return {
        "name": backend.name,
        "opset": backend.opset if type(backend.opset) is int else repr(backend.opset),
        "supports": _lists_by_operator(backend, "supports"),
        "limits": _lists_by_operator(backend, "limits"),
        "options": _words(backend.options),
        "refuses_invalid": bool(backend.refuses_invalid),
        "views": backend.views is True,
        "simulated": bool(backend.simulated),
        "device": {str(key): str(value) for key, value in device.items()},
        "launcher": str(backend.launcher) if backend_class.run_ranks is Backend.run_ranks else IN_PROCESS,
    }


def _lists_by_operator(backend: Backend | type[Backend], member: str) -> dict[str, list[str]]:
    lists = getattr(backend, member, None)
    if not isinstance(lists, Mapping):
        raise Unavailable(f"the adapter needs `{member}` as a dict of lists by operator name")
    return {str(op): _words(words) for op, words in lists.items()}


def _words(words: Iterable[object]) -> list[str]:
    if isinstance(words, str):
        return [words]
    # A set has no order of its own, and shards must state equal claims.
    listed = [getattr(word, "__name__", str(word)) for word in words]
    return sorted(listed) if isinstance(words, Set) else listed
