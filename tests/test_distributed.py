"""Real processes, over gloo on the loopback interface."""

import contextlib
import io
import multiprocessing
import os
import pickle
import runpy
import sys
import time
import traceback
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from hybridstate import (
    Attention,
    CacheConfig,
    ConfigError,
    GatedDelta,
    HybridStateError,
    KimiDelta,
    Mamba2,
    RequestState,
    TransferError,
)
from hybridstate.distributed import transfer_state
from hybridstate.parallel import join_outputs, join_states, slice_state
from hybridstate.state import origin_of, shapes_of
from hybridstate.testing import relative_error
from tests.harness.catalogue import Case
from tests.harness.token_driver import (
    STARTED,
    TokenDriver,
    assert_same_state,
    continue_request,
    start_request,
)

MIXERS = [GatedDelta(4, 8, 16, 32), Mamba2(6, 16, 32, 2), Mamba2(5, 16, 16), KimiDelta(5, 16, 16)]
CONFIGS = [CacheConfig(m, [0, 2], 1, dtype=torch.float32, max_step_tokens=32) for m in MIXERS]
CONFIG = CONFIGS[0]


def child(function, rank, ranks, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    try:
        store, limit = dist.FileStore(str(folder / "store"), ranks), timedelta(seconds=120)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=limit)
        dist.barrier()
        outcome = function(rank, folder), None
    except BaseException:
        outcome = None, traceback.format_exc()
    (folder / str(rank)).write_bytes(pickle.dumps(outcome))


@pytest.fixture
def launch(tmp_path):
    """Calls `function(rank, folder)` in each process, and returns the results of the survivors."""
    context, processes = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["torch", "pytest", "hybridstate"])

    def run(function, ranks):
        for rank in range(ranks):
            processes.append(context.Process(target=child, args=(function, rank, ranks, tmp_path)))
            processes[-1].start()
        for process in processes:
            process.join(180)
        paths = [tmp_path / str(rank) for rank in range(ranks)]
        outcomes = [pickle.loads(path.read_bytes()) for path in paths if path.exists()]
        assert not (errors := [error for _, error in outcomes if error]), "\n".join(errors)
        return [result for result, _ in outcomes]

    yield run
    for process in processes:
        process.kill()


def random_state(config, num_tokens=5):
    generator, paged = torch.Generator().manual_seed(0), config.attention is not None
    tensors = {
        name: torch.randn(shape, generator=generator).to(torch.bfloat16 if name != "ssm" else None)
        for name, shape in shapes_of(config, num_tokens, paged).items()
    }
    return RequestState(num_tokens=num_tokens, origin=origin_of(config, paged), **tensors)


def two_then_three(rank, folder):
    results = []
    for config in CONFIGS:
        shard = (rank, 2) if rank < 2 else (rank - 2, 3)
        driver = TokenDriver(Case(config.shard(*shard))(), shard=(config, *shard))
        if rank < 2:
            state = start_request(driver).check("a")
            assert transfer_state(config, state, [0, 1], [2, 3, 4]) is None
        else:
            state = transfer_state(config, None, [0, 1], [2, 3, 4])
            driver.allocate("a")
            driver.write("a", state, driver.expect(STARTED))
        results.append((continue_request(driver), driver.check("a")))
    return results


def test_a_sent_request_goes_on_like_one_left_alone_on_one_rank(launch):
    for config, *ranks in zip(CONFIGS, *launch(two_then_three, 5), strict=True):
        alone = start_request(TokenDriver(Case(config)()))
        output, state = continue_request(alone), alone.check("a")
        for team in (ranks[:2], ranks[2:]):
            outputs, states = zip(*team, strict=True)
            joined = join_states(config, states)
            assert relative_error(join_outputs(config.mixer, outputs), output) < 2e-6
            assert relative_error(joined.ssm, state.ssm) < 2e-6
            assert torch.equal(joined.conv, state.conv)
            assert joined.num_tokens == state.num_tokens


