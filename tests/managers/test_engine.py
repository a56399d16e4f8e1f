"""What an engine adds: hooks, its own slots, its own prompt kernel, or its own manager."""

import weakref

import pytest
import torch

from hybridstate import (
    ConfigError,
    Extend,
    RecurrentCacheManager,
    RequestState,
    StepError,
    Verify,
    kernels,
)
from hybridstate.testing.driver import Driver, cut
from hybridstate.testing.replay import Replay
from tests.harness.catalogue import COMMON, cases

TREE = [-1, 0, 0, 2]


class Recorder(RecurrentCacheManager):
    def __init__(self, *arguments, **options):
        self.made, self.events = [], []
        super().__init__(*arguments, **options)

    def make_buffer(self, spec):
        self.made.append(spec)
        return super().make_buffer(spec)

    def choose_slot(self, request):
        return {"a": 3, "b": 1, "clash": 3, "vetoed": 0}[request]

    def on_allocate(self, request, slot):
        if request == "vetoed":
            raise KeyError(request)
        self.events.append(("allocate", request, slot))

    def on_promote(self, step, kept):
        self.events.append(("promote", [row.request for row in step.rows], kept.tolist()))

    def on_free(self, request, slot):
        self.events.append(("free", request, slot))


@cases("gdn")
def test_hooks_see_each_event_once(case):
    driver = Driver(cache := case(Recorder))
    assert tuple(cache.made) == cache.config.memory().buffers
    driver.allocate("a")
    driver.fork("a", "b")
    with pytest.raises(StepError, match="held by 'a'"):
        cache.allocate("clash")
    with pytest.raises(KeyError):
        cache.allocate("vetoed")
    driver.step([Extend("b", 2), Verify("a", 4, TREE)], [4], on_device=True)
    driver.finish()
    driver.free("a", "b")
    assert cache.events == [
        ("allocate", "a", 3),
        ("allocate", "b", 1),
        ("promote", ["b", "a"], [2, 3]),
        ("free", "a", 3),
        ("free", "b", 1),
    ]
    assert cache.free_slots == cache.config.num_slots


@cases("gdn", interpret=())
@pytest.mark.parametrize(
    "spoil",
    [
        lambda tensor: tensor[:, 1:],
        lambda tensor: tensor.double(),
        lambda tensor: tensor.mT.contiguous().mT,
        lambda tensor: tensor[:, :1].expand_as(tensor),
        lambda tensor: None,
    ],
)
def test_a_wrong_buffer_is_refused(case, spoil):
    class Careless(RecurrentCacheManager):
        def make_buffer(self, spec):
            tensor = super().make_buffer(spec)
            return spoil(tensor) if spec.name == "ssm" else tensor

    with pytest.raises(ConfigError, match="'ssm'"):
        case(Careless)


@cases(*COMMON, interpret=["kda-snapshot"])
def test_an_engine_keeps_states_in_slots_that_have_no_ring(case):
    driver = Driver(cache := case(max_requests=1, num_slots=8))
    driver.allocate("a", slot=6)
    driver.step([Extend("a", 9)])
    driver.step([Verify("a", 4, TREE)], [4])
    cache.flush(["a"])
    cached = driver.expected["a"]
    pooled = RequestState(cache.buffers["conv"][:, 6], cache.buffers["ssm"][:, 6], 12)
    driver.check_state("the flushed slot", pooled, cached)
    driver.step([Verify("a", 2)], [0])
    driver.free("a")

    driver.allocate("between", slot=2)  # takes over the only ring
    driver.step([Extend("between", 5)])
    driver.free("between")
    for name in ("conv", "ssm"):
        cache.buffers[name][:, 7] = cache.buffers[name][:, 6]
    cache.allocate("hit", slot=7, num_tokens=12)
    driver.expected["hit"] = cached
    driver.step([Verify("hit", 3)], [2])
    driver.finish()


@cases(*COMMON, interpret=["mamba"])
def test_an_engine_runs_its_own_prompt_kernel_on_borrowed_buffers(case):
    driver = Driver(cache := case())
    driver.allocate("draft", "short", "long")
    driver.step([Verify("long", 4), Extend("short", 1)], [3])  # these stay unfolded
    trial = driver.begin([Extend("long", 20), Verify("draft", 4), Extend("short", 2)])
    spans, results = {"long": slice(0, 20), "short": slice(24, 26)}, []
    for index, (layer, weights) in enumerate(driver.weights.items()):
        tokens, own = trial.inputs[index], {}
        with cache.borrow(trial.step, layer) as (conv, ssm, slots):
            assert slots.tolist() == [cache.slot("long"), cache.slot("short")]
            for (name, span), slot in zip(spans.items(), slots.tolist(), strict=True):
                oracle = driver.expected[name].layers[index].exact.copy()
                oracle.conv, oracle.ssm = conv[slot].cpu().double(), ssm[slot].cpu().double()
                own[name] = oracle.convolve(tokens[0][span]), oracle.extend(*cut(tokens, span))
                conv[slot], ssm[slot] = oracle.conv, oracle.ssm
        x, a, b = driver.upload(tokens)
        mixed = cache.convolve(trial.step, layer, weights, x)
        out = cache.recur(trial.step, layer, weights, *cache.config.mixer.split(mixed), a, b)
        assert not out[:20].any() and not out[24:].any()
        for name, span in spans.items():
            mixed[span], out[span] = own[name]
        results.append((mixed, out))
    driver.promote(driver.judge(trial, results), [2])
    driver.poison()
    driver.step([Verify("long", 2), Extend("short", 1)], [2])
    driver.finish()


