"""Which slot a new request gets, and the slots that the engine keeps for itself."""

from collections.abc import Hashable

from hybridstate.config import MAX_LENGTH
from hybridstate.errors import ConfigError, StepError, whole_number
from hybridstate.managers.books import Books
from hybridstate.managers.packing import PackedRows
from hybridstate.managers.requests import Status
from hybridstate.pools.slots import Promise, SlotUse


class SlotKeeper:
    def __init__(self, books: Books) -> None:
        self._requests, self._slots = books.requests, books.slots
        self._checkpoints, self._guard = books.checkpoints, books.guard
        self._has_checkpoints = books.buffers.config.num_checkpoints > 0

    def find(
        self,
        request: Hashable,
        named: int | None,
        use: SlotUse = "request",
        spared: int | None = None,
    ) -> int:
        """The `named` slot if it is vacant, or else a chosen one. It changes nothing.

        A chosen slot may still hold a checkpoint, which the caller evicts. It is never `spared`.
        """
        slots = self._slots
        if named is None:
            slot = slots.choose(slots.for_requests(spared), request, use)
            if not (slots.is_free(slot) or self._checkpoints.can_evict(slot)):
                raise StepError(f"slot {slot} was chosen, but {self._why_not_vacant(slot)}")
        else:
            self.require_vacant(slot := slots.checked("slot", named))
        if slot == spared:
            raise StepError(f"slot {slot} is the one to copy from; give the request another")
        return slot

    def keep(self, named: int | None) -> int:
        slot = self.find(None, named, "kept")
        # Only a free slot that is named may be wanted for what a request left there.
        left = self._slots.unflushed.get(slot) if self._slots.is_free(slot) else None
        self._checkpoints.evict(slot)
        self._slots.keep(slot)
        if named is not None and left is not None:
            self._slots.unflushed[slot] = left
        return slot

    def release(self, slot: int) -> None:
        slot = self._slots.checked("slot", slot)
        if slot not in self._slots.kept:
            raise StepError(
                f"slot {slot} is not kept, and holds no named checkpoint; it may be free already"
            )
        self.require_vacant(slot)
        self._slots.give(slot)

    def require_vacant(self, slot: int) -> None:
        if not self._is_vacant(slot):
            raise StepError(f"slot {slot} cannot be used, since {self._why_not_vacant(slot)}")

    def check_rows(self, packed: PackedRows) -> None:
        """Raise unless each row's `checkpoint` is still to come, in a slot that it may write."""
        targets = set()
        for number, checkpoint in packed.checkpoints.items():
            name = f"the checkpoint of request {packed.rows[number].request!r}"
            if not isinstance(checkpoint, tuple | list) or len(checkpoint) != 2:
                raise StepError(f"{name} must be (position, slot), not {checkpoint!r}")
            (position, slot), ring = checkpoint, int(packed.rings[number])
            if slot is None and packed.sizes.waits[number]:
                raise StepError(f"{name} must name a slot, since its row is a Verify row")
            if slot is None and not self._has_checkpoints:
                raise ConfigError(f"{name} names no slot; name one, or set num_checkpoints above 0")
            # The cache must know whether its own checkpoint is reached, so it needs the length.
            length = self._requests.length(ring) if slot is None else None
            least = int(self._requests.lengths.lower[ring] if length is None else length) + 1
            position = whole_number(
                f"the position of {name}", position, least, MAX_LENGTH, StepError
            )
            if slot is not None:
                slot = self._slots.checked(f"the slot of {name}", slot)
                if slot in targets or not self._is_vacant(slot):
                    raise StepError(
                        f"{name} would overwrite slot {slot}, which is in use; choose another"
                    )
                targets.add(slot)
            packed.checkpoints[number] = position, slot

    def reserve(self, packed: PackedRows) -> None:
        """Take the slots that a step may write: the named ones, and then the cache's own."""
        requests, lengths, checkpoints = self._requests, self._requests.lengths, self._checkpoints
        rings, widths, wanted = packed.rings, packed.sizes.widths, packed.checkpoints
        try:
            for number, (position, slot) in wanted.items():
                if slot is not None:
                    ring = int(rings[number])
                    self._slots.keep(slot, Promise(position, ring, lengths.serial + 1))
                    self._slots.generations[slot] = requests.provenance[ring].generation
            for number in [number for number, (_, slot) in wanted.items() if slot is None]:
                (position, _), ring = wanted.pop(number), int(rings[number])
                checkpoints.confirm(ring, length := int(lengths.lower[ring]))
                if position <= length + widths[number] and (
                    own := checkpoints.add(requests.ids[ring], ring, position, is_in_row=True)
                ):
                    wanted[number] = position, own.slot
            if checkpoints.interval:
                ends = lengths.upper(rings) + widths
                checkpoints.arm(requests.ids, rings, lengths.lower[rings], ends)
        except BaseException:  # Even a refusal, by the slot policy, comes halfway through.
            self._guard.repair()
            raise

    def _is_vacant(self, slot: int) -> bool:
        """Whether a caller may name a slot: it is free, or kept and no step will write it."""
        if (promise := self._slots.kept.get(slot)) is None:
            return self._slots.is_free(slot) or slot in self._slots.kept
        is_over = self._requests.status[promise.ring] in (Status.READY, Status.LOST)
        return is_over or self._requests.last_step[promise.ring] != promise.serial

    def _why_not_vacant(self, slot: int) -> str:
        if (ring := self._requests.holder_of(slot)) is not None:
            return f"it is held by {self._requests.ids[ring]!r}; choose another, or free it"
        if slot not in self._slots.kept:
            return "it is held by a checkpoint of the cache's own; choose another"
        if self._is_vacant(slot):
            return "it is kept, or holds a named checkpoint; choose another, or call release_slot"
        return "an open step may still write a checkpoint there; finish that step"
