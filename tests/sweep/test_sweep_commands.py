"""`moespec certify --model`, and the commands that take its certificate."""

import pytest

from support import sweeps
from support.runner import moespec, report_of, with_status
from support.sweeps import GPT_OSS, GPTQ, tiny_model


def certify(model, out, *words, backend=None):
    spec = f"{sweeps.__file__}:{backend}" if backend else "cpu"
    return moespec("certify", "--model", model, "--backend", spec, "--out", out, *words)


def test_shards_merge_into_a_certificate_that_says_what_it_is_for(tmp_path):
    model, parts = tiny_model(tmp_path, **GPT_OSS), [tmp_path / "1", tmp_path / "2"]
    for part in parts:
        assert (
            certify(
                model, part, "--shard", f"{part.name}/2", "--expert-shard", "2/4", "--quantization", "none"
            ).status
            == 0
        )
    assert moespec("merge", *parts, "--out", tmp_path / "all").status == 0
    verified = moespec("verify", tmp_path / "all")
    assert verified.status == 0
    assert list(report_of(tmp_path / "all")["backend"]["supports"]) == ["TopKRouter", "Experts"]
    for text in (verified.out, (tmp_path / "all" / "report.html").read_text()):
        assert "for this layer of tiny alone, without its mxfp4 weights" in text
        assert "Experts from 1 to 8,192 tokens" in text
        assert "shard 2 of 4 (experts 4 to 7 of 16)" in text
        assert "8 rows that the seed chooses" in text


def test_a_fault_at_one_token_count_fails_verifies_and_replays(tmp_path):
    model, out = tiny_model(tmp_path, quantization_config=GPTQ), tmp_path / "out"
    ran = certify(model, out, "--case", "*-T2", "--case", "*-T3", backend="WrongAtThreeTokens")
    assert ran.status == 1
    failed = [case["id"] for case in with_status(report_of(out), "failed")]
    assert failed == [f"QuantizedExperts/model/bfloat16/{routing}-T3" for routing in ("even", "skewed")]
    assert "FAILED 2 of 8" in moespec("verify", out).out
    faulty = f"{sweeps.__file__}:WrongAtThreeTokens"
    assert moespec("replay", out, "--case", failed[0], "--backend", faulty).status == 1
    assert moespec("replay", out, "--case", failed[0], "--backend", "cpu").status == 0


def test_a_limit_on_tokens_narrows_the_sweep(tmp_path):
    ran = certify(tiny_model(tmp_path), tmp_path / "out", backend="Aligned")
    assert ran.status == 0
    assert "alone: Experts from 1 to 1" in ran.out
    assert "in 34 of 90 cases" in ran.out


def test_a_waived_count_is_no_certificate(tmp_path):
    waiver = '{"cases": ["*-T3"], "reason": "known", "expires": "2999-01-01"}'
    (tmp_path / "w.json").write_text(f'{{"waivers": [{waiver}]}}')
    words = ("--op", "Experts", "--waivers", tmp_path / "w.json")
    ran = certify(tiny_model(tmp_path), tmp_path / "out", *words, backend="WrongAtThreeTokens")
    assert len(with_status(report_of(tmp_path / "out"), "waived")) == 2
    assert (ran.status, "conforms" in ran.out, "2 of the model's cases" in ran.out) == (3, False, True)


@pytest.mark.parametrize(
    ("changes", "words", "message"),
    [
        ({"hidden_size": 96}, (), "limited to H % 64 == 0, and the model has bfloat16 H=96 I=32"),
        ({"quantization_config": GPTQ}, (), "QuantizedExperts is not claimed"),
        ({}, ("--op", "Combine"), "has no Combine"),
    ],
)
def test_claims_that_do_not_admit_the_model(tmp_path, changes, words, message):
    ran = certify(tiny_model(tmp_path, **changes), tmp_path / "out", *words, backend="Aligned")
    assert ran.status == 2
    assert message in ran.err


def test_an_adapter_of_opset_1_is_not_given_a_later_format(tmp_path):
    ran = certify(tiny_model(tmp_path, **GPT_OSS), tmp_path / "out", backend="OfOpset1")
    assert (ran.status, "of opset 1 and not 2" in ran.err, "--quantization" in ran.err) == (2, True, True)


def test_the_flags_of_a_model_need_one():
    assert "need --model" in moespec("certify", "--expert-shard", "1/2").err


def test_a_worker_keeps_the_weights_until_it_spoils_them(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTER_NOTES", str(tmp_path / "notes"))
    words = [word for count in range(1, 5) for word in ("--case", f"Experts/*/even-T{count}")]
    certify(tiny_model(tmp_path), tmp_path / "out", *words, backend="ShowsItsWeights")
    assert [case.get("cause") for case in report_of(tmp_path / "out")["cases"]] == [
        None,
        "modified",
        None,
        None,
    ]
    assert (tmp_path / "notes").read_text().count("False") == 2
