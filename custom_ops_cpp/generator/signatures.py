"""A struct for each operator: one call, as its kernel sees it."""

from collections.abc import Sequence

from moespec.spec.schema import Operator

_ATTRIBUTE_TYPES = {"integer": "int64_t", "number": "float", "string": "std::string"}
_ATTRIBUTE_READS = {
    "integer": "{}.integer()",
    "number": "static_cast<float>({}.real())",
    "string": "std::string({}.text())",
}


def signatures_header(operators: Sequence[Operator]) -> str:
    return f"""// A file of operators/ defines each `compute`. It sees only calls that meet every constraint,
// with their outputs allocated and uninitialised, and may be entered by several threads at once.
#pragma once

#include <cstdint>
#include <string>

#include "core/context.h"

namespace moespec {{

class RankGroup;

{"".join(map(_struct, operators))}}}  // namespace moespec
"""


def _struct(op: Operator) -> str:
    lines = [
        f"// {op.summary}",
        f"struct {op.name} {{",
        "  struct Attrs {",
        *(f"    {_ATTRIBUTE_TYPES[each.type]} {name};" for name, each in op.attributes.items()),
        "  } attrs;",
        "  struct Sizes {  // -1 if it depends on data",
        *(f"    int64_t {name};  // {each.doc}" for name, each in op.sizes.items()),
        "  } sizes;",
        *(f"  const Tensor& {name};" for name in op.inputs),
        *(f"  const OutputTensor& {name};" for name in op.outputs),
        *(f"  RankGroup* {name};" for name in op.groups),
        "};",
        f"void compute(const {op.name}& call, Context& context);",
    ]
    return "\n".join(lines) + "\n\n"


def adapter(op: Operator) -> str:
    """The function that fills the struct from a checked call, and gives it to the kernel."""
    attributes = (
        _ATTRIBUTE_READS[each.type].format(f"call.scope.attribute({index})")
        for index, each in enumerate(op.attributes.values())
    )
    sizes = (f"call.scope.size({index}).extent()" for index in range(len(op.sizes)))
    members = [
        f"{{{', '.join(attributes)}}}",
        f"{{{', '.join(sizes)}}}",
        *(f"call.scope.input({index})" for index in range(len(op.inputs))),
        *(f"call.outputs[{index}]" for index in range(len(op.outputs))),
        *(f"call.groups[{index}]" for index in range(len(op.groups))),
    ]
    body = ",\n      ".join(members)
    return f"""void compute_{op.name}(const Arguments& call, Context& context) {{
  compute({op.name}{{{body}}}, context);
}}
"""
