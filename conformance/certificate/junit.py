"""junit.xml, for a CI system's test page."""

from itertools import groupby
from xml.etree import ElementTree

from moespec.conformance.results import CaseResult
from moespec.text import plain_text
from .report import Report, tally

# A claimed case that did not run is no pass, so it must not look like a harmless skip.
_TAGS = {"failed": "failure", "not_run": "error", "waived": "skipped", "outside": "skipped"}
_PREFIXES = {"waived": "waived: ", "outside": "outside the claim: "}


def render_junit(report: Report) -> bytes:
    root = ElementTree.Element("testsuites", name=plain_text(f"moespec: {report.backend.name}"))
    for op, group in groupby(report.cases, key=lambda case: case.op):
        cases = list(group)
        suite = ElementTree.SubElement(root, "testsuite", _counts(cases), name=plain_text(op))
        suite.set("timestamp", report.created.removesuffix("Z"))
        suite.extend([_testcase(report, case) for case in cases])
    # The JUnit schema counts skips in each suite, and not in the root.
    root.attrib |= {key: value for key, value in _counts(report.cases).items() if key != "skipped"}
    if report.verdict == "incomplete" and root.get("errors") == "0":
        root.attrib |= {"tests": str(len(report.cases) + 1), "errors": "1"}
        suite = ElementTree.SubElement(root, "testsuite", name="run", tests="1", failures="0", errors="1")
        run = ElementTree.SubElement(suite, "testcase", classname="moespec", name="run")
        error = ElementTree.SubElement(run, "error", message=plain_text(report.statement))
        error.text = plain_text("\n".join(report.coverage.gaps))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _counts(cases: list[CaseResult]) -> dict[str, str]:
    counts = tally(cases)
    return {
        "tests": str(len(cases)),
        "failures": str(counts["failed"]),
        "errors": str(counts["not_run"]),
        "skipped": str(counts["waived"] + counts["outside"]),
        "time": f"{sum(case.seconds or 0 for case in cases):.3f}",
    }


def _testcase(report: Report, case: CaseResult) -> ElementTree.Element:
    names = {"classname": plain_text(f"moespec.{case.op}"), "name": plain_text(case.id)}
    element = ElementTree.Element("testcase", names, time=f"{case.seconds or 0:.3f}")
    if case.status in _TAGS:
        headline = _PREFIXES.get(case.status, "") + case.message.partition("\n")[0]
        problem = ElementTree.SubElement(element, _TAGS[case.status], message=plain_text(headline))
        if case.status == "failed":
            problem.set("type", case.cause or "")
            problem.text = plain_text(f"{case.message}\n\n{report.replay_command(case)}")
    if case.log:
        ElementTree.SubElement(element, "system-out").text = plain_text(case.log)
    return element
