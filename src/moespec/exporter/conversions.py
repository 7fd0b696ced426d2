"""transformers' conversions of a checkpoint's tensors into a model's, made without reading any.

Its own code does the naming and the arranging. The usual steps act on stand-ins that only rearrange lazy
matrices. Any other conversion runs on real values each time that its result is read.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter

from .matrices import ALL, Coded, Coding, InMemory, Joined, Matrix, Stacked

Tensor = torch.Tensor
Sources = Mapping[str, Sequence[Matrix]]
"""The tensors that each of a converter's patterns matched, in order."""

_REARRANGING = {"MergeModulelist", "Concatenate", "Transpose", "Chunk", "Split"}
# Unless they act along the experts' axis, these can be given one expert at a time.
_EXPERT_BY_EXPERT = {"Interleave", "Chunk", "Inkling2LoopDequantizeExperts"}
# Of a matrix whose codes a conversion loses. No format has it, so it is stored in floats and reported.
_DECODED = Coding({"bits": 8, "weight_type": "decoded"}, torch.float32)


class Conversions:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        # A matrix is read in many runs, and should be converted once for them all.
        self._latest = lru_cache(maxsize=1)(lambda compute, expert: compute(expert))

    def convert(self, converter: WeightConverter, target: str, sources: Sources) -> dict[str, Matrix]:
        """The model's tensors by name. `target` is the first of them."""

        def run(stand_in: Callable[[Matrix], Any]) -> dict[str, Any]:
            fresh = deepcopy(converter)
            for pattern, matrices in sources.items():
                fresh.collected_tensors[pattern] = list(map(stand_in, matrices))
            results = fresh.convert(target, model=self._model, config=self._model.config)
            return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}

        steps = {type(step).__name__ for step in converter.operations}
        if steps <= _REARRANGING:
            try:
                return {name: each.matrix for name, each in run(_StandIn).items()}
            except NotImplementedError:
                pass

        outlines = run(lambda matrix: torch.empty(matrix.shape, dtype=matrix.dtype, device="meta"))
        first = next(iter(outlines.values()))
        by_expert = (
            first.ndim == 3
            and steps <= _EXPERT_BY_EXPERT
            and all(getattr(step, "dim", 1) > 0 for step in converter.operations)
        )

        def compute(expert: int | None) -> dict[str, Tensor]:
            if expert is None:
                return run(lambda matrix: matrix.read())
            one = slice(expert, expert + 1)
            results = run(lambda matrix: matrix.read(one if matrix.shape[:1] == first.shape[:1] else ALL))
            return {name: values[0] for name, values in results.items()}

        coding = _after_decoding([matrix for matrices in sources.values() for matrix in matrices])

        def result(name: str, expert: int | None) -> Matrix:
            outline = outlines[name] if expert is None else outlines[name][expert]
            return _Computed(outline, coding, lambda: self._latest(compute, expert)[name])

        return {
            name: Stacked([result(name, e) for e in range(len(first))]) if by_expert else result(name, None)
            for name in outlines
        }


def _after_decoding(matrices: Sequence[Matrix]) -> Coding | None:
    return _DECODED if any(part.coding for matrix in matrices for part in matrix.parts) else None


class _Computed(Matrix):
    def __init__(self, outline: Tensor, coding: Coding | None, values: Callable[[], Tensor]) -> None:
        super().__init__(outline.shape, outline.dtype, coding)
        self._values = values

    def read(self, rows: slice = ALL) -> Tensor:
        return InMemory(self._values()).read(rows)


class _Rows(Matrix):
    """A run of another matrix's rows. It keeps the codes if it begins where a block does."""

    def __init__(self, matrix: Matrix, start: int, stop: int) -> None:
        self._block = (matrix.coding.attrs.get("block_rows", 1) if matrix.coding else 1) or len(matrix)
        keeps = len(matrix.parts) == 1 and (start % self._block == 0 or self._block >= len(matrix))
        coding = matrix.coding if keeps else _after_decoding([matrix])
        super().__init__((stop - start, *matrix.shape[1:]), matrix.dtype, coding)
        self._matrix, self._start, self._stop = matrix, start, stop

    def read(self, rows: slice = ALL) -> Tensor:
        start, stop, _ = rows.indices(len(self))
        return self._matrix.read(slice(self._start + start, self._start + stop))

    def coded(self) -> Coded | None:
        if self.coding in (None, _DECODED) or (whole := self._matrix.coded()) is None:
            return None
        blocks = slice(self._start // self._block, -(-self._stop // self._block))
        zeros = None if whole.zeros is None else whole.zeros[blocks]
        return Coded(whole.codes[self._start : self._stop], whole.scales[blocks], zeros, whole.tensor_scales)


class _StandIn:
    """What the steps of `_REARRANGING` take for a tensor."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix, self.shape = matrix, torch.Size(matrix.shape)

    def contiguous(self) -> "_StandIn":
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _LAZILY:
            raise NotImplementedError
        first, *rest = args
        given = first.matrix if isinstance(first, cls) else [each.matrix for each in first]
        result = _LAZILY[func](given, *rest, **(kwargs or {}))
        return cls(result) if isinstance(result, Matrix) else list(map(cls, result))


def _stack(matrices: Sequence[Matrix], dim: int = 0) -> Matrix:
    if dim != 0:
        raise NotImplementedError
    return Stacked(matrices)


def _cat(matrices: Sequence[Matrix], dim: int = 0) -> Matrix:
    if dim == 0 and matrices[0].ndim <= 2:
        return Joined(matrices)
    if dim != 1 or matrices[0].ndim != 3:
        raise NotImplementedError
    if len(counts := sorted(set(map(len, matrices)))) > 1:
        raise ValueError(f"one part has {counts[0]} experts, and another {counts[-1]}")
    return Stacked([Joined(parts) for parts in zip(*matrices, strict=True)])


def _transpose(matrix: Matrix, dim0: int, dim1: int) -> Matrix:
    if {dim0, dim1} != {matrix.ndim - 2, matrix.ndim - 1}:
        raise NotImplementedError
    return matrix.mT


def _split(matrix: Matrix, sizes: Sequence[int], dim: int = 0) -> list[Matrix]:
    if dim != 0 or matrix.ndim > 2:
        raise NotImplementedError
    if sum(sizes) != len(matrix):
        raise ValueError(f"{len(matrix)} rows cannot be split into {list(sizes)}")
    return [_Rows(matrix, *ends) for ends in pairwise(accumulate(sizes, initial=0))]


def _chunk(matrix: Matrix, count: int, dim: int = 0) -> list[Matrix]:
    if len(matrix) % count:
        raise NotImplementedError
    return _split(matrix, [len(matrix) // count] * count, dim)


_LAZILY: dict[Any, Callable[..., Matrix | list[Matrix]]] = {
    torch.stack: _stack,
    torch.cat: _cat,
    torch.transpose: _transpose,
    torch.split: _split,
    torch.chunk: _chunk,
}
