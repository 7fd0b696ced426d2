"""`export`: load, trace, store, check, publish."""

import gc
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from moespec.generation.folder import DATA_FILE, MODEL_FILE, Manifest, write_manifest
from . import fusions, saving, selfcheck
from .errors import ExportError, first_line
from .experts import describe, expert_modules
from .loading import find_tokenizer, load_model, quiet, refuse_unfit
from .lowering import Lowered, Lowering, Storage
from .positions import short_context
from .quantize import BLOCK_SIZES, Quantizer
from .staging import staged
from .tracing import trace
from .twin import Twin
from .weights import DataFile

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_BITS = {"int8": 8, "int4": 4}
_DEFAULT_BLOCK_SIZE = 128

Progress = Callable[[str], None]


@dataclass(frozen=True)
class ExportReport:
    folder: Path
    manifest: Manifest
    expert_layers: int
    routers: int
    """How many of those layers route with TopKRouter. The others route with standard operators."""
    error: float
    """The self-check's relative error in the logits, against torch holding the weights as stored."""
    total_error: float
    """The same against the original weights."""

    def __str__(self) -> str:
        manifest = self.manifest
        size = sum((self.folder / name).stat().st_size for name in manifest.files)
        lines = [
            f"Exported {manifest.model_type} to {self.folder} ({size / 1e6:,.1f} MB): {self.expert_layers} "
            f"{manifest.quantize or manifest.dtype} expert layers, {self.routers} routed by TopKRouter.",
            f"Self-check against torch (padded prefill, cached decode): relative error {self.error:.1e}",
        ]
        if self.total_error != self.error:
            lines[1] += f" with the weights as stored, {self.total_error:.1e} with the original ones"
        if "tokenizer.json" not in manifest.files:
            lines.append("No tokenizer was found, so the folder takes token ids but not text.")
        return "\n".join(lines)


def export(
    model_or_id: PreTrainedModel | str | os.PathLike[str],
    out_dir: str | os.PathLike[str],
    *,
    dtype: str | torch.dtype | None = None,
    quantize: str | None = None,
    block_size: int | None = None,
    fuse: bool = True,
    tokenizer: Any = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    verbose: bool = True,
) -> ExportReport:
    """Write a causal language model to `out_dir/model.onnx`, and check it against torch.

    A loaded model is left as it was. On any failure, raises `MoespecError` and leaves `out_dir` as it was.

    Args:
        model_or_id: a transformers model, the folder of a saved one, or a model id.
        dtype: float32, bfloat16 or float16, for the stored experts. By default, the model's own.
        quantize: int8 or int4, for the experts. Every other large matrix is then quantised too.
        block_size: weights of an expert that share a scale. By default 128.
        fuse: use onnxruntime's own attention and rotary operators where they compute the same.
        tokenizer: saved beside the model. By default, the one saved with the model, if any.
        overwrite: replace an export in `out_dir`.
        trust_remote_code: run Python code that comes with the checkpoint.
        progress: told what is being done.
        verbose: print the report.
    """
    folder, tell = Path(out_dir), progress or (lambda _: None)
    stored_as, quantizer = _parse_storage(dtype, quantize, block_size)
    source = os.fspath(model_or_id) if isinstance(model_or_id, str | os.PathLike) else None
    if source and folder.is_dir() and Path(source).is_dir() and folder.samefile(source):
        raise ExportError(f"{folder} is the checkpoint itself; export to another folder")

    with staged(folder, overwrite) as stage, quiet(), torch.no_grad():
        tell("Loading the model")
        model: Any = model_or_id if source is None else load_model(source, trust_remote_code)
        refuse_unfit(model)
        if tokenizer is None:
            tokenizer = find_tokenizer(model.name_or_path, trust_remote_code, offline=source is None)
        storage = Storage(stored_as or _own_dtype(model), quantizer)
        lowered, in_place = _write_graph(model, stage, storage, fuse, tell)
        manifest = _write_companions(model, tokenizer, stage, storage, in_place)

        tell("Running the torch model")
        sample = selfcheck.draw_sample(Twin(model), lowered.roundings, manifest.vocab_size)
        # Let go of a model loaded here before onnxruntime maps the export.
        del model
        gc.collect()
        tell("Checking the export against it")
        result = selfcheck.check(stage, manifest, sample)

    report = ExportReport(
        folder, manifest, lowered.expert_layers, lowered.routers, result.error, result.total_error
    )
    if verbose:
        print(report)
    return report


