"""onnxruntime sessions with our kernels loaded."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from moespec.errors import ConstraintError, MoespecError
from moespec.spec.registry import operators
from moespec.spec.tensors import Array, Tensors
from .library import library_path
from .sources import Source, checked_source
from .values import dense, needs_values, to_array, to_value

_CPU = ("CPUExecutionProvider",)
_LOG_ONLY_FATAL = 4
_THREADS_ENTRY = "moespec.threads"
# How onnxruntime wraps a kernel's message. For a node in a subgraph it does so again; the innermost counts.
_KERNEL_MESSAGE = re.compile(r".*while running (\w+) node\. Name:'(.*?)' Status Message: (.*)", re.DOTALL)
_REFUSAL = re.compile(r"(\w+\.C\d+): (.*)", re.DOTALL)
_BAD_SETTING = re.compile(r"(MOESPEC_ISA=|(MOESPEC_PACK_WEIGHTS|moespec\.pack_weights) is ).*")
# onnxruntime refuses options on which a library was registered twice.
_registered: WeakSet[onnxruntime.SessionOptions] = WeakSet()


def session(
    model_or_path: Source,
    options: onnxruntime.SessionOptions | None = None,
    *,
    threads: int | None = None,
    providers: Sequence[Any] = _CPU,
) -> onnxruntime.InferenceSession:
    """An `onnxruntime.InferenceSession` that can run our operators.

    `threads` is the number that one operator may use; by default onnxruntime takes one a core. It is set on
    `options`, where the library is registered too.
    """
    source = checked_source(model_or_path)
    if options is None:
        options = onnxruntime.SessionOptions()
    if threads is not None:
        if threads < 1:
            raise MoespecError(f"threads must be at least 1, not {threads}")
        options.intra_op_num_threads = threads
    return session_of_checked(source, options, providers)


def session_of_checked(
    source: str | bytes, options: onnxruntime.SessionOptions, providers: Sequence[Any] = _CPU
) -> onnxruntime.InferenceSession:
    """`session`, for what `checked_source` returned."""
    _state_threads(options)
    try:
        if options not in _registered:
            options.register_custom_ops_library(library_path())
            _registered.add(options)
        names = [providers] if isinstance(providers, str) else list(providers)
        return onnxruntime.InferenceSession(source, options, providers=names)
    except (Fail, RuntimeException) as error:
        if "Domain already set" in str(error):
            raise MoespecError("these options had the library already; session registers it itself") from None
        if setting := _BAD_SETTING.search(str(error)):
            raise MoespecError(setting[0]) from None
        raise


def _state_threads(options: onnxruntime.SessionOptions) -> None:
    """A kernel cannot ask for the size of the pool, by which it cuts its work."""
    threads, stated = str(options.intra_op_num_threads), "0"
    with suppress(RuntimeError):
        stated = options.get_session_config_entry(_THREADS_ENTRY)
    # onnxruntime warns of every entry that is written twice.
    if threads not in ("0", stated):
        options.add_session_config_entry(_THREADS_ENTRY, threads)


def run(session: onnxruntime.InferenceSession, feeds: Mapping[str, Array]) -> Tensors:
    """Every output by name. Unlike `session.run`, this takes and returns bfloat16 and float8 too.

    Raises `ConstraintError` when one of our nodes refuses its inputs, and `MoespecError` when it fails for
    another reason, such as a lost rank.
    """
    arrays = {name: dense(array) for name, array in feeds.items()}
    outputs = session.get_outputs()
    names = [output.name for output in outputs]
    # The exception carries the message; onnxruntime would print it as well.
    quiet = onnxruntime.RunOptions()
    quiet.log_severity_level = _LOG_ONLY_FATAL
    try:
        if needs_values(arrays.values(), (output.type for output in outputs)):
            values = {name: to_value(array) for name, array in arrays.items()}
            results = [to_array(value) for value in session.run_with_ort_values(names, values, quiet)]
        else:
            results = session.run(names, arrays, quiet)
    except (Fail, InvalidArgument) as error:
        if ours := error_of_our_kernel(str(error)):
            raise ours from None
        raise
    return dict(zip(names, results, strict=True))


def error_of_our_kernel(wrapped: str) -> MoespecError | None:
    match = _KERNEL_MESSAGE.match(wrapped)
    if match is None or all(op.name != match[1] for op in operators()):
        return None
    op, node, message = match.groups()
    refusal = _REFUSAL.match(message)
    error = ConstraintError(refusal[1], refusal[2]) if refusal else MoespecError(f"{op}: {message}")
    if node not in ("", op):
        error.add_note(f"in the node {node!r}")
    return error
