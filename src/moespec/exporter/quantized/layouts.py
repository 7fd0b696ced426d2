"""From each method's tensors to the standard's layout. A matrix has N rows of K inputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from moespec.checkpoint_formats import Scheme, Settings
from moespec.exporter.codes import Encoded, packed, scale_values, unpacked
from moespec.exporter.converted import AsWhole, ByRows
from moespec.exporter.errors import ExportError
from moespec.exporter.matrices import ALL, Coding, Matrix
from .tensors import FLOATS, MisfitError, Stored, as_bytes, bytes_of

Tensor = torch.Tensor
Layout = Callable[[Stored, Scheme, Settings], Matrix]

_WORDS, _INDICES = (torch.int32,), (torch.int32, torch.int64)
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_ONE_NUMBER = ((1,), (), (1, 1))
# For each of a word's eight outputs, its nibble.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


def in_rows(stored: Stored, scheme: Scheme, _: Settings) -> Matrix:
    """Codes [N, K] in bytes or half bytes: FP8, FP4 and compressed-tensors' unpacked integers."""
    role = "weight_packed" if "weight_packed" in stored else "weight"
    if scheme.weight_type == "int" and role == "weight_packed":
        return _in_words(stored, scheme)
    dtypes = {"e4m3": [torch.float8_e4m3fn], "e2m1": [torch.uint8, torch.int8], "int": [torch.int8]}
    weight = stored.take(role, dtypes[scheme.weight_type])
    shape = len(weight), weight.shape[1] * (2 if scheme.weight_type == "e2m1" else 1)
    scales, zeros, tensor_scale = _scales(stored, scheme, shape), None, None
    if scheme.weight_type == "int":
        # Fewer bits still take a signed byte each. Two of them share one where the row allows it.
        bits = 4 if scheme.bits == 4 and shape[1] % 2 == 0 else 8
        scheme = replace(scheme, bits=bits)

        def unsigned(levels: Tensor) -> Tensor:
            if bits == 4 and not -8 <= levels.min() <= levels.max() <= 7:
                raise ExportError(f"{stored.names[role]} has values that 4 bits cannot hold")
            return levels.view(torch.uint8) + (1 << bits - 1)

        width = shape[1] * bits // 8
        codes: Matrix = ByRows(weight, (shape[0], width), torch.uint8, lambda x: packed(unsigned(x), bits))
        if scheme.zero_points:
            signed = stored.take("weight_zero_point", [torch.int8], *_scale_shapes(scheme, shape))
            zeros = ByRows(signed, signed.shape, torch.uint8, unsigned)
    else:
        codes = bytes_of(weight)
    if scheme.scales == "float8_e4m3fn":
        tensor_scale = _tensor_scale(stored)
    return _encoded(stored, scheme, shape, codes, scales, zeros, tensor_scale)


