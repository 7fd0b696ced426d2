"""Damages certificates, shards, saved failures, waivers and configs, and gives them to their readers."""

import contextlib
import json
import random
import shutil
import zipfile
from pathlib import Path

from damage import damage_file, fuzz, run

from moespec.conformance.certificate.archive import CERTIFICATE, MANIFEST, REPORT, open_certificate
from moespec.conformance.sweep.config import read_layer
from moespec.errors import MoespecError
from support.runner import QUICK_COMBINE, certify, forge, members_of, moespec, repack, report_of, reseal
from support.sweeps import FP8, GPTQ, NVFP4, TINY, tiny_model

_FORMAT_1 = Path(__file__).parents[1] / "tests/frozen/certificates/0.1.0-conforming.zip"
_MODELS = sorted((Path(__file__).parents[1] / "benchmarks/models").glob("*.json"))
_WAIVERS = {"waivers": [{"cases": ["Combine/edge"], "reason": "The last column", "expires": "2999-01-01"}]}


def prepare(sound: Path) -> None:
    sound.mkdir()
    (sound / "waivers.json").write_text(json.dumps(_WAIVERS))
    words = (*QUICK_COMBINE, "--waivers", sound / "waivers.json")
    certify("LosesLastColumn", sound / "failing", *words)
    certify("WrongOnRandomData", sound / "mixed", *words)
    for part in (1, 2):
        certify("WrongOnRandomData", sound / f"shard{part}", *words, "--shard", f"{part}/2")
    reference = ("certify", "--backend", "reference", "--tier", "quick")
    moespec(*reference, "--out", sound / "ranks", "--op", "BatchMatMulReduceScatterAlltoAll")
    moespec(*reference, "--out", sound / "opset2", "--op", "QuantizedRaggedMatMul")
    model = tiny_model(sound, quantization_config=GPTQ)
    moespec(*reference, "--out", sound / "model", "--model", model, "--case", "*-T1?")
    moespec("cases", "--out", sound / "cases", *QUICK_COMBINE, "--case", "Combine/edge/float32")
    shutil.unpack_archive(_FORMAT_1, sound / "old")


def _damaged(sound: Path, work: Path, rng: random.Random) -> Path:
    """A copy with a damaged file or member, whose forger often mends the checksums and the summary."""
    folder = Path(shutil.copytree(sound, work / sound.name))
    if is_file := (folder / CERTIFICATE).exists():
        if rng.random() < 0.3:
            damage_file(folder / CERTIFICATE, rng)
            return folder
        with zipfile.ZipFile(folder / CERTIFICATE) as archive:
            archive.extractall(folder)
    names = sorted(members_of(folder) if is_file else json.loads((folder / MANIFEST).read_bytes())["files"])
    name = rng.choice([REPORT, rng.choice(names if is_file else [*names, MANIFEST])])
    damage_file(path := folder / name, rng)
    plain = path.is_file() and not path.is_symlink() and path.stat().st_size < 1 << 20
    if is_file:
        repack(folder, {name: path.read_bytes() if plain else None})
    elif plain and name != MANIFEST and rng.random() < 0.8:
        reseal(folder)
    if plain and name == REPORT and rng.random() < 0.8:
        with contextlib.suppress(MoespecError, ValueError, KeyError, TypeError):
            forge(folder, lambda report: None)
    return folder


def _verify(folder: Path, *sounds: Path) -> str:
    """What verifies has the outputs of the sound certificates, and no pass or certificate that they lack."""
    ran = run("verify", folder, "--html", folder.parent / "page.html")
    if "The certificate is intact" not in ran.out:
        assert ran.status in (1, 2), ran
        return f"exit {ran.status}"
    assert ran.status or report_of(sounds[0])["summary"]["certifies"]
    known = {case["id"]: case for sound in sounds for case in report_of(sound)["cases"]}
    with open_certificate(folder) as certificate:
        for case in certificate.report.cases:
            assert not case.outputs or case.outputs == known[case.id]["outputs"]
            assert case.status != "passed" or known[case.id]["status"] == "passed"
    return "intact"


def _config(work: Path, rng: random.Random) -> str:
    """What is read as a layer must read back from a report as the same layer."""
    work.mkdir()
    path = work / "config.json"
    own = rng.choice([TINY, *(json.loads(each.read_bytes()) for each in _MODELS)])
    path.write_text(
        json.dumps(own | rng.choice([{}, *({"quantization_config": q} for q in (FP8, GPTQ, NVFP4))]))
    )
    damage_file(path, rng)
    try:
        layer = read_layer(str(work))
    except MoespecError:
        return "config: refused"
    assert layer.from_json(json.loads(json.dumps(layer.to_json(), allow_nan=False))) == layer
    return "config: read"


def trial(sound: Path, work: Path, rng: random.Random) -> str:
    others = ["compare", "replay", "waivers", "overwrite"]
    reader = rng.choice([*["verify"] * 6, *["merge"] * 2, *["config"] * 24, *others])
    if reader == "config":
        return _config(work, rng)
    if reader == "merge":
        first, second = rng.sample([sound / "shard1", sound / "shard2"], 2)
        ran = run("merge", _damaged(first, work, rng), second, "--out", work / "merged")
        return f"merge: {'exit 2' if ran.status == 2 else _verify(work / 'merged', first, second)}"
    judge = ("judge", sound / "cases", work, "--out")
    if reader == "waivers":
        work.mkdir()
        damage_file(path := Path(shutil.copy(sound / "waivers.json", work)), rng)
        if path.is_symlink():
            return "waivers: a link, which the user may name"
        ran = run(*judge, work / "out", "--waivers", path)
        assert ran.status == 2 or "is intact" in run("verify", work / "out").out
        return f"waivers: exit {ran.status}"
    if reader == "replay":
        folder = _damaged(sound / "failing", work, rng)
        saved = min(name for name in members_of(sound / "failing") if name.startswith("failures/"))
        # Without a backend it reads the case, and stops short of a worker.
        ran = run("replay", rng.choice([folder, folder / CERTIFICATE]) / saved)
        return f"replay: {'read' if 'add --backend' in ran.err else 'refused'}"
    original = sound / rng.choice(["failing", "mixed", "mixed", "ranks", "opset2", "model", "model", "old"])
    folder = _damaged(original, work, rng)
    if reader == "compare":
        return f"compare: exit {run('compare', folder, original, '--out', work / 'page.html').status}"
    if reader == "overwrite":
        return f"overwrite: exit {run(*judge, folder).status}"
    return f"verify: {_verify(folder, original)}"


if __name__ == "__main__":
    fuzz(__doc__, prepare, trial)
