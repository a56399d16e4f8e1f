"""The part of the worker that runs the target model on a step, and promotes what is accepted."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch

from hybridstate.errors import StepError
from hybridstate.managers import Extend, RecurrentCacheManager, Step, Verify
from hybridstate.pools.staging import upload
from hybridstate.spec.accept import NOT_PROBABILITIES
from hybridstate.spec.batch import ROOT, DecodeBatch, Drafted, Grid
from hybridstate.spec.model import Model
from hybridstate.spec.request import Request
from hybridstate.spec.reuse import chunk_row
from hybridstate.spec.runner import StepBatch, StepRunner
from hybridstate.spec.sampler import Sampler, Samplings, choose, is_greedy, judge
from hybridstate.spec.sampling import NO_TOKEN
from hybridstate.spec.watch import watch_of

NOT_FINITE = (
    "the model's logits are not finite; look for NaN or infinity in its weights, and if it runs "
    "in float16, try bfloat16"
)


class Outcome(NamedTuple):
    """What one row came to."""

    #: Where the row starts among the step's tokens, and which of its tokens were committed.
    first: int
    nodes: Sequence[int]
    new_tokens: list[int]
    #: Why the request cannot go on.
    error: str | None


class Verified(NamedTuple):
    outcomes: dict[Request, Outcome]
    #: The model's last hidden state at each of the step's tokens.
    hidden: torch.Tensor | None
    replayed: bool


class _Prompts(NamedTuple):
    """A step's chunks of prompts on the device. They come after its decoding rows."""

    tokens: torch.Tensor
    #: The place of each chunk's last token among the step's tokens.
    lasts: torch.Tensor
    samplings: Samplings
    uniform: torch.Tensor | None


class _Output(NamedTuple):
    #: From `judge`, or only a token for each row if nothing was drafted.
    verdicts: torch.Tensor | None
    #: The token after each chunk.
    after_chunks: torch.Tensor | None
    hidden: torch.Tensor | None


