"""The tools that hold other projects' kernels to their known findings, tried on a planted fault."""

import dataclasses
import re

import pytest

from findings import check, page, project

ADAPTER = """
import moespec
from moespec.conformance import Backend

class Planted(Backend):
    name = "planted"
    supports = {"Combine": ["float32", "float16"]}

    def run(self, op, inputs, attrs):
        if inputs["rows"].dtype == "float16":
            raise TypeError("no halves")
        return moespec.reference(op, inputs, attrs)
"""


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Gives the project with a finding, whose one run is shared."""
    folder = tmp_path_factory.mktemp("planted")
    for name, text in {"adapter": ADAPTER, "fails": "assert 0", "passes": "", "breaks": "1 / 0"}.items():
        (folder / f"{name}.py").write_text(text)
    backend = str(folder / "adapter.py")

    def with_finding(**changes):
        known = {"when": {"Combine": "dtype(rows) == 'float16'"}, "message": "halves", "program": "fails.py"}
        finding = project.Finding("No halves", "fault", "It raises.", **known | changes)
        return project.Project(folder, "Planted", "https://example.org", [backend], "", "About.", [finding])

    report = check._certify(with_finding(), backend, ["--tier", "quick"]).report
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(check, "_certify", lambda each, backend, _: each.explain(backend, report))
        yield with_finding, report


@pytest.mark.parametrize(
    ("changes", "complaints"),
    [
        ({}, []),
        ({"when": {"Combine": "dtype(rows) == 'float32'"}}, ["no finding explains", "no case shows"]),
        ({"message": "another"}, ["no finding explains", "no case shows"]),
        ({"cases": ["*/exact/*"]}, ["no finding explains"]),
        ({"program": "passes.py"}, ["is mended"]),
        ({"program": "breaks.py"}, ["does not reach its assertion"]),
    ],
)
def test_any_change_from_the_known_findings_shows(planted, changes, complaints):
    lines = list(check.changes(planted[0](**changes)))
    assert all(any(words in line for line in lines) for words in complaints)
    assert all(any(words in line for words in complaints) for line in lines)


def test_a_weekly_backend_is_checked_only_when_that_is_asked_for(planted):
    known = planted[0]()
    known = dataclasses.replace(known, findings=[], weekly=known.backends)
    assert not list(check.changes(known))
    assert "no finding explains" in next(check.changes(known, weekly=True))


@pytest.mark.parametrize("part", [{}, {"tier": "full", "patterns": ("*/exact/*",)}])
def test_the_page_takes_no_quick_run_and_no_chosen_cases(planted, monkeypatch, part):
    with_finding, report = planted
    monkeypatch.setattr(page, "projects", lambda: {"planted": with_finding()})
    with pytest.raises(SystemExit, match="no certificate is of the full tier"):
        page.render([dataclasses.replace(report, selection=dataclasses.replace(report.selection, **part))])


@pytest.mark.parametrize("known", project.projects().values(), ids=project.projects())
def test_the_page_has_every_finding_as_it_stands(known):
    text = page.PAGE.read_text("utf-8")
    assert known.about.strip() in text
    for finding in known.findings:
        assert finding.text.strip() in text
        if finding.program:
            program = (known.folder / finding.program).read_text("utf-8")
            assert f"/{finding.program})" in text
            assert not re.search("(import|from) moespec", program)
