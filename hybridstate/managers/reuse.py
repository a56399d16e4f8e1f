"""Checkpoints, and the prefix cache that is built on them."""

from collections.abc import Hashable

import numpy as np

from hybridstate.config import MAX_LENGTH
from hybridstate.errors import CapacityError, ConfigError, StepError, whole_number
from hybridstate.kernels import reset
from hybridstate.managers.base import RequestManager
from hybridstate.managers.rows import Plan
from hybridstate.pools.checkpoints import Checkpoint
from hybridstate.pools.prefixes import Prefixes, Tokens


class ReuseManager(RequestManager):
    def checkpoints(self, request: Hashable) -> dict[int, int]:
        """The slot of each multiple of `checkpoint_interval` that is kept for this request.

        It waits for the device. The slots may be reused by any later call that changes the cache.
        """
        written = self._written(request, "checkpoints")
        return {position: written[position].slot for position in sorted(written)}

    def free_checkpoint(self, slot: int) -> None:
        """Give back a slot that a row's `checkpoint=` named, and that no request has adopted."""
        slot = whole_number("slot", slot, 0, self.config.num_slots - 1, StepError)
        if slot not in self._checkpoints.named:
            raise StepError(f"slot {slot} holds no named checkpoint; it may be free already")
        self._require_vacant(slot)
        del self._checkpoints.named[slot]
        self._pool.slots.give(slot)

    def store_prefix(self, request: Hashable, tokens: Tokens, *, namespace: Hashable = None) -> int:
        """Offer the request's checkpoints and present state, as far as `tokens` go, to later ones.

        `tokens` must be the request's own, from its first. Returns the longest stored prefix of
        them. It waits for the device.
        """
        if not self.config.num_checkpoints:
            raise ConfigError("prefixes are kept in checkpoints; set num_checkpoints above 0")
        prefixes, store = Prefixes(tokens, namespace), self._checkpoints
        written = self._written(request, "store_prefix")
        ring, length = self._ring(request), self.length(request)
        for position, key in prefixes.keys([*written, length]):
            if position in written:
                store.store(written[position], key)
            elif not store.touch(key) and (checkpoint := store.reserve(ring, position)):
                self._pool.fold_into(checkpoint.slot, self.slot(request), ring)
                store.store(checkpoint, key)
        return max((match.position for match in store.matches(prefixes)), default=0)

    def match_prefix(self, tokens: Tokens, *, namespace: Hashable = None) -> int:
        """The length of the longest stored prefix of `tokens`, or 0. It changes nothing."""
        matches = self._checkpoints.matches(Prefixes(tokens, namespace))
        return matches[0].position if matches else 0

    def allocate_from_prefix(
        self, request: Hashable, tokens: Tokens, *, namespace: Hashable = None
    ) -> int:
        """Add a request that holds the longest stored prefix of `tokens`, and return its length.

        Leave out a prompt's last token, whose output you need. It does not wait for the device.
        """
        prefixes, store = Prefixes(tokens, namespace), self._checkpoints
        slot = self._vet(request, None)
        match = next(filter(self._pin, store.matches(prefixes)), None)
        if match is None:
            self.allocate(request, slot)
            return 0
        ring = self._claim(request, slot)
        store.lend(match, ring)
        self._pool.copy_slot(match.slot, slot)
        reset(self.buffers, slot, ring=ring, num_tokens=match.position)
        self._pages.inherit(ring, match.pages, match.position)
        self._start(ring, match.position, match.position)
        self._announce(request, slot, ring)
        return match.position

    def clear_prefixes(self) -> None:
        """Forget every stored prefix, as after a change of weights. Live requests go on."""
        self._checkpoints.clear()

    def _pin(self, match: Checkpoint) -> bool:
        """Hold a prefix, unless there is no page for a copy of its last, partial one."""
        self._checkpoints.pin(match)
        try:
            self._find_pages(lambda: self._pages.num_copied(match.pages, match.position), "it")
        except CapacityError:
            self._checkpoints.unpin(match)
            return False
        return True

    def _written(self, request: Hashable, call: str) -> dict[int, Checkpoint]:
        self._refuse_capture(call)
        rings = np.array([self._ring(request)])
        self._requests.require_ready(rings)
        self._require_run(rings)
        return self._checkpoints.confirm(int(rings[0]), self.length(request))

    def _check_named(self, plan: Plan) -> None:
        targets = set()
        for number, checkpoint in plan.checkpoints.items():
            name = f"the checkpoint of request {plan.rows[number].request!r}"
            if not isinstance(checkpoint, tuple | list) or len(checkpoint) != 2:
                raise StepError(f"{name} must be (position, slot), not {checkpoint!r}")
            earliest, slots = (
                int(self._requests.lengths.lower[plan.rings[number]]) + 1,
                self.config.num_slots,
            )
            whole_number(f"the position of {name}", checkpoint[0], earliest, MAX_LENGTH, StepError)
            slot = whole_number(f"the slot of {name}", checkpoint[1], 0, slots - 1, StepError)
            if slot in targets or not self._is_vacant(slot):
                raise StepError(
                    f"{name} would overwrite slot {slot}, which is in use; choose another"
                )
            targets.add(slot)

    def _reserve_checkpoints(self, plan: Plan) -> None:
        store, lengths = self._checkpoints, self._requests.lengths
        for number, (_, slot) in plan.checkpoints.items():
            if slot not in store.named:
                self._pool.slots.take(int(slot))
            store.named[int(slot)] = int(plan.rings[number]), self._steps.serial + 1
        if store.interval:
            ends = lengths.upper(plan.rings) + plan.widths
            store.arm(plan.rings, lengths.lower[plan.rings], ends)
