"""A request's bits depend on the config and on that request, and on nothing else."""

import random

import pytest
import torch

from hybridstate import Extend, RecurrentCacheManager, Verify
from hybridstate.testing.driver import Driver, cut, parents_of
from hybridstate.testing.replay import Replay
from hybridstate.testing.scenarios import same_state
from hybridstate.testing.workloads import random_counts, random_row
from tests.harness.catalogue import COMMON, SNAPSHOTS, cases, gpu_cases

TREE = [-1, 0, 0, 2]


def story(case):
    """Rows of request "a" with their counts: a prompt, then enough to fold."""
    rows = [(Extend("a", 35), []), (Verify("a", 4, TREE), [4])]
    if not case.interpreted:
        rows += [(Verify("a", 4), [4]), (Extend("a", 3), []), (Verify("a", 4), [3])] * 2
        rows += [(Extend("a", 21), [])]
    return rows


def assert_same_bits(case, other, step):
    """`step(row, counts)` on the driver `other` gives what a plain cache gives."""
    plain = Driver(case())
    plain.allocate("a")
    for row, counts in story(case):
        assert torch.equal(step(row, counts).outputs["a"], plain.step([row], counts).outputs["a"])
    assert same_state(other.check("a"), plain.check("a"))


@cases(*COMMON, "mamba-stochastic", "gdn-48x80", "gdn128-bf16", "gdn128-bf16-state", interpret=())
def test_slot_neighbours_and_batch_size(case):
    size, rng = 300 if case.device == "cuda" else 7, random.Random(0)
    crowd = Driver(case(max_requests=size, num_slots=size + 5, max_step_tokens=8192))
    for name in range(size - 1):
        crowd.cache.allocate(name)
    crowd.allocate("a", slot=size + 4)

    def step(row, counts):
        rows = [random_row(rng, name, 4, prompt=40) for name in range(size - 1)]
        place = rng.randrange(size)
        accepted = random_counts(rng, rows[:place]) + counts + random_counts(rng, rows[place:])
        rows.insert(place, row)
        trial = crowd.begin(rows)
        results = crowd.forward(trial.step, list(map(crowd.upload, trial.inputs)))
        crowd.cache.promote(trial.step, leaves=[count - 1 for count in accepted])
        first = sum(earlier.width for earlier in rows[:place])
        span = slice(first, first + row.width)
        own = [(mixed[span].cpu(), out[span].cpu()) for mixed, out in results]
        after = crowd.follow(row, [cut(tokens, span) for tokens in trial.inputs], own)
        crowd.expected["a"] = after[counts[0] - 1 if counts else 0]
        trial.outputs["a"] = torch.stack([out for _, out in own])
        return trial

    assert_same_bits(case, crowd, step)


def odd_view(values, offset, spacing=1):
    """`values` as a slice, at an odd offset, of a wider tensor that is otherwise NaN."""
    if values is None:
        return None
    flat = values.flatten(1)
    wide = flat.new_full((len(flat), flat.shape[1] * spacing + 2 * offset + 1), torch.nan)
    view = wide[:, offset::spacing][:, : flat.shape[1]].unflatten(1, values.shape[1:])
    return view.copy_(values)


class StridedDriver(Driver):
    """Calls `convolve` and `recur` instead of `forward`, on views, with `out=`."""

    spacing = 1

    def forward(self, step, inputs):
        results = []
        for (layer, weights), tokens in zip(self.weights.items(), inputs, strict=True):
            x, a, b = views = [odd_view(values, 3, self.spacing) for values in tokens]
            mixed = odd_view(x * torch.nan, 5, self.spacing)
            assert self.cache.convolve(step, layer, weights, x, out=mixed) is mixed
            q, k, v = self.config.mixer.split(mixed)
            k = odd_view(k, 7)  # nor need q, k and v have the same strides
            out = odd_view(v * torch.nan, 1, self.spacing)
            assert self.cache.recur(step, layer, weights, q, k, v, a, b, out=out) is out
            for view, values in zip(views, tokens, strict=True):
                assert values is None or torch.equal(view, values)
            for target in (mixed, out):
                wide = target.new_empty(0).set_(target.untyped_storage())
                assert (~wide.isnan()).sum() == target.numel()
            results.append((mixed, out))
        return results


@cases("gdn", "mamba", "kda", "gdn-snapshot")
def test_slices_of_a_wider_projection(case):
    driver = StridedDriver(case())
    driver.allocate("a")
    assert_same_bits(case, driver, lambda row, counts: driver.step([row], counts))


@cases("kda", interpret=["kda"])
def test_views_whose_channels_are_not_adjacent(case):
    driver = StridedDriver(case())
    driver.spacing = 2
    driver.allocate("a")
    assert_same_bits(case, driver, lambda row, counts: driver.step([row], counts))


