"""Real processes, over gloo on the loopback interface."""

import contextlib
import io
import multiprocessing
import os
import pickle
import runpy
import sys
import threading
import time
import traceback
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from unittest import mock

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
from hybridstate.wire import Wire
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

    def without_memory(state):
        with mock.patch("torch.empty", side_effect=MemoryError), pytest.raises(MemoryError):
            attempt(state)

    whole = random_state(CONFIG)
    own = slice_state(CONFIG, whole, rank, 2) if rank < 2 else None
    return [
        attempt(whole if rank == 1 else own),
        attempt(own, CONFIGS[1] if rank == 2 else CONFIG),
        attempt(replace(own, num_tokens=6) if rank == 1 else own),
        attempt(own, senders=(1, 0) if rank == 0 else (0, 1)),
        without_memory(own) if rank == 2 else attempt(own),
        attempt(replace(own, origin={"note": 1}) if rank == 0 else own),
        [attempt(own, senders=bad) for bad in ([0, 0], [0, 7], [], 2)] + [attempt(own, timeout=0)],
        attempt(own),
    ]


def test_when_ranks_disagree_all_raise_and_the_group_lives_on(launch):
    outcomes = zip(*launch(disagreements, 3), strict=True)
    shape, model, length, order, memory, origin, local, good = outcomes
    assert all("ranks [2] could not prepare" in error for error in memory[:2])
    assert "dict of strings" in origin[0] and "ranks [0] could not prepare" in origin[2]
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
        return fail() if len(calls) == 3 else exchange(operations)

    if rank == 2:
        dist.batch_isend_irecv = failing
    dist.barrier()
    before, sent, start = cache.read("a"), cache.read("a"), time.monotonic()
    with pytest.raises(TransferError, match="keep their states"):
        transfer_state(CONFIG, sent if rank == 0 else None, [0], [1, 2], timeout=timeout)
    seconds = time.monotonic() - start
    with pytest.raises(TransferError, match="broke off"):
        transfer_state(CONFIG, sent if rank == 0 else None, [0], [1])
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


def interrupted_in_each_round(rank, folder):
    """Rank 1 is interrupted before one round after another, each time in a new group."""
    state, exchange = random_state(CONFIG), dist.batch_isend_irecv

    def move(group, timeout=60):
        return transfer_state(
            CONFIG, None if rank else state, [0], [1], group=group, timeout=timeout
        )

    for rounds in range(4):
        group, calls = dist.new_group(), [exchange] * rounds
        calls.append(mock.Mock(side_effect=KeyboardInterrupt))
        with (
            mock.patch.object(dist, "batch_isend_irecv", lambda ops, c=calls: c.pop(0)(ops))
            if rank
            else contextlib.nullcontext(),
            # On a busy machine, rank 0 may give up before rank 1 reaches that round.
            pytest.raises((KeyboardInterrupt, TransferError) if rank else TransferError),
        ):
            move(group, timeout=60 if rank else 0.3)
        with pytest.raises(TransferError, match=r"broke off.*new group"):
            move(group)
    return move(dist.new_group())


def test_a_group_whose_transfer_broke_off_refuses_the_next_and_a_new_one_works(launch):
    assert_same_state(launch(interrupted_in_each_round, 2)[1], random_state(CONFIG))


def from_two_threads(rank, folder):
    """Rank 0 calls again while its first call still waits for rank 1."""
    state, exchange, waiting = random_state(CONFIG), dist.batch_isend_irecv, threading.Event()
    side = dist.new_group()
    if rank:
        dist.barrier(side)
        return transfer_state(CONFIG, None, [0], [1])
    dist.batch_isend_irecv = lambda operations: (waiting.set(), exchange(operations))[1]
    first = threading.Thread(target=transfer_state, args=(CONFIG, state, [0], [1]))
    first.start()
    assert waiting.wait(60)
    with pytest.raises(TransferError, match="another thread"):
        transfer_state(CONFIG, state, [0], [1])
    dist.barrier(side)
    first.join()


def test_a_second_thread_is_refused_and_spoils_nothing(launch):
    assert_same_state(launch(from_two_threads, 2)[1], random_state(CONFIG))


def with_origins_under_other_settings(rank, folder):
    state = slice_state(CONFIG, random_state(CONFIG), rank, 2)
    state = replace(state, origin=state.origin | {"finetune": "é", f"rank {rank}": "here"})
    torch.set_default_dtype(torch.float16)
    with torch.device("meta"), torch.autocast("cpu", torch.float16), torch.inference_mode():
        return transfer_state(CONFIG, state, [0, 1], [1], device="cpu" if rank else None)


def test_every_senders_origin_entries_arrive_under_any_of_torchs_settings(launch):
    whole, added = random_state(CONFIG), {"finetune": "é", "rank 0": "here", "rank 1": "here"}
    received = launch(with_origins_under_other_settings, 2)[1]
    assert_same_state(received, replace(whole, origin=whole.origin | added))


def devices_with_nccl(rank, folder):
    """Only torch's answers about the group's back ends and the current GPU are made up."""
    cpu, gpu = torch.device("cpu"), torch.device("cuda", 3)
    found = [Wire(None, 1, [gpu]).device]
    for backends in ("cuda:nccl", "cpu:gloo,cuda:nccl"):
        with (
            mock.patch.object(dist, "get_backend", return_value="undefined"),
            mock.patch.object(dist, "get_backend_config", return_value=backends),
            mock.patch("torch.cuda.current_device", return_value=1),
        ):
            found += [Wire(None, 1, devices).device for devices in ([None, cpu], [cpu, gpu])]
    return list(map(str, found))


def test_nccl_is_found_in_any_group_and_uses_the_caches_gpu(launch):
    assert launch(devices_with_nccl, 1) == [["cpu", "cuda:1", "cuda:3", "cuda:1", "cuda:3"]]


@pytest.mark.gpu
def test_a_default_group_on_a_gpu_delivers_to_the_gpu():
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    try:
        state = random_state(CONFIG)
        received = transfer_state(CONFIG, state, [0], [0])
        assert received.ssm.is_cuda and torch.equal(received.ssm.cpu(), state.ssm)
        assert_same_state(transfer_state(CONFIG, received, [0], [0], device="cpu"), state)
    finally:
        dist.destroy_process_group()


def test_without_a_process_group():
    with pytest.raises(ConfigError, match="init_process_group"):
        transfer_state(CONFIG, None, [0], [1])


def example(rank, folder):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(Path(__file__).parents[1] / "examples" / "disaggregated.py")["serve"]("cpu")
    return printed.getvalue()


def test_the_example(launch):
    assert "equal to plain decoding on one rank" in launch(example, 5)[2]
