"""Fuzzes `moespec check`, `lower`, `convert` and `generate` with damaged ONNX files.

Each must finish or refuse with a message. A file is read in a process of its own, so that a crash inside
onnx or onnxruntime counts as a fault too. A folder that shows a new fault is kept in --keep.
"""

import argparse
import contextlib
import io
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import typer
from google.protobuf.message import Message
from onnx import ModelProto, helper, numpy_helper

import moespec
from moespec.cli.commands import check, lower
from moespec.converter import trial
from moespec.generation import Generation, TextModel
from moespec.spec.counterexamples import example
from moespec.spec.onnx.check import check_model
from moespec.spec.registry import operators

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS))

from support import contrib  # noqa: E402

PACKAGE = str(Path(moespec.__file__).parent)
FP4 = {"weights_prepacked": 1, "has": "t1 t2"}
CONTRIB_FORMS: list[dict[str, Any]] = [
    {"op": "MoE", "has": "b1 b2", "swiglu_limit": 7.0, "normalize_routing_weights": 1},
    {"op": "MoE", "activation_type": "relu", "swiglu_fusion": 0, "dtype": np.float16},
    {"has": "z1 z2 router_weights", "expert_weight_bits": 4},
    {"has": "b1 z1 z2", "block_size": 32, "accuracy_level": 4},
    {"block_size": 64, "expert_weight_bits": 8},
    {"quant_type": "fp4", "block_size": 32, **FP4},
    {"quant_type": "nvfp4", "block_size": 16, **FP4},
]
CONTRIB_ATTRIBUTES: dict[str, list[Any]] = {
    "k": [0, 1, 6, 7, -1, 2**40],
    "activation_type": ["relu", "gelu", "silu", "swiglu", "geglu", "relu2"],
    "activation_alpha": [0.0, -1.0, float("nan"), float("inf")],
    "swiglu_fusion": [0, 1, 2, 3],
    "swiglu_limit": [1e-30, float("nan")],
    "normalize_routing_weights": [1, 2, -1],
    "use_sparse_mixer": [1, 2],
    "quant_type": ["int", "fp4", "nvfp4"],
    "expert_weight_bits": [0, 4, 8],
    "fc1_expert_weight_bits": [4, 8],
    "block_size": [0, -1, 1, 16, 32, 48, 96, 2**40],
    "weights_prepacked": [-1, 0, 1],
    "accuracy_level": [1, 4],
}
INTEGERS = [0, 1, 2, 3, 7, 16, -1, 2**20, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]
WORDS = [
    "QMoE",
    "",
    "x",
    "k",
    "F0",
    "my",
    "ai.onnx",
    "ai.moespec",
    "Experts",
    "Constant",
    "If",
    "Reshape",
    "\0",
    "9" * 5000,
]


def in_branches(model: ModelProto) -> None:
    graph = model.graph
    branch = helper.make_graph(graph.node, "branch", [], graph.output)
    names = [each.name for each in graph.output]
    del graph.node[:]
    graph.node.append(helper.make_node("If", ["flag"], names, then_branch=branch, else_branch=branch))
    graph.input.append(helper.make_tensor_value_info("flag", onnx.TensorProto.BOOL, []))


def in_functions(model: ModelProto, levels: int, calls: int) -> None:
    """Each level calls the one below ``calls`` times."""
    graph = model.graph
    inputs = [each.name for each in graph.input] + [each.name for each in graph.initializer]
    outputs = [each.name for each in graph.output]
    model.opset_import.add(domain="my", version=1)
    for level in range(levels):
        function = helper.make_function("my", f"F{level}", inputs, outputs, graph.node, model.opset_import)
        model.functions.append(function)
        del graph.node[:]
        for call in range(calls):
            names = [name + "_" * call for name in outputs]
            graph.node.append(helper.make_node(function.name, inputs, names, domain="my"))


