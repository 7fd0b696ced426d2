"""The NumPy reference: the golden outputs of every operator.

An operator's module is its name in snake case. Its function ``run`` takes the inputs and attributes
by name and returns the outputs by name. In the distributed domain it takes, and returns, a list
with one dict a rank. It computes in float64 and rounds once, unless the operator fixes its own steps.
"""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any, overload

import numpy as np

from ..constraints import Inputs, validate
from ..registry import operator
from ..tensors import Attrs, Tensors


@overload
def reference(op: str, inputs: Mapping[str, Any], attrs: Attrs | None = None) -> Tensors: ...
@overload
def reference(op: str, inputs: Sequence[Mapping[str, Any]], attrs: Attrs | None = None) -> list[Tensors]: ...
def reference(op: str, inputs: Inputs, attrs: Attrs | None = None) -> Tensors | list[Tensors]:
    """Validate the call and return its golden outputs, which are zero where nothing is specified.

    For several ranks, pass a list with one dict of inputs a rank, and get such a list back.
    """
    given = [inputs] if isinstance(inputs, Mapping) else inputs
    validate(op, given, attrs)
    schema = operator(op)
    ranks = [{name: np.asarray(each) for name, each in rank.items() if each is not None} for rank in given]
    run, filled = _implementation(op), schema.with_defaults(attrs)
    # Non-finite values are legal input: each operator says what becomes of them.
    with np.errstate(all="ignore"):
        outputs: list[Tensors] = (
            run(ranks, **filled) if schema.is_distributed else [run(**ranks[0], **filled)]
        )
    return outputs[0] if isinstance(inputs, Mapping) else outputs


@cache
def _implementation(op: str) -> Callable[..., Any]:
    modules = {module.name.replace("_", ""): module.name for module in pkgutil.iter_modules(__path__)}
    run: Callable[..., Any] = import_module(f"{__name__}.{modules[op.lower()]}").run
    return run
