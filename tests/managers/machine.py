"""Hypothesis drives both managers through everything at once, against the oracle.

HYBRIDSTATE_OPERATIONS=100000 python -m tests.managers.machine
"""

import itertools
import multiprocessing
import os
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import hypothesis.strategies as st
import torch
from hypothesis import HealthCheck, Phase, note, seed, settings
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from hybridstate import (
    Attention,
    CapacityError,
    Extend,
    HybridCacheManager,
    RecurrentCacheManager,
    RequestState,
    Verify,
)
from hybridstate.testing.driver import Driver
from hybridstate.testing.replay import Replay
from hybridstate.testing.scenarios import refused
from hybridstate.testing.workloads import random_counts, random_row
from tests.harness.catalogue import COMMON, ON_GPU, Case

PAGES = {"attention": Attention([2, 3], 2, 16), "page_size": 4, "num_pages": 48, "max_length": 512}
CHECKPOINTS = {"checkpoint_interval": 8, "num_checkpoints": 4}
PROCESSES = 16
OPERATIONS = {}


def when(condition):
    def register(operation):
        OPERATIONS[operation] = condition
        return operation

    return register


class Machine(RuleBasedStateMachine):
    def __init__(self, case, hybrid, counts, first_turn):
        super().__init__()
        manager = HybridCacheManager if hybrid else RecurrentCacheManager
        self.cache = case(manager, max_requests=5, **CHECKPOINTS, **(PAGES if hybrid else {}))
        self.driver, self.counts = Driver(self.cache, every_token=True), counts
        self.names, self.token_ids = itertools.count(), {}
        self.open, self.broken, self.offloaded, self.prefixes = [], set(), [], []
        self.graph, self.turns = None, itertools.count(first_turn)
        self.driver.allocate(next(self.names), next(self.names))

    @rule(entropy=st.integers(0, 2**32))
    def operate(self, entropy):
        """One rule for all: given many, Hypothesis leaves most of them out of each example."""
        rng = random.Random(f"{entropy} {next(self.turns)}")
        operation = rng.choice([each for each, allowed in OPERATIONS.items() if allowed(self)])
        note(operation.__name__)
        operation(self, rng)
        self.counts[operation.__name__] += 1

    def ready(self):
        busy = {
            row.request
            for trial in self.open
            for row in trial.waiting
            if row.request not in trial.dropped
        }
        return [name for name in self.driver.expected if name not in busy | self.broken]

    def has_room(self):
        return len(self.driver.expected) < self.cache.config.max_requests

    def attempt(self, call):
        """Pages may run out, which must change nothing."""
        try:
            return call() or True
        except CapacityError as error:
            assert "num_pages" in str(error)
            self.counts["out of pages"] += 1

    def rows(self, rng, prompt):
        names = rng.sample(self.ready(), rng.randint(1, len(self.ready())))
        return [random_row(rng, name, self.cache.config.max_width, prompt) for name in names]

    def begin(self, rows):
        trial = self.attempt(lambda: self.driver.begin(rows))
        return trial and self.driver.run(trial)

    def tokens(self, expected):
        ids = self.token_ids
        return [ids.setdefault(entry, len(ids)) for entry in expected.history()]

    @when(has_room)
    def allocate(self, rng):
        self.driver.allocate(next(self.names))

    @when(lambda self: self.driver.expected)
    def free(self, rng):
        name = rng.choice(list(self.driver.expected))
        if name in self.ready():
            self.driver.check(name)
        self.driver.free(name)
        self.broken.discard(name)
        if not self.driver.expected:
            self.driver.allocate(name)

    @when(ready)
    def prompt(self, rng):
        self.begin([Extend(rng.choice(self.ready()), rng.randint(1, 40))])

    @when(ready)
    def decode(self, rng):
        self.begin([Extend(name, 1) for name in self.ready()])

    @when(ready)
    def verify_and_promote(self, rng):
        if (trial := self.begin(rows := self.rows(rng, 20))) and trial.waiting:
            self.driver.promote(trial, random_counts(rng, rows), on_device=rng.random() < 0.7)

    @when(lambda self: self.ready() and len(self.open) < 2)
    def verify(self, rng):
        if (trial := self.begin(self.rows(rng, 20))) and trial.waiting:
            self.open.append(trial)

    @when(lambda self: self.open)
    def promote(self, rng):
        trial = self.open.pop(rng.randrange(len(self.open)))
        self.driver.promote(trial, random_counts(rng, trial.rows), on_device=rng.random() < 0.5)

    @when(lambda self: self.ready() and len(self.open) < 2)
    def abort(self, rng):
        if (trial := self.begin(self.rows(rng, 20))) and trial.waiting:
            self.cache.abort(trial.step)
            self.broken |= {row.request for row in trial.rows if isinstance(row, Extend)}

    @when(ready)
    def replay(self, rng):
        if self.graph is None:
            options = {"promotes": rng.random() < 0.5, "device_trees": rng.random() < 0.5}
            self.graph = Replay(self.driver, self.cache.frame(5, 8, True), **options)
        rows = self.rows(rng, 0)
        self.attempt(lambda: self.graph.step(rows, random_counts(rng, rows)))

    @when(lambda self: self.ready() and self.has_room())
    def fork(self, rng):
        self.attempt(lambda: self.driver.fork(rng.choice(self.ready()), next(self.names)))

    @when(ready)
    def read_and_write(self, rng):
        source, target = rng.choice(self.ready()), rng.choice(list(self.driver.expected))
        saved = self.driver.check(source), self.driver.expected[source]
        if self.attempt(lambda: self.driver.write(target, *saved)):
            self.broken.discard(target)

    @when(ready)
    def flush(self, rng):
        self.cache.flush(rng.sample(self.ready(), rng.randint(0, len(self.ready()))))

    @when(ready)
    def checkpoint(self, rng):
        name, buffers = rng.choice(self.ready()), self.cache.buffers
        expected = self.driver.expected[name]
        for position, slot in self.cache.checkpoints(name).items():
            state = RequestState(buffers["conv"][:, slot], buffers["ssm"][:, slot], position)
            self.driver.check_state("a checkpoint", state, expected.history()[position - 1])
        if expected.length:
            self.cache.store_prefix(name, self.tokens(expected))
            self.prefixes.append(expected)

    @when(lambda self: self.prefixes and self.has_room())
    def reuse_prefix(self, rng):
        stored, name = rng.choice(self.prefixes[-3:]), next(self.names)
        tokens = self.tokens(stored)[: rng.choice([stored.length, rng.randint(1, stored.length)])]
        length = self.cache.allocate_from_prefix(name, tokens)
        history = stored.history()
        self.driver.expected[name] = history[length - 1] if length else history[0].before
        self.driver.check(name)

    @when(lambda self: len(self.ready()) > 1)
    def preempt(self, rng):
        name = rng.choice(self.ready())
        self.offloaded.append((*self.cache.offload([name]), self.driver.expected.pop(name)))

    @when(lambda self: self.offloaded and self.has_room())
    def restore(self, rng):
        entry, expected = self.offloaded.pop(rng.randrange(len(self.offloaded)))
        if self.attempt(lambda: self.cache.restore([entry])):
            self.driver.expected[entry.request] = expected

    @when(lambda self: True)
    def poison(self, rng):
        self.driver.poison(rng.choice([torch.nan, torch.inf]))

    @when(lambda self: self.driver.expected)
    def misuse(self, rng):
        cache, name = self.cache, rng.choice(list(self.driver.expected))
        calls = [
            lambda: cache.allocate(name),
            lambda: cache.begin_step([Extend(name, 1), Extend("nobody", 1)]),
            lambda: cache.begin_step([Verify(name, 2), Extend(name, 1)]),
            lambda: cache.begin_step([Verify(name, 2, [-1, 1])]),
        ]
        if name not in self.ready():
            calls += [lambda: cache.begin_step([Extend(name, 1)]), lambda: cache.offload([name])]
        if self.open:
            calls.append(lambda: cache.promote(self.open[0].step, [1] * 6))
        with refused():
            rng.choice(calls)()

    @when(ready)
    def bad_count(self, rng):
        name = rng.choice(self.ready())
        if trial := self.begin([Verify(name, 3)]):
            self.cache.promote(trial.step, self.driver.tensor([rng.choice([-1, 4])]))
            with refused(f"request {name}"):
                self.cache.check()

    def teardown(self):
        cache, driver = self.cache, self.driver
        for trial in self.open:
            driver.promote(trial, [row.width for row in trial.waiting])
        driver.free(*self.broken)
        if cache.config.state_dtype == torch.float32:
            driver.finish()
        else:  # a short run has too few states to measure rounding noise to 10%
            driver.measure()
        driver.free(*cache.requests)
        assert cache.free_slots == cache.config.num_slots
        assert getattr(cache, "free_pages", 0) == cache.config.num_pages


def run(case, hybrid, operations, first_seed=0, steps=100):
    """Run at least this many operations. Returns how often each kind ran."""
    counts = Counter()
    options = settings(
        max_examples=3,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    for number in itertools.count(first_seed):
        if counts.total() - counts["out of pages"] >= operations:
            return counts
        make = seed(number)(lambda n=number: Machine(case, hybrid, counts, n * steps))
        run_state_machine_as_test(make, settings=options)


def run_share(number):
    torch.set_num_threads(1)
    case = Case(list(COMMON)[number // 2 % len(COMMON)], "triton" if ON_GPU else "torch")
    share = -(-int(os.environ.get("HYBRIDSTATE_OPERATIONS", 10_000)) // PROCESSES)
    return run(case, number % 2 == 1, share, first_seed=number * 10**6, steps=min(250, share))


if __name__ == "__main__":
    jobs = min(PROCESSES, os.cpu_count())
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        total = sum(pool.map(run_share, range(PROCESSES)), Counter())
    print(dict(total.most_common()))
    print(f"{total.total() - total['out of pages']:,} operations agreed with the oracle")
