import io
import pkgutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import moespec
from moespec.cli import commands
from moespec.cli.main import COMMANDS, main
from moespec.spec.counterexamples import counterexamples, example
from moespec.spec.onnx.check import check_model
from moespec.spec.onnx.model import make_node
from moespec.spec.registry import operator, operators
from support.binding import OPSET_IMPORTS


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["moespec", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def problems(model):
    return [(node.where, str(error)) for node in check_model(model) for error in node.errors]


def router_model(nodes, **fields):
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["T", 4])
    graph = helper.make_graph(nodes, "graph", [logits], [])
    return helper.make_model(graph, opset_imports=[*OPSET_IMPORTS, helper.make_opsetid("my", 1)], **fields)


def test_ops_lists_every_signature(command):
    code, text = command("ops")
    assert code == 0
    assert "ai.moespec::Combine(rows, weights, index) -> (out)" in text
    assert all(op.name in text for op in operators())


def test_ops_shows_one_in_full(command):
    code, text = command("ops", "Experts")
    assert code == 0
    assert all(each.id in text for each in operator("Experts").constraints)
    assert all(word in text for word in ("limit_after_activation", "[L, N, H]"))
    assert command("ops", "Expert") == (2, "moespec: no operator is called 'Expert'; did you mean Experts?\n")


@pytest.mark.parametrize("op", operators(), ids=lambda op: op.name)
def test_check_finds_each_constraint_as_validate_does(op):
    assert problems(moespec.make_model(op.name, *example(op.name))) == []
    for each in counterexamples(op.name):
        if isinstance(each.inputs, dict):
            model = moespec.make_model(op.name, each.inputs, each.attrs, constants=each.inputs)
            assert [text.split(":")[0] for _, text in problems(model)] == [each.constraint]


def test_check_lists_every_problem_with_its_node(command, tmp_path):
    nodes = [
        helper.make_node("Relu", ["logits"], ["positive"]),
        make_node("TopKRouter", ["positive"], ["a", "b"], {"k": 5, "score": "tanh"}, "first\x1b[2J"),
        make_node("TopKRouter", ["logits"], ["ids", "weights"], {"k": 2}, "fine"),
        make_node("Dispatch", ["logits", "weights"], ["rows", "index", "counts"], {"num_experts": 4}),
    ]
    onnx.save(router_model(nodes), tmp_path / "model.onnx")
    code, text = command("check", tmp_path / "model.onnx")
    assert code == 1
    assert [line.split(": ")[:2] for line in text.splitlines()[:-1]] == [
        ["node first\\x1b[2J (TopKRouter)", "TopKRouter.C3"],
        ["node first\\x1b[2J (TopKRouter)", "TopKRouter.C17"],
        ["node #3 (Dispatch)", "Dispatch.C4"],
    ]


def test_check_looks_into_subgraphs_and_functions():
    branch = helper.make_graph(
        [make_node("TopKRouter", ["logits"], ["a", "b"], {"k": 5}, "inner")], "b", [], []
    )
    linked = make_node("TopKRouter", ["p"], ["q", "r"], name="linked")
    linked.attribute.append(helper.make_attribute_ref("k", onnx.AttributeProto.INT))
    linked.attribute[0].ref_attr_name = "k"
    function = helper.make_function("my", "Route", ["p"], ["q"], [linked], OPSET_IMPORTS, ["k"])
    nodes = [
        helper.make_node("If", ["flag"], [], "choice", then_branch=branch),
        helper.make_node("Route", ["logits"], ["fine"], domain="my", k=4),
        helper.make_node("Route", ["logits"], ["wrong"], domain="my", k=6),
    ]
    [(subgraph, five), (inlined, six)] = problems(router_model(nodes, functions=[function]))
    assert (subgraph, inlined[:6]) == ("choice/then_branch/inner", "linked")
    assert "k = 5" in five
    assert "k = 6" in six


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda m: m.opset_import.pop(), "does not import the domain ai.moespec"),
        (lambda m: setattr(m.opset_import[1], "version", 99), "imports ai.moespec 99"),
        (lambda m: setattr(m.graph.node[0], "op_type", "Combined"), "did you mean Combine"),
        (lambda m: m.graph.node[0].input.append("rows"), "'input 3' is not an input"),
        (lambda m: m.graph.node[0].output.append("more"), "the outputs are out"),
        (lambda m: setattr(m.graph.output[0].type.tensor_type, "elem_type", 10), "declares float16"),
        (lambda m: m.graph.output[0].type.tensor_type.shape.dim.pop(), "declares [3]"),
    ],
)
def test_check_on_a_malformed_node(spoil, words):
    model = moespec.make_model("Combine", *example("Combine"))
    spoil(model)
    [(_, text)] = problems(model)
    assert words in text


def test_check_needs_no_external_data(command, tmp_path):
    inputs, attrs = example("Experts")
    model = moespec.attach_functions(moespec.make_model("Experts", inputs, attrs, constants=["w1", "w2"]))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=256)
    (tmp_path / "m.data").unlink()
    assert command("check", tmp_path / "m.onnx") == (0, "moespec nodes: 1, problems: 0\n")


@pytest.mark.parametrize("content", [None, b"", b"not a model", np.arange(99).tobytes()])
def test_check_on_a_file_that_is_no_model(command, tmp_path, content):
    path = tmp_path / "model.onnx"
    if content is not None:
        path.write_bytes(content)
    code, text = command("check", path)
    assert (code, len(text.splitlines())) == (2, 1)
    assert str(path) in text


def test_check_takes_an_exported_folder(command, tmp_path):
    onnx.save(moespec.make_model("Combine", *example("Combine")), tmp_path / "model.onnx")
    assert command("check", tmp_path) == (0, "moespec nodes: 1, problems: 0\n")


def imported_by(program):
    script = f"import atexit, sys\natexit.register(lambda: print('\\n', *sys.modules))\n{program}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return set(done.stdout.splitlines()[-1].split())


def test_help_waits_for_no_heavy_package():
    modules = imported_by("from moespec.cli.main import main; sys.argv[1:] = ['--help']; main()")
    assert "moespec.cli.commands.certify" in modules
    assert not modules & {"jinja2", "jsonschema", "ml_dtypes", "numpy", "onnx", "onnxruntime", "torch"}


def test_only_export_and_the_quantiser_import_torch():
    names = "set(moespec.__all__) - {'export', 'quantize_experts'}"
    modules = imported_by(f"import moespec; [getattr(moespec, name) for name in {names}]")
    assert "onnxruntime" in modules
    assert "torch" not in modules


def test_without_its_extra_export_refuses_only_when_called():
    program = """
import sys, pydoc, pytest
sys.modules["torch"] = None
from moespec import *
assert "make_model" in pydoc.plain(pydoc.render_doc("moespec"))
with pytest.raises(MoespecError, match="exporting needs"):
    export("model", "out")
with pytest.raises(MoespecError, match="needs torch"):
    quantize_experts()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_every_command_is_listed():
    listed = [name for names in COMMANDS.values() for name in names]
    assert sorted(listed) == sorted(module.name for module in pkgutil.iter_modules(commands.__path__))


def test_a_name_that_the_terminal_cannot_show(command, monkeypatch, tmp_path):
    onnx.save(router_model([make_node("TopKRouter", ["logits"], ["a", "b"], {"k": 5}, "门")]), tmp_path / "m")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), "ascii", write_through=True))
    assert command("check", tmp_path / "m")[0] == 1
    assert shown.getvalue().startswith(rb"node \u95e8 (TopKRouter)")
