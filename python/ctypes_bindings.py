"""Translates tfwire.h into the module `tfwire._bindings`, which declares it for ctypes.

The wheel's build calls this, so the package itself needs neither the header nor a parser.
"""

import re
from typing import Any

from pycparser import CParser, c_ast

_STANDARD_TYPES = {"bool": "c_bool", "size_t": "c_size_t", "ptrdiff_t": "c_ssize_t"} | {
    f"{sign}int{bits}_t": f"c_{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_TYPES = _STANDARD_TYPES | {"void": "None", "char": "c_char", "float": "c_float", "double": "c_double"}


def translate(header: str) -> str:
    """The module has the header's constants and types under their own names, and two tables.

    FUNCTIONS gives each function's result type and argument types. RETURN_STATUS names those that return a
    `tfwire_status`. A pointer to an opaque struct is a `c_void_p`.
    """
    lines = ['"""Generated from tfwire.h when the package was built."""', "from ctypes import *"]
    lines += [f"{name} = {value}" for name, value in re.findall(r"(?m)^#define (\w+) (-?\d+)", header)]
    declarations = _parse(header)
    opaque = {it.name for it in declarations if _is_struct(it) and it.type.type.decls is None}
    functions, return_status = [], []
    for it in declarations:
        if isinstance(it.type, c_ast.FuncDecl):
            functions.append(f"    {it.name!r}: [{_signature(it.type, opaque)}],")
            if _name(it.type.type) == "tfwire_status":
                return_status.append(it.name)
        elif not _is_struct(it):
            lines.append(f"{it.name} = {_ctype(it.type, opaque)}")
        elif it.name not in opaque:
            fields = "".join(
                f"({field.name!r}, {_ctype(field.type, opaque)}), " for field in it.type.type.decls
            )
            lines.append(f"class {it.name}(Structure): _fields_ = [{fields}]")
    return "\n".join([*lines, "FUNCTIONS = {", *functions, "}", f"RETURN_STATUS = {return_status}", ""])


def _parse(header: str) -> list[Any]:
    """The header has no macros in its declarations, so it needs no preprocessor."""
    code = re.sub(r"(?s)#ifdef __cplusplus.*?#endif", "", header)
    code = re.sub(r"(?m)//.*|/\*.*\*/|^#.*", "", code)
    # The parser only has to know that these names are types.
    prelude = "".join(f"typedef int {name};" for name in _STANDARD_TYPES)
    return list(CParser().parse(prelude + code).ext[len(_STANDARD_TYPES) :])


def _is_struct(declaration: Any) -> bool:
    return isinstance(declaration.type, c_ast.TypeDecl) and isinstance(declaration.type.type, c_ast.Struct)


def _name(node: Any) -> str | None:
    """The name of a struct, a typedef or a built-in type. Pointers and functions have none."""
    if not isinstance(node, c_ast.TypeDecl):
        return None
    return str(node.type.name) if isinstance(node.type, c_ast.Struct) else " ".join(node.type.names)


def _ctype(node: Any, opaque: set[str]) -> str:
    if name := _name(node):
        return name if name.startswith("tfwire_") else _TYPES[name]
    if not isinstance(node, c_ast.PtrDecl):
        raise NotImplementedError(f"tfwire.h has a {type(node).__name__}, which this script cannot translate")
    if isinstance(node.type, c_ast.FuncDecl):
        return f"CFUNCTYPE({_signature(node.type, opaque)})"
    target = _name(node.type)
    if target == "char":
        return "c_char_p"
    if target == "void" or target in opaque:
        return "c_void_p"
    return f"POINTER({_ctype(node.type, opaque)})"


def _signature(function: Any, opaque: set[str]) -> str:
    arguments = [it.type for it in function.args.params if _name(it.type) != "void"]
    return ", ".join(_ctype(it, opaque) for it in [function.type, *arguments])
