"""Export a tiny random model of every family on transformers' experts interface, and write docs/families.md.

    PYTHONPATH=tests python benchmarks/export/families.py [FAMILY]...

It needs the extras `export` and `genai`. Results are kept in --results, so an interrupted run goes on
where it stopped. Named families run again.
"""

import argparse
import json
import re
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name

import moespec
from moespec.spec.onnx.graphs import nodes
from support.genai import genai_error
from support.tiny_models import compare, tiny_model, with_our_attention

ROOT = Path(__file__).resolve().parents[2]
TOLERANCE = 1e-4
WAYS = ("prefill", "padded batch", "cached decode")
LIBRARIES = ("transformers", "torch", "onnxruntime", "onnxruntime-genai")

INTRODUCTION = """# Model families

<!-- Written by benchmarks/export/families.py. -->

This page lists the Mixture-of-Experts model families that [`moespec export`](export.md) supports. A
family's name is the `model_type` in its `config.json`, or in the `text_config` there.

The exporter needs a model whose experts use transformers' common experts interface, which is the decorator
`use_experts_implementation`. transformers has {total} such families of causal language models.
**{matching} of them export and match torch**, and {in_genai} also match in onnxruntime-genai. The exporter
[refuses](#refused) the others. Each family was tested as
[a tiny model with random weights](#how-they-were-tested).

## Exported

"Fused" attention is onnxruntime's `GroupQueryAttention`. "Standard" means that the model's router or
attention computes something other than `TopKRouter` or that operator, so its own code is exported in standard
ONNX operators. "Recurrent" marks a family with linear-attention or state-space layers. The figures are
relative errors of the logits against torch.

| Family | Router | Attention | Prefill | Padded batch | Cached decode | genai |
|---|---|---|---|---|---|---|
"""
METHOD = """
## How they were tested

```sh
PYTHONPATH=tests python benchmarks/export/families.py
```

The script builds a tiny model of each family, with random weights and one layer of each kind. A sliding
window is set to 6 positions. The model is saved, exported in float32, and run in three ways: by onnxruntime
alone, with our library, and with our library and [our attention kernel](generate.md#the-cache). A figure is
the largest error of any logit in those runs, divided by the largest logit. A family matches if no figure
exceeds {tolerance:g}.

| Column | Input |
|---|---|
| Prefill | A prompt of 1 token, and one of 150 |
| Padded batch | Three prompts with 0, 5 and 12 padding tokens on the left |
| Cached decode | Four steps after a padded prompt, with torch using its own cache |
| genai | Two steps for a batch padded on the right; and two steps, then a second turn, for one prompt |

The last column was run in onnxruntime-genai, with our kernels. The versions were
{versions}.
"""


def families() -> dict[str, Any]:
    """Each model type whose source file uses the interface, and its causal language model class."""
    found = {}
    for model_type in transformers.CONFIG_MAPPING:
        module = model_type_to_module_name(model_type)
        source = Path(transformers.__file__).parent / "models" / module / f"modeling_{module}.py"
        if source.is_file() and "@use_experts_implementation" in (text := source.read_text()):
            for name in re.findall(r"^class (\w+ForCausalLM)\(", text, re.MULTILINE):
                model_class = getattr(transformers, name, None)
                if model_class and model_class.config_class is transformers.CONFIG_MAPPING[model_type]:
                    found[model_type] = model_class
    return dict(sorted(found.items()))


def try_family(family: str, model_class: Any) -> dict[str, Any]:
    model = tiny_model(family, model_class)
    with tempfile.TemporaryDirectory() as checkpoint, tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(checkpoint, max_shard_size="200KB")
        try:
            report = moespec.export(checkpoint, folder, verbose=False)
        except moespec.MoespecError as error:
            return {"refused": str(error)}
        path = Path(folder, "model.onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        runs = [
            compare(model, load(path, options))
            for load in (onnxruntime.InferenceSession, moespec.session, with_our_attention)
        ]
        try:
            in_genai: float | str = genai_error(model, Path(folder))
        except RuntimeError as error:
            in_genai = " ".join(str(error).split())
        graph = onnx.load(path, load_external_data=False).graph
    is_fused = any(node.op_type == "GroupQueryAttention" for node in nodes(graph))
    # Fused attention has a Scan of its own, over the rows of a batch, inside an If.
    is_recurrent = any(node.op_type in ("LinearAttention", "Scan") for node in graph.node)
    attention = ["fused" if is_fused else "standard"] + ["recurrent"] * is_recurrent
    return {
        "router": {report.expert_layers: "TopKRouter", 0: "standard"}.get(report.routers, "both"),
        "attention": ", ".join(attention),
        "errors": [float(np.max([run[way] for run in runs])) for way in WAYS],
        "genai": in_genai,
    }


def matches(error: float | str) -> bool:
    return isinstance(error, float) and error <= TOLERANCE


def cell(error: float | str) -> str:
    """A string is the reason why it did not run."""
    if isinstance(error, str):
        return f"**Does not run:** {error}"
    return f"{error:.0e}" if matches(error) else f"**{error:.0e}, no match**"


def page(results: dict[str, dict[str, Any]]) -> str:
    exported = {family: result for family, result in results.items() if "errors" in result}
    text = INTRODUCTION.format(
        matching=sum(all(map(matches, result["errors"])) for result in exported.values()),
        in_genai=sum(matches(result["genai"]) for result in exported.values()),
        total=len(results),
    )
    for family, result in exported.items():
        errors = map(cell, [*result["errors"], result["genai"]])
        text += f"| {' | '.join([family, result['router'], result['attention'], *errors])} |\n"
    text += "\n## Refused\n\n| Family | Reason |\n|---|---|\n"
    text += "".join(f"| {f} | {r['refused']} |\n" for f, r in results.items() if "refused" in r)
    versions = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    return text + METHOD.format(tolerance=TOLERANCE, versions=versions)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("again", nargs="*", metavar="FAMILY")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "families")
    arguments = parser.parse_args()
    arguments.results.mkdir(parents=True, exist_ok=True)
    transformers.logging.set_verbosity_error()

    results = {}
    for family, model_class in families().items():
        saved = arguments.results / f"{family}.json"
        if family in arguments.again or not saved.exists():
            start = time.perf_counter()
            saved.write_text(json.dumps(try_family(family, model_class)))
            print(f"{family} ({time.perf_counter() - start:.0f} s): {saved.read_text()}", flush=True)
        results[family] = json.loads(saved.read_text())
    (ROOT / "docs" / "families.md").write_text(page(results))


if __name__ == "__main__":
    main()
