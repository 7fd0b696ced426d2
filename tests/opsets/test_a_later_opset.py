"""Adds a throwaway opset to a copy of the checkout, and holds that copy to the newest frozen suite.

RandomRouting gains an input and an attribute, and the operators of experts an attribute, a dtype and an enum
value. GatherRows is new, has no C++ kernel, and its output's length depends on the other ranks. No table of
names is edited.
"""

import json
import os
import shutil
import subprocess
import sys

from moespec import library_path
from moespec.spec.registry import OPSET_VERSION, SUITE_VERSION, operator, operators
from support.pages import ROOT

OPSET, SUITE = OPSET_VERSION + 1, SUITE_VERSION + 1
RELEASED = [
    "spec/test_schemas.py",
    f"conformance/test_cases.py::test_a_released_suite_never_changes[{SUITE_VERSION}]",
]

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
    "conformance/cases/operators/random_routing.py": f"""
GENERATORS["RandomRouting"].groups.append(
    Group("exact", "later", settings={{"novel": 1}}, tier="quick", plain=True, since={SUITE}, opset={OPSET})
)
""",
    "spec/reference/random_routing.py": """
random_routing = lambda *, novel, _before=random_routing, **call: _before(**call)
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


def constrain(schema, check, subject):
    schema["constraints"].append({"id": f"C{len(schema['constraints']) + 1}", "check": check, "of": subject})


def add_an_attribute(schema):
    schema["since_version"] = OPSET
    novel = {"type": "integer", "enum": [0, 1], "default": 0, "description": "-"}
    schema["attributes"]["properties"]["novel"] = novel
    constrain(schema, "attribute", "novel")


def add_an_input(schema):
    schema["inputs"].append({"name": "gain", "type": "float32", "shape": ["1"], "optional": True, "doc": "-"})
    constrain(schema, "shape", "gain")
    if not any(each.get("of") == "float32" for each in schema["constraints"]):
        constrain(schema, "dtype", "float32")


def add_a_dtype_and_a_value(schema):
    schema["types"]["F"].append("float64")
    schema["attributes"]["properties"]["activation"]["enum"].append("mish")


def edit(path, *changes):
    document = json.loads(path.read_bytes())
    for change in changes:
        change(document)
    path.write_text(json.dumps(document))


def test_all_that_was_released_still_works_and_nothing_new_is_forced_on_it(tmp_path):
    junk = shutil.ignore_patterns(".venv*", ".git", "build", "dist", "out", "moespec-report", ".*_cache")
    tree = shutil.copytree(ROOT, tmp_path / "tree", symlinks=True, ignore=junk)
    folder = tree / "schemas/operators"
    for name, change in (
        ("RandomRouting", add_an_input),
        ("Experts", add_a_dtype_and_a_value),
        ("QuantizedExperts", add_a_dtype_and_a_value),
    ):
        shutil.copy(
            folder / f"{name}.json", folder / f"superseded/{name}-{operator(name).since_version}.json"
        )
        edit(folder / f"{name}.json", add_an_attribute, change)
    (folder / "GatherRows.json").write_text(json.dumps(GATHER_ROWS))
    edit(tree / "schemas/suites.json", lambda suites: suites.append({"version": SUITE, "opset": OPSET}))
    for name, code in ADDED_CODE.items():
        with (tree / name).open("a") as file:
            file.write(code)

    environment = {**os.environ, "PYTHONPATH": str(tree / "src"), "MOESPEC_LIBRARY": library_path()}
    for where, *command in (
        ("custom_ops_cpp", "generator", tmp_path / "generated"),
        ("tests", "pytest", "-q", "opsets/in_the_later_tree.py", *RELEASED),
    ):
        ran = subprocess.run(
            [sys.executable, "-m", *command],
            cwd=tree / where,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert ran.returncode == 0, ran.stdout + ran.stderr
    generated = (tmp_path / "generated/signatures.h").read_text()
    assert ("novel" in generated, "GatherRows" in generated) == (True, False)
