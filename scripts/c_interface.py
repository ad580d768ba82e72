"""What a C header promises, one fact to a line."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pycparser import CParser, c_ast, c_generator

# The parser needs to know only that these are types, and cannot read the system's headers.
_STANDARD = ["bool", "size_t", "ptrdiff_t", "intptr_t", "uintptr_t"]
_STANDARD += [f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)]

# Only libtfwire allocates these, and it lends them to callbacks one at a time.
_LENT = {"tfwire_outcome", "tfwire_received", "tfwire_transfer"}


def facts(header: str) -> set[str]:
    source = re.sub(r"(?m)^#include .*", "", header)
    code = subprocess.check_output(["cc", "-std=c11", "-E", "-P", "-x", "c", "-"], input=source, text=True)
    prelude = "".join(f"typedef int {name};" for name in _STANDARD)
    declarations = CParser().parse(prelude + code).ext[len(_STANDARD) :]
    macros = {f"{name} is {value}" for name, value in re.findall(r"(?m)^#define (\w+) (.+)", source)}
    sizes = _sizes(header, _fixed_structs(declarations))
    return macros | sizes | {fact for declaration in declarations for fact in _declaration(declaration)}


def _fixed_structs(declarations: list[Any]) -> dict[str, int]:
    """The structs that cannot grow, as `struct NAME`, with the number of their fields.

    One can grow only if it is lent or starts with its size, and is always passed by a pointer.
    """
    nodes = [node for declaration in declarations for node in _walk(declaration)]
    holders = [it.type for it in nodes if isinstance(it, c_ast.Decl | c_ast.FuncDecl | c_ast.ArrayDecl)]
    by_value = {_name(it.type) for it in holders if isinstance(it, c_ast.TypeDecl)}
    fixed = {}
    for node in nodes:
        if isinstance(node, c_ast.Struct | c_ast.Union) and node.name and node.decls:
            first = node.decls[0]
            has_size = first.name == "struct_size" or _name(first.type.type) == "TfwireHeader"
            if node.name in by_value or not (has_size or node.name in _LENT):
                fixed[f"{type(node).__name__.lower()} {node.name}"] = len(node.decls)
    return fixed


def _sizes(header: str, structs: dict[str, int]) -> set[str]:
    """With the number of fields, since a new one may fit in the padding, which old callers leave unset."""
    prints = [
        f'printf("{struct.split()[1]} has %zu bytes, in {count} fields\\n", sizeof({struct}));'
        for struct, count in structs.items()
    ]
    source = f"#include <stdio.h>\n{header}\nint main(void) {{ {' '.join(prints)} }}"
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "sizes")
        subprocess.run(["cc", "-std=c11", "-x", "c", "-", "-o", program], input=source, text=True, check=True)
        return set(subprocess.check_output([program], text=True).splitlines())


def _walk(node: Any) -> Iterator[Any]:
    yield node
    for _, child in node.children():
        yield from _walk(child)


def _name(specifier: Any) -> str | None:
    """That of a struct or a typedef."""
    if isinstance(specifier, c_ast.IdentifierType):
        return " ".join(specifier.names)
    return getattr(specifier, "name", None)


def _declaration(node: Any) -> Iterator[str]:
    inner = node.type.type if isinstance(node.type, c_ast.TypeDecl) else node.type
    if isinstance(inner, c_ast.Struct | c_ast.Union) and inner.decls:
        # By position, so that a struct that can grow does so only at its end.
        for index, field in enumerate(inner.decls):
            yield f"{inner.name}.{field.name} is field {index}, {_type(field.type)}"
        inner.decls = None
    elif isinstance(inner, c_ast.Enum) and inner.values:
        for index, item in enumerate(inner.values.enumerators):
            yield f"{item.name} is {_text(item.value) if item.value else f'enumerator {index}'}"
        inner.values = None
    if node.name:
        yield f"{node.name} is {_type(node.type)}"


def _type(node: Any) -> str:
    _drop_names(node)
    return _text(c_ast.Typename(None, [], None, node))


def _drop_names(node: Any) -> None:
    """A parameter's name means nothing to its callers."""
    if isinstance(node, c_ast.TypeDecl):
        node.declname = None
    for _, child in node.children():
        _drop_names(child)


def _text(node: Any) -> str:
    return " ".join(c_generator.CGenerator().visit(node).split())
