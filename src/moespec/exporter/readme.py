"""The README of an exported folder."""

import sysconfig
from importlib.resources import files

import jinja2

from moespec.runtime.folder import Manifest


def readme(manifest: Manifest, library: str | None, has_tokenizer: bool, is_exact: bool) -> str:
    """`library` is the name of the one in the folder, if the folder is made for onnxruntime-genai."""
    source = files(__package__).joinpath("README.md.j2").read_text("utf-8")
    template = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True).from_string(source)
    return template.render(
        manifest=manifest,
        library=library,
        has_tokenizer=has_tokenizer,
        is_exact=is_exact,
        platform=sysconfig.get_platform(),
    )
