"""What a kernel may branch on, as conditions. Cases cross them in pairs, and the floor asks for each."""

import ast
from collections.abc import Sequence

from moespec.spec.schema import Operator
from .conditions import clauses, comparisons, implied, optional_sizes, variables


def facts(op: Operator, limits: Sequence[str]) -> dict[str, dict[str, str]]:
    """For each subject, the dtype first, its conditions with a word for each.

    They are each listed value, the default and the rest, and each value that a limit names.
    """
    found: dict[str, dict[str, str]] = {}
    optional = tuple(f"({name})" for name, tensor in op.inputs.items() if tensor.optional)
    for name, listed in variables(op).items():
        attribute = op.attributes.get(name)
        if name in implied(op):
            continue
        if owners := optional_sizes(op).get(name):
            there = f"present({owners[0]})"
            found[name] = {f"{there} and {name} == 1": "1", f"{there} and {name} > 1": "more than 1"}
        elif name.startswith("present("):
            found[name.removeprefix("present(")[:-1]] = {name: "present", f"not {name}": "absent"}
        elif listed and name not in op.groups.values() and not name.endswith(optional):
            found[name] = {f"{name} == {value!r}": str(value) for value in listed}
        elif attribute and not attribute.required:
            default = f"{attribute.default:g}"
            found[name] = {f"{name} == {default}": default, f"{name} != {default}": f"not {default}"}
    for clause in (clause for limit in limits for clause in clauses(op, limit)):
        for term, equality, constant in comparisons(clause.tree):
            name, attribute = ast.unparse(term), op.attributes.get(ast.unparse(term))
            if name in optional_sizes(op):
                continue
            unlisted = name in (*op.sizes, *op.groups.values()) or variables(op).get(name) == ()
            # A size or a capacity of 0 has no result to show.
            if equality and unlisted and constant.value not in (0, attribute and attribute.default):
                found.setdefault(name, {})[f"{name} == {constant.value!r}"] = format(constant.value, "g")
    return found
