"""The digests of a suite version at the default seed, so that no change to a case goes unseen.

Run this file to freeze a new version. It never rewrites an existing one.
"""

import hashlib
import json
from collections import defaultdict
from pathlib import Path

from moespec.conformance.cases import SUITE_VERSION, TIERS, digest, suite
from moespec.conformance.claims import Claims
from moespec.spec.registry import SUITE_OPSETS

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
    "formats of opset 2": {
        "opset": 2,
        "supports": {"QuantizedRaggedMatMul": ["uint8"], "TopKRouter": ["bfloat16"]},
        "limits": {
            "QuantizedRaggedMatMul": ["block_size == 16 and activation_scheme == 'nvfp4'", "K % 64 == 0"],
            "TopKRouter": ["score == 'sqrt_softplus' and normalize and num_groups == 1"],
        },
    },
    "a layer in FP8": {
        "opset": 2,
        "tier": "quick",
        "supports": {"QuantizedExperts": ["bfloat16"]},
        "limits": {"QuantizedExperts": ["block_rows == 128 and activation_scheme == 'fp8_block'"]},
    },
}
_DIGESTS = {}


def frozen_path(version):
    return Path(__file__).parents[1] / f"frozen/suites/{version}.json"


def suite_digests(version):
    """A count and a digest for each operator and kind. The large tier's gigabytes are not drawn."""
    latest = SUITE_OPSETS[version]
    lines = _listed(version, latest)
    # What a claim of an earlier opset gets must not depend on the later ones.
    for opset in range(1, latest):
        lines |= {f"in opset {opset}, {name}": each for name, each in _listed(version, opset).items()}
    for name, document in MOVED_INSIDE.items() if version >= 2 else ():
        claims = {"name": name, **document}
        tier = claims.pop("tier", "full")
        cases = Claims.declared(claims, name).suite(tier, 0, list(claims["supports"]), version)
        moved = [case for case in cases if "moved_from" in case.recipe]
        lines[f"moved inside {name}"] = [_described(case) for case in moved]
        lines[f"moved inside {name}, data"] = [digest(case.inputs()) for case in moved[:12]]
    return {name: f"{len(each)} {_summary(each)}" for name, each in sorted(lines.items())}


def _listed(version, opset):
    quick, full, large = (suite(tier, version=version, opset=opset) for tier in TIERS)
    drawn, lines = {case.id for case in full}, defaultdict(list)
    for case in large:
        if case.id in drawn:
            lines[f"{case.op}/{case.kind}"].append(f"{_described(case)} {_digest(case)}")
        else:
            lines[f"{case.op} (large, recipes only)"].append(_described(case))
    # A report lists its cases in order, and a shard takes every n-th.
    for tier, cases in (("quick", quick), ("large", large)):
        lines[f"the order of the {tier} tier"] = [case.id for case in cases]
    return lines


def _described(case):
    return json.dumps([case.id, case.attrs, case.recipe], sort_keys=True)


def _digest(case):
    """A valid case is drawn once, since its id and its recipe decide its data in every list."""
    if case.breaks or _described(case) not in _DIGESTS:
        _DIGESTS[_described(case)] = digest(case.inputs())
    return _DIGESTS[_described(case)]


def _summary(lines):
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:32]


if __name__ == "__main__":
    digests = suite_digests(SUITE_VERSION)
    with frozen_path(SUITE_VERSION).open("x") as file:
        file.write(json.dumps(digests, indent=2) + "\n")
