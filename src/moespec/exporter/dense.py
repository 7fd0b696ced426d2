"""The linear layers outside the experts, and the embedding: how each is stored, and its nodes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache

import numpy as np
import onnx_ir as ir
import torch

from .builder import Builder, operands, replace
from .kept import Kept, Product
from .matrices import Joined, Matrix
from .policy import FEWEST_QUANTISED_OUTPUTS, Policy
from .rows import Rows, as_matrix
from .storage import Lowered, Storage
from .twin import Twin
from .weights import DataFile, as_one_expert, reshaped

Names = tuple[str, ...]
"""Of the matrices whose rows one product joins."""

_NARROW = (torch.bfloat16, torch.float16)
# Without our kernels a matrix is widened to float32: in the self-check at each step, and otherwise at load,
# but by onnxruntime only up to 1 GiB. So one with more weights than this, as a head has, goes in pieces.
_MOST_WEIGHTS = 1 << 27
# Every piece then starts on a boundary at which it can be mapped.
_PIECE_ROWS = 1 << 15


class Dense:
    def __init__(
        self,
        build: Builder,
        rows: Rows,
        twin: Twin,
        data: DataFile,
        storage: Storage,
        policy: Policy | None,
        kept: Kept,
        log: Lowered,
    ) -> None:
        self._build, self._rows, self._twin, self._data = build, rows, twin, data
        self._storage, self._policy, self._kept, self._log = storage, policy, kept, log
        # A tied matrix, or a layer that runs twice, is stored once.
        self._floats, self._float_type = cache(self._store_floats), cache(self._exact_type)

    def embedding(self, name: str, ids: ir.Value) -> ir.Value:
        op = self._build
        if not (self._policy and self._policy.quantises(name)):
            found = op("Gather", op.initializer(self._floats((name,), self._float_type(name))), ids)
            return found if self._float_type(name) == torch.float32 else _widened(op, found)
        codes, scales = self._policy.dense((name,))
        (count, width), blocks = codes.shape.numpy(), scales.shape.numpy()[1]
        levels, steps = (
            _widened(op, op("Gather", self._view(each, "by_block", (count, blocks, size)), ids))
            for each, size in ((codes, width // blocks), (scales, 1))
        )
        values = op("Mul", op("Sub", levels, op.constant(np.array(128, np.float32))), steps)
        return op("Reshape", values, op("Concat", op("Shape", ids), op.integers(width), axis=0))

    def plain(self, name: str) -> ir.Value:
        """The matrix in float32, for any other use."""
        return self._build.initializer(self._floats((name,), torch.float32))

    def lower(self, linears: Mapping[ir.Node, str], routers: Collection[ir.Node]) -> None:
        """Layers that read the same activations, and are stored alike, become one product."""
        groups: dict[tuple[Callable[[Names], Product], object, ir.Value], dict[ir.Node, str]] = {}
        for node, name in linears.items():
            groups.setdefault((*self._way(name, node in routers), operands(node)[0]), {})[node] = name
        for (store, *_), group in groups.items():
            can_join = store != self._kept.linear or self._kept.can_join(tuple(group.values()))
            for part in [group] if can_join else [{node: name} for node, name in group.items()]:
                self._replace(list(part), store(tuple(part.values())))

    def _way(self, name: str, routes: bool) -> tuple[Callable[[Names], Product], object]:
        """How to store it, and what it must have in common with a matrix to be joined with it."""
        # A router is small, and is to choose as it did.
        if self._policy and not routes and self._policy.quantises(name):
            return self._quantised, None
        if self._storage.keep_codes and not routes and (coding := self._kept.dense_coding((name,))):
            return self._kept.linear, repr(coding)
        if routes or len(self._twin.matrix(name)) < FEWEST_QUANTISED_OUTPUTS:
            return self._wide, None
        dtype = self._float_type(name)
        return self._wide if dtype == torch.float32 else self._narrow, dtype

    def _replace(self, nodes: Sequence[ir.Node], product: Product) -> None:
        # Lowering an earlier group may have replaced x.
        op, rows, x = self._build, self._rows, operands(nodes[0])[0]
        shapes = [operands(node)[1].shape for node in nodes]
        widths, depths = zip(*(shape.numpy() for shape in shapes if shape), strict=True)
        result = product(rows.of(x, depths[0]), rows.count(x), self._bias(nodes, widths))
        parts = [rows.shaped_like(x, as_matrix(result, sum(widths)))]
        if len(nodes) > 1:
            parts = op.many("Split", [*parts, op.integers(*widths)], len(nodes), axis=-1)
        for node, part in zip(nodes, parts, strict=True):
            replace(op.graph, node, [part])

    def _bias(self, nodes: Sequence[ir.Node], widths: Sequence[int]) -> ir.Value | None:
        """[1, N], with zeros for a layer that has none."""
        biases = [[bias.const_value for bias in operands(node)[2:]] for node in nodes]
        if not any(biases):
            return None
        parts = [
            np.asarray(own[0]) if own else np.zeros(width, np.float32)
            for own, width in zip(biases, widths, strict=True)
        ]
        return self._build.constant(np.concatenate(parts)[np.newaxis])

    def _quantised(self, names: Names) -> Product:
        assert self._policy is not None
        codes, scales = self._policy.dense(names)
        attrs = {"bits": 8, "block_size": codes.shape.numpy()[1] // scales.shape.numpy()[1]}
        attrs |= {"activation_bits": 8} if self._storage.int8_activations else {}
        return self._ours("QuantizedRaggedMatMul", {"weights": codes, "scales": scales}, attrs)

    def _narrow(self, names: Names) -> Product:
        matrix = self._floats(names, self._float_type(names[0]))
        return self._ours("RaggedMatMul", {"weights": matrix}, {"transB": 1})

    def _wide(self, names: Names) -> Product:
        matrix = self._build.initializer(self._floats(names, torch.float32))
        return lambda rows, _, bias: self._build("Gemm", rows, matrix, *filter(None, [bias]), transB=1)

    def _ours(
        self, op_type: str, stored: Mapping[str, ir.ExternalTensor], attrs: Mapping[str, int]
    ) -> Product:
        op, (count, depth) = self._build, stored["weights"].shape.numpy()
        step = count if count * depth <= _MOST_WEIGHTS else _PIECE_ROWS

        def product(rows: ir.Value, counts: ir.Value, bias: ir.Value | None) -> ir.Value:
            pieces = []
            for run in (slice(start, min(start + step, count)) for start in range(0, count, step)):
                inputs = {name: op.initializer(as_one_expert(each, run)) for name, each in stored.items()}
                if bias is not None:
                    inputs["bias"] = op.constant(np.asarray(bias.const_value)[:, run])
                piece = op.ours(op_type, {"rows": rows, "counts": counts, **inputs}, **attrs)
                pieces.append(as_matrix(piece, run.stop - run.start))
            return pieces[0] if len(pieces) == 1 else op("Concat", *pieces, axis=1)

        return product

    def _view(self, tensor: ir.ExternalTensor, suffix: str, shape: Sequence[int]) -> ir.Value:
        return self._build.initializer(reshaped(tensor, f"{tensor.name}.{suffix}", shape))

    def _exact_type(self, name: str) -> torch.dtype:
        """16 bits, if they change no value and float32 was not asked for."""
        matrix, dtype = self._values(name), self._storage.dtype
        if self._storage.all_float32:
            return torch.float32
        if matrix.dtype in _NARROW:
            return matrix.dtype
        is_exact = dtype in _NARROW and all(
            torch.equal(run.to(dtype).to(run.dtype), run) for run in matrix.runs()
        )
        return dtype if is_exact else torch.float32

    def _values(self, name: str) -> Matrix:
        # It may be quantised for another use, and the self-check's model has one value for both.
        return self._log.stored.get(name, self._twin.matrix(name))

    def _store_floats(self, names: Names, dtype: torch.dtype) -> ir.ExternalTensor:
        matrices = list(map(self._values, names))
        for name, matrix in zip(names, matrices, strict=True):
            if self._storage.keep_codes and any(part.coding for part in matrix.parts):
                self._log.decoded.append(name)
        name = "+".join(names) + ("" if dtype == torch.float32 else ".narrow")
        return self._data.add(name, Joined(matrices) if len(names) > 1 else matrices[0], dtype)


def _widened(op: Builder, x: ir.Value) -> ir.Value:
    return op("Cast", x, to=ir.DataType.FLOAT)