@cases("gdn", interpret=())
def test_forward_inside_borrow_leaves_the_final_tokens_to_the_engine(case):
    driver = Driver(cache := case(layers=[3]))
    driver.allocate("a", "b")
    trial = driver.begin([Extend("a", 20), Verify("b", 2)])
    with cache.borrow(trial.step, 3) as (conv, ssm, slots):
        out = cache.forward(trial.step, 3, driver.weights[3], *driver.upload(trial.inputs[0]))
        assert out[20:].any() and not out[:20].any() and not ssm[slots].any()
        conv[slots], ssm[slots] = 2, 3
    cache.promote(trial.step, [2])
    state = cache.read("a")
    assert (state.conv == 2).all() and (state.ssm == 3).all() and state.num_tokens == 20


@cases("gdn", interpret=())
def test_a_failure_inside_borrow_leaves_no_half_state_in_use(case):
    driver = Driver(cache := case())
    driver.allocate("a")
    step = cache.begin_step([Extend("a", 20)])
    with pytest.raises(ZeroDivisionError), cache.borrow(step, 1):
        raise ZeroDivisionError
    with pytest.raises(StepError, match="'a'"):
        cache.read("a")


class OwnManager:
    """Only `hybridstate.kernels`. The driver's cache is idle, and lends its oracle."""

    def __init__(self, case):
        self.driver = driver = Driver(case())
        self.buffers = kernels.Buffers(driver.config, case.device, backend=case.backend)
        for spec in driver.config.memory().buffers:
            if spec.dtype.is_floating_point:
                self.buffers[spec.name].fill_(torch.nan)

    def allocate(self, slot):
        self.driver.allocate(slot)
        kernels.reset(self.buffers, slot)

    def step(self, rows, counts, padding=0, **description):
        """A row's request is its slot, and one that was never allocated must output zero."""
        driver, buffers = self.driver, self.buffers
        slots = driver.tensor([row.request for row in rows], torch.int64)
        total = sum(row.width for row in rows) + padding
        described = kernels.begin(buffers, slots, num_tokens=total, **description)
        inputs, results = driver.draw("any", total), []
        for (layer, weights), tokens in zip(driver.weights.items(), inputs, strict=True):
            x, a, b = driver.upload(tokens)
            mixed = kernels.convolve(buffers, layer, described, weights, x)
            arguments = buffers, layer, described, weights, *driver.config.mixer.split(mixed), a, b
            out = kernels.prefill(*arguments, out=kernels.verify(*arguments))
            assert not out[total - padding :].any()
            results.append((mixed.cpu(), out.cpu()))
        kernels.commit(buffers, described, leaves=driver.tensor(counts) - 1)
        first = 0
        for row, count in zip(rows, counts, strict=True):
            span, first = slice(first, first + row.width), first + row.width
            own = [(mixed[span], out[span]) for mixed, out in results]
            if row.request not in driver.expected:
                assert not any(out.any() for _, out in own)
                continue
            after = driver.follow(row, [cut(tokens, span) for tokens in inputs], own)
            if isinstance(row, Verify) and count:
                driver.expected[row.request] = after[count - 1]

    def check(self):
        buffers, driver = self.buffers, self.driver
        kernels.check(buffers)
        kernels.fold(buffers, driver.tensor([-1, *driver.expected]))
        for slot, expected in driver.expected.items():
            length = int(buffers["committed"][slot])
            state = RequestState(buffers["conv"][:, slot], buffers["ssm"][:, slot], length)
            driver.check_state(f"slot {slot}", state, expected)
        unused = [slot for slot in range(driver.config.num_slots) if slot not in driver.expected]
        assert buffers["ssm"][:, unused].isnan().all()


@cases(*COMMON)
def test_the_kernels_without_a_manager(case):
    engine = OwnManager(case)
    tensor = engine.driver.tensor
    engine.allocate(2)
    engine.allocate(1)
    rows = [Extend(2, 37), Verify(-1, 2), Verify(1, 3)]
    final = tensor([True, False, False], torch.bool)
    engine.step(rows, [0, 1, 2], padding=3, widths=tensor([37, 2, 3]), final=final)
    engine.step(
        [Verify(1, 4, TREE), Verify(2, 4)], [4, 2], widths=4, parents=tensor([TREE, [-1, 0, 1, 2]])
    )
    engine.check()
    engine.step([Extend(2, 1)], [0], widths=1, final=True)
    engine.check()


@cases("gdn")
def test_the_kernels_treat_a_slot_out_of_range_as_padding_and_report_it(case):
    engine = OwnManager(case)
    engine.allocate(0)
    engine.step([Verify(2**32, 2), Verify(0, 2), Verify(8, 2)], [2, 1, 2], widths=2)
    with pytest.raises(StepError, match="out of range"):
        kernels.check(engine.buffers)
    engine.check()


@cases("no-layers")
def test_every_call_works_on_a_cache_without_a_mixer(case):
    driver = Driver(cache := case())
    driver.allocate("a", "b")
    driver.step([Extend("a", 300), Verify("b", 4, TREE)], [4], on_device=True)
    driver.fork("b", "c")
    driver.write("b", driver.check("a"), driver.expected["a"])
    Replay(driver, cache.frame(2, 4), promotes=True).step([Verify("c", 4)], [2])
    cache.flush()
    driver.finish()
    assert [cache.length(name) for name in "abc"] == [300, 300, 5]
    driver.free(*"abc")
    assert cache.free_slots == 4


@cases("gdn", interpret=())
def test_dropping_a_cache_frees_its_memory_without_a_collection(case):
    cache = case()
    cache.allocate("a")
    step = cache.begin_step([Verify("a", 2)], frame=cache.frame(1, 4, trees=True))
    states = weakref.ref(cache.buffers["ssm"])
    del cache
    assert states() is None
    with pytest.raises(StepError, match="cache is gone"):
        step.set_parents(torch.tensor([[-1, 0]]))