class Verifier:
    def __init__(
        self, model: Model, cache: RecurrentCacheManager, sampler: Sampler, *, use_graphs: bool
    ) -> None:
        self.model, self.watch = model, watch_of(model)
        self.runner = StepRunner(cache, [self.watch], use_graphs=use_graphs)
        self._cache, self._sampler = cache, sampler

    def capture(self, drafted: Drafted) -> None:
        """Capture the graph that rows like these would replay."""
        rows, sampling, noise = len(drafted.widths), self._sampler.sampling, None
        if not is_greedy(sampling):
            noise = drafted.batch.table.new_zeros(rows, drafted.width, 2, dtype=torch.float32)
        function = partial(self._forward, (sampling,), None)
        self.runner.capture(function, rows, drafted.width, _with_noise(drafted.batch, noise))

    def verify(
        self, decoding: Sequence[Request], drafted: Drafted | None, chunks: Mapping[Request, int]
    ) -> Verified:
        """Run the model, accept and promote. Reading the new tokens is the only wait."""
        widths, width = (drafted.widths, drafted.width) if drafted else ([], 1)
        kind: Any = Verify if width > 1 else Extend
        rows = [*map(kind, decoding, widths)]
        rows += [chunk_row(r, r, r.num_cached, size) for r, size in chunks.items()]
        firsts = list(accumulate([*widths, *chunks.values()], initial=0))
        samplings, noise = self._sampler.prepare([*decoding, *chunks], width)
        count, prompts = len(decoding), None
        if chunks:
            uniform, noise = (None, None) if noise is None else (noise[count:, 0, 0], noise[:count])
            pieces = (r.prompt[r.num_cached : r.num_cached + size] for r, size in chunks.items())
            tokens = upload([*chain(*pieces)], self._cache.device)
            lasts = upload([end - 1 for end in firsts[count + 1 :]], self._cache.device)
            prompts = _Prompts(tokens, lasts, samplings[-len(chunks) :], uniform)
        batch = _with_noise(drafted.batch, noise) if drafted else StepBatch()

        function = partial(self._forward, samplings[:count], prompts)
        is_eager = bool(chunks) or len(samplings) > 1
        outcomes: dict[Request, Outcome] = {}
        with self.runner.run(function, rows, None if is_eager else width, batch) as (step, output):
            if drafted and output.verdicts is not None:
                for row, verdict in enumerate(output.verdicts.tolist()[:count]):
                    nodes, found, error = _read_verdict(drafted, row, verdict)
                    found = self._sampler.states[decoding[row]].wanted(found)
                    outcomes[decoding[row]] = _outcome(
                        firsts[row], nodes[: len(found)], found, error
                    )
            leaves = [outcome.nodes[-1] if outcome.nodes else -1 for outcome in outcomes.values()]
            if width > 1:
                self._cache.promote(step, leaves=leaves)
        if batch.parents is not None and -1 in leaves:
            with suppress(StepError):  # The cache has flagged the same bad tree that we report.
                self._cache.check()

        after = [] if output.after_chunks is None else output.after_chunks.tolist()
        for row, (request, size) in enumerate(chunks.items()):
            found = [after[row]] if request.num_cached + size == len(request.prompt) else []
            outcomes[request] = _outcome(firsts[count + row], range(size), found, None)
        return Verified(outcomes, output.hidden, self.runner.use_graphs and not is_eager)

    def _forward(
        self, samplings: Samplings, prompts: _Prompts | None, step: Step, batch: StepBatch
    ) -> _Output:
        """All of a step that happens on the device."""
        tokens, keep, grid = [], [], None
        if isinstance(batch, DecodeBatch):
            table = batch.table.to(self._cache.device, non_blocking=True)
            if batch.guesses is None and table.shape[1] == ROOT + 1:
                tokens.append(table[:, ROOT])
                keep.append(torch.arange(len(table), device=table.device))
            else:
                grid = Grid(table, batch.guesses)
                tokens.append(grid.packed(step.num_tokens - len(prompts.tokens if prompts else ())))
                keep.append(grid.places)
        if prompts:
            tokens.append(prompts.tokens)
            keep.append(prompts.lasts)
        logits, hidden = self.model(self._cache, step, _joined(tokens), _joined(keep))
        wanted = (sum(map(len, keep)), self.model.vocab_size)
        if logits.shape != wanted:
            raise StepError(f"the model's logits are {list(logits.shape)}, not {list(wanted)}")

        verdicts = after_chunks = None
        if isinstance(batch, DecodeBatch):
            own = logits[: len(keep[0])]
            if grid is not None:
                verdicts = judge(samplings, batch, grid, own.unflatten(0, grid.tokens.shape))
            else:
                uniform = None if batch.noise is None else batch.noise[:, 0, 1]
                verdicts = choose(samplings, own, uniform)
        if prompts:
            after_chunks = choose(prompts.samplings, logits[-len(prompts.lasts) :], prompts.uniform)
        return _Output(verdicts, after_chunks, hidden)


def _with_noise(batch: DecodeBatch, noise: torch.Tensor | None) -> DecodeBatch:
    if noise is not None:
        return replace(batch, noise=noise)
    return batch if batch.probs is None else replace(batch, probs=None)  # Greedy rows ignore them.


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()


def _read_verdict(
    drafted: Drafted, row: int, verdict: Any
) -> tuple[Sequence[int], list[int], str | None]:
    """A row's accepted nodes and the token after each, or else what is wrong with its draft."""
    if row in drafted.errors:
        return (), [], drafted.errors[row]
    if drafted.width == 1:
        return (0,), [verdict], None
    if not (count := verdict[0]):
        return (), [], _error_of_draft(drafted, row)
    if drafted.batch.parents is None:
        return range(count), verdict[1 : 1 + count], None
    path = verdict[1 + drafted.width :][:count]
    return path, [verdict[1 + node] for node in path], None


def _outcome(first: int, nodes: Sequence[int], tokens: list[int], error: str | None) -> Outcome:
    if tokens and tokens[-1] == NO_TOKEN:
        return Outcome(first, nodes, tokens[:-1], NOT_FINITE)
    return Outcome(first, nodes, tokens, error)


def _error_of_draft(drafted: Drafted, row: int) -> str:
    """Why the device found a row's draft unsound. This waits, but only after an error."""
    if drafted.batch.parents is not None:
        parents = drafted.batch.parents[row, : drafted.widths[row]].tolist()
        if not all(min(node - 1, 0) <= parent < node for node, parent in enumerate(parents)):
            return (
                f"Draft.parents {parents} is not a tree; the root's parent is -1, and every other "
                "parent comes before its child"
            )
    return f"Draft.probs {NOT_PROBABILITIES}"
