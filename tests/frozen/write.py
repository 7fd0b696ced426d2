"""Writes this release's samples of what users store. Once it is released, they never change.

PYTHONPATH=tests python tests/frozen/write.py [KIND]...    needs the export and cuda extras
"""

import contextlib
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

import moespec
from moespec.backends.cpu import CpuBackend
from moespec.conformance import all_dtypes, tensorfile
from moespec.conformance.cases import suite
from moespec.generation import TextModel
from support import interface, sweeps
from support.frozen import FROZEN, logits_of, sample
from support.runner import moespec as command

RELEASE = moespec.__version__
IDS = np.random.default_rng(0).integers(1, 96, (2, 12))
MASK = (np.arange(12) >= np.array([[0], [3]])).astype(np.int64)
PROMPT = "Name three rivers."


class Conforming(CpuBackend):
    name = "conforming"
    supports = {"RaggedMatMul": ["bfloat16"]}
    limits = {"RaggedMatMul": ["padded and not present(bias)", "R <= 8 and K <= 32 and N <= 8 and E <= 4"]}


class Failing(CpuBackend):
    name = "failing"
    supports = {
        "TopKRouter": ["float32"],
        "Combine": ["bfloat16"],
        "QuantizedRaggedMatMul": ["uint8"],
        "ExpertParallelExperts": ["float32"],
    }
    options = ("any_tie",)

    def run(self, op, inputs, attrs):
        outputs = super().run(op, inputs, attrs)
        if op == "Combine":
            outputs["out"][:, -1] = 0
        return outputs


class ForOneModel(CpuBackend):
    name = "for-one-model"
    supports = all_dtypes(["TopKRouter", "QuantizedExperts"], 2)
    limits = {"TopKRouter": ["T <= 4"], "QuantizedExperts": ["T <= 4"]}


def run(*words, status=0):
    ran = command(*words)
    assert ran.status == status, ran


def pack(folder, target):
    shutil.make_archive(target.with_suffix(""), "zip", folder)


def certificates():
    shutil.copy(__file__, "acme.py")
    model = sweeps.tiny_model(Path(), **sweeps.GPT_OSS)
    waivers = sample("waivers", RELEASE, ".json")
    for name, backend, status, *words in (
        ("conforming", "Conforming", 0, "--op", "RaggedMatMul"),
        ("failing", "Failing", 1, "--tier", "quick", "--waivers", waivers, "--max-ranks", 2),
        ("model", "ForOneModel", 0, "--model", model, "--expert-shard", "2/4"),
    ):
        run("certify", "--backend", f"acme.py:{backend}", "--out", name, *words, status=status)
        shutil.copy(f"{name}/certificate.moespec", sample("certificates", RELEASE, f"-{name}.moespec"))


def case_folders():
    claims = sample("case_folders", RELEASE, "-claims.json")
    few = [f"--case={each}" for each in ("*/dense/*/opset2_small-moved", "*-sent_fp8_token", "*/C75-value")]
    run("cases", "--claims", claims, "--tier", "quick", *few, "--out", "cases")
    pack("cases", sample("case_folders", RELEASE))


def models():
    """For each operator and way to quantise, the smallest call of the quick tier that needs the new opset."""
    smallest = {}
    for case in suite("quick", opset=moespec.OPSET_VERSION):
        if case.kind == "dense" and case.ranks == 1:
            [inputs] = case.inputs()
            model = moespec.make_model(case.op, inputs, case.attrs)
            if any(each.domain and each.version == moespec.OPSET_VERSION for each in model.opset_import):
                ways = (case.attrs.get(name) for name in ("score", "weight_type", "activation_scheme"))
                size = sum(array.nbytes for array in inputs.values())
                name = "-".join(filter(None, (case.op, *ways)))
                if size < smallest.get(name, [16 << 10])[0]:
                    smallest[name] = size, model, inputs
    for name, (_, model, inputs) in smallest.items():
        (folder := Path("models", name)).mkdir(parents=True)
        onnx.save(moespec.attach_functions(model), folder / "model.onnx")
        for part, tensors in (("inputs", inputs), ("outputs", moespec.run(moespec.session(model), inputs))):
            (folder / f"{part}.safetensors").write_bytes(b"".join(tensorfile.encode([tensors])))
    pack("models", sample("models", RELEASE))


def exports():
    import torch
    from transformers import AutoModelForCausalLM

    from support import quantised_checkpoints as quantised
    from support.tiny_models import save_byte_tokenizer, tiny_model

    small = {"hidden_size": 32, "num_local_experts": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
    words = {"vocab_size": save_byte_tokenizer("granite"), "tie_word_embeddings": True}
    tiny_model("granitemoe", embedding_multiplier=0.1, **small, **words).bfloat16().save_pretrained("granite")
    tiny_model("granitemoehybrid", **small, mamba_n_heads=2).bfloat16().save_pretrained("hybrid")
    granite, hybrid = (
        AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32) for each in ("granite", "hybrid")
    )
    mxfp4 = {"quant_method": "mxfp4"}, {"experts": quantised.gpt_oss}
    references = {
        "bfloat16": granite,
        "recurrent": hybrid,
        "mxfp4": quantised.write_checkpoint(tiny_model("gpt_oss", **small), Path("gpt_oss"), *mxfp4),
    }

    Path("no-library").write_text("The library stood here. It is too large for a sample.\n")
    with mock.patch("moespec.exporter.genai.library_path", return_value="no-library"):
        moespec.export("granite", "out/int4", quantize="int4", verbose=False)
    for name, source in (("bfloat16", "granite"), ("recurrent", "hybrid"), ("mxfp4", "gpt_oss")):
        moespec.export(source, f"out/{name}", genai=False, verbose=False)

    # torch cannot round weights as int4 does, so stock onnxruntime speaks for that export.
    expected = {"int4": logits_of(TextModel("out/int4", kernels=False), IDS, MASK)}
    vocabulary = TextModel("out/int4").vocabulary
    prompt = vocabulary.encode(PROMPT)
    with torch.no_grad():
        for name, model in references.items():
            expected[name] = np.zeros((*IDS.shape, model.config.vocab_size), np.float32)
            for row, kept in enumerate(MASK == 1):
                expected[name][row, kept] = model(torch.from_numpy(IDS[None, row, kept])).logits[0]
        ids = torch.tensor([prompt])
        # Without a mask, transformers takes the start token for padding, which has the same id.
        whole = granite.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False)
    tokens = whole[0, len(prompt) :]
    text = "".join(vocabulary.stream(prompt, tokens.tolist()))
    np.savez("out/expected.npz", ids=IDS, mask=MASK, prompt=PROMPT, tokens=tokens, text=text, **expected)
    pack("out", sample("exports", RELEASE))


def interface_lines():
    lines = "".join(f"{line}\n" for line in interface.promises(with_extras=True))
    sample("interface", RELEASE, ".txt").write_text(lines, "utf-8")


WRITERS = {each.__name__: each for each in (certificates, case_folders, models, exports)}
WRITERS["interface"] = interface_lines

if __name__ == "__main__":
    stated = tomllib.loads((FROZEN.parents[1] / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    if stated != RELEASE:
        sys.exit(f"pyproject.toml says {stated}, and {RELEASE} is installed: run `make install`")
    for kind in sys.argv[1:] or WRITERS:
        (FROZEN / kind).mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            WRITERS[kind]()
