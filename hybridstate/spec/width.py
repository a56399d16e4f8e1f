"""Chooses each step's width from what recent steps took and what they accepted."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

#: The share of the time that trying worse widths may lose, all of them together.
TRIAL_SHARE = 0.01
#: The steps of a trial, and the fewest between two trials of a width.
TRIAL_STEPS, TRIAL_GAP = 4, 32
#: What a step's acceptance still counts for one step later, and a step's time.
ACCEPTANCE_MEMORY, TIME_MEMORY = 0.98, 0.8
#: A step that is this many times as slow or as fast as its like is ignored, unless the next is too.
ODD_FACTOR = 4


def widths_up_to(most: int) -> list[int]:
    """1, 2, 4, ... and `most`. Each needs CUDA graphs of its own, so there are few."""
    return sorted({most, *(1 << power for power in range(most.bit_length()))})


@dataclass
class _Timing:
    """Of the steps with one width and one bucket of rows."""

    seconds: float = 0.0
    weight: float = 0.0
    #: The bucket's timed steps since the latest of them.
    age: int = 0
    was_odd: bool = False

    @property
    def mean(self) -> float:
        return self.seconds / self.weight

    def add(self, seconds: float) -> None:
        """One capture of a graph, or one pause of the host, must not condemn a width."""
        is_odd = self.weight > 0 and not 1 / ODD_FACTOR < seconds / self.mean < ODD_FACTOR
        if is_odd and not self.was_odd:
            self.was_odd = True
            return
        memory = 0 if is_odd else TIME_MEMORY**self.age
        self.seconds, self.weight = self.seconds * memory + seconds, self.weight * memory + 1
        self.age, self.was_odd = 0, False


class WidthTuner:
    """Runs the width with the most tokens per second, and now and then tries each other one.

    A width is tried the more seldom the more it is expected to lose.
    """

    def __init__(self, most: int) -> None:
        self.widths = widths_up_to(most)
        # For each width: how many of the nodes that it adds were accepted, and in how many rows.
        self._accepted, self._rows = np.zeros((2, len(self.widths)))
        self._timings: dict[int, list[_Timing]] = defaultdict(
            lambda: [_Timing() for _ in self.widths]
        )
        #: These are places in `widths`.
        self._best = self._tried = len(self.widths) - 1
        self._trial_steps = 0
        self._previous: tuple[int, int] | None = None

    def choose(self, bucket: int) -> int:
        if self._trial_steps:
            return self.widths[self._tried]
        timings = self._timings[bucket]
        tokens = (self._accepted / self._rows.clip(min=1e-300)).cumsum().tolist()
        speeds = {at: tokens[at] / own.mean for at, own in enumerate(timings) if own.weight}
        if not speeds:
            return self.widths[self._best]
        self._best = max(speeds, key=speeds.__getitem__)
        for at, timing in enumerate(timings):
            if at in speeds:
                lost = TRIAL_STEPS * timing.mean * (1 - speeds[at] / speeds[self._best])
                saved = TRIAL_SHARE / len(timings) * timing.age * timings[self._best].mean
                is_due = timing.age >= TRIAL_GAP and saved >= lost
            else:
                is_due = timing.age >= TRIAL_STEPS
            if is_due and at != self._best:
                self._tried, self._trial_steps = at, TRIAL_STEPS
                return self.widths[at]
        return self.widths[self._best]

    def learn(self, bucket: int, width: int, nodes: Iterable[int], seconds: float | None) -> None:
        """Note a step's accepted nodes, and its time unless it also ran prompts."""
        at, counts = self.widths.index(width), np.bincount(list(nodes), minlength=width)
        self._accepted *= ACCEPTANCE_MEMORY
        self._rows *= ACCEPTANCE_MEMORY
        # A narrower draft is the start of a wider one, so the step speaks for those too.
        self._accepted[: at + 1] += np.add.reduceat(counts, [0, *self.widths[:at]])
        self._rows[: at + 1] += counts[0]
        if at == self._tried:  # A step that had started before the trial is not part of it.
            self._trial_steps = max(self._trial_steps - 1, 0)
        previous, self._previous = self._previous, None if seconds is None else (bucket, width)
        # The first step of a kind also finishes the work of the step before, so it is not timed.
        if seconds is not None and previous == self._previous:
            for timing in self._timings[bucket]:
                timing.age += 1
            self._timings[bucket][at].add(seconds)
