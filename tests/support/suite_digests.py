"""The digests of a suite version at the default seed, so that no change to a case goes unseen.

Run this file to freeze a new version. It never rewrites an existing one.
"""

import hashlib
import json
from collections import defaultdict
from pathlib import Path

from moespec import OPSET_VERSION
from moespec.conformance.cases import SUITE_VERSION, digest, suite
from moespec.conformance.claims import Claims

MOVED_INSIDE = {
    "one layer": {
        "supports": {"QuantizedExperts": ["bfloat16"], "TopKRouter": ["float32"]},
        "limits": {
            "QuantizedExperts": [
                "activation == 'silu' and limit in (0, 7) and block_size == 32",
                "H % 64 == 0 and T * k <= 4096",
            ],
            "TopKRouter": ["E % 32 == 0 and k in (4, 8)", "score == 'sigmoid' or num_groups == 1"],
        },
    },
    "limits on data": {
        "supports": {"RaggedMatMul": ["float16"]},
        "limits": {
            "RaggedMatMul": ["E <= 16 and K * N <= 4096", "all(counts % 16 == 0) and all(-2 < rows < 2)"]
        },
    },
}


def frozen_path(version):
    return Path(__file__).parents[1] / f"frozen/suites/{version}.json"


def suite_digests(version):
    """A count and a digest for each operator and kind. The large tier's gigabytes are not drawn."""
    full = {case.id for case in suite("full", version=version, opset=OPSET_VERSION)}
    lines = defaultdict(list)
    for case in suite("large", version=version, opset=OPSET_VERSION):
        described = json.dumps([case.id, case.attrs, case.recipe], sort_keys=True)
        if case.id in full:
            lines[f"{case.op}/{case.kind}"].append(f"{described} {digest(case.inputs())}")
        else:
            lines[f"{case.op} (large, recipes only)"].append(described)
    # A report lists its cases in order, and a shard takes every n-th.
    for tier in ("quick", "large"):
        lines[f"the order of the {tier} tier"] = [
            case.id for case in suite(tier, version=version, opset=OPSET_VERSION)
        ]
    for name, claims in MOVED_INSIDE.items() if version >= 2 else ():
        cases = Claims.declared({"name": name, **claims}, name).suite(
            "full", 0, list(claims["supports"]), version
        )
        moved = [case for case in cases if "moved_from" in case.recipe]
        lines[f"moved inside {name}"] = [
            json.dumps([case.id, case.attrs, case.recipe], sort_keys=True) for case in moved
        ]
        lines[f"moved inside {name}, data"] = [digest(case.inputs()) for case in moved[:12]]
    return {name: f"{len(each)} {_summary(each)}" for name, each in sorted(lines.items())}


def _summary(lines):
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:32]


if __name__ == "__main__":
    digests = suite_digests(SUITE_VERSION)
    with frozen_path(SUITE_VERSION).open("x") as file:
        file.write(json.dumps(digests, indent=2) + "\n")
