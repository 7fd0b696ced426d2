"""The road by files."""

import json
import os
import shutil

import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import moespec as api
from support.runner import moespec, report_of, right_outputs, with_status

OPS = ("--op", "Combine", "--op", "GateDispatchPartial", "--op", "AlltoAllAllGatherBatchMatMul")


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    assert moespec("cases", "--out", folder, "--tier", "quick", *OPS).status == 0
    return folder


@pytest.fixture
def outputs(cases, tmp_path):
    return right_outputs(cases, tmp_path / "outputs")


def judge(cases, outputs):
    ran = moespec("judge", cases, outputs, "--out", outputs.parent / "report")
    return ran.status, report_of(outputs.parent / "report")


def run_from_the_files(cases, outputs):
    for path in [path for path in cases.rglob("model.onnx") if "rank_" not in path.parent.name]:
        model, data = onnx.load(path), path.parent / "test_data_set_0"
        feeds = {
            value.name: numpy_helper.to_array(onnx.load_tensor(data / f"input_{number}.pb"))
            for number, value in enumerate(model.graph.input)
        }
        folder = outputs / data.relative_to(cases)
        folder.mkdir(parents=True)
        for number, array in enumerate(
            ReferenceEvaluator(model, new_ops=api.reference_ops()).run(None, feeds)
        ):
            onnx.save_tensor(numpy_helper.from_array(array), folder / f"output_{number}.pb")


def test_files_hold_codes_and_scales_of_every_type(tmp_path):
    claims = {"name": "acme", "opset": 2, "supports": {"QuantizedRaggedMatMul": ["uint8"]}}
    claims["limits"] = {"QuantizedRaggedMatMul": ["activation_scheme == 'nvfp4' and weight_type == 'e2m1'"]}
    (tmp_path / "claims.json").write_text(json.dumps(claims))
    cases = tmp_path / "cases"
    assert (
        moespec("cases", "--out", cases, "--tier", "quick", "--claims", tmp_path / "claims.json").status == 0
    )
    stored = {numpy_helper.to_array(onnx.load_tensor(path)).dtype.name for path in cases.rglob("input_*.pb")}
    assert {"uint8", "float8_e4m3fn"} <= stored
    run_from_the_files(cases, tmp_path / "outputs")
    _, report = judge(cases, tmp_path / "outputs")
    assert {case["status"] for case in report["cases"]} - {"outside"} == {"passed"}
    assert "is intact" in moespec("verify", tmp_path / "report").out


def test_a_program_that_reads_only_the_files_earns_a_certificate(cases, tmp_path):
    run_from_the_files(cases, tmp_path / "outputs")
    status, report = judge(cases, tmp_path / "outputs")
    assert status == 3
    assert {case["op"] for case in with_status(report, "passed")} == {"Combine", "GateDispatchPartial"}
    assert {case["op"] for case in with_status(report, "not_run")} == {"AlltoAllAllGatherBatchMatMul"}


def test_the_golden_outputs_pass_and_verify(cases, outputs):
    assert judge(cases, outputs)[0] == 0
    assert moespec("verify", outputs.parent / "report").out.count("is intact") == 1


def test_the_cases_folder_is_not_taken_for_outputs(cases, tmp_path):
    ran = moespec("judge", cases, cases, "--out", tmp_path)
    assert (ran.status, "golden" in ran.err) == (2, True)


def test_outputs_for_other_inputs_are_not_judged(cases, outputs):
    index = json.loads((cases / "cases.json").read_text())
    (edited := outputs.parent / "cases").mkdir()
    index["selection"]["seed"] = 1
    (edited / "cases.json").write_text(json.dumps(index))
    status, report = judge(edited, outputs)
    assert (status, report["summary"]["failed"]) == (3, 0)
    assert "write the cases again" in with_status(report, "not_run")[0]["message"]

    index["selection"]["tier"] = "large"
    (edited / "cases.json").write_text(json.dumps(index))
    assert "needs an adapter" in moespec("judge", edited, outputs, "--out", outputs.parent / "report").err


def scaled(path):
    onnx.save_tensor(numpy_helper.from_array(numpy_helper.to_array(onnx.load_tensor(path)) * 1.01), path)


def external(path):
    tensor = onnx.load_tensor(path)
    onnx.external_data_helper.set_external_data(tensor, "../../../../../cases.json")
    path.write_bytes(tensor.SerializeToString())


def boastful(path):
    path.write_bytes(onnx.TensorProto(dims=[1 << 30, 1 << 30], data_type=1).SerializeToString())


def linked(path):
    path.symlink_to(path.rename(path.with_name("moved")))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (scaled, "expected"),
        (external, "lies in another file"),
        (boastful, "not an ONNX tensor"),
        (linked, "symbolic link"),
        (lambda path: path.write_bytes(b"junk"), "not an ONNX tensor"),
        (lambda path: path.write_bytes(b""), "empty or cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes() + b"\0"), "run on past the tensor"),
        (lambda path: path.write_bytes(path.read_bytes() * 2), "bytes of data, and float32"),
        (lambda path: os.truncate(path, 1 << 30), "more than its limit"),
    ],
)
def test_a_bad_file_fails_its_own_case(cases, outputs, damage, words):
    damage(next((outputs / "Combine/dense/float32").rglob("output_0.pb")))
    status, report = judge(cases, outputs)
    [failed] = with_status(report, "failed")
    assert (status, words in failed["message"]) == (1, True)


