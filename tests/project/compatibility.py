"""Which differences between two descriptions of the public interface would break a caller.

A description has a line for each name, as in public_api.txt: the name, its parameters if it can
be called, and the base classes that follow each ` < `.
"""

import ast
import re
from inspect import Parameter
from typing import NamedTuple

LINE = re.compile(r"([\w.]+)(\(.*\))?((?: < \w+)*)")
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Entry(NamedTuple):
    parameters: list[Parameter] | None
    bases: list[str]


def parse_parameters(text):
    """The parameters in `text`. Each default is kept as its source text."""
    text = re.sub(r"<[^<>]*>", lambda shown: repr(shown[0]), text)  # such as <factory>
    given = ast.parse(f"def function{text}: ...").body[0].args

    def parameter(argument, kind, default=None):
        shown = ast.unparse(default) if default else Parameter.empty
        return Parameter(argument.arg, kind, default=shown)

    kinds = [POSITIONAL[0]] * len(given.posonlyargs) + [POSITIONAL[1]] * len(given.args)
    defaults = [None] * (len(kinds) - len(given.defaults)) + given.defaults
    keyword_only = [Parameter.KEYWORD_ONLY] * len(given.kwonlyargs)
    variadic = zip((given.vararg, given.kwarg), VARIADIC, strict=True)
    return [
        *map(parameter, given.posonlyargs + given.args, kinds, defaults),
        *map(parameter, given.kwonlyargs, keyword_only, given.kw_defaults),
        *(parameter(argument, kind) for argument, kind in variadic if argument),
    ]


def parse(lines):
    return {
        name: Entry(parse_parameters(parameters) if parameters else None, bases.split(" < ")[1:])
        for name, parameters, bases in (LINE.fullmatch(line).groups() for line in lines)
    }


def broken_calls(old, new):
    """Why a call that suited the parameters `old` fails with `new`, or means something else."""
    named = {now.name: now for now in new if now.kind not in VARIADIC}
    positions = [now.name for now in new if now.kind in POSITIONAL]
    for position, before in enumerate(old):
        now = named.pop(before.name, None)
        if before.kind in VARIADIC:
            if before.kind not in [other.kind for other in new]:
                yield f"{before} is gone"
            elif before.kind is Parameter.VAR_POSITIONAL and len(positions) != sum(
                other.kind in POSITIONAL for other in old
            ):
                yield f"{before} starts at another position"
        elif now is None:
            yield f"{before.name} is gone"
        elif now.kind not in (before.kind, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{before.name} has become {now.kind.description}"
        elif before.kind in POSITIONAL and positions.index(now.name) != position:
            yield f"{before.name} has moved"
        elif before.default not in (Parameter.empty, now.default):
            yield f"{before.name} no longer defaults to {before.default}"
    yield from (
        f"{now.name} is new and required" for now in named.values() if now.default is now.empty
    )


def find(entries, name):
    """The entry of `name`. A class's member may be that of one of its bases."""
    owner, _, member = name.rpartition(".")
    bases = entries[owner].bases if owner in entries else []
    inherited = (key for base in bases for key in entries if key.endswith(f".{base}.{member}"))
    return entries.get(name) or entries.get(next(inherited, None))


def breaks(recorded, found):
    """A sentence for each way in which the lines `found` break a user of those `recorded`."""
    entries = parse(found)
    for name, old in parse(recorded).items():
        new = find(entries, name)
        if new is None:
            yield f"{name} is gone"
            continue
        yield from (f"{name} is no longer a {base}" for base in old.bases if base not in new.bases)
        if (old.parameters is None) != (new.parameters is None):
            yield f"{name} has changed between being called and being read"
        elif old.parameters is not None:
            yield from (f"{name}: {why}" for why in broken_calls(old.parameters, new.parameters))
