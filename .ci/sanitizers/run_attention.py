"""Runs the attention kernel at each of its corners on a pool of threads, for a sanitizer to watch."""

from support.attention import assert_right, call, corner_calls, run

calls = [call(**settings) for settings in corner_calls()]
for inputs, attrs in calls:
    assert_right(inputs, attrs, run(inputs, attrs, threads=3))
print(f"{len(calls)} calls of CachedAttention are right.")
