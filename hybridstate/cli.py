"""The `hybridstate` command.

A subcommand is a function in `_COMMANDS` that adds its parser and sets `run`. It imports what is
slow or optional inside `run`, so that the others start quickly.
"""

import argparse
import io
import json
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from fractions import Fraction
from importlib import import_module
from types import ModuleType
from typing import Any, Literal, NoReturn

import torch

from hybridstate.config import MAX_LENGTH, MAX_REQUESTS, MAX_WIDTH, CacheConfig
from hybridstate.errors import CapacityError, HybridStateError
from hybridstate.memory import BufferSpec, dtype_name
from hybridstate.mixers import MAX_HEADS, SIZE_NAMES
from hybridstate.model_config import DTYPE_NAMES

_Rollback = Literal["ring", "snapshot"]
_ROLLBACKS: tuple[_Rollback, ...] = ("ring", "snapshot")
_SIZE = re.compile(r"([0-9]{1,18}|[0-9]{0,18}\.[0-9]{1,18})(e\+?[0-9]{1,2})? *(?:([kmgt])(i)?)?b?")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"hybridstate: error: {message} (see {self.prog} --help)\n")


def _without_separators(text: str) -> str:
    """A whole number may be written as this command prints it, 1,024, or as Python does, 1_024."""
    text = text.strip()
    return re.sub("[,_]", "", text) if re.fullmatch(r"[1-9]\d{0,2}([,_]\d{3})+", text) else text


def _whole(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        digits = _without_separators(text)
        if not (re.fullmatch(r"[0-9]{1,19}", digits) and low <= int(digits) <= high):
            raise argparse.ArgumentTypeError(
                f"must be a whole number from {low:,} to {high:,}, not {text!r}"
            )
        return int(digits)

    return parse


def _dtype(text: str, names: Mapping[str, torch.dtype] = DTYPE_NAMES) -> torch.dtype:
    dtype = names.get(text.lower().removeprefix("torch."))
    if dtype is None:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(names)}, not {text!r}")
    return dtype


def _state_dtype(text: str) -> torch.dtype:
    return _dtype(text, DTYPE_NAMES | {"int16": torch.int16, "int8": torch.int8})


def _byte_count(text: str) -> int:
    """80G is decimal, as in Kubernetes. Of its two meanings, that one never overfills a GPU."""
    match = _SIZE.fullmatch(_without_separators(text).lower())
    if match is None:
        raise argparse.ArgumentTypeError(
            f"must be a size such as 20GiB, 80G or 1.5GB, or a count of bytes, not {text!r}"
        )
    number, exponent, prefix, binary = match.groups("")
    unit = (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1) if prefix else 1
    return int(Fraction(number + exponent) * unit)


