"""Stepping an exported graph through a batch of sequences, and keeping its cache."""

from collections.abc import Collection

import numpy as np
import numpy.typing as npt
import onnxruntime

from moespec.errors import MoespecError
from moespec.spec.tensors import Array
from .folder import LOGITS_TO_KEEP, PAST_PREFIX, present_name

_TIME_AXIS = 2
_SPARE_POSITIONS = 256


class Decoder:
    """Feeds tokens to `session`, which may be a stock onnxruntime session or `moespec.session`'s.

    The cache entries named in `in_place_states` live in buffers with room to grow, which the graph
    appends to. Every other entry is handed from one step's output to the next step's input.
    """

    def __init__(
        self, session: onnxruntime.InferenceSession, in_place_states: Collection[str] = (), batch: int = 1
    ) -> None:
        if batch < 1:
            raise MoespecError(f"a batch has at least one sequence; got {batch}")
        self._session = session
        self._vocabulary = session.get_outputs()[0].shape[-1]
        self._binding = session.io_binding()
        self._mask = np.zeros((batch, 0), np.int64)
        self._capacity = 0
        self._buffers: dict[str, Array] = {}
        self._carried: dict[str, onnxruntime.OrtValue] = {}
        for state in session.get_inputs():
            if not state.name.startswith(PAST_PREFIX):
                continue
            sizes = [size if isinstance(size, int) else 0 for size in state.shape[1:]]
            empty = np.zeros((batch, *sizes), np.float32)
            if state.name in in_place_states:
                self._buffers[state.name] = empty
            else:
                self._carried[state.name] = onnxruntime.OrtValue.ortvalue_from_numpy(empty)
        self._bind_outputs()

    @property
    def length(self) -> int:
        """Positions fed so far, padding included."""
        return int(self._mask.shape[1])

    def step(self, ids: npt.ArrayLike, mask: npt.ArrayLike | None = None, keep: int = 1) -> Array:
        """Feed `ids` [batch, length]; return the logits of the last `keep` positions (0: of all).

        `mask` is 0 where `ids` holds left padding.
        """
        new_ids, new_mask = self._checked(ids, mask)
        if keep < 0:
            raise MoespecError(f"keep must be 0 or more; got {keep}")
        whole_mask = np.concatenate([self._mask, new_mask], axis=1)
        positions = np.maximum(whole_mask.cumsum(axis=1)[:, self.length :] - 1, 0)
        self._reserve(whole_mask.shape[1])

        feeds = {
            "input_ids": new_ids,
            "attention_mask": whole_mask,
            "position_ids": positions,
            LOGITS_TO_KEEP: np.array([keep], np.int64),
        }
        values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in feeds.items()}
        for name, value in (values | self._carried).items():
            self._binding.bind_ortvalue_input(name, value)
        self._bind_outputs()
        try:
            self._session.run_with_iobinding(self._binding)
        except RuntimeError as error:
            raise MoespecError(f"onnxruntime cannot run the model: {' '.join(str(error).split())}") from None

        # Outputs come in the order in which they were first bound.
        logits, *states = self._binding.get_outputs()
        self._carried = dict(zip(self._carried, states, strict=False))
        self._mask = whole_mask
        return np.array(logits.numpy())

    def _checked(self, ids: npt.ArrayLike, mask: npt.ArrayLike | None) -> tuple[Array, Array]:
        """onnxruntime would give logits for a negative id, and a quantised embedding for any id at all."""
        tokens, batch = np.asarray(ids), len(self._mask)
        if tokens.ndim != 2 or len(tokens) != batch or not tokens.size or tokens.dtype.kind not in "iu":
            raise MoespecError(
                f"ids must be integers of shape [{batch}, 1 or more]; got {tokens.dtype} {list(tokens.shape)}"
            )
        if tokens.min() < 0 or tokens.max() >= self._vocabulary:
            raise MoespecError(f"a token id is outside the model's vocabulary of {self._vocabulary}")
        real = np.ones_like(tokens) if mask is None else np.asarray(mask)
        if real.shape != tokens.shape or not ((real == 0) | (real == 1)).all():
            raise MoespecError(f"the mask must be zeros and ones in the shape of ids, {list(tokens.shape)}")
        return np.ascontiguousarray(tokens, np.int64), real.astype(np.int64)

    def _bind_outputs(self) -> None:
        """Let onnxruntime allocate the outputs whose shape changes from step to step."""
        for name in ("logits", *map(present_name, self._carried)):
            self._binding.bind_output(name)

    def _reserve(self, length: int) -> None:
        if length <= self._capacity:
            return
        self._capacity = length + max(_SPARE_POSITIONS, length // 4)
        for name, old in self._buffers.items():
            shape = list(old.shape)
            shape[_TIME_AXIS] = self._capacity
            self._buffers[name] = new = np.zeros(shape, old.dtype)
            new[:, :, : self.length] = old[:, :, : self.length]
            shared = onnxruntime.OrtValue.ortvalue_from_numpy(new)
            self._binding.bind_ortvalue_input(name, shared)
            self._binding.bind_ortvalue_output(present_name(name), shared)
