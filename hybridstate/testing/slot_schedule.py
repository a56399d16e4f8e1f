"""A seeded schedule such as an engine's: prefix hits, chunks, drafts, preemption and aborts."""

import itertools
import random
from collections.abc import Hashable

from hybridstate.managers import Extend, Verify
from hybridstate.managers.rows import RequestRow
from hybridstate.testing.slot_driver import Kept, SlotDriver, path_to


class Schedule:
    """Each `step` changes the running requests at random, then serves some of them."""

    def __init__(self, driver: SlotDriver, seed: int) -> None:
        self._driver, self._config, self._random = driver, driver.config, random.Random(seed)
        self._names = itertools.count(1)

    def step(self) -> None:
        driver, chance = self._driver, self._chance
        self._retire_and_admit()
        if chance(0.5):  # Otherwise freed slots and rings keep what their last owner left.
            driver.poison()
        names = [name for name in driver.running if chance(0.85)] or list(driver.running)
        rows: list[RequestRow | None] = list(map(self._row, names))
        rows += [None] * self._random.randint(0, self._config.max_requests - len(rows))
        self._random.shuffle(rows)
        checkpoints = {
            row.request: self._length(row.request) + self._random.randint(0, row.width + 1)
            for row in rows
            if row and chance(0.25)
        }
        trial = driver.run(driver.begin(rows, checkpoints=checkpoints, as_links=chance(0.5)))

        leaves = [self._random.randrange(-1, row.width) if row else 99 for row in rows]
        nodes = {
            row.request: self._random.choice(path_to(row, leaf))
            for row, leaf in zip(rows, leaves, strict=True)
            if isinstance(row, Verify) and leaf >= 0 and row.request not in checkpoints
            if chance(0.25)
        }
        if checkpoints or chance(0.9):  # Otherwise the whole step is given up.
            driver.promote(trial, leaves, nodes=nodes)

    def _retire_and_admit(self) -> None:
        driver, chance = self._driver, self._chance
        for name, request in list(driver.running.items()):
            if request.moment.length and chance(0.1):  # The prefix cache takes a copy.
                driver.kept.append(driver.save(name))
            elif request.moment.length and chance(0.1):  # It is preempted, and its slots are read.
                driver.fold(name)
                if chance(0.5):
                    driver.kept.append(Kept(slots := driver.pools.take(), request.moment))
                    driver.pools.copy(request.slots, slots)
            if chance(0.15):
                driver.remove(name)
        while len(driver.kept) > self._config.max_requests:
            driver.check_state("a checkpoint", oldest := driver.kept.pop(0))
            driver.pools.give(oldest.slots)
        while not driver.running or (
            len(driver.running) < self._config.max_requests and chance(0.6)
        ):
            hit = self._random.choice(driver.kept) if driver.kept and chance(0.6) else None
            driver.add(next(self._names), source=hit)

    def _row(self, name: Hashable) -> RequestRow:
        widest, between = self._config.max_width, self._random.randint
        if self._chance(0.1 if self._length(name) else 0.6):
            longest = min(40, (self._config.max_step_tokens - 3) // self._config.max_requests)
            return Extend(name, between(1, longest))
        if self._chance(0.15):
            return Extend(name, 1)
        width = widest if self._chance(0.5) else between(1, widest)
        parents = [-1, *(self._random.randrange(node) for node in range(1, width))]
        return Verify(name, width, parents if self._chance(0.3) else None)

    def _length(self, name: Hashable) -> int:
        return self._driver.running[name].moment.length

    def _chance(self, probability: float) -> bool:
        return self._random.random() < probability