def _prompt(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:  # Python keeps the bytes that it could not decode.
        raise argparse.ArgumentTypeError(
            f"is not UTF-8 at character {error.start + 1}; convert it first, as with "
            "iconv -f WINDOWS-1252 -t UTF-8"
        ) from None
    return text.removeprefix("\ufeff")  # "$(cat file)" brings a file's byte-order mark along.


def _add_plan(commands: "argparse._SubParsersAction[_Parser]") -> None:
    about = "show the memory that a model's recurrent state needs, and how many requests fit"
    parser = commands.add_parser("plan", help=about, description=about)
    parser.set_defaults(run=_run_plan)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a config.json, or the folder that holds it")
    add("--width", type=_whole(1, MAX_WIDTH), metavar="N", help="most tokens verified at once (8)")
    add("--dtype", type=_dtype, metavar="D", help="of activations (the model's, or bf16)")
    state = "of the state, which may also be int16 or int8 (the model's, or fp32)"
    add("--state-dtype", type=_state_dtype, metavar="D", help=state)
    size = parser.add_mutually_exclusive_group().add_argument
    size("--budget", type=_byte_count, metavar="SIZE", help="memory on each rank, such as 20GiB")
    size("--requests", type=_whole(1, MAX_REQUESTS), metavar="N", help="requests at once (64)")
    add("--tp", type=_whole(1, MAX_HEADS), default=1, metavar="N", help="tensor-parallel ranks (1)")
    add("--json", action="store_true", help="print JSON instead of tables")


def _run_plan(arguments: argparse.Namespace) -> None:
    options = {
        "max_width": arguments.width,
        "max_requests": arguments.requests,
        "dtype": arguments.dtype,
        "state_dtype": arguments.state_dtype,
    }
    given = {name: value for name, value in options.items() if value is not None}
    model = CacheConfig.from_model(arguments.model, **given)
    shards = [model.shard(rank, arguments.tp) for rank in range(arguments.tp)]
    requests = _requests_by_rollback(shards, arguments.budget)
    if arguments.json:
        print(json.dumps(_plan_as_json(shards, requests, arguments.budget), indent=2))
    else:
        print(_plan_as_text(shards, requests, arguments.budget))


def _rollbacks(config: CacheConfig) -> tuple[_Rollback, ...]:
    return _ROLLBACKS if config.state_dtype.is_floating_point else ("ring",)


def _requests_by_rollback(shards: Sequence[CacheConfig], budget: int | None) -> dict[str, int]:
    """For each rollback, the requests to plan for. Every rank holds every request."""
    if budget is None:
        return dict.fromkeys(_rollbacks(shards[0]), shards[0].max_requests)
    requests: dict[str, int] = {}
    for rollback in _rollbacks(shards[0]):
        configs = {replace(shard, rollback=rollback, max_requests=1) for shard in shards}
        least = max(config.memory().total_bytes for config in configs)
        if least <= budget:
            requests[rollback] = min(config.fit(budget).max_requests for config in configs)
        elif rollback == "ring":
            raise CapacityError(
                f"one request needs {least:,} bytes and the budget is {budget:,}; raise --budget"
            )
        else:
            requests[rollback] = 0
    return requests


def _sized(shard: CacheConfig, rollback: _Rollback, requests: dict[str, int]) -> CacheConfig:
    """The config to show. Where no request fits, it is that of one request."""
    return replace(shard, rollback=rollback, max_requests=max(1, requests[rollback]))


def _plan_as_json(
    shards: Sequence[CacheConfig], requests: dict[str, int], budget: int | None
) -> dict[str, Any]:
    def mixer(shard: CacheConfig) -> dict[str, Any] | None:
        if shard.mixer is None:
            return None
        sizes = (*SIZE_NAMES, "conv_width")
        return {"kind": type(shard.mixer).__name__} | {s: getattr(shard.mixer, s) for s in sizes}

    def buffer(spec: BufferSpec) -> dict[str, Any]:
        return asdict(spec) | {"dtype": dtype_name(spec.dtype), "bytes": spec.bytes}

    def plan(shard: CacheConfig, rollback: _Rollback) -> dict[str, Any]:
        memory = _sized(shard, rollback, requests).memory()
        return {
            "bytes_per_request": memory.bytes_per_request,
            "total_bytes": memory.total_bytes,
            "host_bytes": memory.host_bytes,
            "buffers": list(map(buffer, memory.buffers)),
            "host_buffers": list(map(buffer, memory.host_buffers)),
        }

    return {
        "layers": shards[0].layers,
        "max_width": shards[0].max_width,
        "dtype": dtype_name(shards[0].dtype),
        "state_dtype": dtype_name(shards[0].state_dtype),
        "budget_bytes": budget,
        "requests": requests,
        "ranks": [
            {"rank": rank, "mixer": mixer(shard)} | {r: plan(shard, r) for r in _rollbacks(shard)}
            for rank, shard in enumerate(shards)
        ],
    }


def _plan_as_text(
    shards: Sequence[CacheConfig], requests: dict[str, int], budget: int | None
) -> str:
    first = shards[0]
    blocks = [
        f"{len(first.layers)} recurrent layers, width {first.max_width}, "
        f"{dtype_name(first.dtype)} activations, {dtype_name(first.state_dtype)} state"
    ]
    alike: dict[object, list[int]] = {}
    for rank, shard in enumerate(shards):
        alike.setdefault(shard.mixer, []).append(rank)
    for mixer, ranks in alike.items():
        shard, title = shards[ranks[0]], str(mixer or "No mixer: only the steps take memory")
        if len(shards) > 1:
            title = f"rank {', '.join(map(str, ranks))} of {len(shards)}: {title}"
        plans = [_sized(shard, rollback, requests).memory() for rollback in _rollbacks(shard)]
        count = "requests" if budget is None else f"requests that fit in {budget / 2**30:.4g} GiB"
        columns = [
            (rollback, f"{plan.bytes_per_request:,}", f"{number:,}")
            + ((f"{plan.total_bytes:,}", f"{plan.host_bytes:,}") if number else ("-", "-"))
            for plan, (rollback, number) in zip(plans, requests.items(), strict=True)
        ]
        labels = "", "bytes per request", count, "total bytes", "host bytes"
        table = map(("{:<32}" + "{:>20}" * len(columns)).format, labels, *columns)
        blocks += [title, str(plans[0]), "\n".join(table)]
    if budget is None:
        blocks.append("Add --budget 20GiB to see how many requests fit.")
    return "\n\n".join(blocks)


def _add_generate(commands: "argparse._SubParsersAction[_Parser]") -> None:
    about = "generate text from a checkpoint, speculatively"
    parser = commands.add_parser("generate", help=about, description=about)
    parser.set_defaults(run=lambda arguments: _with_transformers("command").run(arguments))
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a repository on the hub")
    batch = "repeat it for a batch"
    add("--prompt", type=_prompt, action="append", required=True, metavar="TEXT", help=batch)
    add("--chat", action="store_true", help="put each prompt in the chat template")
    add("--system", type=_prompt, metavar="TEXT", help="a system prompt; implies --chat")
    thinking = "let the model think first, or not; implies --chat (as its template has it)"
    add("--thinking", action=argparse.BooleanOptionalAction, help=thinking)
    add("--max-new-tokens", type=_whole(0, MAX_LENGTH), default=256, metavar="N", help="(256)")
    draft = parser.add_mutually_exclusive_group().add_argument
    draft("--draft", choices=("suffix", "mtp", "none"), help="the drafter (suffix)")
    draft("--draft-model", metavar="MODEL", help="draft with this smaller model")
    add("--depth", type=_whole(1, MAX_WIDTH - 1), metavar="N", help="tokens drafted (3; suffix 7)")
    add("--adapt-width", action="store_true", help="draft only as much as makes steps faster")
    add("--compile", action="store_true", help="fuse the elementwise work; it delays the start")
    add("--rollback", choices=_ROLLBACKS, default="ring", help="(ring)")
    add("--dtype", type=_dtype, metavar="D", help="of the weights (the checkpoint's)")
    add("--device", help="cpu, cuda or cuda:N (a GPU if there is one)")
    _add_sampling(parser)


def _add_sampling(parser: _Parser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--model-sampling", action="store_true", help="start from the model's generation_config")
    add("--temperature", type=float, metavar="T", help="0 is greedy (0)")
    add("--top-k", type=_whole(0, 2**31), metavar="K", help="keep the K likeliest tokens (0: all)")
    add("--top-p", type=float, metavar="P", help="then the likeliest share P of them (1)")
    add("--min-p", type=float, metavar="P", help="then those with P of the best one's chance (0)")
    add("--repetition-penalty", type=float, metavar="X", help="divides a seen token's logit (1)")
    add("--presence-penalty", type=float, metavar="X", help="for a token of the output (0)")
    add("--frequency-penalty", type=float, metavar="X", help="for each time it is there (0)")
    add("--seed", type=_whole(0, 2**63 - 1), metavar="N", help="the same seed gives the same text")
    add("--samples", type=_whole(1, 4096), default=1, metavar="N", help="of each prompt (1)")

    add = parser.add_argument_group("output").add_argument
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--stop", type=_prompt, metavar="TEXT", help="end at this text; repeat it", **repeated)
    add("--stop-token", type=_whole(0, 2**31 - 1), metavar="ID", help="or this token", **repeated)
    add("--json", action="store_true", help="print a line of JSON for each output")
    logprobs = "add each token's log-probability and the K likeliest; implies --json"
    add("--logprobs", type=_whole(0, 20), metavar="K", help=logprobs)


def _add_demo(commands: "argparse._SubParsersAction[_Parser]") -> None:
    about = "train a tiny hybrid model, then compare plain and speculative decoding; no download"
    parser = commands.add_parser("demo", help=about, description=about)
    parser.set_defaults(
        run=lambda given: _with_transformers("demo").run(given.seconds, given.device)
    )
    add = parser.add_argument
    add("--seconds", type=_whole(1, 3600), default=55, metavar="N", help="most time to train (55)")
    add("--device", default="cpu", help="cpu, cuda or cuda:N (cpu)")


def _with_transformers(name: str) -> ModuleType:
    try:
        return import_module(f"hybridstate.integrations.transformers.{name}")
    except ImportError as error:
        raise HybridStateError(str(error)) from error


_COMMANDS = (_add_demo, _add_generate, _add_plan)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = _Parser(prog="hybridstate", description="The recurrent state of hybrid models.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add_command in _COMMANDS:
        add_command(commands)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except HybridStateError as error:
        print("hybridstate: error:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return 0
