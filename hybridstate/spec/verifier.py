"""The part of the worker that runs the target model on a step, and promotes what is accepted."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch

from hybridstate.errors import ConfigError, StepError
from hybridstate.managers import Extend, RecurrentCacheManager, Step, Verify
from hybridstate.pools.staging import upload
from hybridstate.spec.accept import NOT_PROBABILITIES
from hybridstate.spec.ahead import Accepted, Download, Meanwhile
from hybridstate.spec.batch import ROOT, ChoiceBatch, DecodeBatch, Drafted, Grid, roots_only
from hybridstate.spec.choice.judge import Judge, Judged
from hybridstate.spec.choice.logprobs import HostLogprobs
from hybridstate.spec.model import Model
from hybridstate.spec.request import Request
from hybridstate.spec.reuse import chunk_row
from hybridstate.spec.runner import StepBatch, StepRunner
from hybridstate.spec.sampler import Sampler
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
    #: Whether the last of the new tokens is a stop, or completes one.
    stopped: bool


class Verified(NamedTuple):
    outcomes: dict[Request, Outcome]
    #: The model's last hidden state at each of the step's tokens.
    hidden: torch.Tensor | None
    #: The outputs of the inner layers that were asked for, as `[tokens, layers, hidden]`.
    inner: torch.Tensor | None
    replayed: bool
    #: If the step found log-probabilities: where each request's are, by row and nodes.
    logprobs: Mapping[Request, tuple[HostLogprobs, int, Sequence[int]]]


class _Prompts(NamedTuple):
    """A step's chunks of prompts on the device. They come after its decoding rows."""

    tokens: torch.Tensor
    #: The place of each chunk's last token among the step's tokens.
    lasts: torch.Tensor
    judge: Judge
    batch: ChoiceBatch


class _Output(NamedTuple):
    #: The decoding rows, if they had drafts.
    grid: Grid | None
    decoded: Judged | None
    #: The token after each chunk.
    prompted: Judged | None
    hidden: torch.Tensor | None
    inner: torch.Tensor | None


class Started(NamedTuple):
    """A step of plain decoding that is on the device, and has not been promoted."""

    requests: Sequence[Request]
    step: Step
    output: _Output


