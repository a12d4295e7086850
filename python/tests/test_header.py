"""The package's copy of the C interface agrees with the header, as the C compiler reads it."""

import ctypes
import re
import subprocess
from pathlib import Path
from typing import Any

from epmesh import _abi
from ranks import REPOSITORY

HEADER = REPOSITORY / "capi/include/epmesh.h"


def c_name(kind: type) -> str:
    return "epmesh" + re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", kind.__name__)


def type_check(field: str, kind: Any) -> str:
    """Returns a C condition that holds if the field has that type. Pointers need only be pointers."""
    if issubclass(kind, ctypes.Structure):
        return f"_Generic({field}, {c_name(kind)}: 1, default: 0)"
    integers: dict[type, str] = {ctypes.c_int64: "int64_t", ctypes.c_uint64: "uint64_t"}
    if kind in integers:
        return f"_Generic({field}, {integers[kind]}: 1, default: 0)"
    return f"sizeof({field}) == {ctypes.sizeof(kind)} && _Generic({field}, int64_t: 0, uint64_t: 0, default: 1)"


def test_structs_and_constants_are_the_headers(tmp_path: Path) -> None:
    conditions = [f"EPMESH_VERSION >= {_abi.VERSION}"]
    structs = [kind for kind in vars(_abi).values() if isinstance(kind, type) and hasattr(kind, "_fields_")]
    assert len(structs) > 30
    for kind in structs:
        name = c_name(kind)
        grows = hasattr(kind, "size")
        conditions.append(f"sizeof({name}) {'>=' if grows else '=='} {ctypes.sizeof(kind)}")
        for field, field_kind in vars(kind)["_fields_"]:
            conditions.append(f"offsetof({name}, {field}) == {getattr(kind, field).offset}")
            conditions.append(type_check(f"(({name} *)0)->{field}", field_kind))
    statuses = {name: number for number, name in enumerate(_abi.STATUSES)}
    for prefix, constants in [
        ("", statuses), ("", _abi.DTYPES), ("TRANSPORT_", _abi.TRANSPORTS), ("DEVICE_", _abi.DEVICES),
        ("WIRE_", _abi.WIRES), ("SCALES_", _abi.SCALES), ("LAYOUT_", _abi.LAYOUTS), ("COMBINE_", _abi.COMBINES),
    ]:  # fmt: skip
        conditions += [
            f"EPMESH_{prefix}{name.upper().replace('-', '_')} == {value}" for name, value in constants.items()
        ]

    source = tmp_path / "check.c"
    lines = ["#include <stddef.h>", f'#include "{HEADER}"', *(f'_Static_assert({c}, "{c}");' for c in conditions)]
    source.write_text("\n".join(lines) + "\n")
    compiled = subprocess.run(["cc", "-std=c11", "-fsyntax-only", source], capture_output=True, text=True, check=False)
    assert compiled.returncode == 0, compiled.stderr


def test_calls_have_the_headers_parameters() -> None:
    def letter(parameter: str) -> str:
        if "*" in parameter or "epmesh_stream" in parameter:
            return "p"
        return {"epmesh_handle": "u", "uint64_t": "u", "int64_t": "i"}[parameter.split()[0]]

    declared = {}
    for name, parameters in re.findall(
        r"^epmesh_status epmesh_(\w+)\((.*?)\);", HEADER.read_text(), re.MULTILINE | re.DOTALL
    ):
        declared[name] = "".join(map(letter, re.sub(r"\(\*\w+\)\(.*?\)", "*", parameters).split(",")))
    assert {name: declared.get(name) for name in _abi.CALLS} == _abi.CALLS
