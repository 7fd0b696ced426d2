import json
import re

import pytest
from jsonschema import Draft202012Validator

from moespec.spec.registry import SCHEMAS, operators

META = json.loads((SCHEMAS / "operator.schema.json").read_text())
each_operator = pytest.mark.parametrize("op", operators(), ids=lambda op: op.name)


def document(name):
    return json.loads((SCHEMAS / "operators" / f"{name}.json").read_text())


def test_there_are_twelve_operators_in_two_domains():
    assert [op.number for op in operators()] == list(range(1, 13))
    assert [op.domain for op in operators()] == ["ai.moespec"] * 9 + ["ai.moespec.dist"] * 3


@each_operator
def test_conforms_to_the_meta_schema(op):
    Draft202012Validator.check_schema(META)
    Draft202012Validator(META).validate(document(op.name))
    Draft202012Validator.check_schema(document(op.name)["attributes"])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda d: d.pop("since_version"),
        lambda d: d["inputs"][0].pop("shape"),
        lambda d: d["inputs"][0].update(type="float8"),
        lambda d: d["outputs"][0].update(optional=True),
        lambda d: d["constraints"][-1].pop("counterexample"),
        lambda d: d["constraints"][0].update(holds="T > 0"),
        lambda d: d["attributes"]["properties"]["alpha"].update(multipleOf=2),
    ],
)
def test_the_meta_schema_refuses(spoil):
    spoiled = document("Experts")
    spoil(spoiled)
    assert not Draft202012Validator(META).is_valid(spoiled)


@each_operator
def test_every_part_of_the_signature_has_one_constraint(op):
    def subjects(check):
        return sorted(each.of for each in op.constraints if each.check == check)

    assert op.constraints[0].check == "names"
    assert subjects("attribute") == sorted(op.attributes)
    assert subjects("shape") == sorted(op.inputs)
    assert subjects("dtype") == sorted({tensor.type for tensor in op.inputs.values()})
    assert len(subjects("ranks")) == op.is_distributed
    assert sorted(each.id for each in op.constraints) == sorted(
        f"{op.name}.C{number + 1}" for number in range(len(op.constraints))
    )


@each_operator
def test_constraints_are_of_the_kind_that_they_say(op):
    for each in op.constraints:
        assert (each.check == "data") == bool(re.search(r"\b(all|sum)\(", str(each.expression))), each.id


@each_operator
def test_names_are_distinct_and_defaults_valid(op):
    assert len(op.scope) == len(op.sizes) + len(op.attributes) + len(op.inputs)
    assert document(op.name)["attributes"]["required"] == [n for n, a in op.attributes.items() if a.required]
    for attribute in op.attributes.values():
        assert attribute.required or Draft202012Validator(attribute.schema).is_valid(attribute.default)
