"""Gives the path in $MOESPEC_ISA the calls that reach each of its kernels at each height and limit."""

import warnings

from driver_backend import DriverBackend

from moespec.conformance import assert_conforms
from moespec.spec.registry import operator
from support import attention, recurrence
from support.layers import corner_calls

warnings.filterwarnings("ignore", ".*the variance test")  # Some calls hold few distinct values.
backend, passed = DriverBackend(), 0
for name, (op, inputs, attrs) in corner_calls():
    try:
        assert_conforms(op, inputs, attrs, backend.run(op, inputs, operator(op).with_defaults(attrs)))
    except AssertionError as error:
        raise SystemExit(f"{name}: {error}") from None
    passed += 1
for settings in attention.corner_calls():
    inputs, attrs = attention.call(**settings)
    given, types = map(inputs.get, attention.INPUTS), attention.output_types(inputs, attrs)
    try:
        attention.assert_right(
            inputs, attrs, backend.run_internal("CachedAttention", given, attrs.values(), types)
        )
    except AssertionError as error:
        raise SystemExit(f"CachedAttention {settings}: {error}") from None
    passed += 1
for op, feeds, expected in recurrence.corner_calls():
    given = [*feeds.values(), None][:6]  # the last may be left out
    types = [("float32", each.shape) for each in expected]
    recurrence.assert_close(backend.run_internal(op, given, [], types), expected)
    passed += 1
print(f"{passed} calls for the corners of the kernels conform")
