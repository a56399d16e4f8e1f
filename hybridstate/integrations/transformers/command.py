"""`hybridstate generate`: text in, text out."""

import argparse
import json
import sys
import time
from dataclasses import fields, replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from hybridstate.errors import CapacityError, ConfigError
from hybridstate.integrations.transformers import CachedModel, load_mtp, stream
from hybridstate.integrations.transformers.prompts import as_list
from hybridstate.kernels.buffers import resolve_device
from hybridstate.spec import (
    Drafter,
    DraftModelDrafter,
    MTPDrafter,
    Request,
    Sampling,
    Stats,
    SuffixDrafter,
)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.model_sampling:
        _sampling(arguments, Sampling(0))  # A mistake should not wait for the model to load.
    device = resolve_device(arguments.device)
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    model = _load_model(arguments.model, arguments.dtype, device)
    tokenizer = _load(AutoTokenizer, arguments.model)
    prompts = [_encode(tokenizer, text, arguments) for text in arguments.prompt]
    # A checkpoint's config may not name the token that ends a turn, while its tokenizer does.
    ends = as_list(model.generation_config.eos_token_id) + as_list(tokenizer.eos_token_id)
    base = Sampling.from_model(model) if arguments.model_sampling else Sampling(0)
    stats = Stats()
    updates = stream(
        model,
        prompts,
        arguments.max_new_tokens,
        _drafter(arguments, model),
        stats=stats,
        n=arguments.samples,
        sampling=_sampling(arguments, base),
        seed=arguments.seed,
        stop_tokens=ends + arguments.stop_token,
        stop_strings=arguments.stop,
        tokenizer=tokenizer,
        logprobs=arguments.logprobs,
        return_requests=True,
        adapt_width=arguments.adapt_width,
        compile=arguments.compile,
        rollback=arguments.rollback,
    )

    as_json = arguments.json or arguments.logprobs is not None
    requests: dict[int, Request] = {}
    shown, start = 0, time.perf_counter()
    for index, _, request in updates:
        requests[index] = request
        if index == 0 and not as_json:
            # The first answer is shown as it comes, less any half-made character or stop string.
            text = _text(tokenizer, request, arguments.stop).rstrip("\ufffd")
            text = text[: max(len(text) + 1 - max(map(len, arguments.stop), default=1), 0)]
            print(text[shown:], end="", flush=True)
            shown = max(shown, len(text))
    seconds = time.perf_counter() - start
    texts = {index: _text(tokenizer, requests[index], arguments.stop) for index in sorted(requests)}
    if as_json:
        for index, text in texts.items():
            print(_as_json(index // arguments.samples, text, requests[index]))
    else:
        print("\n\n".join(texts.values())[shown:])
    print(
        f"{stats.new_tokens:,} tokens in {seconds:.1f} s with warm-up, {stats.steps:,} steps, "
        f"acceptance length {stats.acceptance_length:.2f}",
        file=sys.stderr,
    )


def _sampling(arguments: argparse.Namespace, base: Sampling) -> Sampling:
    """`base`, with the settings that have a flag."""
    flags = {field.name: getattr(arguments, field.name) for field in fields(Sampling)}
    sampling = replace(base, **{name: own for name, own in flags.items() if own is not None})
    filters = arguments.top_k or arguments.min_p or arguments.top_p not in (None, 1)
    if not sampling.temperature and (filters or arguments.samples > 1):
        raise ConfigError(
            "--top-k, --top-p, --min-p and --samples apply to sampling; add --temperature"
        )
    return sampling


def _text(tokenizer: Any, request: Request, stops: list[str]) -> str:
    """The output, up to the first stop string."""
    text = tokenizer.decode(request.output, skip_special_tokens=True)
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def _as_json(prompt: int, text: str, request: Request) -> str:
    line = {"prompt": prompt, "text": text, "tokens": request.output}
    line |= {"finish_reason": request.finish_reason, "seed": request.seed}
    if request.logprobs:
        line |= {"logprobs": request.logprobs, "top_logprobs": request.top_logprobs}
    return json.dumps(line)


def _drafter(arguments: argparse.Namespace, model: Any) -> Drafter | None:
    if arguments.draft_model is not None:
        small = _load_model(arguments.draft_model, arguments.dtype, model.device)
        return DraftModelDrafter(
            CachedModel(small, compile=arguments.compile), depth=arguments.depth or 3
        )
    if arguments.draft == "mtp":
        return MTPDrafter(load_mtp(model, compile=arguments.compile), depth=arguments.depth or 3)
    return None if arguments.draft == "none" else SuffixDrafter(width=(arguments.depth or 7) + 1)


def _encode(tokenizer: Any, text: str, arguments: argparse.Namespace) -> list[int]:
    system, thinking = arguments.system, arguments.thinking
    if not arguments.chat and system is None and thinking is None:
        return tokenizer(text).input_ids
    if tokenizer.chat_template is None:
        raise ConfigError(
            "the tokenizer has no chat template; leave out --chat, --system and --thinking"
        )
    if thinking is not None and "enable_thinking" not in str(tokenizer.chat_template):
        raise ConfigError(
            "the chat template has no enable_thinking switch; leave out --thinking or --no-thinking"
        )
    turns = [] if system is None else [{"role": "system", "content": system}]
    turns.append({"role": "user", "content": text})
    switch = {} if thinking is None else {"enable_thinking": thinking}
    return tokenizer.apply_chat_template(
        turns, add_generation_prompt=True, return_dict=False, **switch
    )


def _load_model(name: str, dtype: torch.dtype | None, device: torch.device) -> Any:
    try:
        return _load(AutoModelForCausalLM, name, dtype=dtype or "auto").to(device)
    except torch.OutOfMemoryError:
        raise CapacityError(f"{name} does not fit on {device}; try --device cpu") from None


def _load(loader: Any, name: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(name, **options)
    except Exception as error:  # transformers raises many kinds for a missing or damaged file.
        raise ConfigError(f"cannot load {name}: {error}") from error
