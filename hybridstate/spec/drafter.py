"""What a drafter is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from hybridstate.config import MAX_WIDTH
from hybridstate.errors import ConfigError, whole_number
from hybridstate.spec.request import Request


@dataclass(frozen=True, eq=False)
class Draft:
    """Guesses on the device. Column 0 is the root, each request's last token, as in `Tree`."""

    #: `[B, T]`, with T at most the drafter's `width`. The worker fills in the root.
    tokens: torch.Tensor
    #: `[B, T]`. None makes each row a chain.
    parents: torch.Tensor | None = None
    _: KW_ONLY
    #: The nodes of each row that count, the root included. None is all of them.
    widths: Sequence[int] | None = None
    #: `[B, T, vocabulary]`: what each token was drawn from, if it was. See `accept_sampled`.
    probs: torch.Tensor | None = None


@dataclass(frozen=True, eq=False)
class Committed:
    """Tokens that have just entered the target's cache for good."""

    requests: Sequence[Request]
    #: Per request. They end at position `request.num_cached`.
    tokens: Sequence[Sequence[int]]
    #: The target's last hidden state at each, packed as `[tokens, hidden]`, if `needs_hidden`.
    hidden: torch.Tensor | None
    #: The outputs of the drafter's `hidden_layers` at each, as `[tokens, layers, hidden]`.
    inner: torch.Tensor | None = None


class Drafter:
    """Guesses what comes next. Override `draft`, and whichever hooks you need.

    A wrong guess costs only time: the worker verifies, accepts and promotes. The hooks together
    see each committed token once, in order, but for those of a reused prefix or a `fork`.
    """

    #: The most nodes in a row, the root included.
    width: int = 4
    #: Whether the hooks get the target's hidden states.
    needs_hidden: bool = False
    #: The target's layers whose outputs the hooks get, counted from 0.
    hidden_layers: Sequence[int] = ()
    #: A worker that adapts its width sets this before `draft`, and ignores a row's further nodes.
    step_width: int | None = None

    def attach(self, worker: Any) -> None:
        """A `SpecWorker` takes this drafter on. Size any buffers by `worker.cache.config`."""

    def detach(self) -> None:
        """The worker is idle and goes to sleep. Free your buffers; `attach` comes when it wakes."""

    def warmup(self, rows: int) -> Draft | None:
        """Prepare for batches of `rows` requests. `SpecWorker.warmup` calls it for each size.

        If `draft` returns a `Draft`, return one of the same form here, with any tokens.
        """
        return None

    def draft(self, requests: Sequence[Request]) -> Draft | Sequence[Sequence[int]]:
        """A `Draft`, or per request a list of up to `width - 1` tokens to follow its output."""
        raise NotImplementedError(f"{type(self).__name__} must define draft(requests)")

    def after_prompt(self, committed: Committed) -> None:
        """Chunks of prompts have been run."""

    def after_accept(self, committed: Committed) -> None:
        """Each request's root and accepted drafts have been promoted."""

    def fork(self, source: Request, request: Request) -> None:
        """`request` starts as a copy of `source`, which has run all of their prompt but a token."""

    def preempt(self, requests: Sequence[Request]) -> None:
        """Pages have run out, so these requests wait on the host until `resume` or `release`."""

    def resume(self, requests: Sequence[Request]) -> None:
        """These preempted requests are back."""

    def release(self, request: Request) -> None:
        """The request has ended, for whatever reason, perhaps before any other hook saw it."""


def drafter_width(drafter: Drafter | None) -> int:
    if not isinstance(drafter, Drafter | None):
        raise ConfigError(f"drafter must be a Drafter, such as SuffixDrafter(), not {drafter!r}")
    return 1 if drafter is None else whole_number("a drafter's width", drafter.width, 1, MAX_WIDTH)
