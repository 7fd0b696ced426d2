"""Adds a throwaway opset to a copy of the checkout, and holds that copy to all that was released.

QuantizedExperts gains an input, an attribute, a dtype, an enum value and a weight format. GatherRows is new,
has no C++ kernel, and its output's length depends on the other ranks. No table of names is edited.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest

from moespec.spec.registry import OPSET_VERSION, SUITE_VERSION, operators
from support.pages import ROOT

OPSET, SUITE = OPSET_VERSION + 1, SUITE_VERSION + 1
RELEASED = [
    "runner/test_frozen.py",
    "runner/test_vendor.py",
    "export/test_frozen.py",
    "spec/test_interface.py",
]
RELEASED += ["spec/test_schemas.py", "conformance/test_cases.py::test_a_released_suite_never_changes"]

ADDED_CODE = {
    "spec/reference/gather_rows.py": """
import numpy as np
def gather_rows(ranks, **attrs):
    return [{"rows": np.concatenate([rank["x"] for rank in ranks])} for _ in ranks]
""",
    "conformance/judge/operators/gather.py": """
from moespec import reference
from moespec.conformance.judge.comparisons import Exact
def gather_rows(call):
    goldens = reference("GatherRows", call.ranks, call.attrs)
    return [Exact.equal_to(rank, "rows", golden["rows"]) for rank, golden in enumerate(goldens)]
""",
    "conformance/cases/operators/gather_rows.py": """
from moespec.conformance.cases.generator import Generator, Group
GENERATORS = {"GatherRows": Generator(
    defaults={"group": "all", "world_size": 3, "T": range(2, 9)},
    options={"dtype": {"float32": {"dtype": "float32"}}},
    groups=[Group("exact", "uneven", tier="quick")],
    signature=lambda s, rank: {"x": ("float32", (s["T"] * rank,))},
    draw=lambda s, rank, random: {"x": random.normal((s["T"] * rank,))},
)}
""",
    "conformance/cases/operators/quantized_experts.py": f"""
_LATER = {{"": {{"novel": "no"}}, "fp4": {{"novel": "fp4", "bits": 4}}, "block16": {{"block_size": 16}}}}
GENERATORS["QuantizedExperts"].groups.append(
    Group("dense", "later", {{"novel": _LATER}}, ("dtype",), 2, {{"bits": 8}}, "quick", True, since={SUITE})
)
""",
    # The editable install's finder would lead every process back to the checkout.
    "src/sitecustomize.py": """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "ScikitBuild" not in type(finder).__name__]
""",
}
GATHER_ROWS = {
    "format_version": 1,
    "name": "GatherRows",
    "domain": "ai.moespec.dist",
    "since_version": OPSET,
    "number": len(operators()) + 1,
    "summary": "Every rank's values, on every rank.",
    "types": {},
    "sizes": {"T": {"doc": "this rank's"}, "R": {"doc": "all ranks'"}},
    "inputs": [{"name": "x", "type": "float32", "shape": ["T"], "doc": "This rank's."}],
    "outputs": [{"name": "rows", "type": "float32", "shape": ["R"], "doc": "All ranks'."}],
    "attributes": {
        "type": "object",
        "properties": {
            "group": {"type": "string", "description": "The group."},
            "world_size": {"type": "integer", "minimum": 1, "description": "Its size."},
        },
        "required": ["group", "world_size"],
        "additionalProperties": False,
    },
    "groups": [{"name": "group", "size": "world_size"}],
    "constraints": [
        {"id": "C1", "check": "names"},
        {"id": "C2", "check": "attribute", "of": "group"},
        {"id": "C3", "check": "attribute", "of": "world_size"},
        {"id": "C4", "check": "dtype", "of": "float32"},
        {"id": "C5", "check": "shape", "of": "x"},
        {"id": "C6", "check": "ranks", "count": "world_size", "may_differ": ["T"], "counterexample": {}},
    ],
    "example": {"sizes": {"T": 2}, "attrs": {"group": "all", "world_size": 2}},
}


def extend_quantized_experts(schema):
    schema["since_version"] = OPSET
    schema["types"]["F"].append("float64")
    schema["inputs"].append({"name": "gain", "type": "float32", "shape": ["L"], "optional": True, "doc": "-"})
    attributes = schema["attributes"]["properties"]
    attributes["block_size"]["enum"].append(16)
    attributes["novel"] = {"type": "string", "enum": ["no", "fp4"], "default": "no", "description": "-"}
    for check, subject in (("attribute", "novel"), ("shape", "gain")):
        number = len(schema["constraints"]) + 1
        schema["constraints"].append({"id": f"C{number}", "check": check, "of": subject})


def edit(path, change):
    document = json.loads(path.read_bytes())
    change(document)
    path.write_text(json.dumps(document))


@pytest.mark.skipif(not shutil.which("cmake"), reason="the later library is built with cmake")
def test_all_that_was_released_still_works_and_nothing_new_is_forced_on_it(tmp_path):
    junk = shutil.ignore_patterns(".venv*", ".git", "build", "dist", "out", "moespec-report", ".*_cache")
    tree = shutil.copytree(ROOT, tmp_path / "tree", symlinks=True, ignore=junk)
    schemas = tree / "schemas"
    newest = schemas / "operators/QuantizedExperts.json"
    (schemas / "operators/superseded").mkdir(exist_ok=True)
    shutil.copy(newest, schemas / f"operators/superseded/QuantizedExperts-{OPSET_VERSION}.json")
    edit(newest, extend_quantized_experts)
    (schemas / "operators/GatherRows.json").write_text(json.dumps(GATHER_ROWS))
    edit(schemas / "suites.json", lambda suites: suites.append({"version": SUITE, "opset": OPSET}))
    fp4 = {"name": "fp4", "attrs": {"novel": "fp4"}, "element": "float4_e2m1fn", "zero_point": 0}
    edit(schemas / "weight_formats.json", lambda rows: rows.append(rows[0] | fp4))
    for name, code in ADDED_CODE.items():
        with (tree / name).open("a") as file:
            file.write(code)

    library = tmp_path / "build/library/libmoespec.so"
    unoptimised = [
        "-DCMAKE_BUILD_TYPE=None",
        "-DMOESPEC_TARGETS_X86=0",
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    environment = {**os.environ, "PYTHONPATH": str(tree / "src"), "MOESPEC_LIBRARY": str(library)}
    for command in (
        ["cmake", "-S", "../.ci/sanitizers", "-B", tmp_path / "build", *unoptimised],
        ["cmake", "--build", tmp_path / "build", "--parallel", "2"],
        [sys.executable, "-m", "pytest", "-q", "opsets/in_the_later_tree.py", *RELEASED],
    ):
        ran = subprocess.run(command, cwd=tree / "tests", env=environment, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout + ran.stderr
