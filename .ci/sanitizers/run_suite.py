"""Runs conformance cases through the library, for a sanitizer to watch. `moespec certify` judges values.

Usage: run_suite.py TIER i/n    The i-th of n parts. The ranks of a case are threads of this process.
"""

import sys
from collections import Counter
from itertools import cycle, islice

from moespec import OPSET_VERSION
from moespec.conformance.cases import suite
from moespec.runtime import instruction_set
from support.binding import run_kernel
from support.layers import WEIGHT_INPUTS, corner_calls
from support.ranks import run_on_ranks


def main(tier: str, part: str) -> None:
    index, parts = map(int, part.split("/"))
    counts: Counter[str] = Counter()
    # The number of threads decides how work and scratch memory are cut.
    for case, threads in zip(suite(tier, opset=OPSET_VERSION)[index - 1 :: parts], cycle((1, 2, 5))):
        for result in run_on_ranks(case.op, case.inputs(), case.attrs, threads=threads):
            if getattr(result, "constraint", None if isinstance(result, dict) else result) != case.breaks:
                sys.exit(f"{case.id}: expected {case.breaks or 'outputs'}, got {result!r}")
        counts.update(all=1, negative=bool(case.breaks), ranks=case.ranks > 1)
    for _, (op, inputs, attrs) in islice(corner_calls(), index - 1, None, parts):
        run_kernel(op, inputs, attrs, threads=2)
        run_kernel(op, inputs, attrs, threads=2, constants=WEIGHT_INPUTS & inputs.keys())
        counts.update(corners=1)
    print(
        f"{counts['all']} cases of the {tier} tier on {instruction_set()}: {counts['negative']} negative, "
        f"{counts['ranks']} on several ranks. {counts['corners']} calls for the kernels' corners."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