def test_claims_choose_the_cases_and_a_refusal_is_a_file(tmp_path):
    claims = {"name": "mine", "supports": {"Combine": ["float32"]}, "refuses_invalid": True}
    (tmp_path / "claims.json").write_text(json.dumps(claims, indent=1), "utf-8-sig", newline="\r\n")
    cases = tmp_path / "cases"
    assert (
        moespec("cases", "--out", cases, "--claims", tmp_path / "claims.json", "--op", "Combine").status == 0
    )
    status, report = judge(cases, shutil.copytree(cases, tmp_path / "copy"))
    assert (status, report["summary"]["passed"]) == (3, 0)
    outputs = right_outputs(cases, tmp_path / "outputs")
    assert judge(cases, outputs)[0] == 3
    for entry in json.loads((cases / "cases.json").read_text())["cases"]:
        if entry["must_refuse"]:
            (outputs / entry["id"] / "test_data_set_0").mkdir(parents=True)
            (outputs / entry["id"] / "test_data_set_0/refused.txt").write_text("invalid")
    status, report = judge(cases, outputs)
    assert (status, report["summary"]["certifies"]) == (0, True)
    assert {case["dtype"] for case in with_status(report, "passed")} == {"float32"}


def test_a_refusal_beside_an_output_is_no_pass(tmp_path):
    claims = {"name": "mine", "supports": {"Combine": ["float32"]}, "refuses_invalid": True}
    (tmp_path / "claims.json").write_text(json.dumps(claims))
    cases = tmp_path / "cases"
    moespec(
        "cases", "--out", cases, "--claims", tmp_path / "claims.json", "--tier", "quick", "--op", "Combine"
    )
    outputs = shutil.copytree(cases, tmp_path / "outputs")
    for data in outputs.rglob("test_data_set_0"):
        shutil.copy(data / "input_0.pb", data / "output_0.pb")
        (data / "refused.txt").write_text("of an earlier run")
    _, report = judge(cases, outputs)
    assert {case["status"] for case in report["cases"]} == {"not_run", "outside"}
    assert all(
        "both output_0.pb and refused.txt" in case["message"] for case in with_status(report, "not_run")
    )


def as_version_1(cases):
    for golden in list(cases.rglob("golden/*")):
        golden.rename(golden.parents[1] / "test_data_set_0" / golden.name)
    for folder in list(cases.rglob("golden")):
        folder.rmdir()
    index = json.loads((cases / "cases.json").read_text())
    (cases / "cases.json").write_text(json.dumps(index | {"version": 1}))


def test_copied_goldens_of_version_1_do_not_certify(tmp_path):
    (tmp_path / "claims.json").write_text(
        json.dumps({"name": "mine", "supports": {"RandomRouting": ["float16"]}})
    )
    cases = tmp_path / "cases"
    write = ("cases", "--out", cases, "--claims", tmp_path / "claims.json", "--op", "RandomRouting")
    assert moespec(*write).status == 0
    bare = right_outputs(cases, tmp_path / "bare")
    as_version_1(cases)
    copy = shutil.copytree(cases, tmp_path / "copy")

    def compute(paths):
        """As a program does that writes the right values, and names no tensor."""
        for path in paths:
            onnx.save_tensor(numpy_helper.from_array(numpy_helper.to_array(onnx.load_tensor(path))), path)

    def doubted(outputs):
        status, report = judge(cases, outputs)
        assert moespec("verify", tmp_path / "report").status == status
        return (status, "may be copies of the golden" in report["summary"]["statement"]) == (3, True)

    assert doubted(copy)
    assert doubted(bare)
    compute(list(copy.rglob("output_0.pb"))[1:])
    assert doubted(copy), "the program left one case out"
    compute(list(bare.rglob("output_0.pb"))[1:])
    assert judge(cases, bare)[0] == 0

    assert moespec(*write).status == 0
    assert doubted(copy), "the copy outlives the folder's upgrade"
    assert not list(cases.rglob("test_data_set_0/output_*"))


@pytest.mark.parametrize(
    "name",
    [
        "cases.json",
        "cases.txt",
        "moespec_case.h",
        "ID/model.onnx",
        "ID/test_data_set_0/input_0.pb",
        "ID/golden/output_0.pb",
    ],
)
def test_writing_cases_replaces_no_file_of_the_users(tmp_path, name):
    words = ("cases", "--tier", "quick", "--op", "RandomRouting")
    mine = tmp_path / name.replace("ID", moespec(*words).out.split()[0])
    mine.parent.mkdir(parents=True, exist_ok=True)
    mine.write_text("mine")
    ran = moespec(*words, "--out", tmp_path)
    assert (ran.status, "moespec did not write it" in ran.err) == (2, True)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]
    mine.unlink()
    assert [moespec(*words, "--out", tmp_path).status for _ in range(2)] == [0, 0]


def test_writing_cases_again_keeps_outputs_that_were_put_among_them(tmp_path):
    words = ("cases", "--tier", "quick", "--op", "RandomRouting", "--out", tmp_path)
    moespec(*words)
    golden = next(tmp_path.rglob("golden"))
    shutil.rmtree(golden)
    (mine := golden.with_name("test_data_set_0") / "output_0.pb").write_text("mine")
    assert (moespec(*words).status, mine.read_text()) == (0, "mine")
