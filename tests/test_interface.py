"""The C headers and the Python package keep what they have promised, and explain it."""

import ctypes
import inspect
import pydoc
import re
import sys
import uuid

import pytest

import tfwire
from manual import ROOT, run
from tfwire import _bindings
from tfwire._library import LIBRARY

sys.path.append(str(ROOT / "scripts"))

import c_interface
import interface
import python_interface

HEADER = """
#include <stdint.h>
#define LIMIT 8
enum Kind { Host = 0, Device = 1 };
typedef struct Span { const void *data; size_t len; } Span;
typedef struct Padded { void *data; uint32_t kind; } Padded;
typedef struct Options { uint32_t struct_size; uint32_t level; } Options;
typedef struct Copied { uint32_t struct_size; uint32_t depth; } Copied;
typedef struct TfwireHeader { uint32_t version; uint32_t size; } TfwireHeader;
typedef struct Table { struct TfwireHeader header; void (*open)(void); } Table;
typedef struct tfwire_outcome { uint32_t status; } tfwire_outcome;
void submit(const Padded *list, size_t count, const Options *options, Copied copied);
typedef void (*Done)(void *context);
uint32_t fetch(struct Span key, Done done);
"""
MODULE = """
class Reader:
    def __init__(self, url): ...
    def __iter__(self): ...
    def close(self): ...

def pull(key, timeout=5, *, copy=False): ...
"""


def in_python(script):
    """In a process of its own, since it imports TensorFlow."""
    return run(f"{sys.executable} -c '{script}'", PYTHONPATH=f"{ROOT}/scripts:{ROOT}/tests")


def test_nothing_is_lost_and_help_explains_every_public_name():
    printed = in_python("import interface, test_interface as t; interface.main(); print(t.unexplained())")
    assert printed.splitlines()[-2:] == ["Nothing is lost from tfwire.h, tfwire_plugin.h, python.", "[]"]


def unexplained():
    def is_explained(name, value):
        # A class or an instance would otherwise pass on its base's text. An overriding method may.
        text = value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)
        return name.endswith("__") or bool(text)

    return [name for name, value in python_interface.names("tfwire") if not is_explained(name, value)]


def test_help_on_the_package_shows_what_it_imports_late():
    page = pydoc.plain(pydoc.render_doc(tfwire))
    assert [name for name in tfwire.__all__ if not re.search(rf"(?m)^    (class )?{name}\(", page)] == []


def test_the_library_exports_each_function_of_its_header():
    functions = re.findall(r"(?m)^\w[^(\n]*\b(tfwire_\w+)\(", (ROOT / "ffi/include/tfwire.h").read_text())
    library = ctypes.CDLL(str(LIBRARY))
    assert len(functions) > 50 and [name for name in functions if not hasattr(library, name)] == []
    assert set(_bindings.FUNCTIONS) == set(functions)


def test_the_generated_structs_have_the_compilers_sizes():
    facts = "\n".join(c_interface.facts((ROOT / "ffi/include/tfwire.h").read_text()))
    sizes = {name: int(size) for name, size in re.findall(r"(\w+) has (\d+) bytes", facts)}
    assert len(sizes) > 10 and {name: ctypes.sizeof(getattr(_bindings, name)) for name in sizes} == sizes


def test_no_struct_that_callers_allocate_can_grow():
    growing = set()
    for header in (ROOT / "ffi/include").glob("*.h"):
        facts = c_interface.facts(header.read_text())
        sizes = {fact for fact in facts if " bytes, in " in fact}
        assert sizes <= set((interface.RECORDS / f"{header.name}.txt").read_text().splitlines())
        structs = {fact.partition(".")[0] for fact in facts if " is field 0, " in fact}
        growing |= structs - {fact.split()[0] for fact in sizes}
    assert growing == {"TfwireHostTable", "TfwirePluginTable", *c_interface._LENT}


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("uint32_t fetch(struct Span key, Done done);", "", ["fetch"]),
        ("Done done)", "Done done, int flags)", ["fetch"]),
        ("uint32_t fetch", "uint64_t fetch", ["fetch"]),
        ("void *context", "const void *context", ["Done"]),
        ("LIMIT 8", "LIMIT 4", ["LIMIT"]),
        ("Device = 1", "Device = 2", ["Device"]),
        ("size_t len;", "int flags; size_t len;", ["Span", "Span.len"]),
        ("size_t len;", "size_t len; int flags;", ["Span"]),
        ("uint32_t kind;", "uint32_t kind; uint32_t flags;", ["Padded"]),
        ("uint32_t depth;", "uint32_t depth; int flags;", ["Copied"]),
        ("uint32_t size;", "uint32_t size; int flags;", ["TfwireHeader"]),
        ("uint32_t level;", "uint32_t level; int flags;", []),
        ("(*open)(void);", "(*open)(void); void (*flush)(void);", []),
        ("uint32_t status;", "uint32_t status; int flags;", []),
        ("Span key", "Span name", []),
        ("Device = 1 };", "Device = 1, Remote = 2 }; void flush(void);", []),
    ],
)
def test_a_change_to_a_header(old, new, lost):
    assert old in HEADER
    found = interface.breaks(c_interface.facts(HEADER), c_interface.facts(HEADER.replace(old, new)))
    assert [problem.split()[3] for problem in found] == lost


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("def pull", "def _pull", "pull exists"),
        ("    def close(self): ...", "", "Reader.close exists"),
        ("    def __iter__(self): ...", "", "Reader.__iter__ exists"),
        ("self, url", "self, address", "Reader takes url by name"),
        ("timeout=5", "timeout=6", "pull takes timeout as 5 by default"),
        ("timeout=5, *,", "*, timeout=5,", "pull takes timeout at 1"),
        ("copy=False", "copy=False, peer", "pull requires peer"),
        ("copy=False", "copy=False, peer=None", None),
        ("(key,", "(key=0,", None),
        ("def pull", "def push(key): ...\ndef pull", None),
    ],
)
def test_a_change_to_a_module(old, new, problem, tmp_path, monkeypatch):
    def facts(source):
        name = f"sample_{uuid.uuid4().hex}"
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return {fact.replace(name, "sample") for fact in python_interface.facts(name)}

    assert old in MODULE
    found = interface.breaks(facts(MODULE), facts(MODULE.replace(old, new)))
    assert any(it.endswith(f"sample.{problem}") for it in found) if problem else found == []
