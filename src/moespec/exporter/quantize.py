"""Symmetric block-wise quantisation, in the layout that QuantizedExperts and MatMulNBits share."""

from dataclasses import dataclass

import torch

from moespec.spec.weight_formats import weight_format

# With smaller blocks, the float32 scales would be half the size of 4-bit codes.
BLOCK_SIZES = (32, 64, 128, 256)


def fitting_block(wanted: int, *widths: int) -> int:
    """The largest block size up to `wanted` that divides every width, or 0 if none does."""
    return max((b for b in BLOCK_SIZES if b <= wanted and not any(w % b for w in widths)), default=0)


@dataclass(frozen=True)
class Quantizer:
    bits: int
    block_size: int
    """Along the last axis. 0: a row is one block."""

    def encode(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """uint8 codes [..., width * bits / 8], low nibble first, and float32 scales [..., blocks]."""
        levels, scales = self._fit(rows)
        codes = weight_format(vars(self)).encode(levels.to(torch.int8).flatten(-2).numpy())
        return torch.from_numpy(codes), scales.squeeze(-1)

    def round(self, rows: torch.Tensor) -> torch.Tensor:
        """The values that the codes of `rows` stand for."""
        levels, scales = self._fit(rows)
        return levels.mul_(scales).flatten(-2)

    def _fit(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        blocks = rows.contiguous().unflatten(-1, (-1, self.block_size or rows.shape[-1]))
        half = 2 ** (self.bits - 1)

        def levels_for(scales: torch.Tensor) -> torch.Tensor:
            return torch.div(blocks, scales.where(scales != 0, 1)).round_().clamp_(-half, half - 1)

        # There is one more negative level than positive, so the scale's sign sends the peak there.
        low, high = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
        scales = low.where(-low > high, high) / -half
        levels = levels_for(scales)
        if self.bits == 4:
            # With so few levels it pays to refit the scale by least squares, and round again.
            energy = torch.linalg.vecdot(levels, levels).clamp_(min=1)
            scales = (torch.linalg.vecdot(levels, blocks) / energy).unsqueeze(-1)
            levels = levels_for(scales)
        return levels, scales
