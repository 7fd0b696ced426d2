"""docs/results.md, from certificates."""

from collections.abc import Sequence

import jinja2

from moespec.conformance.certificate.report import Report, tally
from moespec.spec.registry import operator
from .project import FOLDER, Project, Run, describe_unexplained, projects

PAGE = FOLDER.parent / "docs" / "results.md"


def render(reports: Sequence[Report]) -> str:
    """Every backend of every project needs a run of the full tier in which each failure is explained."""
    whole = (each for each in reports if each.selection.tier == "full" and not each.selection.patterns)
    by_backend = {report.adapter: report for report in whole}
    sections: list[tuple[Project, list[Run]]] = []
    for project in projects().values():
        if missing := [backend for backend in project.backends if backend not in by_backend]:
            raise SystemExit(f"no certificate is of the full tier with --backend {missing[0]}")
        runs = [project.explain(backend, by_backend[backend]) for backend in project.backends]
        problems = [line for run in runs for line in describe_unexplained(run)]
        problems += [f"{run.backend}: the run was interrupted" for run in runs if run.report.interrupted]
        problems += [
            f"{project.project}: no case shows '{finding.title}'"
            for finding in project.findings
            if not any(finding in run.explained for run in runs)
        ]
        if problems:
            raise SystemExit("\n".join(problems))
        sections.append((project, runs))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(FOLDER),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"covered": _covered, "tally": tally, "verdict": _verdict}
    return environment.get_template("results.md.j2").render(sections=sections)


def _covered(run: Run) -> str:
    claims = run.report.backend
    return "; ".join(
        name if set(dtypes) == set(operator(name, claims.opset).dtypes) else f"{name} in {', '.join(dtypes)}"
        for name, dtypes in claims.supports.items()
    )


def _verdict(run: Run) -> str:
    kinds = [finding.kind for finding in run.explained]
    if counts := [
        f"{n} {kind}{'s' * (n > 1)}" for kind in ("fault", "difference") if (n := kinds.count(kind))
    ]:
        return f"No: {' and '.join(counts)}"
    if run.report.certifies:
        return "Yes"
    return f"Every case passed. {' '.join(run.report.reservations)}"
