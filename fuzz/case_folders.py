"""Damages claims, a case folder and a vendor's output files, and gives them to their readers."""

import json
import random
import shutil
from pathlib import Path
from typing import Any

import onnx
from damage import damage_bytes, damage_file, fuzz, run
from onnx import numpy_helper

import moespec as api
from moespec.conformance.claims import Claims
from moespec.conformance.judge import judge
from moespec.conformance.selection import Selection
from support import c_programs
from support.runner import moespec, report_of, right_outputs, with_status

_CLAIMS: dict[str, Any] = {
    "name": "acme",
    "opset": 2,
    "supports": {
        "QuantizedRaggedMatMul": ["uint8"],
        "Combine": ["bfloat16"],
        "Dispatch": ["float16"],
        "BatchMatMulReduceScatterAlltoAll": ["float16"],
    },
    "limits": {"Combine": ["H >= 1"]},
    "options": [],
    "refuses_invalid": True,
    "simulated": False,
    "device": {"device": "Acme X1"},
    "max_ranks": 4,
}
_OPS = list(_CLAIMS["supports"])
_CASES = {case.id: case for case in Selection("quick", ops=(*_OPS,)).cases(Claims(**_CLAIMS))}
_SIZES = [0, 1, 2, -1, 1 << 20, 1 << 31, 1 << 62]
_WORDS = [
    *map(str, _SIZES),
    "9" * 30,
    "",
    " ",
    "\0",
    "\n",
    "%s%n",
    "..",
    "../x",
    "/x",
    "x" * 47,
    "x" * 48,
    "x" * 300,
]
_SANITIZERS = ("-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def prepare(sound: Path) -> None:
    sound.mkdir()
    (sound / "claims.json").write_text(json.dumps(_CLAIMS))
    for op in _OPS:
        cases, outputs = sound / op / "cases", sound / op / "outputs"
        moespec("cases", "--claims", sound / "claims.json", "--tier", "quick", "--op", op, "--out", cases)
        right_outputs(cases, outputs)
        for data in cases.glob("*/negative/**/test_data_set_0"):
            (own := outputs / data.relative_to(cases)).mkdir(parents=True)
            (own / "refused.txt").write_text("invalid")
        assert moespec("judge", cases, outputs, "--out", sound / "certificate").status == 0
        shutil.copytree(cases, sound / "whole" / op)
        shutil.rmtree(cases / op)
    c_programs.build(c_programs.ECHO, cases, sound / "echo", *_SANITIZERS)


def _damage_tensor(path: Path, rng: random.Random) -> None:
    tensor = onnx.load_tensor(path)
    for _ in range(rng.choice([1, 1, 2, 3])):
        match rng.randrange(8):
            case 0:
                tensor.data_type = rng.randrange(-1, 32)
            case 1:
                tensor.dims[:] = [rng.choice(_SIZES) for _ in range(rng.choice([0, 1, 2, 3, 70]))]
            case 2:
                tensor.dims.insert(rng.randint(0, len(tensor.dims)), rng.choice(_SIZES))
            case 3:
                numbers = getattr(
                    tensor, rng.choice(["float_data", "int32_data", "int64_data", "uint64_data"])
                )
                numbers.extend(
                    [rng.choice([0, 1, 70000])] * (len(tensor.raw_data) // rng.choice([1, 2, 4, 8]))
                )
                tensor.ClearField("raw_data")
            case 4:
                tensor.string_data.append(rng.randbytes(3))
            case 5:
                tensor.segment.end = 1
            case 6:
                tensor.data_location = rng.choice([tensor.DEFAULT, tensor.EXTERNAL])
                tensor.external_data.add(key="location", value="../outside-the-folder")
            case _:
                at = rng.randint(0, max(0, len(tensor.raw_data) - 2))
                tensor.raw_data = tensor.raw_data[:at] + rng.randbytes(2) + tensor.raw_data[at + 2 :]
    path.write_bytes(tensor.SerializeToString())


def _assert_conforms(case_id: str, outputs: Path) -> None:
    """Read a passed case's files as anybody would, and judge them without the runner."""
    case = _CASES[case_id]
    inputs = case.inputs()
    names = list(api.reference(case.op, inputs, case.attrs)[0])
    found = [
        {
            name: numpy_helper.to_array(onnx.load_tensor(data / f"output_{n}.pb"))
            for n, name in enumerate(names)
        }
        for data in sorted((outputs / case_id).rglob("test_data_set_0"))
    ]
    assert judge(case.op, inputs, case.attrs, found, exact=case.exact).passed


def _damage_lines(path: Path, rng: random.Random) -> None:
    lines = [line.split(" ") for line in path.read_text().splitlines()]
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(lines))
        line, word = lines[at], rng.choice([*_WORDS, *rng.choice(lines)])
        match rng.randrange(4):
            case 0:
                lines[at : at + 1] = [line] * rng.choice([0, 2, 9, 40])
            case 1:
                line += [word] * rng.choice([1, 6, 9])
            case _:
                line[rng.randrange(len(line))] = word
    path.write_text("".join(" ".join(line) + "\n" for line in lines))


def _trial_in_c(sound: Path, work: Path, op: str, rng: random.Random) -> str:
    """moespec_case.h reads a damaged folder or reports an error, and writes only among the outputs."""
    cases, outputs = shutil.copytree(sound / "whole" / op, work / "cases"), work / "deep" / "outputs"
    path = cases / "cases.txt" if rng.random() < 0.85 else rng.choice(sorted(cases.rglob("input_*.pb")))
    if path.suffix == ".txt" and rng.random() < 0.7:
        _damage_lines(path, rng)
    else:
        path.write_bytes(damage_bytes(path.read_bytes(), rng))
    ran = c_programs.run(sound / "echo", cases, outputs, rng.choice([-1, -1, 0, 1]))
    assert (ran.returncode, bool(ran.stderr)) in ((0, False), (2, True)), ran.stderr
    assert {*work.iterdir(), *outputs.parent.glob("*")} <= {cases, outputs.parent, outputs}
    return f"C: exit {ran.returncode}"


def trial(sound: Path, work: Path, rng: random.Random) -> str:
    op, target = rng.choice(_OPS), rng.choice(["claims", *["index"] * 2, *["outputs"] * 3, *["C"] * 6])
    if target == "C":
        return _trial_in_c(sound, work, op, rng)
    shutil.copytree(sound / op, work)
    cases, outputs = work / "cases", work / "outputs"
    if target == "claims":
        damage_file(path := Path(shutil.copy(sound / "claims.json", work)), rng)
        if path.is_symlink():
            return "claims: a link, which the user may name"
        if run("cases", "--claims", path, "--tier", "quick", "--op", op, "--out", cases).status:
            return "claims: refused"
    elif target == "index":
        damage_file(cases / "cases.json", rng)
    else:
        path = rng.choice(sorted(path for path in outputs.rglob("*") if path.is_file()))
        if both := rng.random() < 0.1:
            path.with_name("refused.txt" if path.suffix == ".pb" else "output_0.pb").write_text("earlier")
        else:
            (_damage_tensor if path.suffix == ".pb" and rng.random() < 0.6 else damage_file)(path, rng)
    status = run("judge", cases, outputs, "--out", work / "certificate").status
    assert status != 2 or target == "index", "a bad output fails its own case only"
    if status != 2:
        verified = run("verify", work / "certificate")
        assert (verified.status, "intact" in verified.out) == (status or 3, True), verified
        for case in with_status(report_of(work / "certificate"), "passed"):
            if target == "outputs" and path.is_relative_to(outputs / case["id"]):
                assert not both, "a refusal beside an output passed"
                if "outputs" in case:
                    _assert_conforms(case["id"], outputs)
    return f"{target}: exit {status}"


if __name__ == "__main__":
    fuzz(__doc__, prepare, trial)