class Arena(RecurrentCacheManager):
    """Slots outermost, at odd strides and offsets, in memory that starts as rubbish."""

    def __init__(self, *arguments, **options):
        self.gaps = []
        super().__init__(*arguments, **options)

    def make_buffer(self, spec):
        options = {"dtype": spec.dtype, "device": self.device}
        if not spec.layered:
            return torch.full(spec.shape, 77, **options)
        layers, slots, *inner = spec.shape
        size = torch.Size(inner).numel()
        arena = torch.full((slots, layers + 1, size + 3), 77, **options)
        self.gaps += [arena[:, layers], arena[..., :1], arena[..., size + 1 :]]
        return arena[:, :layers, 1 : size + 1].transpose(0, 1).unflatten(2, inner)


@cases("gdn", "kda", "mamba-snapshot")
def test_an_arena_with_odd_strides(case):
    driver = Driver(case(Arena))
    driver.allocate("other", "a")
    assert_same_bits(case, driver, lambda row, counts: driver.step([row], counts))
    driver.fork("a", "b")
    driver.cache.flush()
    driver.finish()
    assert all((gap == 77).all() for gap in driver.cache.gaps)


@cases(*COMMON, "mamba-stochastic", interpret=["gdn"])
def test_frames_and_graph_replay(case):
    driver = Driver(case())
    driver.allocate("a")
    replay = Replay(driver, driver.cache.frame(3, 4, trees=True), promotes=True, device_trees=True)

    def step(row, counts):
        return (driver if row.width > 4 else replay).step([row], counts)

    assert_same_bits(case, driver, step)


@cases(*COMMON, interpret=())
def test_reading_forking_and_rerunning_change_nothing(case):
    driver = Driver(case())
    driver.allocate("a")

    def step(row, counts):
        driver.fork("a", "copy")
        driver.free("a")
        driver.fork("copy", "a")
        driver.free("copy")
        driver.check("a")
        trial = driver.begin([row])
        if counts:
            driver.forward(trial.step, list(map(driver.upload, driver.padding(row.width))))
        driver.promote(driver.run(trial), counts)
        return trial

    assert_same_bits(case, driver, step)


@cases(*SNAPSHOTS, "gdn-snapshot-stochastic", interpret=["kda-snapshot", "gdn-snapshot"])
def test_snapshots_equal_plain_decoding(case):
    drafts, plain, rng = Driver(case()), Driver(case()), random.Random(1)
    drafts.allocate("a")
    plain.allocate("a")
    rows = [(Verify("a", 4, TREE), 4), (Verify("a", 3), 2), (Extend("a", 2), 2)]
    for _ in range(0 if case.interpreted else 4):
        row = random_row(rng, "a", case.config.max_width)
        rows.append((row, rng.randint(1, row.width) if isinstance(row, Verify) else row.width))
    for row, count in rows:
        trial, path = drafts.step([row], [count]), [count - 1]
        while path[0]:
            path.insert(0, parents_of(row)[path[0]])
        for node in path:
            single = plain.begin([Extend("a", 1)])
            single.inputs = [cut(tokens, slice(node, node + 1)) for tokens in trial.inputs]
            assert torch.equal(plain.run(single).outputs["a"][:, 0], trial.outputs["a"][:, node])
        assert same_state(drafts.check("a"), plain.check("a"))


def needs_memory(gibibytes):
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


@gpu_cases("gdn128-bf16-state")
def test_the_last_slot_of_a_pool_past_2_to_the_31_elements(case):
    needs_memory(12)
    slots = 2**31 // (2 * 128 * 128) + 2
    driver = Driver(case(num_slots=slots))
    driver.allocate("a", slot=slots - 1)
    assert_same_bits(case, driver, lambda row, counts: driver.step([row], counts))
    driver.cache.flush()
    assert torch.equal(driver.cache.buffers["ssm"][:, -1], driver.check("a").ssm)


@gpu_cases("gdn", "mamba-snapshot")
def test_more_than_65535_rows(case):
    """Every row gets the same tokens, so every row must give the first one's bits."""
    needs_memory(8)
    count = 66_000
    cache = case(layers=[3], max_requests=count, max_step_tokens=9 * count)
    for name in range(count):
        cache.allocate(name)
    small = Driver(case(layers=[3]))
    small.allocate(0)
    for row, counts in [(Extend(0, 9), []), (Verify(0, 4, TREE), [4]), (Verify(0, 2), [1])]:
        trial = small.step([row], counts)
        extra = [row.parents] if counts else []
        step = cache.begin_step([type(row)(name, row.width, *extra) for name in range(count)])
        tokens = [
            None if x is None else x.repeat(count, *[1] * (x.ndim - 1))
            for x in small.upload(trial.inputs[0])
        ]
        out = cache.forward(step, 3, small.weights[3], *tokens)
        assert (out.unflatten(0, (count, -1)) == trial.outputs[0].cuda()).all()
        cache.promote(step, leaves=[kept - 1 for kept in counts] * count)
    cache.flush()
    assert (cache.buffers["ssm"] == small.check(0).ssm[:, None]).all()
