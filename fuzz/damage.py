"""What the fuzzers of stored files share: ways to damage a file, and what no command may do then."""

import argparse
import copy
import json
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.runner import Ran, moespec

_MAX_CPU_SECONDS = 30
_MAX_RESIDENT_KIB = 1 << 20
_OUTSIDE = "outside-the-folder"

_NUMBERS = [0, 1, -1, 2, 3, 1.0, 2.0, 0.5, -0.0, 1e-320, 1e30, 1e308, 2**31, 2**63 - 1, 2**64, 10**400, 99999]
_WORDS = [
    *("", " ", "\n", "\0", "\ud800", "\x1b[2J", "<script>", "[red]", "{{ 1 }}", "é", "\U0001fae8", "x" * 199),
    *("x/" * 99, "é" * 199, "x" * 3000, "*", "**", "[", "[!", "[z-a]", "*a" * 90, "/", ".", "..", "//", "\\"),
    *(f"../{_OUTSIDE}", f"../../{_OUTSIDE}", f"outputs/../../{_OUTSIDE}", "0" * 64, "0" * 64 + "\n"),
    *("0000-00-00", "0001-01-01", "9999-12-31", "2026-02-30T00:00:00Z", "2026-01-01T24:00:00Z"),
    *("0001-01-01T00:00:00Z", "2026-01-01T00:00:00Z\n", "0.0.1", "0.1.0", "9", "1!0", "9" * 50),
    *("quick", "full", "large", "passed", "failed", "not_run", "waived", "outside", "wrong", "interrupted"),
    *("Experts", "Combine", "DispatchFFNCombine", "negative", "float16", "float64", "tf32", "BF16", "I64"),
    *("0/\ud800", "0/x\ny", "0/", "-1/out", "1/out", "0/out/x"),
    *("H == 1", "H // 0 == 1", "all(index >= 0)", "2**2**H > 1", "dtype(rows) == 'x'", "H", "(" * 400),
]


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    """Every container in a JSON value, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


def damage_json(document: Any, rng: random.Random) -> None:
    """Change one place. Most changes keep the type, so that they get past the schema."""
    places = list(_places(document))
    if not places:
        return
    # Choosing the name first keeps a long list of cases from taking every change.
    name = rng.choice([*dict.fromkeys(key for _, key in places)])
    parent, key = rng.choice([place for place in places if place[1] == name])
    old, odds = parent[key], rng.random()
    alike = [owner[each] for owner, each in places if each == name]
    anything: Any = rng.choice([*_NUMBERS, *_WORDS, None, True, [], {}, [[]], [1, 2], [2, 99999]])
    if odds < 0.1:
        del parent[key]
    elif odds < 0.2:
        parent[key] = anything
    elif odds < 0.35:
        parent[key] = copy.deepcopy(rng.choice(alike))
    elif odds < 0.4 and isinstance(parent, dict):
        parent[rng.choice(_WORDS)] = parent.pop(key)
    elif isinstance(old, bool):
        parent[key] = not old
    elif isinstance(old, int | float) or old is None:
        parent[key] = rng.choice([*_NUMBERS, [1, 1], [2.0, 3]])
    elif isinstance(old, str):
        parent[key] = rng.choice([*_WORDS, old + "\n", old[:-1], old.upper()])
    elif isinstance(old, list):
        old.insert(rng.randint(0, len(old)), copy.deepcopy(rng.choice([*old, rng.choice(_WORDS)])))
    else:
        owner, other = rng.choice(places)
        entry = rng.choice(
            [(str(other), owner[other]), (rng.choice(_WORDS), rng.choice([anything, [anything]]))]
        )
        old[entry[0]] = copy.deepcopy(entry[1])


def damage_bytes(data: bytes, rng: random.Random) -> bytes:
    start = rng.randint(0, min(len(data), rng.choice([16, 200, len(data)])))
    if data.startswith(b"PK") and rng.random() < 0.5:
        # A zip file's directory is at its end.
        start = max(0, len(data) - rng.randint(0, rng.choice([22, 600])))
    end = start + rng.choice([0, 1, 1, 1, 4, 8, len(data)])
    patch = rng.choice([b"", rng.randbytes(1), rng.randbytes(4), b"\xff" * 8, b"\0" * 4, data[:end]])
    return data[:start] + patch + data[end:]


def damage_file(path: Path, rng: random.Random) -> None:
    """Damage a file's structure or its bytes, or put something else in its place."""
    data, odds = path.read_bytes(), rng.random()
    if odds < 0.06:
        _replace(path, rng)
    elif odds < 0.2 or path.suffix not in (".json", ".safetensors"):
        path.write_bytes(damage_bytes(data, rng))
    elif path.suffix == ".json":
        document = json.loads(data)
        for _ in range(rng.choice([1, 1, 1, 2, 4])):
            damage_json(document, rng)
        path.write_bytes(json.dumps(document).encode(rng.choice(["utf-8"] * 8 + ["utf-16", "utf-8-sig"])))
    elif odds < 0.5:
        path.write_bytes(data[:-2] + rng.randbytes(2))
    else:
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:end])
        damage_json(header, rng)
        text = json.dumps(header).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def _replace(path: Path, rng: random.Random) -> None:
    work = next(parent for parent in path.parents if parent.name == "work")
    kind = rng.choice(["nothing", "folder", "pipe", "huge", "link", "linked folder", "file for its folder"])
    if kind.endswith("its folder") and path.parent.parent != work != path.parent:
        shutil.rmtree(path.parent)
        path.parent.touch()
    elif kind.startswith("link"):
        moved = path.parent if kind == "linked folder" and path.parent.parent != work != path.parent else path
        moved.symlink_to(moved.rename(work / _OUTSIDE))
    elif kind == "huge":
        os.truncate(path, 3 << 30)
    else:
        path.unlink()
        if kind == "folder":
            path.mkdir()
        elif kind == "pipe":
            os.mkfifo(path)


