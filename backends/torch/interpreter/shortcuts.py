"""Spares Triton's interpreter the work that it repeats at every step. None of this changes a result."""

import dataclasses
import operator
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from .operators import shorten_operators


def take_shortcuts() -> None:
    # Outside debug mode these overflow checks are computed, at great cost, and then never looked at.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    _patch_the_language_once()
    _remember_types()


def _remembered(function: Callable[..., Any], key_of: Callable[..., Hashable]) -> Callable[..., Any]:
    results: dict[Hashable, Any] = {}

    def recall(*args: Any) -> Any:
        key = key_of(*args)
        if key not in results:
            results[key] = function(*args)
        return results[key]

    return recall


def _patch_the_language_once() -> None:
    """Each launch, and each call of a helper, patches all of triton.language. This process never compiles."""
    patch, permanent = interpreter._patch_lang, SimpleNamespace(restore=lambda: None)

    def patch_for_good(function: Any) -> Any:
        patch(function)
        if not interpreter.interpreter_builder.options.debug:
            shorten_operators()
        return permanent

    interpreter._patch_lang = _remembered(patch_for_good, lambda function: function.__module__)


def _fields_set_by(kind: Any) -> Callable[..., dict[str, Any]]:
    initialize = kind.__init__

    def fields(*args: Any) -> dict[str, Any]:
        blank = object.__new__(kind)
        initialize(blank, *args)
        return dict(vars(blank))

    return fields


def _remember_types() -> None:
    """Most of a step's time goes into building the same few types and shapes again."""
    block_fields = _remembered(
        _fields_set_by(tl.block_type), lambda element, shape: (element.name, *map(operator.index, shape))
    )
    tensor_fields = _remembered(_fields_set_by(tl.tensor), lambda _, kind: kind.name)

    def new_block_type(self: Any, element_ty: Any, shape: Any) -> None:
        vars(self).update(block_fields(element_ty, shape))

    def new_tensor(self: Any, handle: Any, type: Any) -> None:
        vars(self).update(tensor_fields(None, type), handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = new_block_type, new_tensor
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype, lambda kind: kind.name)
    TritonSemantic.computation_type_impl = _remembered(
        TritonSemantic.computation_type_impl,
        lambda _, *args: tuple(getattr(each, "name", each) for each in args),
    )