def every_regrouping(rank, folder):
    attention, moves = Attention([1, 2], 2, 16), 0
    configs = [replace(config, attention=attention) for config in CONFIGS]
    trio = dist.new_group([1, 2, 3])
    for config in (*configs, CacheConfig(None, [], attention=attention)):
        for senders, receivers, num_tokens, group in (
            ([0, 1], [0, 1, 2, 3], 5, None),
            ([3, 1, 0, 2], [2, 0, 1], 5, None),
            ([1, 2, 3], [2], 0, trio),
            ([0], [0], 1, None),
        ):
            if rank in senders + receivers:
                whole = random_state(config, num_tokens)
                sent, wanted = (
                    slice_state(config, whole, team.index(rank), len(team))
                    if rank in team
                    else None
                    for team in (senders, receivers)
                )
                received = transfer_state(config, sent, senders, receivers, group=group)
                assert (received is None) == (wanted is None)
                if wanted is not None:
                    assert_same_state(received, wanted)
                    moves += 1
    return moves


def test_overlapping_groups_in_any_order_with_keys_and_repeated_heads(launch):
    assert launch(every_regrouping, 4) == [15, 10, 15, 5]


def disagreements(rank, folder):
    def attempt(state, config=CONFIG, senders=(0, 1), receivers=(2,), **options):
        try:
            return transfer_state(config, state, senders, receivers, **options)
        except HybridStateError as error:
            return f"{type(error).__name__}: {error}"

    whole = random_state(CONFIG)
    own = slice_state(CONFIG, whole, rank, 2) if rank < 2 else None
    return [
        attempt(whole if rank == 1 else own),
        attempt(own, CONFIGS[1] if rank == 2 else CONFIG),
        attempt(replace(own, num_tokens=6) if rank == 1 else own),
        attempt(own, senders=(1, 0) if rank == 0 else (0, 1)),
        [attempt(own, senders=bad) for bad in ([0, 0], [0, 7], [], 2)] + [attempt(own, timeout=0)],
        attempt(own),
    ]


def test_when_ranks_disagree_all_raise_and_the_group_lives_on(launch):
    shape, model, length, order, local, good = zip(*launch(disagreements, 3), strict=True)
    assert "StepError: state.conv has shape" in shape[1]
    assert all("ranks [1] refused" in shape[rank] for rank in (0, 2))
    assert all("differ in their model, their lists" in error for error in model + order)
    assert all("[5, 6] tokens" in error for error in length)
    assert all(error.startswith("ConfigError") for errors in local for error in errors)
    assert_same_state(good[2], random_state(CONFIG))


def with_a_failing_receiver(rank, folder, fail, timeout):
    """Rank 2 fails once the ranks have agreed, and before it has the state."""
    cache = start_request(TokenDriver(Case(CONFIG)())).cache
    exchange, calls = dist.batch_isend_irecv, []

    def failing(operations):
        calls.append(operations)
        return fail() if len(calls) == 2 else exchange(operations)

    if rank == 2:
        dist.batch_isend_irecv = failing
    dist.barrier()
    before, sent, start = cache.read("a"), cache.read("a"), time.monotonic()
    with pytest.raises(TransferError, match="keep their states"):
        transfer_state(CONFIG, sent if rank == 0 else None, [0], [1, 2], timeout=timeout)
    seconds = time.monotonic() - start
    (folder / f"gave up {rank}").touch()
    assert_same_state(sent, before)
    assert_same_state(cache.read("a"), before)
    return seconds


def receiver_dies(rank, folder):
    return with_a_failing_receiver(rank, folder, lambda: os._exit(1), timeout=10)


def receiver_hangs(rank, folder):
    def hang():
        for _ in range(600):
            if len(list(folder.glob("gave up *"))) < 2:
                time.sleep(0.1)
        os._exit(1)

    return with_a_failing_receiver(rank, folder, hang, timeout=2)


def test_a_peer_that_dies_is_an_error_and_the_sender_keeps_its_state(launch):
    sender, receiver = launch(receiver_dies, 3)
    assert max(sender, receiver) < 15


def test_a_peer_that_hangs_is_an_error_at_the_timeout(launch):
    assert 1.9 < max(launch(receiver_hangs, 3)) < 10


def test_without_a_process_group():
    with pytest.raises(ConfigError, match="init_process_group"):
        transfer_state(CONFIG, None, [0], [1])


def example(rank, folder):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(Path(__file__).parents[1] / "examples" / "disaggregated.py")["serve"]("cpu")
    return printed.getvalue()


def test_the_example(launch):
    assert "equal to plain decoding on one rank" in launch(example, 5)[2]
