"""Imports pyarrow without NumPy and pandas, and converts Arrow's values to JSON's."""

import glob
import importlib
import importlib.util
import json
import math
import os
import sys
from collections.abc import Callable
from typing import Any

from frames import InputError

Convert = Callable[[Any], Any]


def import_pyarrow() -> Any:
    """pyarrow imports NumPy and pandas if it can, which takes longer than reading most files."""
    unwanted = ["pandas"]
    spec = importlib.util.find_spec("pyarrow")
    if spec and spec.origin:
        folder = glob.escape(os.path.dirname(spec.origin))
        if glob.glob(folder + "-[2-9][0-9].*-info") or glob.glob(folder + "-1[89].*-info"):
            unwanted.append("numpy")  # optional since pyarrow 18
    for name in unwanted:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    module = importlib.import_module("pyarrow")
    if int(module.__version__.partition(".")[0]) < 15:
        # Up to 14.0.0, a file can make pyarrow unpickle an object, and so run code.
        raise InputError(
            f"pyarrow {module.__version__} is too old; run: pip install --upgrade pyarrow"
        )
    return module


pa = import_pyarrow()


def from_json(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: None)
    except ValueError:
        return text


def from_timestamp(value: Any) -> str:
    """Arrow's JSON reader makes a timestamp of a string such as 2024-05-17, so that comes back."""
    return str(value.isoformat()).removesuffix("T00:00:00")


def nullable(convert: Convert | None) -> Convert:
    if convert is None:
        return lambda value: value
    return lambda value: None if value is None else convert(value)


def struct_converter(kind: Any) -> Convert:
    """A struct has the keys of all rows, with null for those that this row did not have."""
    converters = [(field.name, each) for field in kind if (each := converter(field))]

    def convert(value: dict[str, Any]) -> dict[str, Any]:
        if None in value.values():
            value = {key: item for key, item in value.items() if item is not None}
        for name, each in converters:
            if name in value:
                value[name] = each(value[name])
        return value

    return convert


def converter(field: Any) -> Convert | None:
    """The function for this field's values that are not null, or None if they need none."""
    kind, types = field.type, pa.types
    if (field.metadata or {}).get(b"ARROW:extension:name") == b"arrow.json":
        return from_json  # older versions of pyarrow do not know the type
    if isinstance(kind, pa.BaseExtensionType):
        named: dict[str, Convert] = {
            "arrow.json": from_json,
            "arrow.uuid": str,
            "arrow.bool8": bool,
        }
        return named.get(kind.extension_name) or converter(pa.field("", kind.storage_type))
    if types.is_struct(kind):
        return struct_converter(kind)
    if types.is_map(kind):
        key, item = nullable(converter(kind.key_field)), nullable(converter(kind.item_field))
        return lambda pairs: {str(key(k)): item(v) for k, v in pairs}
    if types.is_dictionary(kind):
        return converter(pa.field("", kind.value_type))
    if hasattr(kind, "value_field"):  # any of the types of lists
        inner = converter(kind.value_field)
        return inner and (lambda items: [None if each is None else inner(each) for each in items])
    if types.is_floating(kind):
        return lambda value: float(value) if math.isfinite(value) else None
    if types.is_decimal(kind):
        return lambda value: int(value) if value == int(value) else float(value)
    if types.is_timestamp(kind):
        return from_timestamp
    if types.is_temporal(kind):
        return str
    return bytes.decode if "binary" in str(kind) else None


def column_reader(field: Any) -> Callable[[Any, int], list[Any]]:
    """Returns a function of a column's array and the number of rows before it."""
    convert = converter(field)

    def values_of(array: Any) -> list[Any]:
        if pa.types.is_timestamp(field.type) and field.type.unit == "ns":
            array = array.cast(pa.timestamp("us", field.type.tz), safe=False)
        values: list[Any] = array.to_pylist()
        return [None if each is None else convert(each) for each in values] if convert else values

    def read(array: Any, before: int) -> list[Any]:
        try:
            return values_of(array)
        except UnicodeDecodeError:
            if len(array) > 1:  # find the row
                return [read(array.slice(at, 1), before + at)[0] for at in range(len(array))]
            raise InputError(
                f'row {before + 1}: "{field.name}" holds bytes that are not UTF-8 text; decode '
                "them, or remove the row"
            ) from None

    return read
