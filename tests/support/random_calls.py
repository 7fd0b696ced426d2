"""Random calls of any operator, drawn from its schema: valid ones, and damaged ones."""

import copy
import math

import numpy as np

from moespec.spec.activation_schemes import SCHEMES
from moespec.spec.call import Call, TensorInfo
from moespec.spec.constraints import broken_constraints, world_size
from moespec.spec.placement import holders
from moespec.spec.registry import operator
from moespec.spec.tensors import dtype_of
from moespec.spec.weight_formats import FORMAT_ATTRS, weight_format
from support.layers import present, random_codes

HOSTILE_INTEGERS = [-(2**63), -2, -1, 0, 1, 2, 3, 2**20, 2**20 + 1, 2**31 - 1, 2**31, 2**32, 2**40, 2**63 - 1]
HOSTILE_VALUES = [*HOSTILE_INTEGERS, math.nan, math.inf, -0.0, 1e-45, 3e38, 1.0, "", "é" * 64, "silu\0", [1]]
HUGE_SIZES = [2**16, 2**17 + 1, 2**20, 2**20 + 1, 2**24 + 1, 2**31 - 1, 2**31, 2**32, 2**34 + 1, 2**45]
DTYPES = ["float32", "float16", "bfloat16", "float64", "int8", "uint8", "int16", "int32", "int64", "bool"]
DTYPES += ["float8_e4m3fn"]
MOST_RANKS = 8
STEPS_BETWEEN_CALLS = 5


def pick(random, choices):
    return choices[random.integers(len(choices))]


def _example_plan(schema, dtype):
    types = {name: dtype if dtype in dtypes else dtypes[0] for name, dtypes in schema.types.items()}
    example = schema.example
    return {
        "sizes": example["sizes"],
        "attrs": example["attrs"],
        "types": types,
        "absent": set(example.get("absent", ())),
    }


def sized_call(random, op, sizes, attrs, dtype="float32"):
    """One rank's inputs with these sizes: those of the schema's example, and gamma for a norm."""
    schema = operator(op)
    plan = _example_plan(schema, dtype)
    if attrs.get("norm_epsilon"):
        plan["absent"].remove("gamma")
    return _draw_inputs(random, _planned_call(schema, plan | {"sizes": sizes, "attrs": attrs}))


def valid_calls(random, op, *, most_elements):
    """Yields each rank's inputs and the attributes, without end.

    It walks away from the schema's example, and keeps each step that leaves the call valid and small.
    """
    schema = operator(op)
    plan = _example_plan(schema, "float16")
    while True:
        for _ in range(STEPS_BETWEEN_CALLS):
            if _is_affordable(_planned_call(schema, changed := _step(random, schema, plan)), most_elements):
                plan = changed
        call = _planned_call(schema, plan)
        ranks = world_size(op, plan["attrs"])
        shares, placement = _shares_of_experts(random, call, ranks)
        inputs = []
        for rank, own in enumerate(shares):
            if rank > 0 and "T" in schema.sizes:  # Ranks may have different numbers of tokens.
                own["T"] = int(random.integers(plan["sizes"]["T"] + 1))
            own_call = _planned_call(schema, plan | {"sizes": plan["sizes"] | own})
            inputs.append(_draw_inputs(random, own_call) | copy.deepcopy(placement))
        yield inputs, dict(plan["attrs"])


def _shares_of_experts(random, call, ranks):
    """The sizes that each rank has to itself, and the placement if the call has one."""
    if "placement" not in call.op.inputs or not call.attrs["num_experts"]:
        shares = [{} for _ in range(ranks)]
        if "placement" not in call.inputs:
            return shares, {}
        return shares, {"placement": random.permutation(holders(call.value("E"), ranks))}
    given = (
        random.integers(ranks, size=call.value("E"), dtype=np.int32) if "placement" in call.inputs else None
    )
    counts = np.bincount(holders(call.value("E"), ranks, given), minlength=ranks).tolist()
    return [{"L": count, "A": pick(random, (1, count))} for count in counts], present({"placement": given})


