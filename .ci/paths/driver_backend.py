"""A backend that hands each call to driver.cc, started by the command in $MOESPEC_DRIVER."""

import os
import shlex
import struct
import subprocess
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from moespec import OPSET_VERSION, infer
from moespec.conformance import Backend
from moespec.spec.onnx.model import element_type
from moespec.spec.registry import operator
from moespec.spec.tensors import Array, Attrs, Tensors, dtype_of

# The operators that use the microkernels on one rank.
OPERATORS = (
    "TopKRouter",
    "RaggedMatMul",
    "Combine",
    "Experts",
    "QuantizedExperts",
    "QuantizedRaggedMatMul",
    "ExpertChoiceMoE",
    "DispatchFFNCombine",
)


class DriverBackend(Backend):
    name = "cpu-driver"
    opset = OPSET_VERSION
    supports: Mapping[str, tuple[str, ...]] = {name: operator(name).dtypes for name in OPERATORS}
    limits: Mapping[str, tuple[str, ...]] = {"DispatchFFNCombine": ("world_size == 1",)}
    simulated = True

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        command = shlex.split(os.environ["MOESPEC_DRIVER"])
        self._driver = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._driver.stdin and self._driver.stdout  # noqa: PT018
        self._to, self._from = self._driver.stdin, self._driver.stdout
        self._path = self._from.readline().decode().strip()
        if self._path != os.environ["MOESPEC_ISA"]:
            raise RuntimeError(f"the driver did not start on the path {os.environ['MOESPEC_ISA']}")

    def run(self, op: str, inputs: Tensors, attrs: Attrs) -> Tensors:
        schema = operator(op)
        parts = [_text(op)]
        for name, attribute in schema.attributes.items():
            value = attrs[name]
            is_float = attribute.type == "number"
            parts.append(
                _text(value) if isinstance(value, str) else struct.pack("<f" if is_float else "<q", value)
            )
        self._send(parts, map(inputs.get, schema.inputs))
        signatures = {name: (array.dtype.name, array.shape) for name, array in inputs.items()}
        outputs = infer(op, signatures, attrs)
        return {name: self._receive(dtype_of(dtype), shape) for name, (dtype, shape) in outputs.items()}

    def run_internal(
        self,
        op: str,
        inputs: Iterable[Array | None],
        attrs: Iterable[float],
        outputs: Iterable[tuple[Any, Any]],
    ) -> list[Array]:
        """An operator outside the standard. `outputs` has the type and shape of each."""
        self._send([_text(op), *(struct.pack("<d", value) for value in attrs)], inputs)
        return [self._receive(dtype, shape) for dtype, shape in outputs]

    def describe(self) -> Mapping[str, str]:
        return {"device": f"{self._path} microkernels, emulated"}

    def _send(self, parts: list[bytes], inputs: Iterable[Array | None]) -> None:
        for array in inputs:
            if array is None:
                parts.append(_numbers(0))
            else:
                parts += [_numbers(element_type(array.dtype.name), array.ndim, *array.shape), array.tobytes()]
        self._to.write(b"".join(parts))
        self._to.flush()

    def _receive(self, dtype: Any, shape: Any) -> Array:
        (size,) = struct.unpack("<q", self._read(8))
        return np.frombuffer(self._read(size), dtype).reshape(shape)

    def _read(self, size: int) -> bytes:
        data = self._from.read(size)
        if len(data) < size:
            status = self._driver.wait()
            self._start()
            raise RuntimeError(f"the driver ended with status {status}")
        return data


def _numbers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


def _text(text: str) -> bytes:
    return _numbers(len(text.encode())) + text.encode()
