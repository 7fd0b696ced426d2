"""moespec_case.h and cases.txt."""

import json
import re
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from moespec.conformance import all_dtypes
from moespec.conformance.cases import suite
from moespec.conformance.tensorfile import _CODES, raw_bytes
from moespec.spec.registry import OPSET_VERSION, operator, operators
from moespec.spec.tensors import dtype_of
from support.c_programs import ECHO, build, run
from support.runner import moespec


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Every operator, with its invalid calls."""
    folder = tmp_path_factory.mktemp("all")
    claims = {"name": "all", "opset": OPSET_VERSION, "supports": all_dtypes(opset=OPSET_VERSION)}
    (folder / "claims.json").write_text(json.dumps(claims | {"refuses_invalid": True}))
    words = ("--claims", folder / "claims.json", "--tier", "quick")
    assert moespec("cases", *words, "--out", folder / "cases").status == 0
    return folder / "cases"


@pytest.fixture(scope="module")
def echo(cases):
    return build(ECHO, cases, cases.with_name("echo"))


@pytest.fixture(scope="module")
def few_cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("few")
    assert moespec("cases", "--tier", "quick", "--op", "Combine", "--out", folder).status == 0
    return folder


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_header_is_cpp_too(cases, tmp_path):
    build(ECHO, cases, tmp_path / "echo.o", "-x", "c++", "-std=c++11", "-c")


def test_c_sees_what_an_adapter_sees_and_writes_what_onnx_reads(cases, echo, tmp_path):
    ran = run(echo, cases, tmp_path)
    assert ran.returncode == 0, ran.stderr
    expected = []
    for case in suite("quick", opset=OPSET_VERSION):
        attrs = operator(case.op).with_defaults(case.attrs)
        for rank, inputs in enumerate(case.inputs()):
            words = [case.id, case.op, f"{rank}/{case.ranks}"]
            words += [f"{k}={v:.9g}" if isinstance(v, float) else f"{k}={v}" for k, v in attrs.items()]
            folder = case.id if case.ranks == 1 else f"{case.id}/rank_{rank}"
            graph = onnx.load(cases / folder / "model.onnx").graph
            for name in (value.name for value in graph.input):
                array = inputs[name]
                total = raw_bytes(array) @ np.arange(1, array.nbytes + 1)
                words.append(":".join(map(str, (name, array.dtype, total, *array.shape))))
            expected.append(" ".join(words))
            for number in range(len(graph.output)):
                given = inputs[graph.input[number % len(graph.input)].name]
                path = tmp_path / folder / f"test_data_set_0/output_{number}.pb"
                found = numpy_helper.to_array(onnx.load_tensor(path))
                assert (found.dtype, found.shape, found.tobytes()) == (
                    given.dtype,
                    given.shape,
                    given.tobytes(),
                )
    assert sorted(ran.stdout.splitlines()) == sorted(expected)


def test_the_header_knows_every_dtype_and_has_room_for_every_operator(cases):
    text = (cases / "moespec_case.h").read_text()
    assert set(re.findall(r'\{"(\w+)", (\d+), (\d+)\}', text)) == {
        (dtype.name, str(dtype.itemsize), str(helper.np_dtype_to_tensor_dtype(dtype)))
        for dtype in map(dtype_of, _CODES)
    }
    for member in ("inputs", "outputs", "attributes"):
        room = int(re.search(rf"MOESPEC_MAX_{member.upper()} = (\d+)", text)[1])
        assert max(len(getattr(op, member)) for op in operators()) <= room


def test_a_rank_sees_and_replaces_only_its_own_part(cases, echo, tmp_path):
    second = run(echo, cases, tmp_path, 1).stdout.splitlines()
    assert {line.split()[2] for line in second} == {"1/2", "1/4"}
    written = files_in(tmp_path)
    assert run(echo, cases, tmp_path, 2).returncode == 0
    assert written.items() < files_in(tmp_path).items()


def test_a_run_that_stops_leaves_no_output_of_an_earlier_one(few_cases, echo, tmp_path):
    run(echo, few_cases, tmp_path)
    data = next(tmp_path.rglob("test_data_set_0"))
    (data / "refused.txt").write_text("earlier")
    (data / "notes.txt").write_text("mine")
    assert run(echo, few_cases, tmp_path, -1, "attribute").returncode == 2
    assert files_in(tmp_path) == {data / "notes.txt": b"mine"}


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        ("attribute", "no integer attribute nothing"),
        ("name", "no output nothing"),
        ("dtype", "unknown dtype"),
        ("negative", "impossible shape"),
        ("vast", "impossible shape"),
        ("twice", "made twice"),
        ("early", "needs an output"),
    ],
)
def test_misuse_is_an_error_and_writes_nothing(few_cases, echo, tmp_path, misuse, words):
    ran = run(echo, few_cases, tmp_path, -1, misuse)
    assert (ran.returncode, words in ran.stderr, files_in(tmp_path)) == (2, True, {})


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        ("moespec-cases 1", "moespec-cases 2"),
        ("finish\n", ""),
        ("end\nfinish\n", ""),
        ("case Combine/", "case ../Combine/"),
        ("case Combine/", "case " + "x" * 400),
        (" 0 1\n", " 1 1\n"),
        ("input rows", "input " + "x" * 60),
        (" int32 ", " int33 "),
        (r" int32 \d+", " int32 -1"),
        (r"( int32 \d+)", r"\1 99999 99999"),
        (r"( int32 \d+)", r"\1" + " 1" * 9),
        ("output out\n", "output out\n" * 9),
    ],
)
def test_a_damaged_index_is_refused_before_anything_is_removed(
    few_cases, echo, tmp_path, pattern, replacement
):
    run(echo, few_cases, tmp_path / "outputs")
    written = files_in(tmp_path / "outputs")
    (tmp_path / "cases.txt").write_text(re.sub(pattern, replacement, (few_cases / "cases.txt").read_text()))
    ran = run(echo, tmp_path, tmp_path / "outputs")
    assert (ran.returncode, "cases.txt is" in ran.stderr, ran.stdout) == (2, True, "")
    assert files_in(tmp_path / "outputs") == written


def test_an_index_with_windows_line_ends_reads(few_cases, echo, tmp_path):
    copy = shutil.copytree(few_cases, tmp_path / "cases")
    (copy / "cases.txt").write_text((few_cases / "cases.txt").read_text(), newline="\r\n")
    assert run(echo, copy, tmp_path / "a").stdout == run(echo, few_cases, tmp_path / "b").stdout != ""


@pytest.mark.parametrize("change", [lambda data: data[:-1], lambda data: data + b"\0"])
def test_an_input_of_another_size_is_refused(few_cases, echo, tmp_path, change):
    path = next(shutil.copytree(few_cases, tmp_path / "cases").rglob("input_0.pb"))
    path.write_bytes(change(path.read_bytes()))
    ran = run(echo, tmp_path / "cases", tmp_path / "outputs")
    assert (ran.returncode, f"{path} does not have the size" in ran.stderr) == (2, True)


def test_folders_that_cannot_be_used_are_named(few_cases, echo, tmp_path):
    (tmp_path / "file").touch()
    assert "cases.txt cannot be read" in run(echo, tmp_path, tmp_path / "outputs").stderr
    assert "cannot be written" in run(echo, few_cases, tmp_path / "file").stderr
    assert "too long" in run(echo, few_cases, tmp_path / ("x/" * 600)).stderr
