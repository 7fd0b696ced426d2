"""Reading a checkpoint a matrix at a time. transformers is the oracle, since nothing here is quantised."""

import json
import shutil
from zipfile import ZIP_DEFLATED, ZipFile

import pytest

import moespec

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

from safetensors.torch import load_file, save_file  # noqa: E402

from moespec.exporter import conversions, fetching, loading, shards  # noqa: E402
from moespec.exporter.codes import Encoded  # noqa: E402
from moespec.exporter.matrices import Coding, InMemory  # noqa: E402
from moespec.exporter.recoding import common_coding  # noqa: E402
from support.reading import assert_reads_as_transformers, opened  # noqa: E402
from support.tiny_models import tiny_config, tiny_model  # noqa: E402

INDEX = "model.safetensors.index.json"
EXPERT = "model.layers.0.block_sparse_moe.experts.3.w1.weight"
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    tiny_model("mixtral", num_hidden_layers=1).save_pretrained(folder, max_shard_size="120KB")
    return folder


@pytest.fixture
def sharded(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "sharded")


def shard_of(folder, name=EXPERT):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][name]


def change_tensors(path, change):
    save_file({name: each.clone() for name, each in change(load_file(path)).items()}, path, {"format": "pt"})


def refused(folder, match):
    with pytest.raises(moespec.MoespecError, match=match) as caught:
        opened(folder)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "family",
    [
        "deepseek_v3",  # a tensor for each expert, and a float32 buffer
        "ergo",  # transposed experts
        "gemma4_text",  # tied, with buffers that the model computes
        "inkling2_text",  # interleaved experts, and a padded vocabulary
        "kimi_linear",  # joined convolutions
        "lara_mini",  # one tensor for queries, keys and values
    ],
)
def test_a_family_reads_as_in_transformers(family, tmp_path):
    tiny_model(family).bfloat16().save_pretrained(tmp_path, max_shard_size="200KB")
    assert assert_reads_as_transformers(tmp_path) == []


