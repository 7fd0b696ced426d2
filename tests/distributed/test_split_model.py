"""A whole model on ranks that are threads."""

import shutil

import numpy as np
import onnx
import pytest

import moespec
from moespec import MoespecError
from moespec.distributed import SplitModel, split_model
from moespec.distributed.cores import fair_threads, usable_cores
from moespec.distributed.rank_graph import Dealer, rank_graph
from moespec.generation import TextModel
from moespec.spec.onnx.files import data_extent, external_tensors, load_model
from support.layers import experts_call
from support.split_models import on_ranks, split_logits

IDS = np.random.default_rng(0).integers(90, size=(2, 12))


@pytest.fixture
def folder(exports):
    return exports / "bfloat16-no-fuse"


def errors(got, expected):
    return np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.mark.parametrize("ranks", [1, 2, 3, 9])
def test_the_logits_are_torchs_over_a_padded_prompt_and_through_the_cache(folder, ranks):
    expected = np.load(folder.parent / "expected.npz")
    ids, mask = expected["ids"], expected["mask"]

    def work(model):
        decoder, steps = model.decoder(batch=2), [slice(0, 9), slice(9, 10), slice(10, 12)]
        return np.concatenate([decoder.step(ids[:, new], mask[:, new], keep=0) for new in steps], axis=1)

    logits, *others = on_ranks([folder] * ranks, work)
    assert others == [None] * (ranks - 1)
    assert errors(logits, expected[folder.name])[mask == 1].max() < 1e-4


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_quantised_experts_give_the_logits_of_one_rank(exports, name):
    expected = TextModel(exports / name, threads=1).decoder(len(IDS)).step(IDS, keep=0)
    # Another order of the sums may move an int8 activation by a step now and then.
    assert np.median(errors(split_logits(exports / name, 3, IDS), expected)) < 1e-5


def test_a_download_cache_of_links_is_split(folder, tmp_path):
    blobs = shutil.copytree(folder, tmp_path / "models--tiny" / "blobs")
    (snapshot := blobs.parent / "snapshots" / "main").mkdir(parents=True)
    for number, file in enumerate(sorted(blobs.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(blobs / str(number)))
    np.testing.assert_array_equal(split_logits(snapshot, 2, IDS), split_logits(folder, 2, IDS))


def stored_bytes(model, path):
    extents = [data_extent(path, tensor) for tensor in external_tensors(model)]
    return {place for _, offset, length in extents for place in range(offset, offset + length, 16)}


def test_every_byte_of_the_weights_is_mapped_by_one_rank(folder):
    path = folder / "model.onnx"
    shares = [stored_bytes(rank_graph(load_model(path), path, rank, 3, "g").model, path) for rank in range(3)]
    whole = stored_bytes(load_model(path), path)
    assert set().union(*shares) == whole
    assert sum(map(len, shares)) == len(whole)
    assert all(shares)


def test_a_serving_rank_orders_layers_that_feed_each_other_directly(tmp_path):
    op, inputs, attrs = experts_call("float32", [1, 1], 8, 8)
    model = moespec.make_model(op, inputs, attrs, ["w1", "w2"])
    second = model.graph.node.add()
    second.CopyFrom(first := model.graph.node[0])
    second.name, second.input[0], second.output[0] = "second", first.output[0], "again"
    served = rank_graph(model, tmp_path / "model.onnx", 1, 2, "g").model.graph
    assert "out" in {name for node in served.node for name in node.input}


@pytest.mark.parametrize(("experts", "ranks"), [(8, 7), (8, 11), (32, 3), (256, 8)])
def test_the_shares_even_out_over_the_layers(experts, ranks):
    dealer = Dealer(ranks)
    layers = [dealer.deal(experts, 100) for _ in range(24)]
    assert all([expert for run in runs for expert in run] == list(range(experts)) for runs in layers)
    held = np.array([list(map(len, runs)) for runs in layers])
    assert np.ptp(held, axis=1).max() <= 1
    assert np.ptp(held.sum(axis=0)) <= 1
    assert held[:, 0].sum() == held.sum(axis=0).min()


@pytest.mark.parametrize(
    ("own", "others", "threads"),
    [
        ("abcd", [], 4),
        ("abcd", ["abcd"], 2),
        ("abcdef", ["abcdef"] * 2, 2),
        ("ab", ["cd"], 2),
        ("a", ["a"], 1),
    ],
)
def test_ranks_on_one_host_divide_its_cores(own, others, threads):
    assert fair_threads(own, [own, *others]) == threads
    assert usable_cores()


def assert_all_say(results, message):
    assert all(isinstance(each, MoespecError) and message in str(each) for each in results), results


def test_ranks_with_different_exports_are_refused(folder, exports, tmp_path):
    results = on_ranks([folder, folder, exports / "int8"], None)
    assert_all_say(results, f"different exports: model.onnx differs between {folder} of rank 0")
    assert_all_say(results, f"{exports / 'int8'} of rank 2")

    tuned = shutil.copytree(folder, tmp_path / "tuned")
    data = bytearray((tuned / "model.onnx.data").read_bytes())
    data[len(data) // 2] ^= 1
    (tuned / "model.onnx.data").write_bytes(data)
    assert_all_say(on_ranks([folder, tuned], None), "different exports: model.onnx.data differs")


def test_ranks_with_different_releases_are_refused(folder, monkeypatch):
    monkeypatch.setattr(split_model, "version", lambda _, versions=["1", "2"]: versions.pop())
    assert_all_say(on_ranks([folder] * 2, None), "install the same on every host")


def test_every_rank_hears_which_one_lacks_the_folder(folder, tmp_path):
    assert_all_say(on_ranks([folder, tmp_path / "no"], None), f"on rank 1, {tmp_path / 'no'} is not a folder")


def test_a_lowered_export_is_refused(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "lowered")
    onnx.save(moespec.lower(load_model(copy / "model.onnx")), copy / "model.onnx")
    assert_all_say(on_ranks([copy] * 2, SplitModel.decoder), "has no Experts or QuantizedExperts node")


def test_bad_input_leaves_the_ranks_together(folder):
    def work(model):
        with pytest.raises(MoespecError, match="outside the model's vocabulary"):
            model.decoder().step([[10**6]])
        with pytest.raises(MoespecError, match="only the other ranks serve"):
            model.serve()
        return model.decoder().step([[1]]).shape[:2]

    assert on_ranks([folder] * 2, work) == [(1, 1), None]


def test_a_step_that_fails_on_rank_0_alone_parts_the_ranks(folder):
    def work(model):
        with pytest.raises(ValueError, match="input_ids"):
            model.session.run(None, {})
        model.decoder().step([[1]])

    first, second = on_ranks([folder] * 2, work)
    assert "an earlier call failed" in str(first)
    assert "lost contact" in str(second)