def _in_words(stored: Stored, scheme: Scheme) -> Matrix:
    """compressed-tensors packs the codes along K, but the zero points along N."""
    bits, words = scheme.bits, stored.take("weight_packed", _WORDS)
    rows, columns = stored.take("weight_shape", _INDICES, *_shapes_of(stored, "weight_shape")).read()[-2:]
    shape = rows, columns = int(rows), int(columns)
    if words.shape != (rows, -(-columns * bits // 32)) or columns * bits % 8:
        raise MisfitError(f"{stored.names['weight_packed']} is {list(words.shape)}, for {list(shape)} codes")
    width = columns * bits // 8
    codes = ByRows(words, (rows, width), torch.uint8, lambda values: as_bytes(values)[:, :width])
    scales, zeros = _scales(stored, scheme, shape), None
    # A lone zero point is not packed, and in early releases none were.
    if scheme.zero_points and getattr(stored.tensors.get("weight_zero_point"), "dtype", None) != torch.int8:
        points = stored.take("weight_zero_point", _WORDS, (-(-rows * bits // 32), scales.shape[1]))
        zeros = AsWhole(points, scales.shape, torch.uint8, lambda x: unpacked(as_bytes(x.T), bits).T[:rows])
    elif scheme.zero_points:
        signed = stored.take("weight_zero_point", [torch.int8], *_scale_shapes(scheme, shape))
        zeros = AsWhole(signed, scales.shape, torch.uint8, lambda x: x.view(torch.uint8) + 2 ** (bits - 1))
    return _encoded(stored, scheme, shape, codes, scales, zeros)


def _shapes_of(stored: Stored, role: str) -> list[tuple[int, ...]]:
    """A stack of experts has three sizes."""
    return [(3,)] if role in stored and stored.tensors[role].shape == (3,) else [(2,)]


def gpt_oss(stored: Stored, scheme: Scheme, _: Settings) -> Matrix:
    """The blocks are [out, in], although the model's parameter is [in, out]."""
    if "blocks" not in stored:
        raise MisfitError("it has no blocks")
    rows, count, *_rest = *stored.tensors["blocks"].shape, 0, 0
    codes = bytes_of(stored.take("blocks", [torch.uint8], (rows, count, 16)))
    scales = bytes_of(stored.take("scales", _E8M0, (rows, count)))
    return _encoded(stored, scheme, (rows, 32 * count), codes, scales).mT


def gptq(stored: Stored, scheme: Scheme, settings: Settings) -> Matrix:
    """Everything is [in, out]. The codes are packed along K, and the zero points along N."""
    bits, words = scheme.bits, stored.take("qweight", _WORDS)
    rows, columns = words.shape[1], len(words) * 32 // bits
    codes = AsWhole(words, (rows, columns * bits // 8), torch.uint8, lambda values: as_bytes(values.T))

    def zero_points(values: Tensor) -> Tensor:
        if gptq_format(settings) == "gptq_v2":
            return unpacked(as_bytes(values), bits)
        # Version 1 stores one less. GPTQModel takes that from a whole word, so a zero borrows from the next.
        if "gptqmodel" in str((settings.get("meta") or {}).get("quantizer")).lower():
            return unpacked(as_bytes(values + (0x11111111 if bits == 4 else 0x01010101)), bits)
        lessened = unpacked(as_bytes(values), bits)
        if lessened.amax() == 255:
            raise ExportError(
                f"{stored.names['qzeros']} has a 255, which some programs read as 0 and some as 256"
            )
        return lessened + 1

    return _transposed(stored, scheme, (rows, columns), codes, zero_points)


def gptq_format(settings: Settings) -> str:
    if settings.get("is_marlin_format"):
        return "marlin"
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def awq(stored: Stored, scheme: Scheme, _: Settings) -> Matrix:
    """Everything is [in, out] and packed along N, with the even outputs of a word first."""

    def in_order(values: Tensor) -> Tensor:
        return unpacked(as_bytes(values), 4).reshape(len(values), -1, 8)[..., _AWQ_ORDER].flatten(1)

    words = stored.take("qweight", _WORDS)
    rows, columns = 8 * words.shape[1], len(words)
    if columns % 2:
        raise MisfitError(f"{stored.names['qweight']} has an odd number of inputs")

    def by_output(values: Tensor) -> Tensor:
        return packed(in_order(values).T, 4).contiguous()

    codes = AsWhole(words, (rows, columns // 2), torch.uint8, by_output)
    return _transposed(stored, scheme, (rows, columns), codes, in_order)


def _transposed(
    stored: Stored, scheme: Scheme, shape: tuple[int, int], codes: Matrix, points: Callable[[Tensor], Tensor]
) -> Matrix:
    """What GPTQ and AWQ share. They store zero points even where all are in the middle."""
    rows, groups = _scale_shapes(scheme, shape)[0]
    by_group = stored.take("scales", FLOATS, (groups, rows))
    scales = AsWhole(by_group, (rows, groups), by_group.dtype, lambda values: values.T.contiguous())
    zeros = None
    if scheme.zero_points or "qzeros" in stored:
        words = stored.take("qzeros", _WORDS, (groups, -(-rows * scheme.bits // 32)))
        zeros = AsWhole(words, scales.shape, torch.uint8, lambda values: points(values).T[:rows].contiguous())
        if not scheme.zero_points:
            # Some programs would use these zero points, and others the middle.
            if (points(words.read())[:, :rows] != 2 ** (scheme.bits - 1)).any():
                raise MisfitError(
                    f"{stored.names['qzeros']} is not that of symmetric weights in the stated version"
                )
            zeros = None
    return _encoded(stored, scheme, shape, codes, scales, zeros)


def _scale_shapes(scheme: Scheme, shape: Sequence[int]) -> list[tuple[int, ...]]:
    """The standard's, and the others in which the same numbers are stored."""
    block = scheme.block_rows, scheme.block_size
    down, across = (-(-size // (step or size)) for size, step in zip(shape, block, strict=True))
    return [(down, across), (down, 1, across, 1), *[(down,)] * (across == 1), *[()] * (down * across == 1)]


def _scales(stored: Stored, scheme: Scheme, shape: Sequence[int]) -> Matrix:
    dtypes: Sequence[torch.dtype] = FLOATS if scheme.weight_type == "int" else (*FLOATS, *_E8M0)
    if scheme.scales == "float8_e4m3fn":
        dtypes = [torch.float8_e4m3fn]
    scales = stored.take("weight_scale", dtypes, *_scale_shapes(scheme, shape))
    return bytes_of(scales) if scales.dtype in _E8M0 else scales


def _tensor_scale(stored: Stored) -> Matrix:
    """ModelOpt's multiplies, as the standard's does. That of compressed-tensors divides."""
    if "weight_scale_2" in stored:
        return stored.take("weight_scale_2", FLOATS, *_ONE_NUMBER)
    if "weight_global_scale" not in stored:
        raise MisfitError("it has neither weight_scale_2 nor weight_global_scale")
    divisor = stored.take("weight_global_scale", FLOATS, *_ONE_NUMBER)
    return ByRows(divisor, (1,), torch.float32, lambda value: 1 / value.float())


def _encoded(
    stored: Stored,
    scheme: Scheme,
    shape: Sequence[int],
    codes: Matrix,
    scales: Matrix,
    zeros: Matrix | None = None,
    tensor_scale: Matrix | None = None,
) -> Matrix:
    if "weight_zero_point" in stored.unused and not scheme.zero_points:
        # Early releases of compressed-tensors kept the zeros of symmetric weights.
        if as_bytes(stored.tensors["weight_zero_point"].read().reshape(1, -1)).any():
            raise MisfitError(f"{stored.names['weight_zero_point']} is not zero")
        stored.unused.remove("weight_zero_point")
    if "g_idx" in stored and scheme.weight_type == "int":
        table = stored.take("g_idx", _INDICES, shape[1:])
        groups = table.read()
        in_order = torch.arange(shape[1]) // (scheme.block_size or shape[1])
        # compressed-tensors fills a table that it does not use with -1.
        if not torch.equal(groups.long(), in_order) and (groups != -1).any():
            if not scheme.scattered or not 0 <= groups.min() <= groups.max() < scales.shape[1]:
                raise MisfitError(f"{stored.names['g_idx']} puts the inputs into other groups")
            return _Scattered(shape, scheme.bits, codes, scales, zeros, table)
    elif scheme.scattered:
        raise MisfitError("it has no g_idx")
    coding = Coding(scheme.attrs, scales.dtype, zeros is not None)
    return Encoded(shape, coding, codes, scales, zeros, tensor_scale)


class _Scattered(Matrix):
    """Integers whose groups a table gives. No operator takes them, so they have values but give no codes."""

    def __init__(
        self,
        shape: Sequence[int],
        bits: int,
        codes: Matrix,
        scales: Matrix,
        zeros: Matrix | None,
        table: Matrix,
    ) -> None:
        super().__init__(
            shape, torch.float32, Coding({"bits": bits, "weight_type": "scattered"}, scales.dtype)
        )
        self._bits, self._codes, self._scales, self._zeros, self._table = bits, codes, scales, zeros, table

    def read(self, rows: slice = ALL) -> Tensor:
        groups = self._table.read().long()
        zeros = 2 ** (self._bits - 1) if self._zeros is None else self._zeros.read(rows)[:, groups]
        levels = unpacked(self._codes.read(rows), self._bits).float() - zeros
        return levels * scale_values(self._scales.read(rows))[:, groups]
