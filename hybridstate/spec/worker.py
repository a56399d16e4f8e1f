"""The loop that owns the order draft, verify, accept, promote."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch

from hybridstate.config import MAX_LENGTH, MAX_WIDTH
from hybridstate.errors import ConfigError, StepError, whole_number
from hybridstate.managers import Extend, RecurrentCacheManager, Step, Verify
from hybridstate.pools.prefixes import check_namespace
from hybridstate.pools.staging import upload
from hybridstate.spec.accept import accept_greedy, accept_sampled, token_ids
from hybridstate.spec.batch import DecodeBatch, Grid, decode_batch
from hybridstate.spec.drafter import Committed, Drafter
from hybridstate.spec.model import Model
from hybridstate.spec.request import FinishReason, Request, Stats
from hybridstate.spec.runner import StepRunner
from hybridstate.spec.sampling import Sampling, draw
from hybridstate.spec.scheduler import Scheduler
from hybridstate.spec.tree import Tree


class _Run(NamedTuple):
    """What one row came to."""

    #: The row's tokens that were committed.
    nodes: Sequence[int]
    new_tokens: list[int]


class _Output(NamedTuple):
    #: Per decoding row: its count, then its path, then its new tokens.
    verdicts: torch.Tensor | None
    #: The token after each chunk of a prompt.
    firsts: torch.Tensor | None
    hidden: torch.Tensor | None


class SpecWorker:
    """Generates for a changing batch of requests, with prompts and decoding in the same steps.

    Without `sampling` it is greedy, and without a `drafter` it decodes plainly. On a GPU, steps
    with no prompt replay CUDA graphs unless `graphs` is False. An error in a step ends every
    request, and leaves the worker idle and usable.
    """

    def __init__(
        self,
        model: Model,
        cache: RecurrentCacheManager,
        drafter: Drafter | None = None,
        *,
        stop_tokens: Sequence[int] = (),
        sampling: Sampling | None = None,
        seed: int | None = None,
        graphs: bool = True,
    ) -> None:
        width = drafter_width(drafter)
        if width > cache.config.max_width:
            raise ConfigError(
                f"the drafter's width is {width} and the cache's max_width is "
                f"{cache.config.max_width}; raise max_width or draft less"
            )
        if not isinstance(sampling, Sampling | None):
            raise ConfigError(f"sampling must be a Sampling or None, not {sampling!r}")
        self.model, self.cache, self.drafter = model, cache, drafter
        self.stats = Stats()
        self._stop_tokens = token_ids("stop_tokens", stop_tokens)
        self._sampling = sampling if sampling is not None and sampling.temperature else None
        self._generator = None
        if seed is not None:
            seed = whole_number("seed", seed, 0, 2**63 - 1)
            self._generator = torch.Generator(cache.device).manual_seed(seed)
        self._scheduler = Scheduler(cache, width, drafter)
        self._runner = StepRunner(cache, graphs=graphs)
        self._submitted = 0
        self._stepping = False
        if drafter is not None:
            drafter.attach(self)

    @property
    def idle(self) -> bool:
        return not (self._scheduler.waiting or self._scheduler.running or self._scheduler.preempted)

    @property
    def graphs(self) -> bool:
        """Whether CUDA graphs are in use. It turns False if the model cannot be captured."""
        return self._runner.graphs

    def submit(
        self, prompt: Sequence[int], max_new_tokens: int, *, namespace: Hashable = None
    ) -> Request:
        """Queue a request. Its `output` grows as the worker steps.

        If the cache has checkpoints, it reuses what earlier requests of its `namespace` computed.
        """
        check_namespace(namespace)
        tokens = token_ids("a prompt", prompt, self.model.vocab_size)
        if not tokens:
            raise StepError("a prompt is empty; give it at least one token")
        limit = whole_number("max_new_tokens", max_new_tokens, 0, MAX_LENGTH, StepError)
        request = Request(self._submitted, tokens, limit, namespace=namespace)
        if limit:
            self._scheduler.add(request)
        else:
            request.finish_reason = "length"
        self._submitted += 1
        return request

    def cancel(self, request: Request | None = None) -> None:
        """End one request, or all, and free what they hold. A finished one stays as it is."""
        self._refuse_within_step("cancel")
        if request is None:
            self._finish(self._scheduler.requests(), "cancelled")
        elif not isinstance(request, Request) or request.finish_reason is None:
            if request not in self._scheduler.requests():
                raise StepError(f"{request!r} is not this worker's; pass what submit returned")
            self._finish([request], "cancelled")

    def step(self) -> dict[Request, list[int]]:
        """Run the model once. Returns the new tokens of each request that has any."""
        self._refuse_within_step("step")
        self._stepping = True
        try:
            with torch.no_grad():
                return {} if self.idle else self._advance()
        except BaseException:
            self._finish(self._scheduler.requests(), "error")
            with suppress(StepError):  # or the device's flags would fail the next request
                self.cache.check()
            raise
        finally:
            self._stepping = False

    def stream(self) -> Iterator[tuple[Request, list[int]]]:
        """Step until idle, yielding new tokens. Closing it early cancels every request."""
        try:
            while not self.idle:
                yield from self.step().items()
        finally:
            self.cancel()

    def run(self) -> None:
        """Step until idle."""
        while not self.idle:
            self.step()

    def _advance(self) -> dict[Request, list[int]]:
        decoding, chunks = self._scheduler.next_batch(self.stats)
        batch = self._draft(decoding)
        runs, hidden = self._verify(decoding, batch, chunks)

        sizes = [*batch.widths, *chunks.values()]
        starts = dict(zip(runs, accumulate(sizes, initial=0), strict=False))
        for request, run in runs.items():
            request.num_cached += len(run.nodes)
            request.output += run.new_tokens
        self.stats.prompt_tokens += sum(chunks.values())
        self.stats.new_tokens += sum(len(run.new_tokens) for run in runs.values())
        self.stats.decode_rows += len(decoding)
        self.stats.drafted += sum(batch.widths) - len(decoding)
        self.stats.accepted += sum(len(runs[request].nodes) - 1 for request in decoding)
        if self.drafter is not None and decoding:
            self.drafter.after_accept(self._committed(decoding, runs, starts, hidden))
        if self.drafter is not None and chunks:
            self.drafter.after_prompt(self._committed(list(chunks), runs, starts, hidden))

        news = {request: run.new_tokens for request, run in runs.items() if run.new_tokens}
        for request, tokens in news.items():
            if request in chunks or tokens[-1] in self._stop_tokens or not request.remaining:
                self._scheduler.remember(request)
            if tokens[-1] in self._stop_tokens:
                self._finish([request], "stop")
            elif not request.remaining:
                self._finish([request], "length")
        return news

    def _draft(self, decoding: Sequence[Request]) -> DecodeBatch:
        if not decoding:
            return DecodeBatch([], 1, {})
        draft = self.drafter.draft(tuple(decoding)) if self.drafter else [()] * len(decoding)
        width, vocab_size = self._scheduler.width, self.model.vocab_size
        return decode_batch(decoding, draft, width, vocab_size, self.cache.device)

    def _verify(
        self, decoding: Sequence[Request], batch: DecodeBatch, chunks: Mapping[Request, int]
    ) -> tuple[dict[Request, _Run], torch.Tensor | None]:
        """Run the model, accept and promote. Reading the verdicts is the only wait."""
        kind = Verify if batch.width > 1 else Extend
        rows = [kind(request, size) for request, size in zip(decoding, batch.widths, strict=True)]
        rows += [Extend(request, size) for request, size in chunks.items()]
        inputs = dict(batch.inputs)
        if chunks:
            tokens = [
                t for r, n in chunks.items() for t in r.tokens(r.num_cached, r.num_cached + n)
            ]
            ends = list(accumulate(chunks.values(), initial=sum(batch.widths) - 1))[1:]
            inputs["prompts"] = upload(tokens, self.cache.device)
            inputs["ends"] = upload(ends, self.cache.device)
        if self._sampling is not None:
            shape = (len(rows), batch.width, 2)
            inputs["noise"] = torch.rand(shape, generator=self._generator, device=self.cache.device)

        runs, replays = {}, self._runner.replays
        width = None if chunks else batch.width
        with self._runner.run(partial(self._forward), rows, width, inputs, {}) as (step, output):
            verdicts = output.verdicts.tolist() if decoding else []
            for request, (count, *rest) in zip(decoding, verdicts, strict=False):
                if count < 1:
                    raise StepError(
                        f"the draft for {request!r} is not a tree; the root's parent is -1 and "
                        "every other parent comes before its child"
                    )
                runs[request] = _Run(rest[:count], rest[batch.width : batch.width + count])
            if kind is Verify:
                self.cache.promote(step, leaves=[run.nodes[-1] for run in runs.values()])
        firsts = output.firsts.tolist() if chunks else []
        for (request, size), first in zip(chunks.items(), firsts, strict=True):
            ended = request.num_cached + size == len(request.prompt)
            runs[request] = _Run(range(size), [first] if ended else [])
        self.stats.steps += 1
        self.stats.graph_steps += self._runner.replays - replays
        return runs, output.hidden

    def _forward(self, step: Step, **inputs: torch.Tensor) -> _Output:
        """All of a step that happens on the device."""
        tokens, keep, grid = [], [], None
        if "numbers" in inputs:
            grid = Grid(inputs["numbers"], inputs.get("drafts"))
            tokens.append(grid.packed(step.num_tokens - len(inputs.get("prompts", ()))))
            keep.append(grid.places)
        if "prompts" in inputs:
            tokens.append(inputs["prompts"])
            keep.append(inputs["ends"])
        logits, hidden = self.model(self.cache, step, torch.cat(tokens), torch.cat(keep))
        wanted = (sum(map(len, keep)), self.model.vocab_size)
        if logits.shape != wanted:
            raise StepError(f"the model's logits are {list(logits.shape)}, not {list(wanted)}")

        verdicts = firsts = None
        if grid is not None:
            grid_logits = logits[: len(grid.places)].unflatten(0, grid.tokens.shape)
            verdicts = self._accept(grid, grid_logits, inputs)
        if chunks := len(inputs.get("ends", ())):
            firsts = logits[-chunks:].argmax(-1)
            if self._sampling is not None:
                weights = self._sampling.probabilities(logits[-chunks:])
                firsts = draw(weights, inputs["noise"][-chunks:, 0, 0])
        return _Output(verdicts, firsts, hidden)

    def _accept(
        self, grid: Grid, logits: torch.Tensor, inputs: Mapping[str, torch.Tensor]
    ) -> torch.Tensor:
        tree = Tree(inputs["parents"]) if "parents" in inputs else None
        if self._sampling is None:
            accept = partial(accept_greedy, grid.tokens, logits.argmax(-1))
        else:
            accept = partial(
                accept_sampled,
                grid.tokens,
                logits,
                sampling=self._sampling,
                draft_probs=inputs.get("probs"),
                noise=inputs["noise"][: len(logits)],
            )
        accepted = accept(
            tree, widths=grid.widths, stop_tokens=self._stop_tokens, remaining=grid.remaining
        )
        counts = accepted.num_accepted
        if tree is not None:  # the cache keeps nothing of a broken tree, so the host must hear
            whole = (tree.mask[..., 0] | ~grid.real).all(1) & (inputs["parents"][:, 0] == -1)
            counts = counts.where(whole, 0)
        return torch.cat([counts[:, None], accepted.path, accepted.tokens], 1)

    def _committed(
        self,
        requests: Sequence[Request],
        runs: Mapping[Request, _Run],
        starts: Mapping[Request, int],
        hidden: torch.Tensor | None,
    ) -> Committed:
        tokens = [r.tokens(r.num_cached - len(runs[r].nodes), r.num_cached) for r in requests]
        if self.drafter is None or not self.drafter.needs_hidden:
            return Committed(requests, tokens, None)
        if hidden is None:
            raise StepError("the drafter needs hidden states, and the model returned none")
        places = [starts[request] + node for request in requests for node in runs[request].nodes]
        return Committed(requests, tokens, hidden[upload(places, hidden.device)])

    def _finish(self, requests: Sequence[Request], reason: FinishReason) -> None:
        with ExitStack() as releases:  # one drafter's hook that raises must not stop the rest
            for request in requests:
                request.finish_reason = reason
                self._scheduler.remove(request)
                if self.drafter is not None:
                    releases.callback(self.drafter.release, request)

    def _refuse_within_step(self, name: str) -> None:
        if self._stepping:
            raise StepError(f"{name} was called from inside a step; call it between steps")


def drafter_width(drafter: Drafter | None) -> int:
    if not isinstance(drafter, Drafter | None):
        raise ConfigError(f"drafter must be a Drafter, such as SuffixDrafter(), not {drafter!r}")
    return 1 if drafter is None else whole_number("a drafter's width", drafter.width, 1, MAX_WIDTH)
