"""Runs a cache on random tokens beside the oracle, and raises `AssertionError` where they part."""

import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from hybridstate.managers import (
    Extend,
    Frame,
    HybridCacheManager,
    RecurrentCacheManager,
    Step,
    Verify,
)
from hybridstate.managers.rows import RequestRow
from hybridstate.mixers import MixerWeights
from hybridstate.state import RequestState
from hybridstate.testing.contract import Measured, Meter, require_contract
from hybridstate.testing.poison import poison
from hybridstate.testing.reference import LayerTokens, Reference
from hybridstate.testing.samples import random_tokens, random_weights

Tensor = torch.Tensor
#: Per layer: the convolution's result, and the output.
Results = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True, eq=False)
class Expected:
    """What a request should hold."""

    layers: tuple[Reference, ...]
    length: int
    #: What it held before, and the first layer's inputs since.
    before: "Expected | None" = field(default=None, repr=False)
    inputs: Tensor | None = None

    def history(self) -> list["Expected"]:
        """Oldest first: one entry per token of a Verify row, and one per Extend row."""
        found, entry = [], self
        while entry.before is not None:
            found.append(entry)
            entry = entry.before
        return found[::-1]


@dataclass(eq=False)
class Trial:
    """A step and what the driver knows of it."""

    step: Step
    rows: list[RequestRow]
    #: Per layer, packed, on the CPU. Padding is NaN. A test may change them before `run`.
    inputs: list[LayerTokens]
    #: Per request, `[layers, width, value_heads, value_dim]` on the CPU.
    outputs: dict[Hashable, Tensor] = field(default_factory=dict)
    #: Per Verify request, what it should hold after each node.
    nodes: dict[Hashable, list[Expected]] = field(default_factory=dict)
    #: Requests that were freed or rewritten in mid-step.
    dropped: set[Hashable] = field(default_factory=set)

    @property
    def waiting(self) -> list[RequestRow]:
        return [row for row in self.rows if isinstance(row, Verify)]


