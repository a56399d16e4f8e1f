"""Plays an engine that owns its slots, and holds a `SlotCacheManager` to the oracle."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch

from hybridstate.kernels import decode_state
from hybridstate.managers import Extend, SlotCacheManager, SlotStep, Verify
from hybridstate.managers.rows import RequestRow
from hybridstate.mixers import MixerWeights
from hybridstate.testing.contract import Meter, require_contract
from hybridstate.testing.driver import cut, parents_of
from hybridstate.testing.poison import poison_rings
from hybridstate.testing.reference import Reference
from hybridstate.testing.samples import random_tokens, random_weights
from hybridstate.testing.slot_pools import SlotPools

Tensor = torch.Tensor


class Moment(NamedTuple):
    """What a request should hold after `length` tokens."""

    layers: Sequence[Reference]
    length: int


class Kept(NamedTuple):
    """A whole state in slots of its own: a checkpoint, or a prefix."""

    slots: list[int]
    moment: Moment


@dataclass(eq=False)
class Running:
    slots: list[int]
    ring: int
    moment: Moment


@dataclass(eq=False)
class SlotTrial:
    """A step and what the driver knows of it. A row of None is padding."""

    step: SlotStep
    rows: Sequence[RequestRow | None]
    offsets: list[int]
    requests: dict[Hashable, Running]
    #: Per request, the length after which its checkpoint is due, and the slots for it.
    marks: dict[Hashable, tuple[int, list[int]]]
    #: Per request, what it should hold after each of its row's tokens.
    moments: dict[Hashable, list[Moment]] = field(default_factory=dict)


class SlotDriver:
    """Makes each call on `cache` and on the oracle. It binds pools of its own to the cache."""

    def __init__(self, cache: SlotCacheManager, seed: int = 0) -> None:
        self.cache, self.config, self.pools = cache, cache.config, SlotPools(cache)
        cache.buffers.notes.shows_convolved = True
        self._generator = torch.Generator().manual_seed(seed)
        self._mixer, self._padding_slot = cache.buffers.mixer, cache.buffers.first_slot - 1
        drawn = [
            random_weights(self._mixer, dtype=self.config.dtype, generator=self._generator)
            for _ in self.config.layers
        ]
        self._weights = [MixerWeights(*self._upload(list(vars(w).values()))) for w in drawn]
        self._zero = Moment([Reference.zero(self.config, w, False) for w in drawn], 0)
        self._meters = {
            "state": Meter(self.config, "state"),
            "output": Meter(self.config, "output"),
        }
        self.running: dict[Hashable, Running] = {}
        #: Checkpoints that were written and found right, oldest first.
        self.kept: list[Kept] = []
        self._free_rings = list(range(self.config.max_requests))
        self.poison()

    def tensor(self, values: Sequence[Any], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.cache.device)

    def slots(self, rows: Sequence[list[int] | None]) -> Tensor:
        """`[groups, rows]`, where None names no slot."""
        none = [self._padding_slot] * self.pools.num_groups
        return self.tensor([slots or none for slots in rows], torch.int64).T

    def poison(self) -> None:
        """Put NaN in all memory that the cache should never read."""
        self.pools.poison()
        rings = range(self.config.max_requests)
        unused = self.tensor([ring in self._free_rings for ring in rings], torch.bool)
        poison_rings(self.cache.buffers, unused, ~unused, torch.nan)

    def add(self, *names: Hashable, source: Kept | None = None) -> None:
        """Start requests on the slots and rings that were freed last. The cache is not told."""
        for name in names:
            slots, moment = self.pools.take(), source.moment if source else self._zero
            self.running[name] = Running(slots, self._free_rings.pop(), moment)
            if source:
                self.pools.copy(source.slots, slots)

    def remove(self, name: Hashable) -> None:
        """Give a request's slots and ring back as they are. The cache is not told."""
        request = self.running.pop(name)
        self.pools.give(request.slots)
        self._free_rings.append(request.ring)

    def begin(
        self,
        rows: Sequence[RequestRow | None],
        *,
        checkpoints: Mapping[Hashable, int] | None = None,
        as_links: bool = False,
        **changes: Any,
    ) -> SlotTrial:
        """`checkpoints` gives lengths by request. `changes` replace arguments of `begin_step`."""
        names = [row and row.request for row in rows]
        requests = {name: self.running[name] for name in names if name is not None}
        held = [requests.get(name) for name in names]
        width = max((row.width for row in rows if row), default=1)
        widths = [row.width if row else min(width, self.config.max_width) for row in rows]
        offsets, finals = [0, *accumulate(widths)], [isinstance(row, Extend) for row in rows]
        arguments: dict[str, Any] = {
            "slots": self.slots([request.slots if request else None for request in held]),
            "rings": self.tensor([request.ring if request else 0 for request in held]),
            "lengths": self.tensor([request.moment.length if request else 1 for request in held]),
            "width": width,
            "final": finals[0] if len(set(finals)) == 1 else self.tensor(finals, torch.bool),
        }
        if len({width, *widths}) > 1:
            arguments |= {"offsets": self.tensor(offsets), "num_tokens": offsets[-1] + 3}
        if any(row and row.parents for row in rows):
            arguments |= self._trees(rows, min(width, self.config.max_width), as_links)
        marks = {name: (at, self.pools.take()) for name, at in (checkpoints or {}).items()}
        if marks:
            positions, slots = zip(*(marks.get(name, (0, None)) for name in names), strict=True)
            arguments["checkpoint_positions"] = self.tensor(positions)
            arguments["checkpoint_slots"] = self.slots(slots)
        return SlotTrial(
            self.cache.begin_step(**arguments | changes), rows, offsets, requests, marks
        )

    def run(self, trial: SlotTrial, *, refused: Sequence[Hashable] = ()) -> SlotTrial:
        """Run and judge every layer. The rows of `refused` requests must be treated as padding."""
        served = [
            (row, slice(start, stop))
            for row, (start, stop) in zip(trial.rows, pairwise(trial.offsets), strict=True)
            if row and row.request not in refused
        ]
        padding = torch.ones(trial.step.num_tokens, dtype=torch.bool, device="cpu")
        for _, span in served:
            padding[span] = False
        after: dict[Hashable, list[list[Reference]]] = {row.request: [] for row, _ in served}
        for index, layer in enumerate(self.config.layers):
            tokens = random_tokens(
                self._mixer, len(padding), dtype=self.config.dtype, generator=self._generator
            )
            for values in filter(torch.is_tensor, tokens):
                values[padding] = torch.nan
            inputs = self._upload(tokens)
            out = self.cache.forward(trial.step, layer, self._weights[index], *inputs).cpu()
            mixed = self.cache.buffers["convolved"][: len(out)].cpu()
            assert not out[padding].any(), "padding and refused rows must output zero"
            for row, span in served:
                start = trial.requests[row.request].moment
                what = f"{row} at position {start.length} in layer {layer}"
                results = cut(tokens, span), mixed[span], out[span], self._meters["output"]
                by_token = Verify(row.request, row.width, row.parents)
                after[row.request].append(start.layers[index].follow(what, by_token, *results))

        for row, _ in served:
            length = trial.requests[row.request].moment.length
            trial.moments[row.request] = [
                Moment(references, length + len(path_to(row, node)))
                for node, references in enumerate(zip(*after[row.request], strict=True))
            ]
            if isinstance(row, Extend):
                self._keep_path(trial, row, row.width - 1)
        return trial

    def promote(
        self,
        trial: SlotTrial,
        leaves: Sequence[int],
        *,
        nodes: Mapping[Hashable, int] | None = None,
    ) -> None:
        """Keep the path to each row's leaf. `nodes` names checkpoints at the commit."""
        arguments = {"leaves": self.tensor(leaves, torch.int64)}
        if not any(row and row.parents for row in trial.rows):
            arguments = {"num_accepted": self.tensor([leaf + 1 for leaf in leaves])}
        if nodes:
            names = [row and row.request for row in trial.rows[: len(leaves)]]
            for name, node in nodes.items():
                trial.marks[name] = trial.moments[name][node].length, self.pools.take()
            slots = [trial.marks[name][1] if name in nodes else None for name in names]
            arguments["checkpoint_slots"] = self.slots(slots)
            arguments["checkpoint_nodes"] = self.tensor([nodes.get(name, -1) for name in names])
        self.cache.promote(trial.step, **arguments)
        self.keep(trial, leaves)

    def keep(self, trial: SlotTrial, leaves: Sequence[int]) -> None:
        """The oracle's half of `promote`, for when the cache was promoted in some other way."""
        for row, leaf in zip(trial.rows, leaves, strict=False):
            if isinstance(row, Verify) and row.request in trial.moments:
                self._keep_path(trial, row, leaf)

    def step(
        self, rows: Sequence[RequestRow | None], leaves: Sequence[int] = (), **options: Any
    ) -> SlotTrial:
        """`begin`, `run` and, if there are leaves, `promote`."""
        trial = self.run(self.begin(rows, **options))
        if leaves:
            self.promote(trial, leaves)
        return trial

    def save(self, name: Hashable) -> Kept:
        """Fold a request into new slots, and check them."""
        request, slots = self.running[name], self.pools.take()
        self.cache.fold(self.slots([request.slots]), into=self.slots([slots]))
        self.check_state(f"the copy of {name!r}", kept := Kept(slots, request.moment))
        return kept

    def fold(self, *names: Hashable) -> None:
        """Fold these requests in place, by a mask over all of them, and check their slots."""
        slots = self.slots([request.slots for request in self.running.values()])
        self.cache.fold(slots, mask=self.tensor([n in names for n in self.running], torch.bool))
        for name in names:
            request = self.running[name]
            self.check_state(f"request {name!r}", Kept(request.slots, request.moment))

    def check_state(self, what: str, kept: Kept) -> None:
        layers = zip(
            self.config.layers, kept.moment.layers, self.pools.read(kept.slots), strict=True
        )
        for layer, reference, (conv, ssm) in layers:
            where = f"{what} after {kept.moment.length} tokens in layer {layer}"
            reference.judge(where, conv.cpu(), decode_state(ssm.cpu()), self._meters["state"])

    def finish(self) -> None:
        """Check every request and checkpoint, and hold all that was seen to the contract."""
        if begun := [name for name, request in self.running.items() if request.moment.length]:
            self.fold(*begun)
        self.cache.check()
        for kept in self.kept:
            self.check_state("a checkpoint", kept)
        require_contract({kind: meter.result() for kind, meter in self._meters.items()})

    def _keep_path(self, trial: SlotTrial, row: RequestRow, leaf: int) -> None:
        request = trial.requests[row.request]
        moments = [trial.moments[row.request][node] for node in path_to(row, leaf)]
        request.moment = moments[-1] if moments else request.moment
        if row.request in trial.marks:
            position, slots = trial.marks.pop(row.request)
            if due := [moment for moment in moments if moment.length == position]:
                self.kept.append(Kept(slots, due[0]))
                self.check_state(f"the checkpoint of {row}", self.kept[-1])
            else:
                self.pools.give(slots)

    def _trees(
        self, rows: Sequence[RequestRow | None], width: int, as_links: bool
    ) -> dict[str, Tensor]:
        """What lies past a row's width, and in rows that are no draft, is no tree."""
        parents, children, siblings = torch.full((3, len(rows), width), -1, device="cpu")
        for number, row in enumerate(rows):
            if not isinstance(row, Verify):
                continue
            for node in reversed(range(1, row.width)):
                parents[number, node] = parent = parents_of(row)[node]
                siblings[number, node] = children[number, parent]
                children[number, parent] = node
        links = {"first_children": children, "next_siblings": siblings}
        given = links if as_links else {"parents": parents}
        return {name: values.to(self.cache.device) for name, values in given.items()}

    def _upload(self, tensors: Sequence[Tensor | None]) -> list[Any]:
        return [None if values is None else values.to(self.cache.device) for values in tensors]


def path_to(row: RequestRow, node: int) -> list[int]:
    """The nodes from the row's root to this one. There are none for -1."""
    parents, path = parents_of(row), []
    while node >= 0:
        path.append(node)
        node = parents[node]
    return path[::-1]
