"""The MoE layers of released models, from their published configurations."""

from dataclasses import dataclass, field

from moespec.spec.schema import Operator
from moespec.spec.weight_formats import FORMAT_ATTRS
from .conditions import implied
from .factors import float32s, round_up
from .formats import SHIPPED
from .generator import Factor, Settings

# The choices of whoever loads the weights: the shard, the order of the rows of w1, the layout and the format.
_FREE = (
    "expert_start",
    "num_experts",
    "expert_map",
    "gating",
    "transB",
    "padded",
    "out_type",
    "z1",
    "zeros",
    "world_size",
    "group",
    "placement",
    "transport_scheme",
)
_FORMAT = ("bits", "weight_type", "block_rows", "block_size")
_ACTIVATIONS = ("activation_bits", "activation_scheme")


@dataclass(frozen=True)
class Model:
    H: int
    I: int
    E: int
    k: int
    router: Settings = field(default_factory=dict)
    experts: Settings = field(default_factory=dict)
    # How its makers ship it quantised, and how it is then run: labels of `formats.SHIPPED`.
    formats: tuple[str, ...] = ()

    @property
    def shipped(self) -> str:
        """The format of its weights, if its makers quantise them."""
        return self.formats[0].partition("_x_")[0] if self.formats else ""

    def conditions(self, op: Operator) -> list[str] | None:
        """Its calls of the operator, if it makes any, with any number of tokens, any shard and any format."""
        router, experts = {"normalize": 1, **self.router}, self.experts
        layer = {"H": self.H, "I": self.I, "E": self.E, "k": self.k}, experts
        product = {"K": self.H, "N": 2 * self.I}, {"bias": experts.get("b1")}
        uses = {
            "TopKRouter": ({"E": self.E, "k": self.k}, router),
            "RaggedMatMul": product,
            "QuantizedRaggedMatMul": product,
            "Experts": layer,
            "QuantizedExperts": layer,
            "ExpertParallelExperts": layer,
        }
        if op.name not in uses:
            return None
        sizes, given = uses[op.name]
        attrs = op.with_defaults(
            {name: value[0] if isinstance(value, tuple) else value for name, value in given.items()}
        )
        values = sizes | {name: attrs[name] for name in op.attributes if name in attrs}
        return [
            *(
                f"{name} == {value!r}"
                for name, value in values.items()
                if name not in (*_FREE, *_FORMAT, *_ACTIVATIONS)
            ),
            *(
                f"present({name}) == {bool(given.get(name))}"
                for name, each in op.inputs.items()
                if each.optional and name not in _FREE and f"present({name})" not in implied(op)
            ),
            *(["gating != 'none'"] if "gating" in attrs else []),
        ]

    def format_conditions(self, op: Operator) -> list[str] | None:
        """Those of the calls of a quantised operator whose weights are as shipped."""
        if not self.shipped or "weight_type" not in op.attributes:
            return None
        attrs = op.with_defaults(FORMAT_ATTRS[self.shipped])
        return [f"{name} == {attrs[name]!r}" for name in _FORMAT]


MODELS = {
    "mixtral_8x7b": Model(4096, 14336, 8, 2),
    "qwen3_30b": Model(2048, 768, 128, 8, formats=("fp8_block_x_fp8_block",)),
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
        formats=("fp8_block_x_fp8_block", "fp8_block_x_float"),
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
        formats=("mxfp4_x_float", "mxfp4_x_mxfp8"),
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


def as_shipped(models: Factor) -> Factor:
    """These levels of each model, in each of its formats."""
    return {
        f"{name}_{label}": {**settings, **SHIPPED[label]}
        for name, settings in models.items()
        for label in MODELS[name].formats
    }


def whole_layers() -> Factor:
    """Each model with all its experts, which are narrow to make up for it."""
    return {name: {"H": 64, "I": 32, "E": each.E, "L": each.E, "k": each.k} for name, each in MODELS.items()}
