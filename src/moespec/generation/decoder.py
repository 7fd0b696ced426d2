"""Stepping an exported graph through a batch of sequences, and keeping its cache."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
import numpy.typing as npt
import onnxruntime

from moespec.errors import MoespecError
from moespec.runtime.attention import RING_PREFIX
from moespec.runtime.folder import LOGITS_TO_KEEP, PAST_PREFIX, Manifest, present_name
from moespec.spec.tensors import Array
from .buffers import Buffers

_TIME_AXIS = 2


class Decoder:
    """Feeds tokens to `session`, which may be a stock onnxruntime session or `moespec.session`'s.

    The cache entries named in `in_place_states` live in buffers with room to grow, which the graph
    appends to, and so do those that keep only a window. Every other entry is handed from one step's output
    to the next step's input.
    `manifest` gives the limits on positions, and `piece` is the most tokens of a row to feed at once.
    Without `close_gaps`, the graph gets padding where it was given, even between a row's tokens.
    """

    _ids: Array
    _mask: Array
    _carried: dict[str, onnxruntime.OrtValue]

    def __init__(
        self,
        session: onnxruntime.InferenceSession,
        in_place_states: Collection[str] = (),
        batch: int = 1,
        *,
        manifest: Manifest | None = None,
        piece: int | None = None,
        close_gaps: bool = True,
    ) -> None:
        if batch < 1:
            raise MoespecError(f"a batch has at least one sequence; got {batch}")
        self._session, self._in_place_states, self._batch = session, in_place_states, batch
        self._limit = manifest and manifest.max_positions
        self._short_contexts = manifest.short_contexts if manifest else []
        # A graph of format 1 gives every row the angles of the longest.
        self._rows_share_angles = manifest is not None and manifest.version == 1
        self._piece, self._close_gaps = piece, close_gaps
        self._vocabulary = session.get_outputs()[0].shape[-1]
        inputs = (*session.get_inputs(), *session.get_overridable_initializers())
        self._shapes = {each.name: each.shape for each in inputs}
        self._states = [name for name in self._shapes if name.startswith(PAST_PREFIX)]
        self._coded = {each.name for each in inputs if each.type == "tensor(uint8)"}
        self._empty_cache()

    @property
    def length(self) -> int:
        """Positions fed so far, padding included."""
        return int(self._mask.shape[1])

    @property
    def cache_bytes(self) -> int:
        """With the room to grow."""
        buffers = (array for group in self._buffers for array in group.arrays.values())
        return sum(array.nbytes for array in (*buffers, *(each.numpy() for each in self._carried.values())))

    def step(self, ids: npt.ArrayLike, mask: npt.ArrayLike | None = None, keep: int = 1) -> Array:
        """Feed `ids` [batch, length]; return the logits of the last `keep` positions (0: of all).

        `mask` is 0 where `ids` holds padding, whose logits mean nothing.
        """
        new_ids, new_mask = self._checked(ids, mask)
        if keep < 0:
            raise MoespecError(f"keep must be 0 or more; got {keep}")
        all_ids = np.concatenate([self._ids, new_ids], axis=1)
        total, count = all_ids.shape[1], new_ids.shape[1]
        # After a model's weights have passed through the processor's caches, each call of NumPy costs 10 to
        # 70 microseconds. So the usual step, which needs nothing of what follows, makes few.
        is_plain = new_mask is None and not self._is_padded and not self._short_contexts
        if is_plain and count <= (self._piece or count) and total <= (self._limit or total):
            return self._run(all_ids, None, min(keep or count, count))

        new_mask = np.ones_like(new_ids) if new_mask is None else new_mask
        all_mask = np.concatenate([self._mask, new_mask], axis=1)
        lengths = all_mask.sum(axis=1)
        if self._limit and lengths.max() > self._limit:
            raise MoespecError(f"a sequence has {lengths.max()} tokens, and the model takes {self._limit}")
        stages, first_end = self._stages(lengths), 0
        if self._rows_share_angles and stages.min() != stages.max():
            raise MoespecError("this export cannot run a short sequence beside a long one; export it again")
        # A window or a recurrent layer would count padding between a row's tokens, so it moves to the left.
        has_gap = self._close_gaps and (np.diff(all_mask, axis=1, prepend=0) == 1).sum(axis=1).max() > 1
        if has_gap:
            order = np.argsort(all_mask, axis=1, kind="stable")
            all_ids, all_mask = (np.take_along_axis(each, order, axis=1) for each in (all_ids, all_mask))
        if has_gap or (stages != self._stages(self._mask.sum(axis=1))).any():
            # Every cached position now has another place or other angles. The graph tells a long row by
            # the positions of a step, so each row must be as long as it will count when the first piece ends.
            self._empty_cache()
            first_end = int((self._stages(all_mask.cumsum(axis=1)) < stages[:, None]).sum(axis=1).max()) + 1

        first_kept, kept = max(total - (keep or total), total - count), []
        while self.length < total:
            end = min(max(self.length + (self._piece or total), first_end), total)
            wanted = end - max(self.length, first_kept)
            logits = self._run(all_ids[:, :end], all_mask[:, :end], max(wanted, 1))
            kept += [logits] * (wanted > 0)
        logits = kept[0] if len(kept) == 1 else np.concatenate(kept, axis=1)
        if not has_gap:
            return logits
        given = new_mask[:, first_kept - total :]
        tokens_after = given.sum(axis=1, keepdims=True) - given.cumsum(axis=1)
        return np.take_along_axis(logits, -1 - tokens_after[..., np.newaxis], axis=1)

    def rewind_to(self, sequence: Sequence[int]) -> None:
        """Keep as much of one row's cache as `sequence` starts with, and leave at least a token to feed."""
        shared = min(self.length, len(sequence) - 1)
        same = (self._ids[0, :shared] == sequence[:shared]) & (self._mask[0, :shared] == 1)
        length = int(same.cumprod().sum())
        while (reachable := min((each.reachable(length) for each in self._buffers), default=length)) < length:
            length = reachable
        if length < self.length:
            self._rewind(length)
        for group in self._buffers:
            group.bookmark(len(sequence))

    def skip(self, length: int) -> None:
        """For benchmarks: fill an empty cache with `length` copies of one position."""
        self.step(np.zeros((self._batch, 1), np.int64))
        for group in self._buffers:
            for end in range(2, length + 1):
                group.reserve(end - 1, end)
                if not group.is_bound:
                    self._bind(group)
            for array in group.arrays.values():
                array[:] = array[:, :, :1].copy()
        for name in self._carried.keys() - self._fixed_states():
            copies = self._carried[name].numpy().repeat(length, _TIME_AXIS)
            self._carried[name] = onnxruntime.OrtValue.ortvalue_from_numpy(copies)
        self._ids, self._mask = self._ids.repeat(length, 1), self._mask.repeat(length, 1)

    def _fixed_states(self) -> list[str]:
        return [
            name for name in self._states if all(isinstance(size, int) for size in self._shapes[name][1:])
        ]

    def _rewind(self, length: int) -> None:
        # A recurrent state cannot forget, and a long sequence's angles are not a short one's.
        if not length or self._fixed_states() or self._stages(length) != self._stages(self._mask.sum()):
            self._empty_cache()
            return
        for group in self._buffers:
            group.rewind(length)
        self._carried = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(value.numpy()[:, :, :length].copy())
            for name, value in self._carried.items()
        }
        self._ids, self._mask = self._ids[:, :length], self._mask[:, :length]

    def _stages(self, lengths: npt.ArrayLike) -> Array:
        """How many of the model's short contexts each length is beyond."""
        return np.asarray(np.searchsorted(self._short_contexts, lengths))

    def _empty_cache(self) -> None:
        self._binding = self._session.io_binding()
        self._ids = self._mask = np.zeros((self._batch, 0), np.int64)
        self._is_padded, self._keep, self._carried = False, 0, {}
        by_window: dict[int | None, dict[str, Array]] = defaultdict(dict)
        for name in self._states:
            shape = self._shapes[name]
            sizes = [size if isinstance(size, int) else 0 for size in shape[1:]]
            empty = np.zeros((self._batch, *sizes), np.uint8 if name in self._coded else np.float32)
            if (window := _window(shape)) or name in self._in_place_states:
                by_window[window][name] = empty
            else:
                self._carried[name] = onnxruntime.OrtValue.ortvalue_from_numpy(empty)
        self._buffers = [Buffers(arrays, window) for window, arrays in by_window.items()]
        self._bind_outputs()

    def _run(self, ids: Array, mask: Array | None, keep: int) -> Array:
        """`ids` and `mask` are whole, from the first cached position. Without a mask, nothing is padding."""
        length, total = self.length, ids.shape[1]
        for group in self._buffers:
            group.reserve(length, total)
            if not group.is_bound:
                self._bind(group)
        is_padded = mask is not None and not mask.all()
        if mask is None:
            mask, positions = np.ones(ids.shape, np.int64), np.array([range(length, total)] * self._batch)
        else:
            positions = np.maximum(mask.cumsum(axis=1)[:, length:] - 1, 0)
        feeds = {"input_ids": ids[:, length:], "attention_mask": mask, "position_ids": positions}
        if LOGITS_TO_KEEP in self._shapes and keep != self._keep:
            value = onnxruntime.OrtValue.ortvalue_from_numpy(np.array([keep], np.int64))
            self._binding.bind_ortvalue_input(LOGITS_TO_KEEP, value)
            self._keep, self._keep_value = keep, value  # The binding does not keep its array alive.
        for name, array in feeds.items():
            self._binding.bind_cpu_input(name, np.ascontiguousarray(array, np.int64))
        for name, value in self._carried.items():
            self._binding.bind_ortvalue_input(name, value)
        self._bind_outputs()
        try:
            self._session.run_with_iobinding(self._binding)
        except RuntimeError as error:
            raise MoespecError(f"onnxruntime cannot run the model: {' '.join(str(error).split())}") from None

        # Outputs come in the order in which they were first bound, and the buffers need no wrapping.
        outputs = self._binding.get_outputs_as_ortvaluevector()
        carried = {name: onnxruntime.OrtValue(outputs[at]) for at, name in enumerate(self._carried, 1)}
        self._carried, self._ids, self._mask, self._is_padded = carried, ids, mask, is_padded
        return np.array(outputs[0].numpy())

    def _checked(self, ids: npt.ArrayLike, mask: npt.ArrayLike | None) -> tuple[Array, Array | None]:
        """The graph's own guards have clumsier messages, and a graph of format 1 has none."""
        tokens, batch = np.asarray(ids), self._batch
        if tokens.ndim != 2 or len(tokens) != batch or not tokens.size or tokens.dtype.kind not in "iu":
            raise MoespecError(
                f"ids must be integers of shape [{batch}, 1 or more]; got {tokens.dtype} {list(tokens.shape)}"
            )
        listed = tokens.ravel().tolist()
        if min(listed) < 0 or max(listed) >= self._vocabulary:
            raise MoespecError(f"a token id is outside the model's vocabulary of {self._vocabulary}")
        real = None if mask is None else np.asarray(mask)
        if real is not None and (real.shape != tokens.shape or not ((real == 0) | (real == 1)).all()):
            raise MoespecError(f"the mask must be zeros and ones in the shape of ids, {list(tokens.shape)}")
        return np.asarray(tokens, np.int64), None if real is None else real.astype(np.int64)

    def _bind_outputs(self) -> None:
        """Let onnxruntime allocate the outputs whose shape changes from step to step."""
        for name in ("logits", *map(present_name, self._carried)):
            self._binding.bind_output(name)

    def _bind(self, group: Buffers) -> None:
        for name, array in group.arrays.items():
            shared = onnxruntime.OrtValue.ortvalue_from_numpy(array)
            self._binding.bind_ortvalue_input(name, shared)
            self._binding.bind_ortvalue_output(present_name(name), shared)
        group.is_bound = True


def _window(shape: Sequence[object]) -> int | None:
    names = (size for size in shape if isinstance(size, str) and size.startswith(RING_PREFIX))
    return next((int(name.removeprefix(RING_PREFIX)) for name in names), None)