_touched: list[str] = []


def _watch(event: str, arguments: tuple[Any, ...]) -> None:
    watched = event in ("open", "os.remove", "os.mkdir", "os.rename") and isinstance(arguments[0], str | Path)
    if watched and _OUTSIDE in os.path.realpath(str(arguments[0]).replace("\0", "")):
        _touched.append(f"{event} {arguments[0]}")


def _too_long(*_: object) -> None:
    raise SystemError("it hangs")


def run(*words: object) -> Ran:
    """Run a command, which must end in a verdict or a one-line error, soon, and within its folders."""
    _touched.clear()
    signal.setitimer(signal.ITIMER_PROF, _MAX_CPU_SECONDS)
    signal.alarm(40 * _MAX_CPU_SECONDS)
    try:
        with warnings.catch_warnings(action="error"):
            ran = moespec(*words)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.alarm(0)
    assert not _touched, _touched
    assert ran.status in (0, 1, 2, 3, 130), ran
    assert "\x1b" not in ran.out + ran.err, ran
    if ran.status == 2:
        error = ran.err[ran.err.index("moespec: ") :]
        assert error.count("\n") == 1, ran
        assert len(error) < 2500, ran
        assert "[Errno" not in error, ran
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < _MAX_RESIDENT_KIB, "a huge allocation"
    return ran


def fuzz(
    about: str | None, prepare: Callable[[Path], None], trial: Callable[[Path, Path, random.Random], str]
) -> None:
    """``prepare`` fills a folder once. Each ``trial`` damages a copy, and says in a word what came of it."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--seconds", type=float, default=60, help="of CPU time")
    parser.add_argument("--seed", type=int, default=0, help="that of the first trial")
    arguments = parser.parse_args()
    outcomes: Counter[str] = Counter()
    findings: set[str] = set()
    with tempfile.TemporaryDirectory() as root:
        sound, work = Path(root, "sound"), Path(root, "work")
        prepare(sound)
        sys.addaudithook(_watch)
        signal.signal(signal.SIGPROF, _too_long)
        signal.signal(signal.SIGALRM, _too_long)
        stopped, started = threading.Event(), time.process_time()
        signal.signal(signal.SIGTERM, lambda *_: stopped.set())
        while (spent := time.process_time() - started) < arguments.seconds and not stopped.is_set():
            seed = arguments.seed + outcomes.total()
            try:
                outcome = trial(sound, work, random.Random(seed))
            except Exception as error:
                outcome = "finding"
                place = "".join(traceback.format_tb(error.__traceback__)[-3:])
                if (key := f"{place}{str(error)[:20]}") not in findings:
                    findings.add(key)
                    print(f"--seed {seed}\n{place}{error!r:.600}\n", flush=True)
            outcomes[outcome] += 1
            shutil.rmtree(work, ignore_errors=True)
    print(f"{outcomes.total()} trials in {spent:.0f} s: {dict(sorted(outcomes.items()))}")
    sys.exit(bool(findings))
