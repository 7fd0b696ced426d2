"""Damages claims, a case folder's index and a vendor's output files, and gives them to their readers."""

import json
import random
import shutil
from pathlib import Path
from typing import Any

import onnx
from damage import damage_file, fuzz, run
from onnx import numpy_helper

import moespec as api
from moespec.conformance.claims import Claims
from moespec.conformance.judge import judge
from moespec.conformance.selection import Selection
from support.runner import moespec, report_of, right_outputs, with_status

_CLAIMS: dict[str, Any] = {
    "name": "acme",
    "supports": {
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
        shutil.rmtree(cases / op)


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


def trial(sound: Path, work: Path, rng: random.Random) -> str:
    op, target = rng.choice(_OPS), rng.choice(["claims", "index", "index", "outputs", "outputs", "outputs"])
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
        (_damage_tensor if path.suffix == ".pb" and rng.random() < 0.6 else damage_file)(path, rng)
    status = run("judge", cases, outputs, "--out", work / "certificate").status
    assert status != 2 or target == "index", "a bad output fails its own case only"
    if status != 2:
        verified = run("verify", work / "certificate")
        assert (verified.status, "intact" in verified.out) == (status or 3, True), verified
        for case in with_status(report_of(work / "certificate"), "passed"):
            if target == "outputs" and "outputs" in case and path.is_relative_to(outputs / case["id"]):
                _assert_conforms(case["id"], outputs)
    return f"{target}: exit {status}"


if __name__ == "__main__":
    fuzz(__doc__, prepare, trial)
