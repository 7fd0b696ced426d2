"""A run certifies only above the coverage floor, and `verify` finds that out for itself."""

import json
from xml.etree import ElementTree

import pytest

from support.runner import forge, moespec, report_of, with_status

ADAPTERS = """
import numpy as np
import moespec

class Sound(moespec.conformance.Backend):
    name, supports = "sound", {"RandomRouting": ["float16"]}
    run = staticmethod(moespec.reference)

class Simulated(Sound):
    simulated = True

class NoTokens(Sound):
    limits = {"RandomRouting": ["T < 1"]}

class ClaimsMore(Sound):
    supports = {"RandomRouting": ["float16"], "Combine": ["float32"]}
    limits = {"Combine": ["T < 1"]}

class Zeros(Sound):
    def run(self, op, inputs, attrs):
        return {"out": np.zeros_like(inputs["topk_idx"])}
"""
BELOW = "below the coverage floor"


@pytest.fixture
def run(tmp_path):
    """The exits of `certify` and of `verify`, and what both and the page say."""
    (tmp_path / "floor.py").write_text(ADAPTERS)

    def run(name, *words, out=tmp_path):
        ran = moespec("certify", "--backend", f"{tmp_path}/floor.py:{name}", "--out", out, *words)
        verified = moespec("verify", out)
        assert "is intact" in verified.out
        assert report_of(out)["summary"]["certifies"] == (verified.status == 0)
        return (ran.status, verified.status), [ran.out, verified.out, (out / "report.html").read_text()]

    return run


def waivers(folder, pattern):
    waiver = {"cases": [pattern], "reason": "known", "expires": "2999-01-01"}
    (folder / "waivers.json").write_text(json.dumps({"waivers": [waiver]}))
    return "--waivers", folder / "waivers.json", "--shrink", "0"


def test_a_certificate_says_what_it_covers_and_claims_no_operator_that_did_not_run(run, tmp_path):
    exits, texts = run("ClaimsMore", "--op", "RandomRouting")
    report = report_of(tmp_path)
    assert (exits, report["backend"]["supports"]) == ((0, 0), {"RandomRouting": ["float16"]})
    for text in texts:
        assert "conforms within its claims for RandomRouting." in text
        assert report["coverage"]["sentences"][0] in text
        assert "Real models that the claims admit" in text


def test_a_simulated_run_passes_and_does_not_certify(run):
    exits, texts = run("Simulated", "--op", "RandomRouting")
    assert exits == (0, 3)
    assert all("ran on the CPU, and certifies no GPU" in text for text in texts)


def test_empty_results_do_not_certify_whatever_the_report_says(run, tmp_path):
    exits, texts = run("NoTokens", "--op", "RandomRouting")
    [gap] = report_of(tmp_path)["coverage"]["gaps"]
    assert (exits, gap.startswith("RandomRouting in float16")) == ((3, 3), True)
    assert all(BELOW in text and gap in text for text in texts)
    assert ElementTree.parse(tmp_path / "junit.xml").find(".//error").text == gap

    def claim_the_floor(report):
        report["coverage"]["gaps"] = []
        for case in with_status(report, "passed"):
            del case["trivial"]

    forge(tmp_path, claim_the_floor)
    assert report_of(tmp_path)["summary"]["certifies"]
    ran = moespec("verify", tmp_path)
    assert (ran.status, "is trivial" in ran.out) == (1, True)
    # An earlier release may have had another floor, and today's decides.
    forge(tmp_path, lambda report: report.update(moespec_version="0.1.0"))
    ran = moespec("verify", tmp_path)
    assert (ran.status, BELOW in ran.out) == (3, True)


def test_one_claim_below_the_floor_is_enough(run):
    assert run("ClaimsMore", "--op", "RandomRouting", "--op", "Combine")[0] == (3, 3)


def test_waived_cases_count_for_nothing(run, tmp_path):
    exits, texts = run("Zeros", "--op", "RandomRouting", *waivers(tmp_path, "*"))
    assert (exits, BELOW in texts[0], report_of(tmp_path)["summary"]["failed"]) == ((3, 3), True, 0)


@pytest.mark.parametrize(("name", "status"), [("Sound", 0), ("NoTokens", 3)])
def test_the_floor_is_that_of_the_merged_shards(run, tmp_path, name, status):
    for index in "12":
        exits, texts = run(name, "--op", "RandomRouting", "--shard", f"{index}/2", out=tmp_path / index)
        assert (exits[1], BELOW in texts[0]) == (3, False)
    assert moespec("merge", tmp_path / "1", tmp_path / "2", "--out", tmp_path).status == status
    assert moespec("verify", tmp_path).status == status
