"""One generation, and the counts of how generations went."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

from hybridstate.spec.sampling import Sampling

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(eq=False, repr=False)
class Request:
    """Made by `SpecWorker.submit` and changed only by the worker. It is its own id in the cache."""

    #: Counts the worker's requests from 0.
    number: int
    prompt: list[int]
    max_new_tokens: int
    output: list[int] = field(default_factory=list)
    #: Tokens that the cache holds: some of the prompt, or everything but the last of `output`.
    num_cached: int = 0
    finish_reason: FinishReason | None = None
    #: Requests reuse each other's prefixes only within one namespace.
    namespace: Hashable = None
    #: What went wrong, if `finish_reason` is "error".
    error: str | None = None
    #: The lengths within its prompt at which its state is kept for later requests, in order.
    keep_at: tuple[int, ...] = ()
    sampling: Sampling = field(default_factory=lambda: Sampling(0))
    #: With this seed, the same prompt gives the same output again. It is None if that is greedy.
    seed: int | None = None
    #: If `logprobs` were asked for, these have an entry for each token of `output`: its own
    #: log-probability, and those of the likeliest tokens in its place, from the likeliest down.
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"Request({self.number})"

    @property
    def remaining(self) -> int:
        return self.max_new_tokens - len(self.output)

    def tokens(self, start: int = 0, stop: int | None = None) -> list[int]:
        """Positions `start` to `stop` of the prompt followed by the output."""
        length = len(self.prompt)
        start, stop, _ = slice(start, stop).indices(length + len(self.output))
        return self.prompt[start:stop] + self.output[max(start - length, 0) : max(stop - length, 0)]


@dataclass
class Stats:
    """Running totals."""

    #: Calls of the target model, and those of them that replayed a CUDA graph.
    steps: int = 0
    graph_steps: int = 0
    prompt_tokens: int = 0
    new_tokens: int = 0
    #: Rows that decoded: one per request and step, prompts aside.
    decode_rows: int = 0
    drafted: int = 0
    accepted: int = 0
    #: Prompt tokens from a stored prefix or from another sample. They are not `prompt_tokens`.
    reused_tokens: int = 0
    #: Times that a request went to host memory for want of pages.
    preemptions: int = 0

    @property
    def acceptance_length(self) -> float:
        """New tokens per decoding row, the bonus included: 1 for plain decoding."""
        return 1 + self.accepted / max(self.decode_rows, 1)

    @property
    def acceptance_rate(self) -> float:
        return self.accepted / max(self.drafted, 1)
