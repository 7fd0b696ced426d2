"""The MoE layers of released models, from their published configurations."""

from dataclasses import dataclass, field

from .factors import float32s, round_up
from .generator import Factor, Settings


@dataclass(frozen=True)
class Model:
    H: int
    I: int
    E: int
    k: int
    router: Settings = field(default_factory=dict)
    experts: Settings = field(default_factory=dict)


MODELS = {
    "mixtral_8x7b": Model(4096, 14336, 8, 2),
    "qwen3_30b": Model(2048, 768, 128, 8),
    "deepseek_v3": Model(
        7168,
        2048,
        256,
        8,
        router={
            "score": "sigmoid",
            "bias": "small",
            "scale": 2.5,
            "num_groups": 8,
            "top_groups": 4,
            "group_score": "top2_sum",
        },
    ),
    "gpt_oss_20b": Model(
        2880,
        2880,
        32,
        4,
        experts={
            "gating": "interleaved",
            "alpha": float32s(1.702),
            "up_offset": 1.0,
            "limit": 7.0,
            "b1": 1,
            "b2": 1,
            "tokens": "outliers",
        },
    ),
    "ernie_4_5_21b": Model(2560, 1536, 64, 6, router={"bias": "small"}),
}


def layers(*, real_size: bool) -> Factor:
    """Each model's sizes, with L the experts of one shard. Scaled down, widths are a 32nd, in steps of 32."""

    def width(real: int) -> int:
        return real if real_size else round_up(real // 32, 32)

    return {
        name: {"H": width(model.H), "I": width(model.I), "E": model.E, "k": model.k, "L": min(model.E, 16)}
        for name, model in MODELS.items()
    }
