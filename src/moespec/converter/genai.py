"""The configuration of a folder for onnxruntime-genai."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from moespec.documents import MAX_TYPED_BYTES, read_json
from moespec.errors import FormatError, MoespecError
from moespec.runtime.library import library_name

CONFIG_FILE = "genai_config.json"

# These run MoE nodes themselves, and would have to hand ours to the CPU.
_GPU_PROVIDERS = ("cuda", "webgpu", "nvtensorrtrtx")


class Config:
    def __init__(self, folder: Path) -> None:
        self._path = folder / CONFIG_FILE
        self._document = read_json(self._path, limit=MAX_TYPED_BYTES)
        model = self._document.get("model")
        if not isinstance(model, dict) or not isinstance(model.get("decoder"), dict):
            raise FormatError(f"{self._path} has no model.decoder, as one for onnxruntime-genai does")
        self._decoder = model["decoder"]
        self._parts = list(_parts(model))

    def model_files(self) -> list[str]:
        return [_file_of(part) for part in self._parts]

    def require_convertible(self, file: str) -> None:
        for options in self._session_options([file]):
            for provider in options.get("provider_options") or ():
                if gpu := next((name for name in provider if name.lower() in _GPU_PROVIDERS), None):
                    raise MoespecError(
                        f"{self._path} runs {file} on {gpu}, and our kernels in onnxruntime run on the CPU; "
                        "build the model for the CPU, and convert that"
                    )
            if (other := options.get("custom_ops_library")) not in (None, library_name()):
                raise MoespecError(
                    f"{self._path} loads the library {other!r}, and onnxruntime-genai takes only one"
                )

    def with_library(self, files: Collection[str]) -> bytes:
        """genai loads a library from nowhere but the model's folder, so it is named without a path."""
        for options in self._session_options(files):
            options["custom_ops_library"] = library_name()
        return (json.dumps(self._document, indent=4) + "\n").encode()

    def _session_options(self, files: Collection[str]) -> Iterator[dict[str, Any]]:
        """A part that has none of its own runs with the decoder's."""
        for part in self._parts:
            if _file_of(part) in files:
                owner = part if "session_options" in part else self._decoder
                options = owner.setdefault("session_options", {})
                providers = options.get("provider_options") or [] if isinstance(options, dict) else None
                if not isinstance(providers, list) or not all(isinstance(each, dict) for each in providers):
                    raise FormatError(f"{self._path} has session_options that onnxruntime-genai cannot read")
                yield options


def _parts(model: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The entries that name a file: the decoder, the stages of its pipeline, a vision model and so on."""
    pending: list[Any] = [model]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            if isinstance(value.get("filename"), str):
                yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def _file_of(part: dict[str, Any]) -> str:
    return Path(part["filename"]).as_posix()
