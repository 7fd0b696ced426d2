"""The line and branch coverage that the full tier reaches in the reference and in the C++ operators.

    python benchmarks/suite_coverage.py [--only reference|operators] [--missing]

Needs coverage.py, CMake, GCC with its gcov, and the mpi extra for the operators on several ranks.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import coverage

SOURCES = Path(__file__).resolve().parent.parent / "custom_ops_cpp"

# The cpu backend, on the library in another folder.
ADAPTER = """
import moespec
moespec.__path__.insert(0, {folder!r})
from moespec.backends.cpu import CpuBackend as Instrumented
"""


@dataclass
class Reached:
    """For each line of a file, and each branch, whether the suite took it."""

    lines: dict[int, bool] = field(default_factory=lambda: defaultdict(bool))
    branches: dict[tuple[int, int], bool] = field(default_factory=lambda: defaultdict(bool))


def reference_coverage(scratch: Path) -> dict[str, Reached]:
    measured = coverage.Coverage(data_file=None, branch=True, include="*/spec/reference/*", config_file=False)
    with measured.collect():
        from moespec import OPSET_VERSION
        from moespec.conformance.cases import suite
        from moespec.spec.reference import reference

        for case in suite("full", opset=OPSET_VERSION):
            if not case.breaks:
                reference(case.op, case.inputs(), case.attrs)
    report = scratch / "reference.json"
    measured.json_report(outfile=str(report))
    files = {}
    for name, file in json.loads(report.read_text())["files"].items():
        reached = files[Path(name).name] = Reached()
        for state, taken in (("executed", True), ("missing", False)):
            reached.lines.update(dict.fromkeys(file[f"{state}_lines"], taken))
            reached.branches.update(dict.fromkeys(map(tuple, file[f"{state}_branches"]), taken))
    return files


def operator_coverage(scratch: Path) -> dict[str, Reached]:
    """The instances of a template count as one. Branches that only an exception takes are left out."""
    build = scratch / "build"
    configure = [
        f"-DPython_EXECUTABLE={sys.executable}",
        "-DCMAKE_BUILD_TYPE=Coverage",
        "-DCMAKE_CXX_FLAGS=--coverage -fprofile-update=atomic -fprofile-filter-files=/operators/",
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={scratch / 'lib'}",
    ]
    subprocess.run(["cmake", "-S", SOURCES, "-B", build, *configure], check=True, stdout=sys.stderr)
    subprocess.run(["cmake", "--build", build, "-j", str(os.cpu_count())], check=True, stdout=sys.stderr)
    adapter = scratch / "instrumented.py"
    adapter.write_text(ADAPTER.format(folder=str(scratch)))
    certify = ["certify", "--backend", f"{adapter}:Instrumented", "--out", str(scratch / "report")]
    subprocess.run([sys.executable, "-m", "moespec", *certify], check=True, stdout=sys.stderr)

    files: dict[str, Reached] = defaultdict(Reached)
    notes = [path for path in build.rglob("*.gcno") if "operators" in path.relative_to(build).parts]
    gcov = ["gcov", "--branch-probabilities", "--json-format", "--stdout", *map(str, notes)]
    for unit in subprocess.run(gcov, check=True, capture_output=True, text=True).stdout.splitlines():
        for file in json.loads(unit)["files"]:
            path = Path(file["file"]).resolve()
            if path.is_relative_to(SOURCES / "operators"):
                reached = files[str(path.relative_to(SOURCES / "operators"))]
                for line in file["lines"]:
                    reached.lines[line["line_number"]] |= line["count"] > 0
                    for place, branch in enumerate(line["branches"]):
                        if not branch["throw"]:
                            reached.branches[line["line_number"], place] |= branch["count"] > 0
    return files


def print_table(title: str, files: dict[str, Reached], *, missing: bool) -> None:
    def share(taken: list[bool]) -> str:
        return f"{sum(taken)}/{len(taken)} ({sum(taken) / len(taken):.1%})" if taken else "-"

    print(f"\n{title:48}{'lines':>20}{'branches':>20}")
    groups = {name: [reached] for name, reached in sorted(files.items())} | {"all": list(files.values())}
    for name, group in groups.items():
        lines = [taken for reached in group for taken in reached.lines.values()]
        branches = [taken for reached in group for taken in reached.branches.values()]
        print(f"{name:48}{share(lines):>20}{share(branches):>20}")
        if missing and name in files and not all(lines + branches):
            print("    lines:", sorted(line for line, taken in files[name].lines.items() if not taken))
            print(
                "    branches on:",
                sorted({line for (line, _), taken in files[name].branches.items() if not taken}),
            )


def main() -> None:
    parts = {"reference": reference_coverage, "operators": operator_coverage}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--missing", action="store_true", help="list what was not reached")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in [arguments.only] if arguments.only else parts:
            print_table(name, parts[name](Path(scratch)), missing=arguments.missing)


if __name__ == "__main__":
    main()
