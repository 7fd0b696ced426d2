"""An operator's signature and constraints as tables, for its page and for the terminal.

``python -m moespec.spec.tables FOLDER`` rewrites the generated parts of the pages in a checkout's spec/.
"""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from moespec.text import one_of
from .registry import operator, operators
from .schema import Constraint, Operator, Tensor

_GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


@dataclass(frozen=True)
class Table:
    """Cells are Markdown, with no markup but backquotes."""

    header: tuple[str, ...]
    rows: list[tuple[str, ...]]

    def markdown(self) -> str:
        lines = [self.header, ("---",) * len(self.header), *self.rows]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def signature(op: Operator) -> str:
    def names(tensors: list[Tensor]) -> str:
        return ", ".join(tensor.name + "?" * tensor.optional for tensor in tensors)

    return f"{op.name}({names(list(op.inputs.values()))}) -> ({names(list(op.outputs.values()))})"


def signature_tables(op: Operator) -> list[Table]:
    attributes = [
        (f"`{name}`", each.domain, "required" if each.required else f"`{json.dumps(each.default)}`", each.doc)
        for name, each in op.attributes.items()
    ]
    symbols: list[tuple[str, ...]] = [(f"`{name}`", one_of(dtypes)) for name, dtypes in op.types.items()]
    symbols += [
        (f"`{name}`", size.doc + (f": `{size.value}`" if size.value else ""))
        for name, size in op.sizes.items()
    ]
    tables = [
        Table(("Input", "Type", "Shape", "Meaning"), [_tensor_row(each) for each in op.inputs.values()]),
        Table(("Output", "Type", "Shape", "Meaning"), [_tensor_row(each) for each in op.outputs.values()]),
        Table(("Attribute", "Values", "Default", "Meaning"), list(attributes)),
        Table(("Symbol", "Stands for"), symbols),
    ]
    return [table for table in tables if table.rows]


def constraint_table(op: Operator) -> Table:
    return Table(("Id", "Kind", "Rule"), [_constraint_row(each) for each in op.constraints])


def regenerated(page: Path) -> str:
    """The page's text, with each generated part as the schemas now have it."""

    def part(match: re.Match[str]) -> str:
        return f"{match[1]}{_part(match[2], page.stem)}{match[3]}"

    return _GENERATED.sub(part, page.read_text("utf-8"))


def _part(name: str, page: str) -> str:
    if name == "operators":
        rows = [(f"[{op.name}](operators/{op.name}.md)", f"`{op.domain}`", op.summary) for op in operators()]
        return Table(("Operator", "Domain", "What it does"), list(rows)).markdown()
    op = operator(page)
    if name == "constraints":
        return constraint_table(op).markdown()
    heading = f"`{signature(op)}`\n\nDomain `{op.domain}`, since opset {op.since_version}.\n"
    return "\n".join([heading, *(table.markdown() for table in signature_tables(op))])


def _tensor_row(tensor: Tensor) -> tuple[str, ...]:
    *conditional, last = tensor.layouts
    shape = "".join(f"`{layout}` if `{layout.when}`, else " for layout in conditional) + f"`{last}`"
    doc = tensor.doc + (f" Present if `{tensor.when}`." if tensor.when else "")
    dtype = tensor.type + (f": `{tensor.dtype}`" if tensor.dtype else "")
    return f"`{tensor.name}{'?' * tensor.optional}`", dtype, shape, doc


def _constraint_row(constraint: Constraint) -> tuple[str, ...]:
    kind = constraint.check if constraint.check in ("data", "ranks") else "static"
    formula = f": `{constraint.expression}`" if constraint.check in ("static", "data") else ""
    return f"`{constraint.id}`", kind, constraint.text + formula


if __name__ == "__main__":
    for path in Path(sys.argv[1]).rglob("*.md"):
        path.write_text(regenerated(path), "utf-8")
