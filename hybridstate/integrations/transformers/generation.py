"""`generate` and its relatives."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from hybridstate.config import MAX_LENGTH, MAX_REQUESTS, CacheConfig, check_options
from hybridstate.errors import ConfigError, StepError, whole_number
from hybridstate.integrations.transformers.model import CachedModel
from hybridstate.managers import HybridCacheManager
from hybridstate.spec import Drafter, Request, Sampling, SpecWorker, Stats
from hybridstate.spec.accept import token_ids
from hybridstate.spec.scheduler import reach
from hybridstate.spec.worker import drafter_width


def make_worker(
    model: Any,
    drafter: Drafter | None = None,
    *,
    max_tokens: int = 4096,
    stop_tokens: Sequence[int] | None = None,
    sampling: Sampling | None = None,
    seed: int | None = None,
    graphs: bool = True,
    **cache_options: Any,
) -> SpecWorker:
    """A worker for `model` on a new cache, with pages for `max_tokens` in each request.

    `stop_tokens` defaults to the model's end-of-sequence tokens. `cache_options` are fields of
    `CacheConfig`, with 8 for `max_requests` and the drafter's width for `max_width`.
    """
    check_options(cache_options)
    cached, width = CachedModel(model), drafter_width(drafter)
    config = replace(
        cached.cache_config, **{"max_requests": 8, "max_width": width, **cache_options}
    )
    if "num_pages" not in cache_options:
        tokens = whole_number("max_tokens", max_tokens, 1, MAX_LENGTH)
        pages = -(-(tokens + width) // config.page_size)
        config = replace(config, num_pages=config.max_requests * pages)
    if stop_tokens is None:
        ends = model.generation_config.eos_token_id
        stop_tokens = [ends] if isinstance(ends, int) else ends or []
    cache = HybridCacheManager(config, cached.device)
    return SpecWorker(
        cached, cache, drafter, stop_tokens=stop_tokens, sampling=sampling, seed=seed, graphs=graphs
    )


def stream(
    model: Any,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int = 128,
    drafter: Drafter | None = None,
    *,
    stats: Stats | None = None,
    worker: SpecWorker | None = None,
    namespace: Hashable = None,
    **options: Any,
) -> Iterator[tuple[int, list[int]]]:
    """A prompt's index and its newest tokens, as they come. `options` are `make_worker`'s.

    An idle `worker` from `make_worker` replaces them and `drafter`, and keeps its stored prefixes.
    """
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if not isinstance(prompts, Sequence) or isinstance(prompts, str):
        raise StepError("prompts must be a list of lists of token ids; tokenize text first")
    prompts = [token_ids("a prompt", prompt) for prompt in prompts]
    limit = whole_number("max_new_tokens", max_new_tokens, 0, MAX_LENGTH, StepError)
    if worker is None:
        options = _sized(prompts, limit, drafter_width(drafter), options)
        worker = make_worker(model, drafter, **options)
    else:
        _check_worker(worker, model, drafter, options)
    try:
        numbers = {worker.submit(p, limit, namespace=namespace): n for n, p in enumerate(prompts)}
    except BaseException:
        worker.cancel()
        raise
    return _numbered(worker, numbers, stats)


def generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int = 128,
    drafter: Drafter | None = None,
    *,
    stats: Stats | None = None,
    **options: Any,
) -> list[list[int]]:
    """Each prompt's new tokens, a stop token included. `stats` is added to, if given."""
    updates = stream(model, prompts, max_new_tokens, drafter, stats=stats, **options)
    outputs: list[list[int]] = [[] for _ in prompts]
    for index, tokens in updates:
        outputs[index] += tokens
    return outputs


def _check_worker(
    worker: SpecWorker, model: Any, drafter: Drafter | None, options: dict[str, Any]
) -> None:
    if not isinstance(worker, SpecWorker) or getattr(worker.model, "_source", None) is not model:
        raise ConfigError("worker must come from make_worker, for this same model")
    if options or drafter not in (None, worker.drafter):
        raise ConfigError("a worker has its own drafter and options; give them to make_worker")
    if not worker.idle:
        raise StepError("the worker has unfinished requests; run or cancel them first")


def _numbered(
    worker: SpecWorker, numbers: dict[Request, int], stats: Stats | None
) -> Iterator[tuple[int, list[int]]]:
    own, worker.stats = worker.stats, stats or worker.stats
    try:
        for request, tokens in worker.stream():
            yield numbers[request], tokens
    finally:
        worker.stats = own
        worker.cancel()


def _sized(
    prompts: Sequence[Sequence[int]], limit: int, width: int, options: dict[str, Any]
) -> dict[str, Any]:
    """`options`, with the cache no larger than these prompts need."""
    rows = options.get("max_requests", min(max(len(prompts), 1), CacheConfig.max_requests))
    rows = whole_number("max_requests", rows, 1, MAX_REQUESTS)
    page_size = options.get("page_size", CacheConfig.page_size)
    page_size = whole_number("page_size", page_size, 1, MAX_LENGTH)
    longest = sorted(map(len, prompts), reverse=True)[:rows]
    pages = sum(-(-reach(length, limit, width) // page_size) for length in longest)
    tokens = min(sum(longest), 8192) + rows * width + 32
    max_length = options.get("max_length", CacheConfig.max_length)
    max_length = whole_number("max_length", max_length, 1, MAX_LENGTH)
    if reach(max(longest, default=0), limit, width) > max_length:
        pages = 1  # `submit` will refuse, so allocate nothing for it
    return {"max_requests": rows, "num_pages": max(pages, 1), "max_step_tokens": tokens, **options}
