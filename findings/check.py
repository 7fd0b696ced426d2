"""Whether a project's kernels still fail where its findings say, and nowhere else."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from .project import Project, Run, describe_unexplained, read_report


def changes(project: Project, *, weekly: bool = False) -> Iterator[str]:
    """A line for each difference from what is known."""
    backends = [backend for backend in project.backends if weekly or backend not in project.weekly]
    runs = [_certify(project, backend, ["--tier", "quick"]) for backend in backends]
    for backend in backends:
        if cases := [case for each in project.findings if each.concerns(backend) for case in each.shown_by]:
            # Naming the operator spares listing the others' cases.
            words = [word for case in cases for word in ("--case", case, "--op", case.split("/")[0])]
            runs.append(_certify(project, backend, words))
    for run in runs:
        yield from describe_unexplained(run)
    for finding in project.findings:
        if not any(finding in run.explained for run in runs):
            yield f"{project.project}: no case shows '{finding.title}' any more"
        if finding.program:
            done = _python(project, [project.folder / finding.program])
            if done.returncode == 0:
                yield f"{project.project}: {finding.program} passes, so '{finding.title}' is mended"
            elif not any(line.startswith("AssertionError") for line in done.stderr.splitlines()):
                yield f"{project.project}: {finding.program} does not reach its assertion:\n{done.stderr}"


def _certify(project: Project, backend: str, selection: Sequence[str]) -> Run:
    with tempfile.TemporaryDirectory() as out:
        command = ["-m", "moespec", "certify", "--backend", backend, "--shrink", "0", "--out", out]
        # Each further rank would import its project again, which takes longer than all the cases.
        done = _python(project, [*command, "--max-ranks", "2", *selection])
        if done.returncode not in (0, 1, 3) or not os.listdir(out):
            raise SystemExit(f"{backend} did not run:\n{done.stderr}")
        run = project.explain(backend, read_report(Path(out)))
    print(f"{backend}: {run.report.statement}", flush=True)
    return run


def _python(project: Project, arguments: Sequence[str | Path]) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, **project.environment}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)
