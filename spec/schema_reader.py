"""From an operator's JSON file to an `Operator`."""

from collections.abc import Mapping
from typing import Any

from moespec.text import one_of
from .expressions import Expression, Kind, parse
from .schema import Attribute, Constraint, Layout, Operator, Size, Tensor


def read_operator(document: Mapping[str, Any]) -> Operator:
    """Build an operator from JSON that conforms to ``schemas/operator.schema.json``."""
    attributes = {
        name: Attribute(name, schema["type"], schema.get("default"), schema, schema["description"])
        for name, schema in document["attributes"]["properties"].items()
    }
    scope: dict[str, Kind] = dict.fromkeys(document["sizes"], "number")
    scope |= {name: "string" if each.type == "string" else "number" for name, each in attributes.items()}
    scope |= {entry["name"]: "tensor" for entry in document["inputs"]}
    types = {name: tuple(dtypes) for name, dtypes in document["types"].items()}

    def expression(text: str | None, kind: Kind = "number") -> Expression | None:
        return None if text is None else parse(text, scope, kind)

    def tensor(entry: Mapping[str, Any]) -> Tensor:
        layouts = tuple(
            Layout(expression(layout.get("when")), tuple(parse(dim, scope) for dim in layout["shape"]))
            for layout in entry.get("shapes") or [{"shape": entry["shape"]}]
        )
        dtypes = types.get(entry["type"], (entry["type"],))
        optional, when = entry.get("optional", False), expression(entry.get("when"))
        dtype = expression(entry.get("dtype"), "string")
        return Tensor(entry["name"], entry["type"], dtypes, layouts, optional, when, dtype, entry["doc"])

    inputs = {entry["name"]: tensor(entry) for entry in document["inputs"]}
    constraints = tuple(
        Constraint(
            id=f"{document['name']}.{entry['id']}",
            check=entry["check"],
            text=entry.get("text") or _wording(entry, inputs, attributes),
            of=entry.get("of", ""),
            expression=expression(entry.get("holds") or entry.get("count")),
            may_differ=tuple(entry.get("may_differ", ())),
            counterexample=entry.get("counterexample") or entry.get("example", {}),
        )
        for entry in document["constraints"]
    )
    return Operator(
        **{key: document[key] for key in ("name", "domain", "since_version", "number", "summary", "example")},
        types=types,
        sizes={
            name: Size(name, expression(size.get("value")), size["doc"])
            for name, size in document["sizes"].items()
        },
        inputs=inputs,
        outputs={entry["name"]: tensor(entry) for entry in document["outputs"]},
        attributes=attributes,
        groups={group["name"]: group["size"] for group in document.get("groups", ())},
        constraints=constraints,
        scope=scope,
    )


def _wording(entry: Mapping[str, Any], inputs: Mapping[str, Tensor], attrs: Mapping[str, Attribute]) -> str:
    """The text of a structural constraint, which the signature determines."""
    match entry["check"]:
        case "attribute":
            return f"{entry['of']} is {attrs[entry['of']].domain}"
        case "dtype":
            tensors = [tensor for tensor in inputs.values() if tensor.type == entry["of"]]
            *others, last = [tensor.name for tensor in tensors]
            dtypes = one_of(tensors[0].dtypes)
            if not others:
                return f"{last} is {dtypes}"
            verb = "are" if len(tensors[0].dtypes) == 1 else "have one type:"
            return f"{', '.join(others)} and {last} {verb} {dtypes}"
        case "shape":
            *conditional, last_layout = inputs[entry["of"]].layouts
            cases = [f"{layout} if {layout.when}, else " for layout in conditional]
            return f"{entry['of']} has shape {''.join(cases)}{last_layout}"
        case "ranks":
            listed = " and ".join(", ".join(entry["may_differ"]).rsplit(", ", 1))
            free = f", apart from {listed}" if listed else ""
            return f"{entry['count']} ranks call together, with the same attributes, dtypes and shapes{free}"
        case _:
            return "every required input is given, and every input and attribute is one of the operator's"
