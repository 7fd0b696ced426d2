"""JSON files, and the stored formats of ``schemas/formats``. Whatever is read may come from a stranger."""

import json
import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from referencing import Registry, Resource

from moespec.errors import FormatError
from moespec.files import read_bytes
from moespec.spec.registry import OPSET_VERSION, SCHEMAS, SUITE_VERSION
from moespec.text import shorten

MAX_JSON_BYTES = 32 << 20
MAX_TYPED_BYTES = 1 << 20
# An empty list takes 3 bytes in a file and 64 in memory. A report has a few lists and objects for each case.
_MAX_BRACKETS = 2_000_000
_UNITS = {"maxItems": "entries", "maxProperties": "entries", "maxLength": "characters"}


def read_json(path: Path, kind: str | None = None, limit: int = MAX_JSON_BYTES) -> dict[str, Any]:
    return parse_json(read_bytes(path, limit), path, kind)


def parse_json(data: bytes, path: Path, kind: str | None) -> dict[str, Any]:
    """Read an object, in any encoding that an editor saves, and hold it to ``schemas/formats/KIND.json``.

    Without a kind the file is another library's, which may repeat keys and write Infinity.
    """
    if kind and data.count(b"[") + data.count(b"{") > _MAX_BRACKETS:
        raise FormatError(f"{path} has more lists and objects than its limit of {_MAX_BRACKETS:,}")
    strict: dict[str, Any] = {"object_pairs_hook": _unique, "parse_float": _finite, "parse_constant": _finite}
    try:
        document = json.loads(data, **strict if kind else {})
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
    if kind:
        _refuse_newer(document, kind, path)
        check_format(document, kind, str(path))
    if not isinstance(document, dict):
        raise FormatError(f"{path} does not hold a JSON object")
    return document


def check_format(document: object, kind: str, source: str) -> None:
    try:
        error = next(_validator(kind).iter_errors(document), None)
    except RecursionError:
        raise FormatError(f"{source} is nested too deeply") from None
    if error is not None:
        error = best_match([error])
        place = "" if error.json_path == "$" else f", at {error.json_path.removeprefix('$.')}"
        message = "it is empty" if error.validator_value == r"\S" else error.message
        if unit := _UNITS.get(str(error.validator)):
            message = f"it is too long: the limit is {error.validator_value:,} {unit}"
        elif len(message) >= 300:
            # It quotes the offending value first, and that may be most of the file.
            message = f"{message[:100]} ... {message[-150:]}"
        raise FormatError(f"{source}{shorten(place, 200)}: {message}")


def dump_json(kind: str, document: Mapping[str, Any]) -> bytes:
    """The document under its format's name and version, with each entry of a list on one line."""
    entries = []
    for key, value in {"format": f"moespec-{kind}", "version": _version(kind), **document}.items():
        if isinstance(value, list) and value:
            text = "[\n" + ",\n".join(f"  {json.dumps(item, allow_nan=False)}" for item in value) + "\n]"
        else:
            text = json.dumps(value, indent=2, allow_nan=False)
        entries.append(f'"{key}": {text}'.replace("\n", "\n  "))
    return ("{\n  " + ",\n  ".join(entries) + "\n}\n").encode()


def as_json(value: Any) -> Any:
    """The value as it reads back from strict JSON, with NaN and the infinities as strings."""
    return json.loads(json.dumps(value, default=dict), parse_constant=str)


def _refuse_newer(document: object, kind: str, path: Path) -> None:
    """This comes first, since whatever else is unknown in such a file is no fault of the file."""
    for what, keys, newest in (
        ("format", ["version"], _version(kind)),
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


def _version(kind: str) -> int:
    """The newest, which is the one that is written."""
    known = _schemas()[f"{kind}.json"]["properties"]["version"]
    return int(known.get("const") or max(known["enum"]))


@cache
def _schemas() -> dict[str, Any]:
    return {path.name: json.loads(path.read_bytes()) for path in (SCHEMAS / "formats").glob("*.json")}


@cache
def _validator(kind: str) -> Draft202012Validator:
    resources = ((name, Resource.from_contents(schema)) for name, schema in _schemas().items())
    registry: Registry[Any] = Registry().with_resources(resources)
    return Draft202012Validator(_schemas()[f"{kind}.json"], registry=registry.crawl())
