"""Checks that the ctypes binding declares the same structs and functions as the C headers.

The binding's structs, prototypes and constants become static assertions in a C file, which the C
compiler checks against the real headers.
"""

import ctypes
import importlib
import os
import pkgutil
import re
import subprocess

import moiety
import pytest
from moiety import _native
from support import ROOT

HEADERS = ("native/native.h", "layers/balance.h", "layers/dispatcher.h", "model/block_spec.h")
INCLUDE_FOLDERS = ("include", "src", "python")

# For each scalar's format character in ctypes, the C type that it passes.
SCALARS = {
    "?": "_Bool",
    "c": "char",
    "i": "int",
    "I": "unsigned",
    "l": "long",
    "L": "unsigned long",
    "d": "double",
}


def structures(base=ctypes.Structure):
    for kind in base.__subclasses__():
        if kind.__module__.startswith("moiety"):
            yield kind
        yield from structures(kind)


def require(condition, subject):
    return f'_Static_assert({condition}, "Python and C differ in {subject}");'


def require_type(c_expression, c_type, subject):
    return require(f"__builtin_types_compatible_p(__typeof__({c_expression}), {c_type})", subject)


def struct_checks(kind):
    assert "c_name" in vars(kind), f"declare {kind} with moiety._native._struct"
    name, initializers = kind.c_name, []
    yield require(f"sizeof({name}) == {ctypes.sizeof(kind)}", f"the size of {name}")
    for field, field_type in kind._fields_:
        member, layout = f"(({name} *)0)->{field}", getattr(kind, field)
        yield require(f"offsetof({name}, {field}) == {layout.offset}", f"{name}.{field}")
        yield require(f"sizeof({member}) == {layout.size}", f"{name}.{field}")
        yield require_type(member, kind.c_fields[field], f"{name}.{field}")
        initializers.append("{1}" if issubclass(field_type, ctypes.Array) else f"v.{field}")
    # A new field that fits into padding moves nothing, but it lacks an initializer here.
    yield f"{name} copy_{name}({name} v) {{ return ({name}){{{', '.join(initializers)}}}; }}"


def checks():
    for module in pkgutil.walk_packages(moiety.__path__, "moiety."):
        if module.name != "moiety.libmoiety_python":
            importlib.import_module(module.name)
    yield from (f'#include "{header}"' for header in HEADERS)
    yield '#pragma GCC diagnostic error "-Wmissing-field-initializers"'
    yield '#pragma GCC diagnostic error "-Wswitch"'
    for kind in structures():
        yield from struct_checks(kind)
    for name, prototype in (_native.C_FUNCTIONS | _native.C_CALLBACKS).items():
        yield require_type(name, prototype, name)
    for name, ctype in _native.C_TYPES.items():
        if scalar := SCALARS.get(getattr(ctype, "_type_", None)):
            yield require_type(name, scalar, name)
    for name, value in _native.C_CONSTANTS.items():
        yield require(f"{name} == {value}", name)
    # A status with no exception lacks a case here.
    cases = " ".join(f"case {status}:" for status in (_native.OK, *_native._EXCEPTIONS))
    yield f"void each_status(moiety_status s) {{ switch (s) {{ {cases} break; }} }}"


def compiler_errors(root):
    done = subprocess.run(
        [
            *(os.environ.get("CC", "cc"), "-std=c11", "-D_GNU_SOURCE", "-fsyntax-only"),
            *(f"-I{root / folder}" for folder in INCLUDE_FOLDERS),
            *("-x", "c", "-"),
        ],
        input="\n".join(checks()),
        capture_output=True,
        text=True,
    )
    return done.stderr if done.returncode else ""


def test_the_binding_matches_the_headers():
    assert compiler_errors(ROOT) == ""


def test_every_function_that_the_package_calls_is_declared():
    """ctypes would pass the arguments of an undeclared function as ints."""
    sources = [path.read_text() for path in (ROOT / "python/moiety").rglob("*.py")]
    called = set(re.findall(r"library\.(moiety_\w+)", "".join(sources)))
    assert called == _native.C_FUNCTIONS.keys()


def test_a_structure_that_names_no_c_struct_is_found():
    class Local(ctypes.Structure):
        pass

    undeclared = type("Undeclared", (Local,), {"__module__": "moiety._new"})
    try:
        with pytest.raises(AssertionError, match="Undeclared"):
            list(checks())
    finally:
        undeclared.__module__ = __name__  # a class lives until it is collected


# The text to replace in the headers, its replacement, and what the compiler must then name.
HEADER_CHANGES = {
    "field added": ("uint64_t seed;", "uint64_t seed, stream;", "the size of py_layer"),
    "field added in padding": ("bool incoming;", "bool incoming, urgent;", "missing-field-init"),
    "fields swapped": ("noise, jitter;", "jitter, noise;", "py_layer.noise"),
    "field retyped": (
        "double residual_scale,",
        "int64_t residual_scale,",
        "py_layer.residual_scale",
    ),
    "pointer retyped": ("int32_t *counts;", "int64_t *counts;", "py_layer.counts"),
    "array resized": ("message[2048]", "message[4096]", "moiety_error.message"),
    "activation inserted": ("ACTIVATION_RELU,", "NEW, ACTIVATION_RELU,", "ACTIVATION_RELU"),
    "activation appended": ("    ACTIVATION_COUNT", "NEW, ACTIVATION_COUNT", "ACTIVATION_COUNT"),
    "dtype inserted": ("ROW(DTYPE_F16,", "ROW(NEW, 0, 0, 1, 1, 0) ROW(DTYPE_F16,", "DTYPE_F16"),
    "balance kind inserted": ("BALANCE_POOLED,", "NEW, BALANCE_POOLED,", "BALANCE_POOLED"),
    "status added": ("} moiety_status;", "MOIETY_NEW } moiety_status;", "MOIETY_NEW"),
    "parameter retyped": ("int threads,", "int64_t threads,", "moiety_py_cpu_open"),
    "result retyped": ("double moiety_trainer_value", "float moiety_trainer_value", "_value"),
    "callback retyped": ("allocator(size_t", "allocator(int", "scratch_allocator"),
}


@pytest.mark.parametrize("change", HEADER_CHANGES)
def test_a_changed_header_is_noticed(change, tmp_path):
    old, new, complaint = HEADER_CHANGES[change]
    for folder in INCLUDE_FOLDERS:
        for header in (ROOT / folder).rglob("*.h"):
            changed = tmp_path / header.relative_to(ROOT)
            changed.parent.mkdir(parents=True, exist_ok=True)
            changed.write_text(header.read_text().replace(old, new))
    assert complaint in compiler_errors(tmp_path)
