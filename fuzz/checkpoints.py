"""Damages tiny checkpoints, in floats and in every quantised layout, and exports them."""

import json
import random
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import torch
import transformers
from damage import damage_file, damage_json, fuzz, run
from safetensors.torch import load_file, save_file

from moespec import MoespecError
from moespec.exporter import pipeline
from moespec.exporter.parameters import Weighted
from moespec.exporter.recoding import common_coding, present, recoded
from moespec.generation import TextModel
from support.quantised_checkpoints import gpt_oss, write_checkpoint
from support.quantised_layouts import LAYOUTS
from support.runner import moespec
from support.tiny_models import save_byte_tokenizer, tiny_model

# A whole export takes as long as dozens of trials that stop once every matrix is read.
_SHARE_EXPORTED = 0.1
_ALL_READ = "every matrix was read"
_OPTIONS = [(), (), ("--dtype", "float32"), ("--dtype", "float16"), ("--quantize", "int4")]
_DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.float8_e8m0fnu, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool, torch.complex64),
]


def prepare(sound: Path) -> None:
    transformers.logging.disable_progress_bar()
    small = {"num_hidden_layers": 1, "num_local_experts": 2, "num_experts_per_tok": 1}
    for name, (settings, writer, _) in LAYOUTS.items():
        model = tiny_model("mixtral", **small)
        write_checkpoint(model, sound / "quantised" / name, settings, {"experts|q_proj": writer})
    model = tiny_model("gpt_oss", **small | {"num_hidden_layers": 2})
    write_checkpoint(model, sound / "quantised" / "gpt-oss", {"quant_method": "mxfp4"}, {"experts": gpt_oss})

    shards, pickled = sound / "floats" / "shards", sound / "floats" / "pickled"
    model = tiny_model("mixtral", vocab_size=save_byte_tokenizer(shards), eos_token_id=0, **small)
    model.save_pretrained(shards, max_shard_size="100KB")
    model.config.save_pretrained(pickled)
    torch.save(model.state_dict(), pickled / "pytorch_model.bin")

    with mock.patch.object(pipeline, "_write_graph", _read_every_matrix):
        for folder in sound.glob("*/*"):
            ran = moespec("export", folder, sound.parent / "out", "--dtype", "float32")
            assert _ALL_READ in ran.err, ran


def _damage_tensor(path: Path, rng: random.Random) -> None:
    """The file stays well formed."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    name = rng.choice(sorted(tensors))
    old = tensors.pop(name)
    raw, dtype = old.reshape(-1).view(torch.uint8), rng.choice(_DTYPES)
    match rng.choice(["lose", "rename", "reshape", "cut", "retype", "reinterpret", "fill", "swap"]):
        case "rename":
            endings = [each.rpartition(".")[2] for each in sorted(tensors)]
            tensors[f"{name.rpartition('.')[0]}.{rng.choice([*endings, 'bias', 'g_idx', 'qweight'])}"] = old
        case "reshape":
            tensors[name] = old.reshape(
                rng.choice([(-1,), (1, -1), (-1, 1), (1, *old.shape), old.shape[::-1]])
            )
        case "cut" if old.ndim:
            axis = rng.randrange(old.ndim)
            tensors[name] = old.narrow(axis, 0, rng.choice([0, 1, old.shape[axis] - 1])).contiguous()
        case "retype":
            tensors[name] = old.float().to(dtype)
        case "reinterpret" if dtype.itemsize == old.dtype.itemsize:
            tensors[name] = old.view(dtype)
        case "fill":
            raw[rng.choice([0, len(raw) // 2]) :] = rng.choice([0, 0x7F, 0x80, 0xFF])
            tensors[name] = old
        case "swap" if tensors:
            tensors[name] = tensors[rng.choice(sorted(tensors))].clone()
    save_file(tensors, path)


def _damage(folder: Path, rng: random.Random) -> None:
    path = rng.choice(sorted(folder.iterdir()))
    config = json.loads((folder / "config.json").read_bytes())
    odds = rng.random()
    if odds < 0.25 and "quantization_config" in config:
        damage_json(config["quantization_config"], rng)
        (folder / "config.json").write_text(json.dumps(config))
    elif odds < 0.55 and (shards := sorted(folder.glob("*.safetensors"))):
        _damage_tensor(rng.choice(shards), rng)
    else:
        damage_file(path, rng)


def _read_every_matrix(weighted: Weighted, *_: Any) -> NoReturn:
    for name, stack in weighted.matrices.items():
        for matrix in stack if stack.ndim == 3 else [stack]:
            assert matrix.read().shape == matrix.shape
            if coding := common_coding([(matrix, "none")]):
                present(name, recoded(matrix, "none", coding), coding)
    raise MoespecError(_ALL_READ)


def trial(sound: Path, work: Path, rng: random.Random) -> str:
    kind = rng.choice(["quantised", "quantised", "floats"])
    original = rng.choice(sorted((sound / kind).iterdir()))
    _damage(folder := Path(shutil.copytree(original, work / "checkpoint")), rng)
    if any(path.is_symlink() for path in folder.iterdir()):
        return "a link, as in the Hub's cache"
    is_whole = rng.random() < _SHARE_EXPORTED
    with nullcontext() if is_whole else mock.patch.object(pipeline, "_write_graph", _read_every_matrix):
        ran = run("export", folder, work / "out", *rng.choice(_OPTIONS))
    # The exporter reports any error in another library's code as the checkpoint's, and so this one too.
    assert "it hangs" not in ran.err, ran
    if ran.status:
        assert not (work / "out").exists()
        return f"{kind}: {'read' if _ALL_READ in ran.err else 'refused'}"
    assert run("check", work / "out").status == 0
    TextModel(work / "out", threads=1).decoder().step([[0]])
    return f"{kind}: exported"


if __name__ == "__main__":
    fuzz(__doc__, prepare, trial)
