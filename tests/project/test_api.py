"""Every program written against the released interface, public_api.txt, keeps working.

New names and new optional arguments are allowed. To record them at a release, run
`python -m tests.project.test_api`.
"""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import hybridstate.spec
from tests.harness.repository import ROOT
from tests.project.compatibility import breaks

SNAPSHOT = Path(__file__).with_name("public_api.txt")
MODULES = [
    "hybridstate",
    "hybridstate.distributed",
    "hybridstate.integrations.layouts",
    "hybridstate.integrations.sglang",
    "hybridstate.integrations.transformers",
    "hybridstate.integrations.vllm",
    "hybridstate.kernels",
    "hybridstate.parallel",
    "hybridstate.spec",
    "hybridstate.testing",
]
#: Only the library makes these, so their constructors may change.
HANDED_OUT = {"Frame", "Offloaded", "Request", "Rows", "SlotStep", "Step"}
#: Members that the package shares between its own modules.
INTERNAL = {
    "Buffers": {"index_of", "launched", "mixer", "notes", "prepared", "replacing"},
    "CachedModel": {"check_prompt", "source", "watch"},
    "NeuralDrafter": {"can_draft_ahead", "draft_ahead"},
    "Request": {"keep_at"},
    "Mixer": {
        "channel_decay",
        "decay_dim",
        "delta_rule",
        "gates",
        "options",
        "sections",
        "with_heads",
    },
    "Rows": {"checkpoints", "kinds", "num_prompts", "only", "table", "trees", "widest"},
}


def parameters(function):
    """Names, kinds and defaults. How annotations print depends on the release of torch."""
    kept = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if not parameter.name.startswith("_")
    ]
    return str(inspect.Signature(kept))


def declared(kind):
    """The names in a class's body, and those that it sets on its instances."""
    names = {*vars(kind), *inspect.get_annotations(kind)}
    for node in ast.walk(ast.parse(inspect.getsource(kind))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names |= {node.attr} if ast.unparse(node.value) == "self" else set()
    names.discard("trace_handle")
    special = {"__call__", "__contains__", "__getitem__"}
    return {name for name in names if not name.startswith("_") or name in special}


def describe_class(name, kind, exported):
    bases = [base for base in kind.__mro__[1:] if base in exported or base is ValueError]
    inherited = {ancestor for base in bases for ancestor in base.__mro__}
    opaque = kind.__name__ in HANDED_OUT or issubclass(kind, Exception)
    line = name if opaque or getattr(kind, "_is_protocol", False) else name + parameters(kind)
    yield " < ".join([line, *(base.__name__ for base in bases)])

    ours = [k for k in kind.__mro__ if k.__module__.startswith("hybridstate")]
    members = set().union(*(declared(k) for k in ours if k not in inherited))
    for member in sorted(members.difference(*(INTERNAL.get(k.__name__, ()) for k in ours))):
        value = getattr(kind, member, None)
        is_method = inspect.isfunction(value) or inspect.ismethod(value)
        yield f"{name}.{member}{parameters(value) if is_method else ''}"


def describe():
    modules = map(importlib.import_module, MODULES)
    exports = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    for name, value in exports.items():
        if inspect.isclass(value):
            yield from describe_class(name, value, list(exports.values()))
        else:
            yield name + (parameters(value) if callable(value) else "")


def test_the_released_interface_still_works():
    pytest.importorskip("transformers")
    assert not list(breaks(SNAPSHOT.read_text().splitlines(), describe()))


def test_a_released_protocol_asks_nothing_new_of_those_who_implement_it():
    recorded = re.findall(r"^[\w.]+", SNAPSHOT.read_text(), re.MULTILINE)
    for protocol in ("Model", "MTPLayers"):
        members = declared(getattr(hybridstate.spec, protocol))
        assert {f"hybridstate.spec.{protocol}.{member}" for member in members} <= set(recorded)


def test_the_reference_names_every_export():
    pytest.importorskip("transformers")
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    exports = {name for module in map(importlib.import_module, MODULES) for name in module.__all__}
    assert not exports - words


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in describe()))