class Driver:
    """Makes each call on `cache` and on the oracle. `finish` then applies the numerical contract.

    A request's tokens depend only on `seed`, its id and how many rows it has had. `edit_tokens`
    may change them in place, and `edit_weights` each layer's weights. With `slow_decay`, the
    contract's allowance for decay above 0.99 per token applies. With `every_token`, the history
    has an entry for each token of an Extend row too. The cache must be empty.

    Attention layers get channels of the first recurrent layer's input, and must keep them exactly.
    """

    def __init__(
        self,
        cache: RecurrentCacheManager,
        *,
        seed: int = 0,
        edit_weights: Callable[[MixerWeights], Any] | None = None,
        edit_tokens: Callable[[Tensor, Tensor, Any], Any] | None = None,
        slow_decay: bool = False,
        every_token: bool = False,
    ) -> None:
        self.cache, self.config, self._seed = cache, cache.config, seed
        cache.buffers.notes.shows_convolved = True
        self._edit_tokens, self._every_token = edit_tokens, every_token
        generator = torch.Generator().manual_seed(seed)
        #: By layer number, on the cache's device.
        self.weights: dict[int, MixerWeights] = {}
        zeros = []
        for layer in self.config.layers:
            assert self.config.mixer is not None
            weights = random_weights(
                self.config.mixer, dtype=self.config.dtype, generator=generator
            )
            if edit_weights:
                edit_weights(weights)
            self.weights[layer] = MixerWeights(*self.upload(list(vars(weights).values())))
            zeros.append(Reference.zero(self.config, weights, slow_decay))
        self._zero = Expected(tuple(zeros), 0)
        self.expected: dict[Hashable, Expected] = {}
        self._generators: dict[Hashable, torch.Generator] = {}
        self._trials: dict[Hashable, Trial] = {}
        self._meters = {"state": Meter(self.config, "state")}
        self._meters["output"] = Meter(self.config, "output")
        #: By attention layer, the channels that are its q, k and v: `[3, kv_heads, head_dim]`.
        self._channels: dict[int, Tensor] = {}
        mixer, attention = self.config.mixer, self.config.attention
        if isinstance(cache, HybridCacheManager) and mixer and attention:
            shape = (3, attention.kv_heads, attention.head_dim)
            for layer in attention.layers:
                channels = torch.randint(mixer.conv_dim, shape, generator=generator, device="cpu")
                self._channels[layer] = channels.to(cache.device)
            for name in ("keys", "values"):
                cache.buffers[name].fill_(torch.nan)
        self.poison()

    def poison(self, value: float = torch.nan) -> None:
        """Fill all memory that the cache should never read."""
        poison(self.cache, value)

    def upload(self, tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
        device = self.cache.device
        return tuple(None if x is None else x.to(device, non_blocking=True) for x in tensors)

    def tensor(self, values: Sequence[Any], dtype: torch.dtype = torch.int32) -> Tensor:
        return self.upload([torch.tensor(values, dtype=dtype, device="cpu")])[0]

    def allocate(self, *requests: Hashable, slot: int | None = None) -> None:
        for request in requests:
            self.cache.allocate(request, slot)
            self.expected[request] = self._zero

    def fork(self, source: Hashable, request: Hashable) -> None:
        self.cache.fork(source, request)
        self.expected[request] = self.expected[source]

    def free(self, *requests: Hashable) -> None:
        for request in requests:
            self.cache.free(request)
            self._drop(request)
            del self.expected[request]

    def write(self, request: Hashable, state: RequestState, expected: Expected) -> None:
        self.cache.write(request, state)
        self._drop(request)
        self.expected[request] = expected

    def begin(self, rows: Sequence[RequestRow], frame: Frame | None = None) -> Trial:
        step = self.cache.begin_step(rows, frame=frame)
        drawn = [self.draw(row.request, row.width) for row in rows]
        padding = step.num_tokens - sum(row.width for row in rows)
        if padding or not rows:
            drawn.append(self.padding(padding))
        trial = Trial(step, list(rows), [pack(layer) for layer in zip(*drawn, strict=True)])
        self._trials.update(dict.fromkeys((row.request for row in rows), trial))
        return trial

    def draw(self, request: Hashable, count: int) -> list[LayerTokens]:
        """The request's next `count` tokens, for each layer."""
        if request not in self._generators:
            seed = zlib.crc32(repr((self._seed, request)).encode())
            self._generators[request] = torch.Generator().manual_seed(seed)
        mixer, dtype, generator = self.config.mixer, self.config.dtype, self._generators[request]
        layers = [
            random_tokens(mixer, count, dtype=dtype, generator=generator)
            for _ in self.config.layers
            if mixer is not None
        ]
        if self._edit_tokens:
            for tokens in layers:
                self._edit_tokens(*tokens)
        return layers

    def padding(self, count: int) -> list[LayerTokens]:
        layers = self.draw(Ellipsis, count)
        for values in (values for tokens in layers for values in tokens if values is not None):
            values.fill_(torch.nan)
        return layers

    def forward(self, step: Step, inputs: Sequence[LayerTokens]) -> Results:
        """Run every layer on device tensors, without waiting for the device."""
        results = []
        for (layer, weights), tokens in zip(self.weights.items(), inputs, strict=True):
            out = self.cache.forward(step, layer, weights, *tokens)
            results.append((self.cache.buffers["convolved"][: len(out)].clone(), out))
        for layer, channels in self._channels.items():
            assert isinstance(self.cache, HybridCacheManager)
            self.cache.attend(step, layer, *inputs[0][0][:, channels].unbind(1))
        return results

    def run(self, trial: Trial) -> Trial:
        return self.judge(trial, self.forward(trial.step, list(map(self.upload, trial.inputs))))

    def judge(self, trial: Trial, results: Results) -> Trial:
        """Compare the results of a step with the oracle's, and take its final tokens in."""
        results = [(mixed.cpu(), out.cpu()) for mixed, out in results]
        served, first = torch.zeros(trial.step.num_tokens, dtype=torch.bool, device="cpu"), 0
        for row in trial.rows:
            span, first = slice(first, first + row.width), first + row.width
            if row.request not in trial.dropped:
                served[span] = True
                own = [(mixed[span], out[span]) for mixed, out in results]
                after = self.follow(row, [cut(tokens, span) for tokens in trial.inputs], own)
                if isinstance(row, Verify):
                    trial.nodes[row.request] = after
                if own:
                    trial.outputs[row.request] = torch.stack([out for _, out in own])
        if any(out[~served].any() for _, out in results):
            raise AssertionError("padding and the rows of freed requests must output zero")
        return trial

    def follow(
        self, row: RequestRow, inputs: Sequence[LayerTokens], results: Results
    ) -> list[Expected]:
        """Judge one row. Returns what its request should hold after each node, or after all."""
        start, layers, meter = self.expected[row.request], [], self._meters["output"]
        nodes = Verify(row.request, row.width, row.parents)
        by_token = isinstance(row, Verify) or self._every_token
        for layer, reference, tokens, (mixed, out) in zip(
            self.weights, start.layers, inputs, results, strict=True
        ):
            what = f"{row} at position {start.length} in layer {layer}"
            layers.append(
                reference.follow(what, nodes if by_token else row, tokens, mixed, out, meter)
            )
        after: list[Expected] = []
        size = 1 if by_token else row.width
        for node, parent in enumerate(parents_of(row) if by_token else [-1]):
            before = start if parent < 0 else after[parent]
            own = inputs[0][0][node : node + size] if self._channels else None
            references = tuple(states[node] for states in layers)
            # Only what needs the history keeps it, since a long run's would fill the memory.
            kept = before if self._channels or self._every_token else None
            after.append(Expected(references, before.length + size, kept, own))
        if isinstance(row, Extend):
            self.expected[row.request] = after[-1]
        return after

    def promote(self, trial: Trial, counts: Sequence[int], *, on_device: bool = False) -> None:
        """Keep `counts` tokens of each chain. For a tree, a count is its leaf plus one."""
        trees = any(row.parents is not None for row in trial.rows)
        values: Any = [count - trees for count in counts]
        values = self.tensor(values) if on_device else values
        self.cache.promote(trial.step, **{"leaves" if trees else "num_accepted": values})
        self.keep(trial, counts)

    def keep(self, trial: Trial, counts: Sequence[int]) -> None:
        """The oracle's half of `promote`, for when the cache was promoted in some other way."""
        for row, count in zip(trial.waiting, counts, strict=True):
            if count and row.request not in trial.dropped:
                self.expected[row.request] = trial.nodes[row.request][count - 1]

    def step(
        self, rows: Sequence[RequestRow], counts: Sequence[int] = (), *, on_device: bool = False
    ) -> Trial:
        """`begin`, `run` and `promote`."""
        trial = self.run(self.begin(rows))
        if trial.waiting:
            self.promote(trial, counts, on_device=on_device)
        return trial

    def check(self, request: Hashable) -> RequestState:
        """Read a request, and compare it with the oracle."""
        state = self.cache.read(request)
        self.check_state(f"request {request!r}", state, self.expected[request])
        return state

    def check_state(self, what: str, state: RequestState, expected: Expected) -> None:
        if state.num_tokens != expected.length:
            raise AssertionError(f"{what} has {state.num_tokens} tokens, not {expected.length}")
        for layer, reference, conv, ssm in zip(
            self.weights, expected.layers, state.conv.cpu(), state.ssm.cpu(), strict=True
        ):
            where = f"{what} after {expected.length} tokens in layer {layer}"
            reference.judge(where, conv, ssm, self._meters["state"])
        if state.keys is not None and state.values is not None and expected.length:
            seen = torch.cat([e.inputs for e in expected.history() if e.inputs is not None])
            due = seen[:, torch.stack(list(self._channels.values())).cpu()[:, 1:]]
            if not torch.equal(torch.stack([state.keys, state.values]).cpu(), due.transpose(0, 2)):
                raise AssertionError(f"the attention keys or values of {what} are wrong")

    def measure(self) -> dict[str, Measured]:
        """Check every request. Returns the errors so far of "state" and "output", with bounds."""
        self.cache.check()
        for request in self.expected:
            self.check(request)
        return {kind: meter.result() for kind, meter in self._meters.items()}

    def finish(self) -> None:
        """Check every request, and hold all that was seen to the numerical contract."""
        require_contract(self.measure())

    def _drop(self, request: Hashable) -> None:
        if request in self._trials:
            self._trials.pop(request).dropped.add(request)


def parents_of(row: RequestRow) -> Sequence[int]:
    return range(-1, row.width - 1) if row.parents is None else row.parents


def cut(tokens: LayerTokens, span: slice | Tensor) -> LayerTokens:
    x, a, b = tokens
    return x[span], a[span], None if b is None else b[span]


def pack(rows: Sequence[LayerTokens]) -> LayerTokens:
    x, a, b = zip(*rows, strict=True)
    return torch.cat(x), torch.cat(a), None if b[0] is None else torch.cat(b)