@pytest.mark.parametrize(
    ("family", "loader"),
    [("qwen3_5_moe", "AutoModelForCausalLM"), ("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration")],
)
def test_a_model_that_also_reads_images(family, loader, tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.CONFIG_MAPPING[family](
        text_config=tiny_config(f"{family}_text").to_dict(), vision_config=vision | {"patch_size": 2}
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    notes = assert_reads_as_transformers(tmp_path, getattr(transformers, loader))
    assert ["images or audio" in note for note in notes] == [True] * (family == "qwen3_5_moe")


@pytest.mark.parametrize("kept", [["lm_head.weight"], ["lm_head.weight", "model.embed_tokens.weight"]])
def test_either_of_two_tied_weights_will_do(checkpoint, tmp_path, kept):
    def retied(weights):
        table = weights.pop("model.embed_tokens.weight")
        return weights | dict.fromkeys(kept, table)

    change_tensors(shutil.copytree(checkpoint, tmp_path / "tied") / "model.safetensors", retied)
    assert assert_reads_as_transformers(tmp_path / "tied") == []


@pytest.mark.parametrize("is_zip", [True, False])
def test_torchs_own_files(sharded, is_zip):
    index = (sharded / INDEX).read_text()
    (sharded / "pytorch_model.bin.index.json").write_text(index.replace(".safetensors", ".bin"))
    for path in sharded.glob("*.safetensors"):
        torch.save(load_file(path), path.with_suffix(".bin"), _use_new_zipfile_serialization=is_zip)
    for path in sharded.glob("*safetensors*"):
        path.unlink()
    assert_reads_as_transformers(sharded)
    torch.save({"weight": shutil.rmtree}, sharded / "pytorch_model.bin")
    refused(sharded, "cannot load .*pytorch_model.bin")


def test_a_model_with_code_of_its_own(checkpoint, tmp_path, edit, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = shutil.copytree(checkpoint, tmp_path / "own")
    (folder / "own.py").write_text(
        "from transformers import GraniteMoeConfig, GraniteMoeForCausalLM\n"
        "class Config(GraniteMoeConfig):\n    model_type = 'read_by_own_code'\n"
        "class Model(GraniteMoeForCausalLM):\n    config_class = Config\n"
    )
    weights = transformers.AutoModelForCausalLM.from_pretrained(checkpoint).state_dict()
    change_tensors(folder / "model.safetensors", lambda _: weights)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit(folder / "config.json", model_type="read_by_own_code", auto_map=classes)
    assert_reads_as_transformers(folder, trust_remote_code=True)


def test_settings_in_an_old_config_and_a_file_that_it_names(sharded, edit):
    (sharded / "generation_config.json").unlink()
    (sharded / INDEX).rename(sharded / "own.safetensors.index.json")
    edit(sharded / "config.json", do_sample=True, transformers_weights="own.safetensors.index.json")
    assert_reads_as_transformers(sharded)
    assert opened(sharded)[0].model.generation_config.do_sample


def test_no_weight_is_rounded_to_the_type_that_the_config_names(saved, sharded, edit):
    edit(sharded / "config.json", dtype="bfloat16")
    ours, exact = opened(sharded)[0], transformers.AutoModelForCausalLM.from_pretrained(saved)
    assert torch.equal(ours.model.model.norm.weight, exact.model.norm.weight)
    assert torch.equal(ours.matrices["lm_head.weight"].read(), exact.lm_head.weight)


def test_a_split_keeps_the_codes_of_each_part_that_begins_with_a_block():
    coding = Coding({"bits": 8, "block_rows": 128, "block_size": 128}, torch.float32)
    codes, scales = torch.arange(384 * 128).reshape(384, 128).byte(), torch.tensor([[1.0], [2.0], [3.0]])
    whole = Encoded(codes.shape, coding, InMemory(codes), InMemory(scales))
    parts = conversions._split(whole, [128, 192, 64])
    assert torch.equal(torch.cat([part.read() for part in parts]), whole.read())
    assert torch.equal(parts[1].coded().codes, codes[128:320])
    assert parts[1].coded().scales.tolist() == [[2], [3]]
    assert parts[2].coding is not None  # so that the report counts it
    assert [common_coding([(parts[2], "none")], blocks) for blocks in ((), [(1, 32)])] == [None, None]


def test_an_export_reads_one_expert_at_a_time(tmp_path, monkeypatch):
    """The experts are the largest matrices here."""
    tiny_model("mixtral", num_hidden_layers=1, intermediate_size=128).save_pretrained(tmp_path / "model")
    sizes, read, told = [], shards.Raw.read, []

    def watched(self, *rows):
        sizes.append((values := read(self, *rows)).numel())
        return values

    monkeypatch.setattr(shards.Raw, "read", watched)
    report = moespec.export(tmp_path / "model", tmp_path / "out", dtype="bfloat16", progress=told.append)
    assert report.error < 1e-5 < report.total_error
    assert max(sizes) == 2 * 128 * 64
    written = (tmp_path / "out" / "model.onnx.data").stat().st_size
    assert "Writing weights: 0.5 MB" in told
    assert 0.45e6 < written < 0.6e6


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[:100],
        lambda data: b"",
        lambda data: b"\xff" * 8 + data[8:],
        lambda data: data[:8] + b"[" + data[9:],
        lambda data: data.replace(b'"F32"', b'"F31"', 1),
        lambda data: data.replace(b"[32,64]", b"[9e9,9]", 1),
        lambda data: data.replace(b"[32,64]", b"[32,65]", 1),
        lambda data: data.replace(b"[8192,16384]", b"[8188,16380]"),
    ],
)
def test_a_damaged_shard_is_named(sharded, change):
    path = shard_of(sharded)
    path.write_bytes(change(path.read_bytes()))
    refused(sharded, f"cannot load .*{path.name}: it is cut short or damaged")


def test_a_shard_that_git_has_not_fetched(sharded):
    shard_of(sharded).write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(sharded, "git lfs pull")


def test_tensors_of_every_size_are_found_where_they_lie(tmp_path):
    pairs = torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2)
    tensors = {"a": pairs, "b": torch.empty(0, 3), "c": torch.tensor(7), "d": torch.arange(3).bfloat16()}
    save_file(tensors, tmp_path / "odd.safetensors")
    found = shards.read_shard(tmp_path / "odd.safetensors")
    assert found["a"].read().view(torch.uint8).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (found["b"].shape, found["c"].read().item(), found["d"].read().tolist()) == ((0, 3), 7, [0, 1, 2])