class Verifier:
    def __init__(
        self, model: Model, cache: RecurrentCacheManager, sampler: Sampler, *, use_graphs: bool
    ) -> None:
        self.model, self.watch = model, watch_of(model)
        self.runner = StepRunner(cache, [self.watch], use_graphs=use_graphs)
        self.cache, self._sampler = cache, sampler

    def capture(self, request: Request, drafted: Drafted, layers: tuple[int, ...]) -> None:
        """Capture the graph that a step would replay if its rows were all like this request's."""
        judge, batch = self._prepare([request], drafted.batch)
        function = partial(self._forward, layers, judge, None)
        self.runner.capture(function, len(drafted.widths), drafted.width, batch)

    def verify(
        self,
        decoding: Sequence[Request],
        drafted: Drafted | None,
        chunks: Mapping[Request, int],
        layers: tuple[int, ...],
        meanwhile: Meanwhile | None,
    ) -> Verified:
        """Run the model, accept and promote. Reading the new tokens is the only wait.

        If any row decodes, `meanwhile` is called before that wait.
        """
        widths, width = (drafted.widths, drafted.width) if drafted else ([], 1)
        kind: Any = Verify if width > 1 else Extend
        rows = [*map(kind, decoding, widths)]
        rows += [chunk_row(r, r, r.num_cached, size) for r, size in chunks.items()]
        firsts = list(accumulate([*widths, *chunks.values()], initial=0))
        count = len(decoding)
        judge, batch = self._prepare(decoding, drafted.batch) if drafted else (None, StepBatch())
        prompts = self._prompts(chunks, firsts[count + 1 :]) if chunks else None

        function = partial(self._forward, layers, judge, prompts)
        outcomes: dict[Request, Outcome] = {}
        places: dict[Request, tuple[HostLogprobs, int, Sequence[int]]] = {}
        with self.runner.run(function, rows, None if chunks else width, batch) as (step, output):
            replayed = self.runner.use_graphs and not chunks
            if drafted:
                work = meanwhile and partial(_pass_on, meanwhile, output, count, replayed)
                verdicts, logprobs = _to_host(output.decoded, work)
                for row, request in enumerate(decoding):
                    nodes, found, error = _read_verdict(drafted, row, verdicts[row])
                    outcomes[request] = self._outcome(request, firsts[row], nodes, found, error)
                    if logprobs is not None:
                        places[request] = logprobs, row, nodes
            leaves = [outcome.nodes[-1] if outcome.nodes else -1 for outcome in outcomes.values()]
            if width > 1:
                self.cache.promote(step, leaves=leaves)
        if batch.parents is not None and -1 in leaves:
            with suppress(StepError):  # The cache has flagged the same bad tree that we report.
                self.cache.check()

        after, logprobs = _to_host(output.prompted)
        for row, (request, size) in enumerate(chunks.items()):
            found = [after[row]] if request.num_cached + size == len(request.prompt) else []
            outcome = self._outcome(request, firsts[count + row], (), found, None)
            outcomes[request] = outcome._replace(nodes=range(size))
            if logprobs is not None:
                places[request] = logprobs, row, (0,)
        return Verified(outcomes, output.hidden, output.inner, replayed, places)

    def start(
        self, requests: Sequence[Request], layers: tuple[int, ...], roots: torch.Tensor | None
    ) -> Started:
        """Launch plain decoding. `roots` are the newest tokens, if only the device has those."""
        judge, batch = self._prepare(
            requests, roots_only(requests, self.cache.device, roots), roots
        )
        rows = [Verify(request, 1) for request in requests]
        with self.runner.run(partial(self._forward, layers, judge, None), rows, 1, batch) as run:
            return Started(requests, *run)

    def finish(self, started: Started, work: Callable[[torch.Tensor], None]) -> Verified:
        """Promote, and read the new tokens. Before that wait, `work` gets them on the device."""
        requests, step, output = started
        assert output.decoded is not None
        self.cache.promote(step, [1] * len(requests))
        # `work` may replay the graph, which writes over its results.
        hidden, inner = (None if own is None else own.clone() for own in output[-2:])
        tokens, logprobs = _to_host(output.decoded, partial(work, output.decoded.verdicts))
        rows = {r: row for row, r in enumerate(requests) if r.finish_reason is None}
        outcomes = {r: self._outcome(r, row, (0,), [tokens[row]], None) for r, row in rows.items()}
        places = {} if logprobs is None else {r: (logprobs, row, (0,)) for r, row in rows.items()}
        return Verified(outcomes, hidden, inner, self.runner.use_graphs, places)

    def _prepare(
        self, requests: Sequence[Request], given: DecodeBatch, roots: torch.Tensor | None = None
    ) -> tuple[Judge, DecodeBatch]:
        vocab_size = self.model.vocab_size
        judge, batch = self._sampler.prepare(requests, given, self.cache, vocab_size, roots)
        if batch.settings is None and batch.probs is not None:
            batch = replace(batch, probs=None)  # Greedy rows ignore them.
        return judge, batch

    def _prompts(self, chunks: Mapping[Request, int], ends: list[int]) -> _Prompts:
        cache, vocab_size = self.cache, self.model.vocab_size
        pieces = (r.prompt[r.num_cached : r.num_cached + size] for r, size in chunks.items())
        tokens = upload([*chain(*pieces)], cache.device)
        lasts = upload([end - 1 for end in ends], cache.device)
        judge, batch = self._sampler.prepare(list(chunks), ChoiceBatch(), cache, vocab_size)
        return _Prompts(tokens, lasts, judge, batch.to(cache.device))

    def _outcome(
        self,
        request: Request,
        first: int,
        nodes: Sequence[int],
        found: list[int],
        error: str | None,
    ) -> Outcome:
        """What is kept of `found`, which has the token after each of these accepted nodes."""
        found = found[: request.remaining]
        tokens = found[:-1] if found and found[-1] == NO_TOKEN else found
        if stop := self._sampler.rules[request].stops.find(request.output, tokens):
            return Outcome(first, nodes[:stop], tokens[:stop], error, True)
        error = error if tokens is found else NOT_FINITE
        return Outcome(first, nodes[: len(found)], tokens, error, False)

    def _forward(
        self,
        layers: tuple[int, ...],
        judge: Judge | None,
        prompts: _Prompts | None,
        step: Step,
        batch: StepBatch,
    ) -> _Output:
        """All of a step that happens on the device."""
        tokens, keep, grid = [], [], None
        if isinstance(batch, DecodeBatch):
            batch = batch.to(self.cache.device)
            table = batch.table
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
        with _tap(self.model, layers) as outputs:
            logits, hidden = self.model(self.cache, step, _joined(tokens), _joined(keep))
        wanted = (sum(map(len, keep)), self.model.vocab_size)
        if logits.shape != wanted:
            raise StepError(f"the model's logits are {list(logits.shape)}, not {list(wanted)}")

        decoded = prompted = None
        if judge is not None and isinstance(batch, DecodeBatch):
            own = logits[: len(keep[0])]
            if grid is not None:
                decoded = judge.accept(batch, grid, own.unflatten(0, grid.tokens.shape))
            else:
                decoded = judge.choose(batch, own)
        if prompts:
            prompted = prompts.judge.choose(prompts.batch, logits[-len(prompts.lasts) :])
        return _Output(grid, decoded, prompted, hidden, torch.stack(outputs, 1) if layers else None)


def _tap(model: Any, layers: tuple[int, ...]) -> AbstractContextManager[list[torch.Tensor]]:
    if layers and not hasattr(model, "tap"):
        raise ConfigError(
            f"the drafter has hidden_layers, and a {type(model).__name__} has no method tap to "
            "give their outputs; add one, or wrap a transformers model in CachedModel"
        )
    return model.tap(layers) if layers else nullcontext([])


def _pass_on(meanwhile: Meanwhile, output: _Output, rows: int, replayed: bool) -> None:
    accepted = None
    if replayed and output.decoded and output.grid:
        accepted = Accepted.of(output.decoded.verdicts[:rows], output.grid, output.hidden)
    meanwhile(accepted)


def _to_host(
    judged: Judged | None, work: Callable[[], None] | None = None
) -> tuple[list[Any], HostLogprobs | None]:
    """The verdicts come last, so that waiting for them waits for both copies."""
    if judged is None:
        return [], None
    logprobs = None if judged.logprobs is None else judged.logprobs.to_host()
    if work is None:
        return judged.verdicts.tolist(), logprobs
    verdicts = Download(judged.verdicts)
    work()
    return verdicts.wait().tolist(), logprobs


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
