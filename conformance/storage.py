"""Reading and writing the stored formats. Whatever is read may come from a stranger."""

import json
import math
import secrets
import stat
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from referencing import Registry, Resource

from ..spec.errors import MoespecError
from ..spec.registry import OPSET_VERSION, SCHEMAS
from .cases import SUITE_VERSION
from .execution import shorten

FORMAT_VERSION = 1
MAX_JSON_BYTES = 32 << 20
MAX_TYPED_BYTES = 1 << 20


class FormatError(MoespecError):
    """A file is missing, too large, or not what it should be."""

    def __init__(self, message: str) -> None:
        # It quotes the file's own keys and values, which must not pass for further lines of ours.
        super().__init__(shorten(message.replace("\n", "\\n")))


def inside(folder: Path, name: str) -> Path:
    """The path of a folder's file. No name or link may lead out of the folder."""
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts or "\\" in name or "\0" in name:
        raise FormatError(f"{name!r} is not a path inside {folder}")
    path = folder
    for part in relative.parts:
        path = path / part
        if path.is_symlink():
            raise FormatError(f"{path} is a symbolic link, which is not followed here")
    return path


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(f"{path} is not a regular file")
        if status.st_size > limit:
            raise FormatError(f"{path} has {status.st_size:,} bytes, more than its limit of {limit:,}")
        return path.read_bytes()
    except FileNotFoundError:
        raise FormatError(f"{path} is missing") from None
    except OSError as error:
        raise FormatError(f"{path} cannot be read: {error.strerror}") from None


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise FormatError(f"{path} is a file, and a folder is needed there") from None
    except OSError as error:
        raise FormatError(f"the folder {path} cannot be made: {error.strerror}") from None


def write_bytes(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """Write a whole file or none of it."""
    make_folder(path.parent)
    draft = path.with_name(f".writing-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            file.writelines(pieces)
        draft.replace(path)
    except OSError as error:
        raise FormatError(f"{path} cannot be written: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)


def read_json(path: Path, kind: str, limit: int = MAX_JSON_BYTES) -> dict[str, Any]:
    """Read a file of the format ``schemas/formats/KIND.json``, in any encoding that an editor saves."""
    data = read_bytes(path, limit)
    try:
        document = json.loads(data, object_pairs_hook=_unique, parse_float=_finite, parse_constant=_finite)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        hint = "JSON has no comments and no comma before a closing bracket"
        raise FormatError(f"{path} is not JSON at {place}: {error.msg} ({hint})") from None
    except UnicodeDecodeError:
        raise FormatError(f"{path} is not Unicode text; save it as UTF-8") from None
    except RecursionError:
        raise FormatError(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise FormatError(f"{path}: {error}") from None
    _refuse_newer(document, path)
    check_format(document, kind, str(path))
    return dict(document)


def check_format(document: object, kind: str, source: str) -> None:
    try:
        error = next(_validator(kind).iter_errors(document), None)
    except RecursionError:
        raise FormatError(f"{source} is nested too deeply") from None
    if error is not None:
        error = best_match([error])
        place = "" if error.json_path == "$" else f", at {error.json_path.removeprefix('$.')}"
        message = "it is empty" if error.validator_value == r"\S" else error.message
        if len(message) >= 300:
            # It quotes the offending value first, and that may be most of the file.
            message = f"{message[:100]} ... {message[-150:]}"
        raise FormatError(f"{source}{shorten(place, 200)}: {message}")


def dump_json(kind: str, document: Mapping[str, Any]) -> bytes:
    """The document under its format's name and version, with each entry of a list on one line."""
    entries = []
    for key, value in {"format": f"moespec-{kind}", "version": FORMAT_VERSION, **document}.items():
        if isinstance(value, list) and value:
            text = "[\n" + ",\n".join(f"  {json.dumps(item, allow_nan=False)}" for item in value) + "\n]"
        else:
            text = json.dumps(value, indent=2, allow_nan=False)
        entries.append(f'"{key}": {text}'.replace("\n", "\n  "))
    return ("{\n  " + ",\n  ".join(entries) + "\n}\n").encode()


def as_json(value: Any) -> Any:
    """The value as it reads back from strict JSON, with NaN and the infinities as strings."""
    return json.loads(json.dumps(value, default=dict), parse_constant=str)


def _refuse_newer(document: object, path: Path) -> None:
    """This comes first, since whatever else is unknown in such a file is no fault of the file."""
    for what, keys, newest in (
        ("format", ["version"], FORMAT_VERSION),
        ("opset", ["opset_version"], OPSET_VERSION),
        ("suite", ["selection", "suite_version"], SUITE_VERSION),
    ):
        value = document
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        if isinstance(value, int | float) and value > newest:
            raise FormatError(
                f"{path} has {what} version {shorten(str(value), 20)}, and this release knows none above "
                f"{newest}; upgrade moespec to read it"
            )


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {shorten(key, 100)!r} appears twice in one object")
        found[key] = value
    return found


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{shorten(text, 30)} is not a finite number")
    return value


@cache
def _validator(kind: str) -> Draft202012Validator:
    schemas = {path.name: json.loads(path.read_bytes()) for path in (SCHEMAS / "formats").glob("*.json")}
    registry: Registry[Any] = Registry().with_resources(
        (name, Resource.from_contents(schema)) for name, schema in schemas.items()
    )
    return Draft202012Validator(schemas[f"{kind}.json"], registry=registry.crawl())
