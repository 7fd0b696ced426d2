"""One real MoE layer on several ranks, each of which loads only its own experts.

    pip install 'moespec[mpi,export]'
    mpiexec -n 2 python examples/granite_two_ranks.py

The ranks share the tokens of a prompt and run TopKRouter and DispatchFFNCombine. Rank 0 then runs the whole
layer alone, and the two results must have the same bits. Downloads 2.7 GB the first time.
"""

import sys
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from mpi4py import MPI
from safetensors import safe_open
from tokenizers import Tokenizer

import moespec
from moespec.distributed import register_group, split_layer

Array = np.ndarray[Any, Any]
Tensors = dict[str, Array]

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYER = "model.layers.0."
EXPERTS_A_TOKEN = 8
PROMPT = (
    "When the experts of a model outgrow one device, each device keeps a few of them, and the tokens "
    "travel to the experts that they have chosen. The answers travel back, and are added up at home."
)


class Stored:
    """A tensor in the checkpoint. Indexing reads that part alone."""

    def __init__(self, checkpoint: Any, name: str) -> None:
        self._tensor = checkpoint.get_slice(name)
        self.shape = tuple(self._tensor.get_shape())

    def __getitem__(self, index: Any) -> Array:
        return np.asarray(self._tensor[index], np.float32)


def quantize(weight: Array) -> tuple[Array, Array]:
    """int8 codes, and a scale for each output."""
    scale = np.abs(weight).max(axis=2) / 127
    return np.rint(weight / np.where(scale > 0, scale, 1)[..., None]).astype(np.int8), scale


def load_experts(checkpoint: Any, rank: int, ranks: int) -> Tensors:
    w1, w2 = (
        Stored(checkpoint, f"{LAYER}block_sparse_moe.{side}_linear.weight") for side in ("input", "output")
    )
    shard = split_layer(w1, w2, rank=rank, ep=ranks)
    print(
        f"Rank {rank} of {ranks} loads experts {shard.experts[0]} to {shard.experts[-1]}\n",
        end="",
        flush=True,
    )
    (weight1, scale1), (weight2, scale2) = quantize(shard.w1), quantize(shard.w2)
    return {"weight1": weight1, "weight2": weight2, "scale1": scale1, "scale2": scale2}


def hidden_states(checkpoint: Any, ids: list[int]) -> Array:
    """The tokens' embeddings under the layer's norm. Attention is left out, to load no more than this."""
    embeddings = Stored(checkpoint, "model.embed_tokens.weight")
    x = np.concatenate([embeddings[token : token + 1] for token in ids])
    gain = Stored(checkpoint, f"{LAYER}post_attention_layernorm.weight")[:]
    return np.asarray(x / np.sqrt(np.mean(x * x, axis=1, keepdims=True)) * gain)


def call(op: str, inputs: Tensors, **attrs: Any) -> Tensors:
    return moespec.run(moespec.session(moespec.make_model(op, inputs, attrs), threads=1), inputs)


def layer(checkpoint: Any, x: Array, logits: Array, rank: int, ranks: int, all_tokens: int) -> Array:
    routing = call("TopKRouter", {"logits": logits}, k=EXPERTS_A_TOKEN, normalize=1)
    inputs = {"x": x, "expert_idx": routing["ids"], "probs": routing["weights"]}
    inputs |= load_experts(checkpoint, rank, ranks)
    room = all_tokens * EXPERTS_A_TOKEN
    return call("DispatchFFNCombine", inputs, max_output_size=room, world_size=ranks, group="ep", transB=1)[
        "out"
    ]


def main() -> None:
    world = MPI.COMM_WORLD
    checkpoint = safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy")
    ids = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).encode(PROMPT).ids
    x = hidden_states(checkpoint, ids)
    logits = x @ Stored(checkpoint, f"{LAYER}block_sparse_moe.router.layer.weight")[:].T

    own = np.array_split(np.arange(len(ids)), world.size)[world.rank]
    world.barrier()  # Downloading does not count against the group's time limit.
    with register_group("ep", world) as group:
        parts = world.gather(layer(checkpoint, x[own], logits[own], world.rank, world.size, len(ids)))
    if parts is not None:
        print(f"Rank 0 held {len(own)} of {len(ids)} tokens and sent {group.bytes_sent:,} bytes")
        if not np.array_equal(np.concatenate(parts), layer(checkpoint, x, logits, 0, 1, len(ids))):
            sys.exit("The results differ")
        print(f"{world.size} ranks and one rank give the same bits")


if __name__ == "__main__":
    main()
