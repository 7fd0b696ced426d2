"""Runs the attention and recurrent kernels at each corner on a pool of threads, for a sanitizer to watch."""

from moespec.runtime.rewriting import INTERNAL_DOMAIN
from support import recurrence
from support.attention import assert_right, call, corner_calls, run

calls = [call(**settings) for settings in corner_calls()]
for inputs, attrs in calls:
    assert_right(inputs, attrs, run(inputs, attrs, threads=3))
print(f"{len(calls)} calls of CachedAttention are right.")
for op, feeds, expected in recurrence.corner_calls():
    recurrence.assert_close(recurrence.run(recurrence.one_node(op, INTERNAL_DOMAIN, feeds), feeds), expected)
print("So are those of GatedRecurrence and SelectiveScan.")