def with_our_node(rng: random.Random, folder: Path) -> ModelProto:
    op = rng.choice(operators())
    inputs, attrs = example(op.name)
    model = moespec.make_model(op.name, inputs, attrs, [name for name in inputs if rng.random() < 0.4])
    if rng.random() < 0.2:
        model = moespec.attach_functions(model)
    elif rng.random() < 0.5 and not op.is_distributed:
        # Many standard nodes, for onnx's own shape inference.
        ours = model.graph.node[0]
        imports, model = model.opset_import, moespec.lower(model)
        model.graph.node.append(ours)
        model.graph.node[-1].output[0] = "again"
        model.opset_import.extend(imports[1:])
    return wrapped(rng, model, folder)


def with_contrib_node(rng: random.Random, folder: Path) -> ModelProto:
    """Often a well-formed node whose parts do not fit together, which only onnxruntime's kernel would see."""
    form = rng.choice(CONTRIB_FORMS)
    node, weights = contrib.layer(**form)
    for _ in range(rng.choice([0, 1, 1, 2])):
        tensor, odds = rng.choice(weights), rng.random()
        array = numpy_helper.to_array(tensor)
        if odds < 0.4:
            name = rng.choice([*CONTRIB_ATTRIBUTES])
            kept = [each for each in node.attribute if each.name != name]
            del node.attribute[:]
            node.attribute.extend([*kept, helper.make_attribute(name, rng.choice(CONTRIB_ATTRIBUTES[name]))])
        elif odds < 0.6:
            node.input[rng.randrange(len(node.input))] = rng.choice(["", *node.input])
        else:
            first = array.take([0], rng.randrange(array.ndim))
            others = [first, array.T, array[None], array.ravel(), array.repeat(2, -1), array.astype("f2")]
            tensor.CopyFrom(numpy_helper.from_array(rng.choice(others), tensor.name))
    return wrapped(rng, contrib.model_of((node, weights), dtype=form.get("dtype", np.float32)), folder)


def exported(rng: random.Random, folder: Path) -> ModelProto:
    """Of format 1, which has no digest that would give the damage away."""
    shutil.unpack_archive(TESTS / "frozen" / "exports" / "0.1.0.zip", folder)
    for path in (folder / rng.choice(["bfloat16", "bfloat16-no-fuse", "int4", "int8"])).iterdir():
        path.rename(folder / path.name)
    return onnx.load(folder / "model.onnx", load_external_data=False)


def wrapped(rng: random.Random, model: ModelProto, folder: Path) -> ModelProto:
    if rng.random() < 0.3:
        in_branches(model)
    if rng.random() < 0.4:
        in_functions(model, *rng.choices([(1, 1), (3, 2), (60, 2), (300, 1)], [50, 20, 1, 1])[0])
    if rng.random() < 0.3:
        onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    return model


def messages(message: Message) -> Iterator[Message]:
    yield message
    for field, value in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for child in [value] if isinstance(value, Message) else value:
                yield from messages(child)


def spoil_field(rng: random.Random, model: ModelProto) -> None:
    everything = list(messages(model))
    kind = rng.choice(sorted({each.DESCRIPTOR.name for each in everything}))
    message = rng.choice([each for each in everything if each.DESCRIPTOR.name == kind])
    filled = [field for field, _ in message.ListFields()]
    field: Any = rng.choice(filled * 4 + list(message.DESCRIPTOR.fields))
    old = getattr(message, field.name)
    repeated = hasattr(old, "append")
    new: Any
    if field.type == field.TYPE_MESSAGE:
        new = type(old.add() if repeated else old)()
        new.CopyFrom(rng.choice([each for each in everything if type(each) is type(new)] or [new]))
    elif field.type == field.TYPE_STRING:
        new = rng.choice(WORDS)
    elif field.type == field.TYPE_BYTES:
        new = rng.randbytes(rng.choice([0, 3, 8]))
    elif field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        new = rng.choice([0.0, -1.0, float("nan"), float("inf")])
    else:
        new = rng.choice([*INTEGERS, rng.randrange(30)])
    # protobuf itself refuses a number that does not fit its field.
    with contextlib.suppress(ValueError, TypeError):
        if rng.random() < 0.2:
            message.ClearField(field.name)
        elif repeated:
            if old and rng.random() < 0.6:
                del old[rng.randrange(len(old))]
            old.append(new)
        elif isinstance(old, Message):
            old.CopyFrom(new)
        else:
            setattr(message, field.name, new)