def test_a_file_of_torchs_that_was_zipped_again(tmp_path):
    torch.save({"weight": torch.rand(64)}, tmp_path / "stored.bin")
    with ZipFile(tmp_path / "stored.bin") as old, ZipFile(tmp_path / "new.bin", "w", ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    with pytest.raises(moespec.MoespecError, match="compressed zip file"):
        shards.read_shard(tmp_path / "new.bin")


def test_a_shard_that_shrinks_or_goes_while_it_is_read(sharded):
    experts = opened(sharded)[0].matrices["model.layers.0.mlp.experts.gate_up_proj"]
    shard_of(sharded).write_bytes(b"")
    with pytest.raises(moespec.MoespecError, match="became shorter"):
        experts[3].read()
    shard_of(sharded).unlink()
    with pytest.raises(moespec.MoespecError, match=r"cannot read .*No such file"):
        experts[3].read()


def test_missing_files(sharded):
    (path := shard_of(sharded)).unlink()
    refused(sharded, f"lacks 1 of its . files of weights, such as {path.name}")
    (sharded / INDEX).unlink()
    refused(sharded, "has no weights")


@pytest.mark.parametrize("name", ["../other.safetensors", "/other.safetensors", "a/../../b", "..\\b", "a\0"])
def test_an_index_that_points_outside_the_folder(sharded, edit, name):
    edit(sharded / INDEX, weight_map={EXPERT: name})
    refused(sharded, "names a file outside the checkpoint's folder")
    edit(sharded / "config.json", transformers_weights=name)
    refused(sharded, "config.json .* names a file outside")


@pytest.mark.parametrize("homes", [None, {}, [], {"weight": 7}])
def test_an_index_without_a_map(sharded, edit, homes):
    edit(sharded / INDEX, weight_map=homes)
    refused(sharded, "has no weight_map")


def test_absurd_sizes_are_refused_before_anything_is_built(sharded, edit):
    edit(sharded / "config.json", vocab_size=10**12)
    refused(sharded, r"is \[96, 64\] .* makes it \[1000000000000, 64\]")
    with shard_of(sharded).open("wb") as file:
        file.write((10**8 + 1).to_bytes(8, "little"))
        file.truncate(2 * 10**8)
    refused(sharded, "header too large")
    edit(sharded / INDEX, weight_map={str(n): str(n) for n in range(fetching._MAX_SHARDS + 1)})
    refused(sharded, "more than the limit of 10,000")
    edit(sharded / "config.json", num_hidden_layers=10**12)
    refused(sharded, "num_hidden_layers is .* more than the limit of 1,024")


@pytest.mark.parametrize(
    ("settings", "match"),
    [
        ({"num_labels": 10**9}, "num_labels is .* limit of 100,000"),
        ({"max_position_embeddings": 2**64}, "positions; an export takes from 1 to 2,147,483,647"),
        ({"max_position_embeddings": 0}, "states 0 positions"),
        ({"max_position_embeddings": 10**9, "rope_parameters": DYNAMIC}, "from 1 to 2,097,152"),
        ({"rope_parameters": DYNAMIC | {"partial_rotary_factor": 1e8}}, "tables of .* limit of 268,435,456"),
    ],
)
def test_a_count_past_its_limit(sharded, edit, settings, match):
    edit(sharded / "config.json", **settings)
    refused(sharded, match)


def test_too_many_modules_or_tensors(saved, monkeypatch):
    monkeypatch.setattr(fetching, "_MAX_TENSORS", 10)
    refused(saved, "more tensors than the limit of 10")
    monkeypatch.setattr(loading, "_MAX_MODULES", 10)
    refused(saved, "more modules than the limit of 10")


def test_a_config_that_asks_for_kernels_that_are_not_here(sharded, edit):
    edit(sharded / "config.json", _attn_implementation="flash_attention_2")
    assert opened(sharded)[0].model.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda weights: {k: v for k, v in weights.items() if k != EXPERT}, "has 7 experts, and another 8"),
        (lambda weights: weights | {EXPERT: weights[EXPERT].to(torch.int8)}, "mix .*float32 and .*int8"),
        (lambda weights: weights | {"layers.0.input_layernorm.weight": torch.ones(64)}, "two different"),
    ],
)
def test_weights_that_transformers_would_misread(sharded, change, match):
    change_tensors(shard_of(sharded), change)
    refused(sharded, match)


@pytest.mark.parametrize(
    ("name", "dtype"), [("lm_head.weight", "float8_e4m3fn"), ("model.norm.weight", "complex64")]
)
def test_codes_without_a_config_are_not_taken_for_values(sharded, name, dtype):
    change_tensors(shard_of(sharded, name), lambda old: old | {name: old[name].to(getattr(torch, dtype))})
    refused(sharded, f"{name} is {dtype} .* no quantization_config")


def test_an_adapter_is_not_passed_over(sharded):
    (sharded / "adapter_config.json").write_text("{}")
    refused(sharded, "has an adapter")
