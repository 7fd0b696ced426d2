"""The cache that our own attention keeps: in 16 bits, and as a ring where a layer has a window."""

import shutil

import numpy as np
import onnx
import pytest

from moespec import MoespecError
from moespec.generation import Decoder, TextModel
from moespec.runtime.attention import with_own_attention
from moespec.runtime.folder import read_manifest, write_manifest
from moespec.runtime.integrity import digest
from moespec.spec.onnx.graphs import nodes

WINDOW = 6
IDS = np.random.default_rng(0).integers(200, size=(2, 1400))


@pytest.fixture(scope="module")
def windowed(exported, tmp_path_factory):
    """Its mask has no window, so stock onnxruntime applies one by its own code."""
    folder = shutil.copytree(exported, tmp_path_factory.mktemp("windowed") / "export")
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for node in nodes(model.graph):
        if node.op_type == "GroupQueryAttention":
            node.attribute.append(onnx.helper.make_attribute("local_window_size", WINDOW))
    onnx.save(model, folder / "model.onnx")
    manifest = read_manifest(folder)
    manifest.digests["model.onnx"] = digest(folder / "model.onnx")
    write_manifest(folder, manifest)
    return folder


def feed(decoder, ids, piece, mask=None):
    mask = np.ones_like(ids) if mask is None else mask
    starts = range(0, ids.shape[1], piece)
    return np.hstack(
        [decoder.step(ids[:, at : at + piece], mask[:, at : at + piece], keep=0) for at in starts]
    )


def test_one_node_takes_the_place_of_attention_and_what_prepares_for_it(exported):
    kinds = [node.op_type for node in nodes(TextModel(exported)._graph().graph)]
    assert kinds.count("CachedAttention") == 1
    assert not {"GroupQueryAttention", "RotaryEmbedding", "Scan", "Split"} & set(kinds)


@pytest.mark.parametrize(("cache", "tolerance"), [(None, 1e-5), ("int16", 1e-4)])
@pytest.mark.parametrize("in_place", [True, False])
def test_it_gives_the_logits_of_stock_onnxruntime(exported, cache, tolerance, in_place):
    ids, mask = IDS[:, :41], np.arange(41) >= np.array([[0], [23]])
    model = TextModel(exported, threads=1, cache=cache)
    got = feed(model.decoder(2) if in_place else Decoder(model.session, batch=2), ids, 20, mask)[mask]
    expected = feed(TextModel(exported, threads=1, kernels=False).decoder(2), ids, 41, mask)[mask]
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def test_an_export_that_rounds_its_activations_gets_the_smaller_cache(copy, edit):
    def size(**options):
        decoder = TextModel(copy, threads=1, **options).decoder()
        decoder.skip(100)
        assert (np.isfinite(decoder.step([[5]])).all(), decoder.length) == (True, 101)
        return decoder.cache_bytes

    whole = size()
    edit(copy / "moespec.json", activations="int8")
    assert (size(), size(cache="float32"), size(kernels=False)) == (whole * 17 // 32, whole, whole)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"cache": "float16"}, "one of float32, int16"), ({"cache": "int16", "kernels": False}, "needs")],
)
def test_a_cache_that_cannot_be_had_is_refused(exported, options, words):
    with pytest.raises(MoespecError, match=words):
        TextModel(exported, **options)


@pytest.mark.parametrize(
    ("links", "words"),
    [(["aa"], "read before"), (["ba", "ab"], "read before"), (["ba", "ca"], "computed twice")],
)
def test_a_cycle_or_a_second_producer_is_refused_before_it_is_walked(exported, links, words):
    model = onnx.load(exported / "model.onnx", load_external_data=False)
    model.graph.node.extend(onnx.helper.make_node("Reshape", [source, "shape"], [to]) for source, to in links)
    next(node for node in nodes(model.graph) if node.op_type == "GroupQueryAttention").input[2] = "a"
    with pytest.raises(MoespecError, match=words):
        with_own_attention(model, [], "float32")


def test_a_ring_wraps_and_grows_and_keeps_the_window(windowed):
    ids, mask = IDS[:, :1250], np.arange(1250) >= np.array([[0], [9]])
    expected = feed(TextModel(windowed, threads=1, kernels=False).decoder(2), ids, 250, mask)
    decoder, sizes = TextModel(windowed, threads=1).decoder(2), []
    for span, piece in (
        (slice(0, 310), 31),
        (slice(310, 330), 1),
        (slice(330, 750), 35),
        (slice(750, 1250), 400),
    ):
        real = mask[:, span]
        np.testing.assert_allclose(
            feed(decoder, ids[:, span], piece, real)[real], expected[:, span][real], atol=1e-4
        )
        sizes.append(decoder.cache_bytes // (2 * 2 * 2 * 16 * 4))
    assert sizes == [320, 320, 320, 768]


@pytest.mark.parametrize(
    ("shared", "kept"), [(880, 880), (586, 586), (584, 200), (200, 200), (136, 136), (135, 0), (0, 0)]
)
def test_a_ring_goes_back_as_far_as_it_holds_or_to_the_end_of_the_prompt(windowed, shared, kept):
    model = TextModel(windowed, threads=1)
    decoder, sequence = model.decoder(), [*IDS[0, :shared], 201, 202]
    decoder.rewind_to(IDS[0, :200])
    feed(decoder, IDS[:1, :900], 20)
    decoder.rewind_to(sequence)
    assert decoder.length == kept
    got = decoder.step([sequence[kept:]], keep=0)
    np.testing.assert_allclose(got, model.decoder().step([sequence], keep=len(got[0])), atol=1e-4)


@pytest.mark.parametrize("has_window", [False, True])
@pytest.mark.parametrize("then", [1, 500])
def test_ctrl_c_while_the_cache_grows_loses_nothing(exported, windowed, has_window, then):
    class Interrupted(dict):
        def __setitem__(self, name, array):
            super().__setitem__(name, array)
            raise KeyboardInterrupt

    model = TextModel(windowed if has_window else exported, threads=1)
    decoder, steady = model.decoder(2), model.decoder(2)
    for each in (decoder, steady):
        feed(each, IDS[:, :400], 20)
    [buffers] = decoder._buffers
    buffers.arrays = Interrupted(buffers.arrays)
    with pytest.raises(KeyboardInterrupt):
        decoder.step(IDS[:, 400:900])
    buffers.arrays = dict(buffers.arrays)
    ids = IDS[:, 400 : 400 + then]
    np.testing.assert_allclose(decoder.step(ids, keep=0), steady.step(ids, keep=0), atol=1e-4)
