"""python -m findings check [PROJECT...]     run the quick tiers and the programs against the known findings
python -m findings page CERTIFICATE...    write docs/results.md
python -m findings explain CERTIFICATE    count a run's failures under each finding
python -m findings install                print the commands that install every project
"""

import argparse
import sys
from pathlib import Path

from .check import changes
from .page import PAGE, render
from .project import describe_unexplained, projects, read_report


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("command", choices=["check", "page", "explain", "install"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--weekly", action="store_true", help="check the weekly backends too")
    arguments, known = parser.parse_args(), projects()
    problems: list[str] = []
    if arguments.command == "check":
        if unknown := set(arguments.names) - known.keys():
            parser.error(f"there is no project {min(unknown)}; there are {', '.join(known)}")
        chosen = [known[name] for name in arguments.names or known]
        problems = [line for each in chosen for line in changes(each, weekly=arguments.weekly)]
    elif arguments.command == "page":
        PAGE.write_text(render([read_report(Path(name)) for name in arguments.names]), "utf-8")
    elif arguments.command == "install":
        print("\n".join(project.install.strip() for project in known.values()))
    else:
        for report in (read_report(Path(name)) for name in arguments.names):
            project = next((each for each in known.values() if report.adapter in each.backends), None)
            if project is None:
                parser.error(f"no project has the backend {report.adapter}")
            run = project.explain(report.adapter, report)
            for finding, cases in run.explained.items():
                print(f"{run.backend}: {len(cases):,} cases of '{finding.title}'")
            problems += describe_unexplained(run)
    sys.exit("\n".join(problems) or 0)


main()