def damaged(rng: random.Random, model: ModelProto) -> bytes:
    for _ in range(rng.choice([0, 1, 1, 2, 5])):
        spoil_field(rng, model)
    data = bytearray(model.SerializeToString())
    for _ in range(rng.choice([0, 0, 1, 3]) if data else 0):
        data[rng.randrange(len(data))] = rng.choice([0xFF, rng.randrange(256)])
    return bytes(data[: rng.randint(0, len(data))] if rng.random() < 0.02 else data)


def generate(folder: Path) -> None:
    list(TextModel(folder, threads=1).tokens(Generation([5, 9, 2]), 2))


# For each command, what makes a sound model and what reads the damaged one.
COMMANDS: dict[str, tuple[Callable[[random.Random, Path], ModelProto], Callable[[Path], object]]] = {
    "check": (with_our_node, lambda folder: check.command(folder / "model.onnx")),
    "lower": (
        with_our_node,
        lambda folder: lower.command(folder / "model.onnx", folder / "out" / "new.onnx"),
    ),
    "convert": (
        with_contrib_node,
        lambda folder: moespec.convert(folder, folder.with_name("out"), threads=1),
    ),
    "generate": (exported, generate),
}


def outcome(command: str, folder: Path) -> str:
    try:
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")):
            COMMANDS[command][1](folder)
    except typer.Exit as ended:
        return "found problems" if ended.exit_code else "done"
    except (moespec.MoespecError, OSError):
        return "refused"
    except Exception as error:
        ours = [each for each in traceback.extract_tb(error.__traceback__) if PACKAGE in each.filename]
        return f"FAULT {type(error).__name__} in {[f'{each.name}:{each.lineno}' for each in ours[-1:]]}"
    return "done"


def isolated_outcome(command: str, folder: Path) -> str:
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        resource.setrlimit(resource.RLIMIT_CPU, (5, 6))
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.write(writer, outcome(command, folder).encode())
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        text = pipe.read()
    status = os.waitpid(child, 0)[1]
    return f"FAULT {signal.strsignal(os.WTERMSIG(status))}" if os.WIFSIGNALED(status) else text


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="CPU time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, default=Path("build/fuzz"))
    parser.add_argument("--command", action="append", choices=COMMANDS, help="by default all")
    options = parser.parse_args()
    rng, outcomes = random.Random(options.seed), Counter[str]()
    onnxruntime.set_default_logger_severity(4)
    trial._FEWEST_ROUNDS = trial._MOST_ROUNDS = 1  # of timing
    # Imports and caches are paid for once, before the first fork. A session with one thread starts no other.
    with tempfile.TemporaryDirectory() as name:
        check_model(with_our_node(random.Random(0), Path(name)))
        model = contrib.save(contrib.model_of(contrib.layer()), Path(name, "moe.onnx"))
        moespec.convert(model, Path(name, "new.onnx"), threads=1)
    start = cpu_seconds()
    while cpu_seconds() - start < options.seconds:
        with tempfile.TemporaryDirectory() as name:
            (folder := Path(name, "model")).mkdir()
            command = rng.choice(options.command or [*COMMANDS])
            (folder / "model.onnx").write_bytes(damaged(rng, COMMANDS[command][0](rng, folder)))
            result = f"{command}: {isolated_outcome(command, folder)}"
            if "FAULT" in result and result not in outcomes:
                kept = options.keep / f"{options.seed}-{outcomes.total()}"
                shutil.copytree(folder, kept, dirs_exist_ok=True)
                print(f"{result}: {kept}", flush=True)
            outcomes[result] += 1
    print(f"{cpu_seconds() - start:.0f} s of CPU time: {dict(sorted(outcomes.items()))}")
    return 1 if any("FAULT" in result for result in outcomes) else 0


if __name__ == "__main__":
    sys.exit(main())
