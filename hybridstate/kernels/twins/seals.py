"""Which ring an engine's slot depends on, and the cursors as arrays. See `kernels/slots.py`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from hybridstate.kernels import slots as engine
from hybridstate.kernels.slots import SlotBuffers, Tables
from hybridstate.kernels.twins.cursors import as_arrays

Tensor = torch.Tensor
CURSORS = ("committed", "earliest", "owed", "owners", "faults")


class HostBooks:
    def __init__(self, buffers: SlotBuffers, arrays: list[np.ndarray]) -> None:
        self.buffers = buffers
        self.tables, self.committed, self.earliest, self.owed, owners, self._faults = arrays
        self.owners = owners[:, : buffers.num_groups]
        is_wide = buffers.config.dtype == torch.float32
        self._bits, self._mark = (
            (torch.int32, engine.SEAL_MARK << 16) if is_wide else (torch.int16, engine.SEAL_MARK)
        )

    def is_named(self, slots: Sequence[int]) -> bool:
        """Whether a row names slots, unlike padding."""
        return slots[0] >= self.buffers.first_slot

    def in_pools(self, slots: Sequence[int]) -> bool:
        return all(self.buffers.first_slot <= slot < self.buffers.num_slots for slot in slots)

    def are_spare(self, targets: Sequence[int], slots: Sequence[int]) -> bool:
        """Whether a row with these slots may write a state to `targets`."""
        return self.in_pools(targets) and bool(np.not_equal(targets, slots).all())

    def read_seals(self, slots: Sequence[int]) -> list[int]:
        mask = (1 << engine.SEAL_BITS) - 1
        return [
            (high & mask) << engine.SEAL_BITS | low & mask
            if mark == self._mark
            else engine.UNSEALED
            for mark, low, high in (seal.tolist() for seal in self._seals(slots))
        ]

    def seal(self, slots: Sequence[int], ring: int) -> None:
        high, low = divmod(ring, 1 << engine.SEAL_BITS)
        for seal in self._seals(slots):
            seal.copy_(torch.tensor([self._mark, low, high], device="cpu"))
        self.owners[ring] = slots

    def are_tied(self, slots: Sequence[int], ring: int) -> bool:
        """Whether the slots name this ring and the ring names them."""
        return set(self.read_seals(slots)) == {ring} and self.owners[ring].tolist() == list(slots)

    def report(self, ring: int, faults: int) -> None:
        if faults:
            self._faults[[ring if 0 <= ring < len(self.owed) else -1, -1]] |= faults
            self.buffers.alarm.fill_(1)

    def _seals(self, slots: Sequence[int]) -> Iterator[Tensor]:
        for group, slot in enumerate(slots):
            first_layer = self.buffers.by_layer[self.buffers.groups.index(group)]
            yield first_layer["conv"][0, slot, :3, 0].view(self._bits)


@contextmanager
def editing(buffers: SlotBuffers, tables: Tables) -> Iterator[HostBooks]:
    with as_arrays(tables.fields, *(buffers[name] for name in CURSORS)) as arrays:
        yield HostBooks(buffers, arrays)


def by_row(values: Tensor | None, count: int) -> list:
    """A list with each row's value or slots, or with None for each if the tensor is not given."""
    return [None] * count if values is None else values.movedim(-1, 0).tolist()