def _step(random, schema, plan):
    sizes, attrs, types = dict(plan["sizes"]), dict(plan["attrs"]), dict(plan["types"])
    absent = set(plan["absent"])
    for _ in range(random.integers(1, 4)):
        match random.integers(8):
            case 0 | 1 if schema.attributes:
                name = pick(random, list(schema.attributes))
                attrs[name] = value = _attribute(random, schema.attributes[name])
                if isinstance(value, int) and 1 < value <= 256 and random.random() < 0.5:
                    # Blocks, groups and ranks must divide some of the sizes.
                    unit = 2 * value
                    sizes = {key: n + -n % unit * (random.random() < 0.6) for key, n in sizes.items()}
            case 2:
                types = {name: pick(random, dtypes) for name, dtypes in schema.types.items()}
                absent = {
                    name for name, each in schema.inputs.items() if each.optional and random.random() < 0.5
                }
            case 3 if random.random() < 0.1:
                # An empty tensor can have any other size.
                sizes[pick(random, list(sizes))] = pick(random, HUGE_SIZES)
                sizes[pick(random, list(sizes))] = 0
            case 3 if "placement" in schema.inputs:
                ranks = int(random.integers(1, 5))
                experts = max(1, ranks * sizes["L"] + int(random.integers(1 - ranks, ranks)))
                attrs |= {"group": "ep", "world_size": ranks, "num_experts": pick(random, (0, experts))}
            case 4 if optional := [name for name, each in schema.inputs.items() if each.optional]:
                name = pick(random, optional)
                absent ^= {name}
                if name == "gamma":
                    attrs["norm_epsilon"] = 0.0 if name in absent else 1e-3
                if name == "given_ids":
                    absent.add("bias")
            case 5 | 6 if "weight_type" in schema.attributes:
                _choose_formats(random, schema, sizes, attrs, types, absent)
            case _:
                sizes[pick(random, list(sizes))] = _size(random)
    return {"sizes": sizes, "attrs": attrs, "types": types, "absent": absent}


