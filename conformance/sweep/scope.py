"""What a sweep can show of a backend, and what it did show, in words."""

from collections.abc import Iterator, Sequence

from moespec.conformance.cases import Case
from moespec.conformance.claims import Claims
from moespec.conformance.results import CaseResult
from moespec.errors import MoespecError
from moespec.spec.opsets import lowest_opset
from moespec.spec.registry import operator
from moespec.spec.weight_formats import weight_format
from moespec.text import one_of
from .layer import ROUTER, Layer
from .sample import SAMPLED_ROWS, WORST_ROWS
from .tensors import pool_size


def require_admitted(layer: Layer, claims: Claims, cases: Sequence[Case], ops: Sequence[str]) -> None:
    """Limits on the number of tokens only narrow a sweep, and a router that is not claimed is left out."""
    for op in ops:
        if op not in layer.ops:
            raise MoespecError(f"the sweep of {layer.name} has no {op}; give {one_of(layer.ops)}")
    for op in ops or [each for each in layer.ops if each != ROUTER or claims.supports.get(ROUTER)]:
        own = [case for case in cases if case.op == op]
        needed = lowest_opset(op, own[0].calls()[0].inputs, own[0].attrs)
        if needed > claims.opset or all(map(claims.excludes, own)):
            why = claims.excludes(own[0]) or f"they are of opset {claims.opset} and not {needed}"
            hint = f"; add --op {layer.op} to test the experts alone" if op == ROUTER and not ops else ""
            if op == "QuantizedExperts":
                hint = "; --quantization weights or none tests less of its format"
            raise MoespecError(
                f"the claims of '{claims.name}' do not admit {layer.name}: {why}, "
                f"and the model has {_call(layer, op)}{hint}"
            )


def conformance(layer: Layer, results: Sequence[CaseResult]) -> str:
    """The last words of a run that certifies."""
    shown = []
    for op in layer.ops:
        own = [each for each in results if each.op == op]
        if counts := {each.recipe["T"] for each in own if each.status == "passed"}:
            whole = all(each.status == "passed" for each in own)
            some = "" if whole else f", in {sum(each.status == 'passed' for each in own)} of {len(own)} cases"
            shown.append(f"{op} from {min(counts):,} to {max(counts):,} tokens{some}")
    stand_in = f", without its {layer.untested_format}" if layer.untested_format else ""
    return f"The backend conforms for this layer of {layer.name} alone{stand_in}: {'; '.join(shown)}."


def describe(layer: Layer) -> Iterator[str]:
    """What is tested, and what of the model is not."""
    (index, count), local, parts = layer.expert_shard, layer.local, layer.tensor_parallel
    shard = (
        f", as shard {index} of {count} (experts {local[0]} to {local[-1]} of {layer.E})" if count > 1 else ""
    )
    split = f", with a part of 1 in {parts} of each expert's inner width" if parts > 1 else ""
    yield f"The MoE layer of {layer.name} ({layer.family}){shard}{split}, with random weights."
    yield from (f"{op}: {_call(layer, op)}." for op in layer.ops)
    if layer.untested_format:
        yield f"The checkpoint's {layer.untested_format} are NOT tested: {layer.dtype} stands in for them."
    if layer.router is None:
        yield f"The router is NOT tested: that of {layer.family} is not a {ROUTER}."
    yield (
        f"The experts' tokens are drawn from {pool_size(layer):,} for each routing, and every row "
        "is compared with its golden result. The judge gets, and the certificate keeps, a sample: "
        f"{SAMPLED_ROWS} rows that the seed chooses, and up to {WORST_ROWS} that were furthest off."
    )


def _call(layer: Layer, op: str) -> str:
    """Such as `bfloat16 H=64 I=32 L=8 k=2 gating=interleaved`. Defaults are left out."""
    defaults = operator(op).with_defaults({})
    attrs = {name: value for name, value in layer.attrs(op).items() if value != defaults.get(name)}
    if op == ROUTER:
        first, sizes, biases = layer.logits, {"E": layer.E}, ["bias"] * layer.router_bias
    else:
        first = layer.dtype
        if op != "Experts":
            first += f" with {weight_format(layer.experts).name} and {layer.scales} scales"
        sizes = {"H": layer.H, "I": layer.I // layer.tensor_parallel, "L": len(layer.local), "k": layer.k}
        biases = ["b1", "b2"] * layer.expert_biases + ["z1", "z2"] * layer.zero_points
    shown = (
        f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in (sizes | attrs).items()
    )
    return " ".join([first, *shown, *biases])
