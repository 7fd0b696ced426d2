"""Input just past a limit of docs/limits.md on the conformance commands is refused, with the limit named."""

import json

import pytest

from moespec.conformance.runner.journal import JOURNAL, open_journal
from moespec.conformance.runner.sources import collecting
from moespec.conformance.tensorfile import TensorFileError, decode
from support.runner import moespec

CERTIFY = ("certify", "--backend", "reference", "--tier", "quick", "--op", "Combine")


def refusal(*words):
    ran = moespec(*words)
    assert ran.status == 2
    return " ".join(ran.err.split())


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        (("--case", "*") * 2001, "at most 2000 patterns"),
        (("--case", "*" * 201), "of 200 characters"),
        (("--shard", "1/100001"), "n <= 100000"),
        (("--seed", 2**63), "2^63 - 1"),
        (("--timeout", 1_000_001), "at most 1,000,000"),
        (("--memory", 1_000_001), "at most 1,000,000"),
    ],
)
def test_an_option_past_its_limit(words, limit, tmp_path):
    assert limit in refusal(*CERTIFY, "--out", tmp_path, *words)


@pytest.mark.parametrize(
    ("name", "limit", "words"),
    [
        ("waivers.json", 1 << 20, (*CERTIFY, "--out", "{folder}/out", "--waivers", "{file}")),
        ("claims.json", 1 << 20, ("cases", "--out", "{folder}/out", "--claims", "{file}")),
        ("case.json", 1 << 20, ("replay", "{folder}")),
        ("cases.json", 32 << 20, ("judge", "{folder}", "{folder}", "--out", "{folder}/out")),
        ("report.json", 32 << 20, ("replay", "{folder}", "--case", "any")),
    ],
)
def test_a_file_past_its_limit(name, limit, words, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.truncate(limit + 1)
    filled = (word.format(folder=tmp_path, file=tmp_path / name) for word in words)
    assert f"more than its limit of {limit:,}" in refusal(*filled)


@pytest.mark.parametrize(("waivers", "patterns"), [(101, 1), (1, 201)])
def test_too_many_waivers(waivers, patterns, tmp_path):
    waiver = {"cases": ["*"] * patterns, "reason": "known", "expires": "2999-01-01"}
    document = {"format": "moespec-waivers", "version": 1, "waivers": [waiver] * waivers}
    (tmp_path / "waivers.json").write_text(json.dumps(document))
    assert f"the limit is {max(waivers, patterns) - 1} entries" in refusal(
        *CERTIFY, "--out", tmp_path / "out", "--waivers", tmp_path / "waivers.json"
    )


def test_a_tensor_files_header_past_its_limit():
    header = b'{"__metadata__": {"ranks": "1"}}'
    assert decode(len(header).to_bytes(8, "little") + header) == [{}]
    with pytest.raises(TensorFileError, match="too long"):
        decode((1 << 20).to_bytes(8, "little") + header.ljust(1 << 20))


def test_the_large_tier_is_not_written_as_files(tmp_path):
    assert "2 GiB" in refusal("cases", "--out", tmp_path, "--tier", "large")


def test_a_tensor_with_too_many_axes():
    entry = {"dtype": "U8", "shape": [1] * 65, "data_offsets": [0, 1]}
    header = json.dumps({"__metadata__": {"ranks": "1"}, "0/out": entry}).encode()
    with pytest.raises(TensorFileError, match="65 axes"):
        decode(len(header).to_bytes(8, "little") + header + b"\0")


def test_a_vast_record_of_an_interrupted_run_is_not_read_whole(tmp_path):
    (tmp_path / JOURNAL).mkdir()
    with (tmp_path / JOURNAL / "results.jsonl").open("wb") as file:
        file.truncate(1 << 40)
    with collecting() as sources, open_journal(tmp_path, sources) as journal:
        assert journal.damaged