def _parse_storage(
    dtype: str | torch.dtype | None, quantize: str | None, block_size: int | None
) -> tuple[torch.dtype | None, Quantizer | None]:
    name = None if dtype is None else _dtype_name(dtype)
    if name is not None and name not in _DTYPES:
        raise ExportError(f"dtype must be one of {', '.join(_DTYPES)}; got {name!r}")
    if quantize is None:
        if block_size is not None:
            raise ExportError("a block size applies only when quantising")
        return _DTYPES.get(name or ""), None
    if quantize not in _BITS:
        raise ExportError(f"quantize must be one of {', '.join(_BITS)}; got {quantize!r}")
    if name not in (None, "float32"):
        raise ExportError(f"the experts cannot be stored both as {name} and as {quantize}")
    if block_size is not None and block_size not in BLOCK_SIZES:
        raise ExportError(
            f"the block size must be one of {', '.join(map(str, BLOCK_SIZES))}; got {block_size}"
        )
    return None, Quantizer(_BITS[quantize], block_size or _DEFAULT_BLOCK_SIZE)


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _own_dtype(model: PreTrainedModel) -> torch.dtype:
    experts = next(iter(expert_modules(model).values()))
    return _DTYPES.get(_dtype_name(experts.down_proj.dtype), torch.float32)


def _write_graph(
    model: PreTrainedModel, stage: Path, storage: Storage, fuse: bool, tell: Progress
) -> tuple[Lowered, list[str]]:
    twin = Twin(model)
    with twin.with_weights():
        layers = {name: describe(module) for name, module in expert_modules(twin.model).items()}
    tell("Tracing the model")
    graph, matrices = trace(twin, fuse and fusions.fused_attention_is_available())
    with (stage / DATA_FILE).open("wb") as file:
        data = DataFile(file)
        lowering = Lowering(graph, matrices, twin, layers, storage, data)
        lowered = lowering.run(lambda done, total: tell(f"Writing weights: {done} of {total} expert layers"))
        saving.tidy(graph, data)
    saving.save(graph, stage / MODEL_FILE)
    return lowered, fusions.in_place_states(graph.graph)


def _write_companions(
    model: Any, tokenizer: Any, stage: Path, storage: Storage, in_place_states: list[str]
) -> Manifest:
    """The configuration, the tokenizer and the manifest."""
    model.config.to_json_file(stage / "config.json")
    model.generation_config.to_json_file(stage / "generation_config.json")
    if tokenizer is not None:
        try:
            tokenizer.save_pretrained(stage)
        except Exception as error:  # tokenizers reports a full disk as a bare Exception
            raise ExportError(f"cannot save the tokenizer: {first_line(error)}") from error
    ends = model.generation_config.eos_token_id
    if ends is None:
        ends = getattr(tokenizer, "eos_token_id", None)
    quantizer, text_config = storage.quantizer, model.config.get_text_config()
    manifest = Manifest(
        model_type=model.config.model_type,
        dtype=None if quantizer else _dtype_name(storage.dtype),
        quantize=f"int{quantizer.bits}" if quantizer else None,
        block_size=quantizer.block_size if quantizer else None,
        eos_token_ids=[ends] if isinstance(ends, int) else list(ends or ()),
        max_positions=getattr(text_config, "max_position_embeddings", None),
        short_context=short_context(model),
        vocab_size=text_config.vocab_size,
        in_place_states=in_place_states,
        files=sorted(path.name for path in stage.iterdir() if path.is_file()),
        versions={name: version(name) for name in ("moespec", "onnxruntime", "torch", "transformers")},
    )
    write_manifest(stage, manifest)
    return manifest
