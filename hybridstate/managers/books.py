"""Everything that a cache knows, and how it is made right again after an interrupted call.

Each part has one record, and indexes that follow from it. A call enters something in a record
only once it is whole, and takes it out before it takes it apart. A request whose state is being
changed is marked as lost until that is done. So the records are right at every line, and `repair`
needs only to make the indexes anew.
"""

from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

import torch

from hybridstate.kernels import Buffers
from hybridstate.managers.guard import Guard
from hybridstate.managers.requests import Requests
from hybridstate.managers.room import Room
from hybridstate.managers.steps import Steps
from hybridstate.pools.checkpoints import Checkpoints
from hybridstate.pools.pages import PagePool
from hybridstate.pools.slots import SlotPolicy, Slots
from hybridstate.pools.states import StatePool
from hybridstate.pools.transfer import Link

_by_buffers: "WeakValueDictionary[int, Books]" = WeakValueDictionary()


class Books:
    """`stages` is as in `Steps`, `paged` as in `PagePool`, and the last two as in `Slots`."""

    def __init__(
        self,
        buffers: Buffers,
        stages: dict[int, int],
        paged: bool,
        policy: SlotPolicy,
        choose_slot: Callable[[Hashable], int],
    ) -> None:
        self.buffers = buffers
        self.guard = Guard(buffers, self._repair)
        self.requests = Requests(buffers)
        self.slots = Slots(buffers.config.num_slots, policy, choose_slot)
        self.states = StatePool(buffers)
        self.pages = PagePool(buffers, paged)
        self.link = Link(buffers.device)
        self.checkpoints = Checkpoints(buffers, self.slots, self.pages)
        self.room = Room(self.requests, self.pages, self.checkpoints)
        self.steps = Steps(buffers, self.guard, self.requests, stages)
        _by_buffers[id(buffers)] = self

    @staticmethod
    def of(buffers: Buffers) -> "Books":
        """The books of the manager that has these buffers, for the conformance kit and tests."""
        return _by_buffers[id(buffers)]

    def _repair(self) -> None:
        requests, checkpoints = self.requests, self.checkpoints
        if self.buffers.device.type == "cuda":
            # A kernel may still be using pinned memory whose event was never recorded.
            torch.cuda.synchronize(self.buffers.device)
        requests.rebuild()
        self.steps.rebuild()
        checkpoints.rebuild(requests.ids, requests.lengths.lower)
        rings = list(requests.ids)
        held = [(each.pages, len(each.users)) for each in checkpoints.by_slot.values()]
        self.pages.rebuild(rings, held)
        self.slots.rebuild({*requests.slots[rings].tolist(), *checkpoints.by_slot})
