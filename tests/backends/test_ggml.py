"""What the ggml adapter assumes of the library. `python -m findings check ggml` checks its results."""

import ctypes
import os
import re
import subprocess

import pytest

from moespec.backends.upstream.ggml import GgmlBackend
from moespec.backends.upstream.ggml.library import SIGNATURES, TYPES, VARIABLE, InitParams, library_path
from moespec.conformance import Unavailable

C_TYPES = {
    "void": None,
    "bool": ctypes.c_bool,
    "int": ctypes.c_int,
    "float": ctypes.c_float,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
    "const char *": ctypes.c_char_p,
    "struct ggml_init_params": InitParams,
}


def as_ctypes(declared):
    declared = " ".join(declared.split())
    if declared in C_TYPES:
        return C_TYPES[declared]
    if declared.startswith("enum "):
        return ctypes.c_int
    assert re.fullmatch(r".*\*|ggml_(backend\w*_t|gallocr_t|log_callback)", declared)
    return ctypes.c_void_p


def named_types(members):
    pairs = (
        re.fullmatch(r"(?s)(.*?)(\w+)\s*", each).groups()
        for each in members
        if each.strip() not in ("", "void")
    )
    return [(name, as_ctypes(declared)) for declared, name in pairs]


def test_the_declarations_are_those_of_the_installed_headers():
    try:
        folder = library_path().parents[1] / "include"
    except Unavailable as error:
        pytest.skip(str(error))
    if not (folder / "ggml.h").exists():
        pytest.skip(f"{folder} has no ggml.h")
    text = re.sub(r"//.*", "", "".join(path.read_text() for path in folder.glob("ggml*.h")))
    for name, signature in SIGNATURES.items():
        result, parameters = re.search(rf"_API ([\w *]+?) *\bggml_{name} *\(([^)]*)\)", text).groups()
        assert (as_ctypes(result), *(each for _, each in named_types(parameters.split(",")))) == signature, (
            name
        )
    members = re.search(r"struct ggml_init_params \{([^}]*)\}", text)[1]
    assert tuple(named_types(members.split(";"))) == InitParams._fields_


def test_without_a_library_it_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    with pytest.raises(Unavailable, match=f"{VARIABLE} is not set.*micromamba create"):
        GgmlBackend()
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path))
    with pytest.raises(Unavailable, match=f"{tmp_path}/lib/libggml-cpu.so.*micromamba create"):
        GgmlBackend()


@pytest.mark.parametrize(
    ("version", "missing", "words"),
    [
        ("0.12.0", "add_id", "has no ggml_add_id"),
        ("0.9.4", None, "is ggml 0.9.4"),
        ("2.0.0", None, "is ggml 2.0.0"),
        ("unknown", None, "is ggml unknown"),
        ("1.0.0", None, f"does not have {next(iter(TYPES))} as its type"),
    ],
)
def test_a_library_with_another_interface_is_refused(monkeypatch, tmp_path, version, missing, words):
    source = "".join(
        f"long ggml_{name}() {{ return 0; }}" for name in SIGNATURES.keys() - {"version", missing}
    )
    source += f'const char* ggml_version() {{ return "{version}"; }}'
    path = tmp_path / "libggml-cpu.so"
    compiler = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(compiler, input=source, text=True, check=True)
    monkeypatch.setenv(VARIABLE, str(path))
    with pytest.raises(Unavailable, match=f"{path} {words}"):
        GgmlBackend()
