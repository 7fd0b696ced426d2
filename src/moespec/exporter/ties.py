"""How near the torch model comes to a tie when it chooses experts, or the tokens of sparse attention."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

Tensor = torch.Tensor


class Margins(TorchFunctionMode):
    """`smallest` is, for each token, the least relative gap between a score chosen and one passed over."""

    def __init__(self, batch: int, length: int) -> None:
        self.smallest = torch.full((batch, length), torch.inf)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, Tensor.topk, torch.max, Tensor.max) and isinstance(result, tuple):
            scores, tokens = args[0] if args else kwargs["input"], self.smallest.shape
            # A maximum is a choice only among one token's experts. Attention takes others, for its softmax.
            is_choice = func in (torch.topk, Tensor.topk) or scores.ndim == 2
            has_row_a_token = scores.shape[0] == tokens.numel() or scores.shape[:2] == tokens
            if is_choice and has_row_a_token and scores.is_floating_point():
                chosen = result[0].numel() * scores.shape[-1] // scores.numel()
                if 0 < chosen < scores.shape[-1]:
                    gaps = _gaps(scores, chosen).reshape(*tokens, -1).amin(-1)
                    self.smallest = torch.minimum(self.smallest, gaps)
        return result


def _gaps(scores: Tensor, chosen: int) -> Tensor:
    ordered = scores.sort(descending=True).values
    best, last, runner_up = ordered[..., 0], ordered[..., chosen - 1], ordered[..., chosen]
    # The error of a probability is in proportion to itself, and that of a logit to the largest logits.
    are_probabilities = ((ordered >= 0) | ordered.isinf()).all(-1)
    gaps = (last - runner_up) / last.where(are_probabilities, torch.maximum(best.abs(), runner_up.abs()))
    # Scores that a mask made equal, such as two zeros, are no near tie: both sides break it alike.
    return gaps.nan_to_num(nan=torch.inf, posinf=torch.inf)
