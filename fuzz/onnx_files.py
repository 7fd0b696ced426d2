"""Fuzzes `moespec check` and `moespec lower` with damaged ONNX files.

Each must finish or refuse with one line. A file is read in a process of its own, so that a crash inside
onnx counts as a fault too. A file that shows a new fault is kept in --keep.
"""

import argparse
import contextlib
import io
import os
import random
import resource
import signal
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import typer
from google.protobuf.message import Message
from onnx import ModelProto, helper

import moespec
from moespec.cli.commands import check, lower
from moespec.spec.counterexamples import example
from moespec.spec.onnx.check import check_model
from moespec.spec.registry import operators

INTEGERS = [0, 1, 2, 3, 7, 16, -1, 2**20, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]
WORDS = [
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


def sound_model(rng: random.Random, folder: Path) -> ModelProto:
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
    if rng.random() < 0.3:
        in_branches(model)
    if rng.random() < 0.4:
        in_functions(model, *rng.choices([(1, 1), (3, 2), (60, 2), (300, 1)], [50, 20, 1, 1])[0])
    if rng.random() < 0.3:
        (folder / "data").unlink(missing_ok=True)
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


def outcome(command: str, folder: Path) -> str:
    try:
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")):
            if command == "check":
                check.command(folder / "model.onnx")
            else:
                lower.command(folder / "model.onnx", folder / "out" / "model.onnx", overwrite=True)
    except typer.Exit as ended:
        return "found problems" if ended.exit_code else "done"
    except (moespec.MoespecError, OSError):
        return "refused"
    except Exception as error:
        ours = [each for each in traceback.extract_tb(error.__traceback__) if "/spec/" in each.filename]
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
    options = parser.parse_args()
    rng, outcomes = random.Random(options.seed), Counter[str]()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Imports and caches are paid for once, before the first fork.
        check_model(sound_model(random.Random(0), folder))
        while cpu_seconds() < options.seconds:
            data = damaged(rng, sound_model(rng, folder))
            (folder / "model.onnx").write_bytes(data)
            for command in ("check", "lower"):
                result = f"{command}: {isolated_outcome(command, folder)}"
                if "FAULT" in result and result not in outcomes:
                    kept = options.keep / f"{options.seed}-{outcomes.total()}.onnx"
                    kept.parent.mkdir(parents=True, exist_ok=True)
                    kept.write_bytes(data)
                    print(f"{result}: {kept}", flush=True)
                outcomes[result] += 1
    print(f"{cpu_seconds():.0f} s of CPU time: {dict(sorted(outcomes.items()))}")
    return 1 if any("FAULT" in result for result in outcomes) else 0


if __name__ == "__main__":
    sys.exit(main())
