"""The NumPy reference: the golden outputs of every operator.

An operator's function has its name in snake case, takes the inputs and attributes
by name and returns the outputs by name. In the distributed domain it takes, and returns, a list
with one dict a rank. It computes in float64 and rounds once, unless the operator fixes its own steps.
"""

from collections.abc import Mapping, Sequence
from typing import Any, overload

import numpy as np

from moespec.spec.constraints import Inputs, validate
from moespec.spec.implementations import Implementations
from moespec.spec.registry import operator
from moespec.spec.tensors import Attrs, Tensors

_REFERENCES = Implementations(__name__)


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
    run, filled = _REFERENCES[op], schema.with_defaults(attrs)
    # Non-finite values are legal input: each operator says what becomes of them.
    with np.errstate(all="ignore"):
        outputs: list[Tensors] = (
            run(ranks, **filled) if schema.is_distributed else [run(**ranks[0], **filled)]
        )
    return outputs[0] if isinstance(inputs, Mapping) else outputs