def _choose_formats(random, schema, sizes, attrs, types, absent):
    """A weight format and a scheme, with all that must change together for them."""
    attrs |= {"weight_type": "int", "block_rows": 1, "block_size": 0} | pick(
        random, list(FORMAT_ATTRS.values())
    )
    if weight_format(attrs).stored_zeros:
        attrs["block_size"] = pick(random, (0, 32, 64, 128, 256))
    form = weight_format(attrs)
    name = pick(random, ("none", pick(random, schema.attributes["activation_scheme"].schema["enum"])))
    scheme = SCHEMES.get(name)
    attrs |= {"activation_scheme": name, "activation_bits": 0 if scheme else pick(random, (0, 8))}
    types["S"] = pick(random, form.scales)
    if "transport_scheme" in schema.attributes:  # Its weights are floats unless it is told otherwise.
        types |= {"W": "uint8", "B": types["F"]}
        attrs["transport_scheme"] = "none"
        absent -= {"s1", "s2"}
        if random.random() < 0.5:
            for key in (
                "bits",
                "block_size",
                "block_rows",
                "weight_type",
                "activation_bits",
                "activation_scheme",
            ):
                del attrs[key]
            types["W"] = types["F"]
            absent |= {"s1", "s2", "z1", "z2", "t1", "t2", "a1", "a2"}
            return
    are_codes = "X" in types and scheme and (name == "int8_token" or random.random() < 0.5)
    if "X" in types:
        types["F"] = pick(random, schema.types["F"])
        types |= {"X": "uint8" if are_codes else types["F"], "Q": (scheme and scheme.scale) or "float32"}
        attrs["out_type"] = types["F"] if are_codes else "bfloat16"
    for names, wanted in {
        ("z1", "z2", "zeros"): form.stored_zeros and random.random() < 0.5,
        ("t1", "t2", "tensor_scale"): form.tensor_scale,
        ("a1", "a2", "input_scale"): scheme and scheme.calibrated,
        ("row_scales",): are_codes and scheme.scale,
    }.items():
        (absent.difference_update if wanted else absent.update)(names)
    sizes["A"] = pick(random, (1, sizes["E" if "X" in types else "L"]))
    # The blocks that must divide a row.
    unit = max(
        8 // form.bits, form.block_columns * (form.block_rows == 1), scheme.block % 128 if scheme else 0
    )
    for size, multiple in (
        {"B": unit * form.bits // 8} if "X" in types else {"H": unit, "N": 2 * unit}
    ).items():
        sizes[size] += -sizes[size] % multiple


def _size(random):
    """Small, or at the edge of a vector, a tile or a block, or anything up to a few thousand."""
    edge = pick(random, (8, 16, 32, 64, 256)) * random.integers(1, 5) + pick(random, (-1, 0, 0, 1))
    return int(pick(random, (random.integers(1, 14), edge, 2 ** random.uniform(0, 12.5) - 0.2)))


def _attribute(random, attribute):
    if "enum" in attribute.schema:
        return pick(random, attribute.schema["enum"])
    if attribute.type == "string":
        return attribute.name
    if attribute.type == "number":
        return pick(random, (0.0, 1.0, 0.25, 1.702, 7.0, -1.0))
    return pick(random, (_size(random), int(random.integers(9)), pick(random, HOSTILE_INTEGERS)))


def _planned_call(schema, plan):
    # A rank of 0 selects the last layout of a tensor that may have several ranks.
    dtypes = {
        name: plan["types"].get(each.type, each.type)
        for name, each in schema.inputs.items()
        if name not in plan["absent"]
    }
    shapes = Call(
        schema, {name: TensorInfo(dtype, ()) for name, dtype in dtypes.items()}, plan["attrs"], plan["sizes"]
    )
    inputs = {name: TensorInfo(dtype, shapes.shape(schema.inputs[name])) for name, dtype in dtypes.items()}
    return Call(schema, inputs, plan["attrs"])


def _is_affordable(call, most_elements):
    ranks = world_size(call.op.name, call.attrs)
    if ranks > MOST_RANKS or next(broken_constraints(call), None):
        return False
    if "placement" in call.inputs and call.value("E") > ranks * (call.value("L") + 1):
        return False
    shapes = [each.shape for each in call.inputs.values()]
    if any(math.prod(filter(None, shape)) > 2**59 for shape in shapes):  # NumPy refuses these, even if empty.
        return False
    return ranks * (sum(map(math.prod, shapes)) + output_elements(call)) <= most_elements


def output_elements(call):
    """A size that depends on data counts as the number of slots, which it cannot exceed."""
    shapes = [call.shape(tensor) for tensor in call.op.outputs.values()]
    return sum(
        math.prod(call.value("T") * call.value("k") if n is None else n for n in each) for each in shapes
    )


def _draw_inputs(random, call):
    return {
        name: _values(random, call, name, info.shape, dtype_of(info.dtype)).astype(dtype_of(info.dtype))
        for name, info in call.inputs.items()
    }


def _values(random, call, name, shape, dtype):
    if 0 in shape:
        return np.zeros(shape, dtype)
    if name == "counts" and call.attrs.get("padded"):
        return random.integers(0, call.value("R"), shape, endpoint=True)
    if name == "counts":
        rows = pick(random, (call.value("R"), random.integers(call.value("R") + 1)))
        return random.multinomial(rows, random.dirichlet(np.full(shape, pick(random, (0.1, 5)))))
    if name == "expert_map":
        return random.integers(-1, call.value("L"), shape)
    if name in ("a1", "a2", "input_scale", "t1", "t2", "tensor_scale"):
        return random.uniform(0.002, 0.02, shape)
    if name in ("s1", "s2", "scales", "row_scales") and dtype.itemsize == 1:
        return random.integers(116, 121, shape) if dtype == np.uint8 else random.uniform(0, 4, shape)
    if dtype == np.uint8 and name not in ("z1", "z2", "zeros"):
        coded = SCHEMES[call.attrs["activation_scheme"]] if name == "rows" else weight_format(call.attrs)
        return random_codes(random, shape, coded.element)
    if dtype.kind == "b":
        return random.random(shape) < random.random()
    if dtype.kind in "iu" and dtype != np.int32:
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    if dtype == np.int32:
        return _indices(random, call, shape)
    values = random.standard_normal(shape, np.float32)
    if name in ("s1", "s2", "scales", "row_scales", "scale1", "scale2"):
        return values / 512
    if random.random() < 0.1:
        return values.round()  # Ties, and zeros of both signs.
    return values / math.sqrt(max(shape[1:])) if len(shape) == 3 and name not in ("x", "gate") else values


def _indices(random, call, shape):
    """Experts or rows, and -1: spread over all, or crowded on a few, the first and the last among them."""
    count = next(call.value(name) for name in ("E", "num_experts", "R") if name in call.op.scope)
    if random.random() < 0.5:
        return random.integers(-1, count, shape)
    few = [
        -1,
        min(0, count - 1),
        count - 1,
        min(call.attrs.get("expert_start", 0), count - 1),
        random.integers(-1, count),
    ]
    return random.choice(few, shape, p=random.dirichlet(np.full(len(few), 0.5)))


def damage(random, attribute_names, inputs, attrs):
    """Change one thing about one rank's call, which usually makes it invalid."""
    name = pick(random, list(inputs))
    array = inputs[name]
    attributes = list(attribute_names)
    indices = [each for each in inputs.values() if each.dtype.kind == "i" and each.itemsize > 1 and each.size]
    match random.integers(11):
        case 0 | 1 if attributes:
            attrs[pick(random, attributes)] = pick(random, HOSTILE_VALUES)
        case 2 if attrs and random.random() < 0.3:
            del attrs[pick(random, list(attrs))]
        case 2 if len(inputs) > 1:
            del inputs[name]
        case 3 if array.size:
            inputs[name] = np.zeros(array.shape, dtype_of(pick(random, DTYPES)))
        case 4:
            inputs[name] = np.zeros(random.integers(0, 5, random.integers(0, 5)), array.dtype)
        case 5 if array.ndim > 1:
            shape = [1] * array.ndim
            empty, huge = random.permutation(array.ndim)[:2]
            shape[empty], shape[huge] = 0, pick(random, HUGE_SIZES)
            inputs[name] = np.zeros(shape, array.dtype)
        case 6 | 7 if indices:
            array = pick(random, indices)
            limits = np.iinfo(array.dtype)
            beyond = min(int(array.max()) + 1, limits.max)
            array.flat[random.integers(array.size)] = pick(random, (limits.min, -2, -1, beyond, limits.max))
        case 8 if array.size and array.ndim:
            inputs[name] = np.delete(array, -1, random.integers(array.ndim))
        case 9 if array.size and array.dtype.kind not in "iub":
            array.flat[random.integers(array.size)] = pick(random, (np.nan, np.inf, -np.inf))
        case _ if array.ndim:
            inputs[name] = array[:0]


_GRID = {"group_ep": "ep", "group_tp": "tp", "ep_world_size": 2, "tp_world_size": 2}
_PAIR = {"group": "ep", "world_size": 2}
_LAYER = {"T": 40, "H": 128, "k": 2, "L": 3, "N": 128}
_PARTIAL = {"k": 2, "capacity": 100, "num_experts": 8, "use_pad": 0, "reverse_token_drop": 0}
# Sizes and attributes at which each operator has work for several threads.
BUSY_CALLS = [
    ("TopKRouter", {"T": 400, "E": 32}, {"k": 4, "num_groups": 4, "top_groups": 2}),
    ("RandomRouting", {"T": 50_000, "k": 2}, {}),
    (
        "GateDispatchPartial",
        {"T": 400, "H": 1024},
        _PARTIAL | {"expert_start_index": 0, "expert_end_index": 8},
    ),
    ("Dispatch", {"T": 400, "H": 1024, "k": 2}, {"num_experts": 8}),
    ("RaggedMatMul", {"R": 300, "K": 128, "N": 64, "E": 3}, {}),
    ("Combine", {"R": 64, "H": 1024, "T": 200, "k": 2}, {}),
    ("Experts", _LAYER, {}),
    ("Experts", _LAYER | {"T": 1, "k": 4, "H": 512}, {}),
    ("Experts", _LAYER | {"T": 300, "N": 16}, {"weight_on_input": 1, "gating": "interleaved"}),
    ("QuantizedExperts", _LAYER, {"bits": 8, "activation_bits": 8}),
    ("QuantizedExperts", _LAYER | {"T": 2, "H": 512}, {"bits": 4, "block_size": 32, "activation_bits": 8}),
    ("Experts", _LAYER | {"T": 300, "H": 600, "N": 4}, {"norm_epsilon": 0.5}),
    ("QuantizedExperts", _LAYER, {"bits": 8, "weight_type": "e4m3", "activation_scheme": "fp8_token"}),
    (
        "QuantizedRaggedMatMul",
        {"R": 100, "B": 128, "N": 64, "E": 3, "A": 3},
        {"bits": 4, "padded": 1, "activation_scheme": "fp8_static"},
    ),
    ("ExpertChoiceMoE", {"B": 4, "S": 256, "H": 32, "E": 40, "I": 8}, {"capacity": 4}),
    ("DispatchFFNCombine", _LAYER | {"T": 300, "N": 16}, {"max_output_size": 1000}),
    ("DispatchFFNCombine", _LAYER, _PAIR | {"max_output_size": 1000, "transB": 1}),
    # So many slots a token that the exchange takes several rounds.
    ("DispatchFFNCombine", _LAYER | {"T": 5, "H": 1024, "k": 2**14, "N": 2}, _PAIR | {"max_output_size": 50}),
    (
        "ExpertParallelExperts",
        _LAYER | {"T": 300, "H": 1024, "N": 4},
        _PAIR | {"transport_scheme": "fp8_block"},
    ),
    ("AlltoAllAllGatherBatchMatMul", {"E": 4, "c": 80, "h": 64, "m": 128}, _GRID | {"act_type": 2}),
    ("BatchMatMulReduceScatterAlltoAll", {"L": 2, "R": 160, "m": 16, "H": 256}, _GRID),
]
