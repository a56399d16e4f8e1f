"""`hybridstate generate`: text in, text out."""

import argparse
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from hybridstate.errors import CapacityError, ConfigError
from hybridstate.integrations.transformers import CachedModel, load_mtp, stream
from hybridstate.integrations.transformers.prompts import as_list
from hybridstate.kernels.buffers import resolve_device
from hybridstate.spec import Drafter, DraftModelDrafter, MTPDrafter, Sampling, Stats, SuffixDrafter


def run(arguments: argparse.Namespace) -> None:
    sampling = Sampling(arguments.temperature, top_k=arguments.top_k, top_p=arguments.top_p)
    if not sampling.temperature and (sampling.top_k or sampling.top_p < 1):
        raise ConfigError("--top-k and --top-p apply to sampling; add --temperature")
    device = resolve_device(arguments.device)
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    model = _load_model(arguments.model, arguments.dtype, device)
    tokenizer = _load(AutoTokenizer, arguments.model)
    prompts = [_encode(tokenizer, text, arguments.chat) for text in arguments.prompt]
    # A checkpoint's config may not name the token that ends a turn, while its tokenizer does.
    ends = as_list(model.generation_config.eos_token_id) + as_list(tokenizer.eos_token_id)
    stats = Stats()
    updates = stream(
        model,
        prompts,
        arguments.max_new_tokens,
        _drafter(arguments, model),
        stats=stats,
        stop_tokens=ends,
        sampling=sampling,
        seed=arguments.seed,
        rollback=arguments.rollback,
    )

    outputs: list[list[int]] = [[] for _ in prompts]
    shown, start = 0, time.perf_counter()
    for index, tokens in updates:
        outputs[index] += tokens
        if index == 0:  # The first answer is shown as it comes, less any half-made character.
            text = tokenizer.decode(outputs[0], skip_special_tokens=True).rstrip("\ufffd")
            print(text[shown:], end="", flush=True)
            shown = max(shown, len(text))
    seconds = time.perf_counter() - start
    print("\n\n".join(tokenizer.batch_decode(outputs, skip_special_tokens=True))[shown:])
    print(
        f"{stats.new_tokens:,} tokens in {seconds:.1f} s with warm-up, {stats.steps:,} steps, "
        f"acceptance length {stats.acceptance_length:.2f}",
        file=sys.stderr,
    )


def _drafter(arguments: argparse.Namespace, model: Any) -> Drafter | None:
    if arguments.draft_model is not None:
        small = _load_model(arguments.draft_model, arguments.dtype, model.device)
        return DraftModelDrafter(CachedModel(small), depth=arguments.depth or 3)
    if arguments.draft == "mtp":
        return MTPDrafter(load_mtp(model), depth=arguments.depth or 3)
    return None if arguments.draft == "none" else SuffixDrafter(width=(arguments.depth or 7) + 1)


def _encode(tokenizer: Any, text: str, chat: bool) -> list[int]:
    if not chat:
        return tokenizer(text).input_ids
    if tokenizer.chat_template is None:
        raise ConfigError("the tokenizer has no chat template; leave out --chat")
    turns = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)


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
