import copy
import json
import re

import pytest
from jsonschema import Draft202012Validator

from moespec.spec.registry import OPSET_VERSION, SCHEMAS, operator, operators, versions

META = json.loads((SCHEMAS / "operator.schema.json").read_text())
DOCUMENTS = {
    (document["name"], document["since_version"]): document
    for document in (json.loads(path.read_text()) for path in (SCHEMAS / "operators").rglob("*.json"))
}
VERSIONS = [op for newest in operators() for op in versions(newest.name)]
each_operator = pytest.mark.parametrize("op", VERSIONS, ids=lambda op: f"{op.name}-{op.since_version}")


def document(op):
    return copy.deepcopy(DOCUMENTS[op.name, op.since_version])


def test_every_operator_has_its_own_place_in_lists_and_a_suite_that_covers_it():
    assert [op.number for op in operators()] == list(range(1, len(operators()) + 1))
    assert len(VERSIONS) == len(DOCUMENTS)
    assert all(op.since_version <= OPSET_VERSION for op in VERSIONS)


@each_operator
def test_conforms_to_the_meta_schema(op):
    Draft202012Validator.check_schema(META)
    Draft202012Validator(META).validate(document(op))
    Draft202012Validator.check_schema(document(op)["attributes"])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda d: d.pop("since_version"),
        lambda d: d["inputs"][0].pop("shape"),
        lambda d: d["inputs"][0].update(type="float8"),
        lambda d: d["outputs"][0].update(optional=True),
        lambda d: d["constraints"][10].pop("counterexample"),
        lambda d: d["constraints"][0].update(holds="T > 0"),
        lambda d: d["attributes"]["properties"]["alpha"].update(multipleOf=2),
    ],
)
def test_the_meta_schema_refuses(spoil):
    spoiled = document(operator("Experts"))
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
    assert subjects("ranks").count("") == op.is_distributed == bool(op.groups)
    counts = {
        name
        for each in op.constraints
        if each.check == "ranks" and not each.of
        for name in str(each.expression).split(" * ")
    }
    assert counts == set(op.groups.values())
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
    assert document(op)["attributes"]["required"] == [n for n, a in op.attributes.items() if a.required]
    for attribute in op.attributes.values():
        assert attribute.required or Draft202012Validator(attribute.schema).is_valid(attribute.default)
