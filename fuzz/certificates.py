"""Damages certificates, shards, saved failures and waiver files, and gives them to each of their readers."""

import contextlib
import json
import random
import shutil
from pathlib import Path

from damage import damage_file, fuzz, run

from moespec.conformance.cases import digest
from moespec.conformance.certificate.folder import MANIFEST, REPORT, outputs_name
from moespec.conformance.certificate.html import render_html
from moespec.conformance.certificate.report import read_report
from moespec.conformance.tensorfile import decode
from moespec.errors import MoespecError
from support.runner import QUICK_COMBINE, certify, forge, moespec, report_of, reseal, with_status

_WAIVERS = {"waivers": [{"cases": ["Combine/edge"], "reason": "The last column", "expires": "2999-01-01"}]}


def prepare(sound: Path) -> None:
    sound.mkdir()
    (sound / "waivers.json").write_text(json.dumps(_WAIVERS))
    words = (*QUICK_COMBINE, "--waivers", sound / "waivers.json")
    certify("LosesLastColumn", sound / "failing", *words)
    certify("WrongOnRandomData", sound / "mixed", *words)
    for part in (1, 2):
        certify("WrongOnRandomData", sound / f"shard{part}", *words, "--shard", f"{part}/2")
    moespec(
        "certify",
        "--backend",
        "reference",
        "--out",
        sound / "ranks",
        "--tier",
        "quick",
        "--op",
        "BatchMatMulReduceScatterAlltoAll",
    )
    moespec("cases", "--out", sound / "cases", *QUICK_COMBINE, "--case", "Combine/edge/float32")


def _damaged(sound: Path, work: Path, rng: random.Random) -> tuple[Path, bool]:
    """A damaged copy, and whether its forger went on to mend the manifest."""
    folder = Path(shutil.copytree(sound, work / sound.name))
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    path = rng.choice([folder / REPORT, rng.choice(files)])
    damage_file(path, rng)
    sealed = rng.random() < 0.8 and path.is_file() and path.stat().st_size < 1 << 20 and path.name != MANIFEST
    if sealed:
        reseal(folder)
    if sealed and path.name == REPORT and rng.random() < 0.8:
        with contextlib.suppress(MoespecError, ValueError):
            forge(folder, lambda report: None)
    return folder, sealed


def _verify(folder: Path, *sounds: Path, sealed: bool = True) -> str:
    """What verifies has the outputs of the sound certificates, and no pass that they lack."""
    ran = run("verify", folder, "--html", folder.parent / "page.html")
    if "The certificate is intact" not in ran.out:
        assert ran.status in (1, 2), ran
        return f"exit {ran.status}"
    stated = json.loads((folder / REPORT).read_bytes())
    known = {case["id"]: case for sound in sounds for case in report_of(sound)["cases"]}
    for case in stated["cases"]:
        if "outputs" in case:
            outputs = decode((folder / outputs_name(case["id"])).read_bytes())
            assert digest(outputs) == known[case["id"]]["outputs"]
            assert (case["status"] == "passed") == (known[case["id"]]["status"] == "passed")
    assert all(known[case["id"]]["status"] == "passed" for case in with_status(stated, "passed"))
    assert (folder / "report.html").read_bytes().split() == render_html(
        read_report(folder / REPORT)[0]
    ).split()
    for path in () if sealed else sounds[0].rglob("*.*"):
        assert (
            path.name == MANIFEST or path.read_bytes() == (folder / path.relative_to(sounds[0])).read_bytes()
        )
    return "intact"


def trial(sound: Path, work: Path, rng: random.Random) -> str:
    reader = rng.choice(["verify"] * 5 + ["merge"] * 3 + ["compare", "replay", "waivers", "overwrite"])
    if reader == "merge":
        first, second = rng.sample([sound / "shard1", sound / "shard2"], 2)
        ran = run("merge", _damaged(first, work, rng)[0], second, "--out", work / "merged")
        return f"merge: {'exit 2' if ran.status == 2 else _verify(work / 'merged', first, second)}"
    judge = ("judge", sound / "cases", work, "--out")
    if reader == "waivers":
        work.mkdir()
        damage_file(path := Path(shutil.copy(sound / "waivers.json", work)), rng)
        if path.is_symlink():
            return "waivers: a link, which the user may name"
        ran = run(*judge, work / "out", "--waivers", path)
        assert ran.status == 2 or run("verify", work / "out").status == ran.status
        return f"waivers: exit {ran.status}"
    original = sound / rng.choice(["failing", "mixed", "mixed", "ranks"])
    if reader == "replay":
        saved = Path(shutil.copytree(min((sound / "failing").rglob("case.json")).parent, work / "saved"))
        damage_file(rng.choice(sorted(saved.iterdir())), rng)
        # Without a backend it reads the case, and stops short of a worker.
        return f"replay: {'read' if 'add --backend' in run('replay', saved).err else 'refused'}"
    folder, sealed = _damaged(original, work, rng)
    if reader == "compare":
        return f"compare: exit {run('compare', folder, original, '--out', work / 'page.html').status}"
    if reader == "overwrite":
        return f"overwrite: exit {run(*judge, folder).status}"
    return f"verify: {_verify(folder, original, sealed=sealed)}"


if __name__ == "__main__":
    fuzz(__doc__, prepare, trial)
