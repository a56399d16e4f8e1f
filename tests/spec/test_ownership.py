"""Streams own their requests, and neither Ctrl-C nor a second thread spoils a worker."""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from hybridstate import StepError
from hybridstate.spec import DraftModelDrafter, guard
from tests.harness.tiny_models import assert_idle
from tests.spec.toys import Ahead, Counting, counted, counting_worker


def tokens_of(updates):
    return [token for _, tokens in updates for token in tokens]


def test_streams_share_a_worker_and_each_gets_its_own_tokens(device):
    worker = counting_worker(device, Ahead())
    first = worker.stream([worker.submit([0], 9)])
    second = worker.stream([worker.submit([5], 20)])
    assert tokens_of(second) == counted(5, 20)
    assert tokens_of(first) == counted(0, 9)
    assert_idle(worker)


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("when", ["between steps", "inside a step", "on another thread"])
def test_a_dropped_stream_cancels_only_its_own(when, started, device):
    worker = counting_worker(device, graphs=False)
    old = worker.submit([0], 20)
    holder = [worker.stream([old])]
    if started:
        next(holder[0])
    updates = worker.stream([worker.submit([5], 6)])
    with ThreadPoolExecutor(1) as pool:
        if when == "between steps":
            holder.clear()
        elif when == "inside a step":
            worker.model.during = holder.clear
        else:
            worker.model.during = lambda: pool.submit(holder.clear).result()
        assert tokens_of(updates) == counted(5, 6)
    assert old.finish_reason == "cancelled"
    assert_idle(worker)


def test_a_stream_of_everything_leaves_later_requests_alone(device):
    worker = counting_worker(device)
    old, updates = worker.submit([0], 20), worker.stream()
    next(updates)
    new = worker.submit([5], 6)
    updates.close()
    assert (old.finish_reason, new.finish_reason) == ("cancelled", None)
    updates, successor = worker.stream(), worker.stream()
    next(updates), next(successor)
    updates.close()
    list(successor)
    assert new.output == counted(5, 6)


def test_a_stream_hears_that_its_request_failed_in_the_step_of_another(device):
    worker = counting_worker(device, graphs=False)
    first = worker.stream([worker.submit([0], 9)])
    worker.model.during = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        worker.step()
    with pytest.raises(StepError, match="ZeroDivisionError"):
        list(first)


def test_one_requests_fault_is_raised_in_its_own_stream_alone(device):
    worker = counting_worker(device)
    worker.model.logits[2] = float("nan")
    failing = worker.stream([worker.submit([0], 9)])
    assert tokens_of(worker.stream([worker.submit([5], 6)])) == counted(5, 6)
    assert tokens_of([next(failing), next(failing)]) == [1, 2]
    with pytest.raises(StepError, match="not finite"):
        next(failing)
    assert_idle(worker)


@pytest.mark.parametrize("call", ["step", "run", "cancel", "warmup", "submit"])
def test_a_second_thread_is_refused_and_changes_nothing(call, device):
    worker, errors = counting_worker(device, graphs=False), []
    request, arguments = worker.submit([0], 3), ([1], 1) * (call == "submit")
    with ThreadPoolExecutor(1) as pool:
        method = getattr(worker, call)
        worker.model.during = lambda: errors.append(pool.submit(method, *arguments).exception())
        worker.step()
        worker.model.during = lambda: None
        pool.submit(worker.run).result()
    assert "another thread" in str(errors[0])
    assert request.output == counted(0, 3)
    assert_idle(worker)


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_ctrl_c_at_any_moment_leaves_the_books_right(ctrl_c, device):
    drafter = DraftModelDrafter(Counting(device), depth=1)
    worker = counting_worker(device, drafter, {"num_checkpoints": 2}, graphs=False)

    def serve():
        requests = (worker.submit([0, 1, 2, 3, start], 3) for start in (4, 9))
        return sorted(tokens_of(worker.stream(requests)))

    for moment in count(0, 11):
        lines, before = count(), sys.gettrace()

        def trace(frame, event, argument, moment=moment, lines=lines):
            if "hybridstate/spec" not in frame.f_code.co_filename:
                return None
            if event == "line" and next(lines) == moment:
                ctrl_c()
            return trace

        sys.settrace(trace)
        try:
            tokens = serve()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
        assert_idle(worker)
    assert moment > 500
    assert tokens == counted(4, 3) + counted(9, 3)


def test_a_later_second_ctrl_c_stops_a_model_that_hangs(ctrl_c, device, monkeypatch):
    def hang():
        ctrl_c()
        time.sleep(0.02)
        ctrl_c()
        pytest.fail("the second Ctrl-C was held too")

    monkeypatch.setattr(guard, "PATIENCE", 0.01)
    worker = counting_worker(device)
    worker.model.during, request = hang, worker.submit([0], 3)
    with pytest.raises(KeyboardInterrupt):
        worker.run()
    assert request.finish_reason == "error"
    assert_idle(worker)


def test_workers_may_take_turns_with_one_drafter(device):
    drafter = DraftModelDrafter(Counting(device))
    large = counting_worker(device, drafter)
    small = counting_worker(device, drafter, {"max_requests": 1})
    for worker in (large, small, large):
        requests = [worker.submit([start], 6) for start in range(3)]
        worker.run()
        assert [request.output for request in requests] == [counted(n, 6) for n in range(3)]


def test_a_cancel_takes_no_longer_in_a_long_queue():
    def seconds(queued):
        worker = counting_worker("cpu")
        requests, times = [worker.submit([1], 2) for _ in range(queued)], []
        for request in requests[queued // 2 :][:100]:
            start = time.perf_counter()
            worker.cancel(request)
            times.append(time.perf_counter() - start)
        return min(times)

    assert seconds(5000) < 2 * seconds(500)
