"""One MoE layer of a real model, on the hidden states of a real prompt.

Runs TopKRouter and Experts in onnxruntime, checks the result against transformers, and times it beside
onnxruntime's own com.microsoft.MoE. Needs the `export` extra, and downloads 2.7 GB the first time.

    python examples/granite_layer.py [--layer N] [--threads N]
"""

import argparse
import statistics
import sys
import time
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers import logging as transformers_logging

import moespec

Array = np.ndarray[Any, Any]
Tensors = dict[str, Array]

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = (
    "A mixture-of-experts layer holds many small feed-forward networks and sends each token to only a few "
    "of them. A router scores the experts, the best eight do their work, and their outputs are added up "
    "with the router's weights. The model can therefore store a great deal and compute little."
)
ROUNDS = 21


def real_layer(index: int) -> tuple[Tensors, Tensors, int, Array]:
    """The layer's inputs, its weights, its number of experts a token, and transformers' output in float32."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=index + 1, dtype=torch.float32)
    layer = model.model.layers[index].block_sparse_moe
    seen: list[torch.Tensor] = []
    layer.register_forward_hook(lambda _, args, output: seen.extend([args[0][0], output[0]]))
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt"))
        x, expected = seen
        inputs = {"x": x.numpy(), "logits": (x @ layer.router.weight.T).numpy()}
    weights = {
        "w1": layer.experts.gate_up_proj.detach().numpy(),
        "w2": layer.experts.down_proj.detach().numpy(),
    }
    return inputs, weights, layer.router.top_k, expected.numpy()


def make_model(nodes: list[onnx.NodeProto], weights: Tensors) -> onnx.ModelProto:
    x, logits, out = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["tokens", None])
        for name in ("x", "logits", "out")
    )
    constants = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(nodes[0].domain, 1)]
    graph = helper.make_graph(nodes, "layer", [x, logits], [out], constants)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def ours(weights: Tensors, k: int) -> onnx.ModelProto:
    router = helper.make_node("TopKRouter", ["logits"], ["ids", "p"], domain="ai.moespec", k=k, normalize=1)
    experts = helper.make_node("Experts", ["x", "ids", "p", "w1", "w2"], ["out"], domain="ai.moespec")
    return make_model([router, experts], weights)


def theirs(weights: Tensors, k: int) -> onnx.ModelProto:
    """com.microsoft.MoE wants the rows of gate and up to alternate."""
    w1 = np.stack(np.split(weights["w1"], 2, axis=1), axis=2).reshape(weights["w1"].shape)
    node = helper.make_node(
        "MoE",
        ["x", "logits", "w1", "", "w2"],
        ["out"],
        domain="com.microsoft",
        k=k,
        activation_type="swiglu",
        swiglu_fusion=1,
        normalize_routing_weights=1,
    )
    return make_model([node], {**weights, "w1": w1})


def median_times(
    sessions: dict[str, onnxruntime.InferenceSession], inputs: Tensors, tokens: int
) -> list[float]:
    """In ms. The sessions take turns, on other tokens of the prompt in each round."""
    times: dict[str, list[float]] = {name: [] for name in sessions}
    for turn in range(ROUNDS):
        feeds = {name: np.roll(array, turn, axis=0)[:tokens] for name, array in inputs.items()}
        for name in list(sessions)[:: 1 if turn % 2 else -1]:
            start = time.perf_counter()
            sessions[name].run(None, feeds)
            times[name].append(1e3 * (time.perf_counter() - start))
    return [statistics.median(values) for values in times.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description="One MoE layer of granite in onnxruntime.")
    parser.add_argument("--layer", type=int, default=3, choices=range(24), metavar="0..23")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    transformers_logging.set_verbosity_error()  # it would list the later layers, which are not loaded
    transformers_logging.disable_progress_bar()
    inputs, weights, k, expected = real_layer(arguments.layer)

    sessions = {}
    for name, build in (("moespec", ours), ("com.microsoft.MoE", theirs)):
        options = onnxruntime.SessionOptions()
        # An idle session would otherwise spin on the cores while the other is timed.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        sessions[name] = moespec.session(build(weights, k), options, threads=arguments.threads)

    print(f"Layer {arguments.layer} of {MODEL}: {len(weights['w1'])} experts, {k} a token, float32")
    for name, session in sessions.items():
        error = np.linalg.norm(session.run(None, inputs)[0] - expected) / np.linalg.norm(expected)
        print(f"{name}: relative error against transformers {error:.1e}")
        if not error < 1e-5:
            sys.exit(f"{name} does not match transformers")
    for tokens in (1, len(expected)):
        our_time, their_time = median_times(sessions, inputs, tokens)
        print(
            f"{tokens:3} tokens: moespec {our_time:.2f} ms, com.microsoft.MoE {their_time:.2f} ms "
            f"({their_time / our_time:.2f}x)"
        )


if __name__ == "__main__":
    main()
