"""One ggml graph: its tensors, their memory, and its runs on the CPU backend."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import count, takewhile
from types import SimpleNamespace
from typing import Any, NewType

import numpy as np

from moespec.conformance import Array
from .blocks import Stored, plain
from .library import INSTRUCTION_SETS, TYPES, InitParams

Tensor = NewType("Tensor", int)
# Fixed, so that every machine splits the work alike.
THREADS = 2


class Cpu:
    def __init__(self, ggml: SimpleNamespace, threads: int = THREADS) -> None:
        self.ggml = ggml
        self.backend = ggml.backend_cpu_init()
        ggml.backend_cpu_set_n_threads(self.backend, threads)
        self.device = ggml.backend_get_device(self.backend)
        self.plain_memory = ggml.backend_cpu_buffer_type()
        kinds = {ggml.backend_buft_name(kind): kind for kind in self._extra_memories()}
        self.repacking_memory = kinds.get(b"CPU_REPACK")

    def instruction_sets(self) -> list[str]:
        """Those for which the library was built."""
        return [name for name in INSTRUCTION_SETS if getattr(self.ggml, f"cpu_has_{name}")()]

    def _extra_memories(self) -> list[int]:
        name = b"ggml_backend_dev_get_extra_bufts"
        address = self.ggml.backend_reg_get_proc_address(self.ggml.backend_cpu_reg(), name)
        listed = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)(self.device)
        return list(takewhile(bool, (listed[index] for index in count())))


class Graph(ExitStack):
    """Leaving the `with` block frees everything. Shapes are in NumPy's order, which is ggml's reversed."""

    def __init__(self, cpu: Cpu, size: int) -> None:
        """``size`` is the most tensors that it may have."""
        super().__init__()
        self._cpu, self._ggml, self._size = cpu, cpu.ggml, size
        self._context = self._new_context(size, self._ggml.graph_overhead_custom(size, False))
        self._inputs: list[tuple[Tensor, Array]] = []

    def op(self, name: str, *arguments: Any) -> Tensor:
        """`ggml_NAME(context, ...)`."""
        return Tensor(getattr(self._ggml, name)(self._context, *arguments))

    def input(self, array: Array) -> Tensor:
        return self._input(self._context, plain(array))

    def parameter(self, *shape: int) -> Tensor:
        """A float32 input of `function`."""
        tensor = self._new_tensor(self._context, "f32", shape)
        self._ggml.set_input(tensor)
        return tensor

    def matrices(self, stored: Stored) -> Tensor:
        """As llama.cpp does when it loads a model, let the backend repack those that it has kernels for."""
        repacking = self._cpu.repacking_memory
        memory = repacking if repacking and self._runs_from(repacking, stored) else self._cpu.plain_memory
        tensor = self._input(context := self._new_context(1), stored)
        self._allocate(context, memory)
        return tensor

    def upload(self) -> None:
        """Copies the arrays into the tensors that have memory by now. Other graphs may then use them."""
        while self._inputs:
            self._copy(self._ggml.backend_tensor_set, *self._inputs.pop())

    def compute(self, result: Tensor, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        graph = self._ending_in(result)
        self._allocate(self._context, self._cpu.plain_memory)
        self.upload()
        return self._run(graph, result, np.empty(shape, dtype))

    def function(
        self, parameters: Sequence[Tensor], result: Tensor, shape: tuple[int, ...]
    ) -> Callable[..., Array]:
        """For running many times. As in llama.cpp, tensors reuse the memory of those that are done with."""
        graph = self._ending_in(result)
        allocator = self._ggml.gallocr_new(self._cpu.plain_memory)
        self.callback(self._ggml.gallocr_free, allocator)
        if not self._ggml.gallocr_alloc_graph(allocator, graph):
            raise MemoryError("ggml cannot allocate the graph")

        def call(*arrays: Array) -> Array:
            for tensor, array in zip(parameters, arrays, strict=True):
                self._copy(self._ggml.backend_tensor_set, tensor, np.ascontiguousarray(array))
            return self._run(graph, result, np.empty(shape, np.float32))

        return call

    def _ending_in(self, result: Tensor) -> int:
        graph: int = self._ggml.new_graph_custom(self._context, self._size, False)
        self._ggml.build_forward_expand(graph, result)
        return graph

    def _run(self, graph: int, result: Tensor, out: Array) -> Array:
        if status := self._ggml.backend_graph_compute(self._cpu.backend, graph):
            raise RuntimeError(f"ggml_backend_graph_compute returned {status}")
        self._copy(self._ggml.backend_tensor_get, result, out)
        return out

    def _runs_from(self, memory: int, stored: Stored) -> bool:
        """Asks the backend about a product that never runs, and whose memory is never touched."""
        if TYPES[stored.type].block == 1:
            return False
        with Graph(self._cpu, 4) as trial:
            matrices = trial._new_tensor(trial._context, stored.type, stored.shape)
            trial._allocate(trial._context, memory)
            rows = trial._new_tensor(trial._context, "f32", (1, 1, stored.shape[-1]))
            product = trial.op("mul_mat_id", matrices, rows, trial._new_tensor(trial._context, "i32", (1, 1)))
            return bool(self._ggml.backend_supports_op(self._cpu.backend, product))

    def _new_context(self, tensors: int, more_bytes: int = 0) -> int:
        context: int = self._ggml.init(
            InitParams(tensors * self._ggml.tensor_overhead() + more_bytes, None, True)
        )
        self.callback(self._ggml.free, context)
        return context

    def _new_tensor(self, context: int, type_name: str, shape: tuple[int, ...]) -> Tensor:
        sizes = (ctypes.c_int64 * len(shape))(*reversed(shape))
        return Tensor(self._ggml.new_tensor(context, TYPES[type_name].number, len(shape), sizes))

    def _input(self, context: int, stored: Stored) -> Tensor:
        tensor = self._new_tensor(context, stored.type, stored.shape)
        self._inputs.append((tensor, stored.data))
        return tensor

    def _allocate(self, context: int, memory: int) -> None:
        # The result is also null if all tensors are empty. Otherwise ggml asserts before it uses them.
        if buffer := self._ggml.backend_alloc_ctx_tensors_from_buft(context, memory):
            self.callback(self._ggml.backend_buffer_free, buffer)

    def _copy(self, function: Any, tensor: Tensor, array: Array) -> None:
        if (size := self._ggml.nbytes(tensor)) != array.nbytes:
            raise RuntimeError(f"ggml's tensor has {size} bytes, and the adapter's array {array.nbytes}")
        if size:
            function(tensor, array.ctypes.data, 0, size)
