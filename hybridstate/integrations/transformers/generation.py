"""`generate` and its relatives."""

import warnings
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from hybridstate.config import MAX_LENGTH, MAX_REQUESTS, CacheConfig, check_options
from hybridstate.errors import ConfigError, StepError, whole_number
from hybridstate.integrations.transformers.model import CachedModel, require_same_layers, unwrap
from hybridstate.integrations.transformers.prompts import as_list, read_prompts
from hybridstate.integrations.transformers.request_options import REQUEST_OPTIONS, for_each_prompt
from hybridstate.managers import HybridCacheManager, RecurrentCacheManager
from hybridstate.spec import Drafter, Request, Sampling, SpecWorker, Stats
from hybridstate.spec.drafter import drafter_width
from hybridstate.spec.scheduler import reach
from hybridstate.spec.worker import MAX_SAMPLES

DEFAULT_NEW_TOKENS = 128
_WORKER_OPTIONS = {"max_tokens", "graphs", "adapt_width", "compile"}
_USE_SAMPLING = "pass sampling=Sampling(temperature, top_k=, top_p=, ...), from hybridstate.spec"
#: Options that transformers and vLLM have, and what does their job here.
_COUNTERPARTS = {
    **dict.fromkeys(["do_sample", "sampling_params", *vars(Sampling())], _USE_SAMPLING),
    "generation_config": "pass sampling=Sampling.from_model(generation_config)",
    **dict.fromkeys(["eos_token_id", "stop_token_ids"], "pass token ids as stop_tokens"),
    "stop": "pass stop_tokens, or stop_strings and a tokenizer",
    **dict.fromkeys(["output_scores", "output_logits"], "pass logprobs and return_requests=True"),
    "return_dict_in_generate": "pass return_requests=True",
    **dict.fromkeys(["pixel_values", "pixel_values_videos"], "only text can run here"),
    "num_beams": "there are no beams",
    "pad_token_id": "outputs are not padded, and attention_mask marks a prompt's padding",
    "input_ids": "pass the tokenizer's whole output as prompts, without **",
    "assistant_model": "pass drafter=DraftModelDrafter(CachedModel(assistant))",
    "prompt_lookup_num_tokens": "pass drafter=SuffixDrafter()",
    "num_return_sequences": "pass n",
    "streamer": "call stream",
}


