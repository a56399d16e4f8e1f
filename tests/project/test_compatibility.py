"""The comparison behind test_api.py allows additions, and finds whatever would break a caller."""

import pytest

from tests.project.compatibility import breaks


def compare(recorded, found):
    return list(breaks(recorded.split("; "), found.split("; ")))


@pytest.mark.parametrize(
    ("recorded", "found"),
    [
        ("m.f(a)", "m.f(a); m.g(b); m.C; m.C.size"),
        ("m.f(a, b=1)", "m.f(a, b=1, c=None, *, d=<factory>)"),
        ("m.f(a, *, b=1)", "m.f(a, *, c=2, b=1, **options)"),
        ("m.f(a, *, b=1)", "m.f(a, b=1)"),
        ("m.f(a, /)", "m.f(a=0)"),
        ("m.f(*parts, **options)", "m.f(*items, new=1, **rest)"),
        ("m.Error < Base", "m.Error < Base < ValueError"),
        ("m.C() < B; m.C.run(self)", "m.B(); m.B.run(self, fast=False); m.C() < B"),
    ],
)
def test_additions_are_allowed(recorded, found):
    assert compare(recorded, found) == []


@pytest.mark.parametrize(
    ("recorded", "found", "reason"),
    [
        ("m.f(a); m.g()", "m.f(a)", "m.g is gone"),
        ("m.C(); m.C.size", "m.C(); m.D(); m.D.size", "m.C.size is gone"),
        ("m.f(a, b=1)", "m.f(a)", "m.f: b is gone"),
        ("m.f(a)", "m.f(renamed=None)", "m.f: a is gone"),
        ("m.f(*, a=1)", "m.f(**options)", "m.f: a is gone"),
        ("m.f(**options)", "m.f(*parts)", "m.f: **options is gone"),
        ("m.f(*parts)", "m.f(first=None, *parts)", "m.f: *parts starts at another position"),
        ("m.f(a, b=1)", "m.f(a, new=0, b=1)", "m.f: b has moved"),
        ("m.f(a, b=1)", "m.f(a, *, b=1)", "m.f: b has become keyword-only"),
        ("m.f(a)", "m.f(a, /)", "m.f: a has become positional-only"),
        ("m.f(a=1)", "m.f(a=2)", "m.f: a no longer defaults to 1"),
        ("m.f(a=None)", "m.f(a)", "m.f: a no longer defaults to None"),
        ("m.f(a)", "m.f(a, b)", "m.f: b is new and required"),
        ("m.f(a)", "m.f(a, *, b)", "m.f: b is new and required"),
        ("m.Error < Base < ValueError", "m.Error < Base", "m.Error is no longer a ValueError"),
        ("m.size", "m.size(self)", "m.size has changed between being called and being read"),
        ("m.size(self)", "m.size", "m.size has changed between being called and being read"),
        ("m.C() < B; m.C.run(a)", "m.B(); m.B.run(); m.C() < B", "m.C.run: a is gone"),
    ],
)
def test_a_break_is_found_and_named(recorded, found, reason):
    assert compare(recorded, found) == [reason]
