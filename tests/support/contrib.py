"""Models with a `com.microsoft` MoE or QMoE node, and their results in stock onnxruntime."""

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

EXPERTS = 6
INPUTS = {
    "MoE": "x logits w1 b1 w2 b2 w3",
    "QMoE": "x logits w1 s1 b1 w2 s2 b2 w3 s3 b3 z1 z2 z3 router_weights t1 t2",
}
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}


def layer(op="QMoE", dtype=np.float32, hidden=64, inner=96, has="", name="layer", edit=None, **attrs):
    """A node and its weights. `has` lists its optional inputs, and `edit` may change the weights."""
    random, attrs = np.random.default_rng(0), {"k": 2, **SWIGLU, **attrs}
    bits, block, kind = attrs.get("expert_weight_bits", 4), attrs.get("block_size"), attrs.get("quant_type")
    weights, rows = {}, inner * (2 if attrs["activation_type"].endswith("glu") else 1)
    for n, (out, width) in {"1": (rows, hidden), "2": (hidden, inner)}.items():
        weights[f"b{n}"] = random.normal(size=(EXPERTS, out)).astype(dtype)
        if op == "MoE":
            weights[f"w{n}"] = (random.normal(size=(EXPERTS, out, width)) / 6).astype(dtype)
            continue
        grid = (EXPERTS, out, -(-width // block)) if block else (EXPERTS, out)
        weights[f"w{n}"] = random.integers(256, size=(EXPERTS, out, width * bits // 8), dtype=np.uint8)
        weights[f"z{n}"] = random.integers(256, size=(*grid[:-1], -(-grid[-1] * bits // 8)), dtype=np.uint8)
        scale_type = {"fp4": ml_dtypes.float8_e8m0fnu, "nvfp4": ml_dtypes.float8_e4m3fn}.get(kind, dtype)
        weights[f"s{n}"] = (random.uniform(0.3, 1, grid) / 2**bits).astype(scale_type)
        weights[f"t{n}"] = np.float32(np.ones(EXPERTS) if kind == "fp4" else random.uniform(1, 2, EXPERTS))
    given = {"x", "logits", *has.split(), *(formal for formal in weights if formal[0] in "ws")}
    weights = {formal: array for formal, array in weights.items() if formal in given}
    weights |= edit(weights) if edit else {}
    inputs = [
        f"{name}.{formal}" if formal in weights else formal if formal in given else ""
        for formal in INPUTS[op].split()
    ]
    node = helper.make_node(op, inputs, [f"{name}.out"], name, domain="com.microsoft", **attrs)
    return node, [numpy_helper.from_array(array, f"{name}.{formal}") for formal, array in weights.items()]


def model_of(*layers, dtype=np.float32, hidden=64, opset=21, **options):
    """Each layer reads the same x, of three axes, and gives an output of its own."""
    nodes, kind = [node for node, _ in layers], helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    shapes = {"x": ["batch", "length", hidden], "logits": ["tokens", EXPERTS]}
    if any("router_weights" in node.input for node in nodes):
        shapes["router_weights"] = shapes["logits"]
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info(name, kind, shape) for name, shape in shapes.items()],
        [helper.make_tensor_value_info(node.output[0], kind, shapes["x"]) for node in nodes],
        [tensor for _, tensors in layers for tensor in tensors],
    )
    opsets = [helper.make_opsetid(*entry) for entry in {"": opset, "com.microsoft": 1, "local": 1}.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, **options)


def save(model, path, external=True):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=external, size_threshold=0, location=f"{path.name}.data")
    return path


def feeds_for(model, length=9):
    """Many logits tie, and some of the router's weights are negative."""
    random, x = np.random.default_rng(1), model.graph.input[0].type.tensor_type
    feeds = {
        "x": 3 * random.normal(size=(2, length, x.shape.dim[-1].dim_value)),
        "logits": random.integers(3, size=(2 * length, EXPERTS)),
        "router_weights": random.uniform(-0.3, 1, (2 * length, EXPERTS)),
    }
    dtype = helper.tensor_dtype_to_np_dtype(x.elem_type)
    return {each.name: feeds[each.name].astype(dtype) for each in model.graph.input}