def make_worker(
    model: Any,
    drafter: Drafter | None = None,
    *,
    max_tokens: int = 4096,
    adapt_width: bool = False,
    stop_tokens: Sequence[int] | None = None,
    sampling: Sampling | None = None,
    seed: int | None = None,
    graphs: bool = True,
    compile: bool = False,
    **cache_options: Any,
) -> SpecWorker:
    """A worker for `model` on a new cache, with pages for `max_tokens` in each request.

    `stop_tokens` defaults to the model's end-of-sequence tokens. `cache_options` are fields of
    `CacheConfig`, with 8 for `max_requests` and the drafter's width for `max_width`.
    """
    _check_options(cache_options)
    cached, width = CachedModel(model, compile=compile), drafter_width(drafter)
    defaults: dict[str, Any] = {"max_requests": 8, "max_width": width}
    config = replace(cached.cache_config, **defaults | cache_options)
    require_same_layers(config, cached.cache_config)
    if "num_pages" not in cache_options:
        tokens = whole_number("max_tokens", max_tokens, 1, MAX_LENGTH)
        pages = -(-(tokens + width) // config.page_size)
        config = replace(config, num_pages=config.max_requests * pages)
    if stop_tokens is None:
        settings = getattr(model, "generation_config", cached.source.generation_config)
        stop_tokens = as_list(settings.eos_token_id)
    cache = (HybridCacheManager if config.attention else RecurrentCacheManager)(
        config, cached.device
    )
    return SpecWorker(
        cached,
        cache,
        drafter,
        stop_tokens=stop_tokens,
        sampling=sampling,
        seed=seed,
        graphs=graphs,
        adapt_width=adapt_width,
    )


def stream(
    model: Any,
    prompts: Any = None,
    max_new_tokens: int = DEFAULT_NEW_TOKENS,
    drafter: Drafter | None = None,
    *,
    attention_mask: Any = None,
    stats: Stats | None = None,
    worker: SpecWorker | None = None,
    namespace: Hashable = None,
    n: int = 1,
    return_requests: bool = False,
    **options: Any,
) -> Iterator[Any]:
    """An output's index and its newest tokens, as they come. Leaving early cancels these prompts.

    `prompts` is a tokenizer's output, or lists of token ids with or without an `attention_mask`.
    Each has `n` outputs, which are next to each other. With `return_requests`, the output's
    `Request` comes third.

    `options` are those of `SpecWorker.submit`, each with one value or a list with one per prompt,
    and those of `make_worker`. A `worker` from `make_worker` replaces the latter and `drafter`, and
    keeps its stored prefixes from call to call.
    """
    given = attention_mask, stats, worker, namespace, n, return_requests
    updates, requests = _start(model, prompts, max_new_tokens, drafter, *given, **options)
    return _indexed(updates, requests, return_requests)


def generate(
    model: Any,
    prompts: Any = None,
    max_new_tokens: int = DEFAULT_NEW_TOKENS,
    drafter: Drafter | None = None,
    *,
    stats: Stats | None = None,
    return_requests: bool = False,
    **options: Any,
) -> list[Any]:
    """Each output's new tokens, a stop token included, or with `return_requests` its `Request`.

    The arguments are those of `stream`.
    """
    options |= {"stats": stats, "return_requests": return_requests}
    updates, requests = _start(model, prompts, max_new_tokens, drafter, **options)
    with closing(updates):
        deque(updates, maxlen=0)
    return requests if return_requests else [request.output for request in requests]


def _start(
    model: Any,
    prompts: Any,
    max_new_tokens: int,
    drafter: Drafter | None,
    attention_mask: Any = None,
    stats: Stats | None = None,
    worker: SpecWorker | None = None,
    namespace: Hashable = None,
    n: int = 1,
    return_requests: bool = False,
    **options: Any,
) -> tuple[Any, list[Request]]:
    """Submit the prompts. Returns the stream that owns their requests, and those."""
    source = unwrap(model)
    asked = {name: options.pop(name, None) for name in REQUEST_OPTIONS}
    _check_options(options.keys() - _WORKER_OPTIONS)
    prompts = read_prompts(prompts, attention_mask, source)
    own_options = for_each_prompt(len(prompts), **asked)
    if asked["logprobs"] is not None and not return_requests:
        raise ConfigError("logprobs are kept in the requests; pass return_requests=True as well")
    n = whole_number("n", n, 1, MAX_SAMPLES, StepError)
    limit = whole_number("max_new_tokens", max_new_tokens, 0, MAX_LENGTH, StepError)
    if not isinstance(stats, Stats | None):
        raise ConfigError(f"stats must be a Stats or None, not {stats!r}")
    if worker is None:
        _warn_of_mistaken_limits(prompts, limit, options)
        options = _sized(prompts * n, limit, drafter_width(drafter), options)
        worker = make_worker(model, drafter, **options)
    elif not isinstance(worker, SpecWorker) or getattr(worker.model, "source", None) is not source:
        raise ConfigError("worker must come from make_worker, for this same model")
    elif options or drafter not in (None, worker.drafter):
        limit_hint = ". The limit on output is max_new_tokens" if "max_tokens" in options else ""
        raise ConfigError(
            f"a worker has its own drafter and options; give them to make_worker{limit_hint}"
        )
    requests: list[Request] = []

    def submit_each() -> Iterator[Request]:
        for prompt, own in zip(prompts, own_options, strict=True):
            requests.extend(worker.submit_samples(prompt, limit, n, namespace=namespace, **own))
            yield from requests[-n:]

    return worker.stream(submit_each(), stats=stats), requests


def _indexed(updates: Any, requests: list[Request], with_requests: bool) -> Iterator[Any]:
    indices = {request: index for index, request in enumerate(requests)}
    with closing(updates):
        for request, tokens in updates:
            update = indices[request], tokens
            yield (*update, request) if with_requests else update


def _check_options(names: Iterable[str]) -> None:
    for name in sorted(_COUNTERPARTS.keys() & names):
        raise ConfigError(f"{name!r} is not an option; {_COUNTERPARTS[name]}")
    check_options(names)


def _warn_of_mistaken_limits(prompts: list[list[int]], limit: int, options: dict[str, Any]) -> None:
    """`max_tokens` limits the output in vLLM, as `max_length` does in transformers."""
    needed = max(map(len, prompts), default=0) + limit
    for name in sorted(options.keys() & {"max_tokens", "max_length"}):
        tokens = whole_number(name, options[name], 1, MAX_LENGTH)
        # A request that may pass `max_length` is refused, which says enough.
        is_short, is_default = tokens < needed, limit == DEFAULT_NEW_TOKENS
        if (is_short or is_default) if name == "max_tokens" else (is_default and not is_short):
            warnings.warn(
                f"{name}={tokens} sizes the cache, and does not limit the output; the limit is "
                f"max_new_tokens, which is {limit}",
                stacklevel=4,
            )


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
