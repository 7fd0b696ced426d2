"""The public interface as lines of text, each a promise that later releases must keep.

tests/frozen/write.py freezes them at a release.
"""

import inspect
import pkgutil
import re
from enum import Enum
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path
from typing import get_args, get_type_hints

from typer.main import get_command

import moespec
from moespec.cli.main import build_app
from moespec.spec.registry import operators, versions

PAGE = Path(__file__).parents[2] / "docs" / "interface.md"
# Their imports need torch or Triton.
WITH_EXTRAS = (
    "moespec.export",
    "moespec.quantize_experts",
    "moespec.backends.torch",
    "moespec.backends.cuda",
    "torch.ops",
)
# Only our own code passes these.
PRIVATE_ARGUMENTS = {
    "moespec.conformance.cases.suite": ("within", "wanted_ids", "progress"),
    "moespec.generation.Generation": ("cached", "stop_reason"),
    "moespec.generation.TextModel.tokens": ("decoder",),
}


def documented_names():
    """From the page's table. A name that may be called ends in ()."""
    for module, names in re.findall(
        r"^\| `(moespec[\w.]*)` \|(.*?)\|", PAGE.read_text("utf-8"), re.MULTILINE
    ):
        yield from (f"{module}.{name}" for name in re.findall(r"`(.*?)`", names))


def parameters(subject, function):
    yield subject
    private = ("self", *PRIVATE_ARGUMENTS.get(subject, ()))
    declared = [each for each in inspect.signature(function).parameters.values() if each.name not in private]
    for place, each in enumerate(declared):
        if each.kind != each.KEYWORD_ONLY:
            yield f"{subject} takes {each.name} in place {place}"
        yield f"{subject} takes {each.name}"
        if each.default is each.empty:
            yield f"{subject} needs {each.name}"
        elif each.name != "version":  # of the suite, which grows
            yield f"{subject} defaults to {each.name}={each.default!r}"


def _name_promises(name):
    subject = name.removesuffix("()")
    owner_name, _, member = subject.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    if not hasattr(owner, member):
        yield from [subject] if member in inspect.get_annotations(owner) else []
        return
    value = getattr(owner, member)
    yield from parameters(subject, value) if name != subject else [subject]
    if inspect.isclass(value):
        bases = (
            moespec.MoespecError,
            ValueError,
            AssertionError,
            Warning,
            Exception,
            moespec.conformance.Backend,
        )
        yield from (f"{subject} is a {base.__name__}" for base in bases if issubclass(value, base))


def commands():
    return get_command(build_app()).commands


def _choices(hint):
    if inspect.isclass(hint) and issubclass(hint, Enum):
        return [member.value for member in hint]
    return [choice for part in get_args(hint) for choice in _choices(part)]


def command_promises():
    for name, command in commands().items():
        yield (subject := f"command:{name}")
        hints = get_type_hints(import_module(f"moespec.cli.commands.{name}").command)
        for place, each in enumerate(command.params):
            is_option = each.param_type_name == "option"
            label = each.opts[0] if is_option else f"argument {place}"
            spellings = [*each.opts, *each.secondary_opts] if is_option else [label]
            form = " alone" if getattr(each, "is_flag", False) else ""
            yield from (f"{subject} takes {spelling}{form}" for spelling in spellings)
            yield from (f"{subject} takes {label} {choice}" for choice in _choices(hints[each.name]))
            if each.multiple or each.nargs == -1:
                yield f"{subject} takes {label} many times"
            if each.required:
                yield f"{subject} needs {label}"
            elif each.default not in (None, False, ""):
                yield f"{subject} defaults to {label} {each.default}"
    for entry in distribution("moespec").entry_points.select(group="moespec.backends"):
        yield f"backend:{entry.name}"


def operator_promises():
    for op in operators():
        yield (subject := f"{op.domain}::{op.name}")
        for verb, tensors in (("takes", op.inputs), ("gives", op.outputs)):
            for place, (name, tensor) in enumerate(tensors.items()):
                # A later opset may word a shape more generally. tests/opsets holds it to the earlier calls.
                earlier = ((each.inputs | each.outputs).get(name) for each in versions(op.name))
                layouts = {str(layout) for each in earlier if each for layout in each.layouts}
                yield from (
                    f"{subject} {verb} {name} {layout} in place {place}" for layout in sorted(layouts)
                )
                yield from (f"{subject} {verb} {name} as {dtype}" for dtype in tensor.dtypes)
                if not tensor.optional:
                    yield f"{subject} needs {name}"
        for name, attribute in op.attributes.items():
            for values in attribute.schema.get("enum", [attribute.domain]):
                yield f"{subject} takes {name} as {values}"
            yield (
                f"{subject} needs {name}"
                if attribute.required
                else f"{subject} defaults to {name}={attribute.default!r}"
            )
        # A vendor's limits name the sizes, and error handlers the constraints.
        yield from (f"{subject} has the size {name}" for name in op.sizes)
        yield from (f"{subject} has {each.id}: {each.check} {each.of}".strip() for each in op.constraints)


def torch_promises():
    import_module("moespec.torch")
    ops = import_module("torch").ops.moespec
    for name in sorted(ops):
        yield (subject := f"torch.ops.moespec.{name}")
        for place, argument in enumerate(getattr(ops, name).default._schema.arguments):
            yield f"{subject} takes {argument.name} in place {place}"


def promises(with_extras):
    for name in documented_names():
        if with_extras or not name.startswith(WITH_EXTRAS):
            yield from _name_promises(name)
    yield from command_promises()
    yield from operator_promises()
    if with_extras:
        yield from torch_promises()


def broken(frozen, today):
    """What was offered and is no longer, and what an old name needs now and did not."""
    lost = {line for line in frozen - today if " needs " not in line}
    demanded = {line for line in today - frozen if " needs " in line and line.split()[0] in frozen}
    return sorted(lost | demanded)
