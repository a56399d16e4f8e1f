"""Drafts with a model's own multi-token prediction layers."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from hybridstate.errors import ConfigError
from hybridstate.managers import Step
from hybridstate.pools.staging import upload
from hybridstate.spec.ahead import Accepted
from hybridstate.spec.ambient import lasting_zeros
from hybridstate.spec.drafter import Committed
from hybridstate.spec.model import MTPLayers
from hybridstate.spec.neural import DraftNodes, NeuralDrafter
from hybridstate.spec.request import Request


class MTPDrafter(NeuralDrafter):
    """Drafts with a model's own multi-token prediction layers: level i on layer i, going round.

    It looks `depth` tokens ahead. With `top_k` above 1 it drafts the best tree of `width` nodes.
    """

    needs_hidden = True

    def __init__(
        self, layers: MTPLayers, *, depth: int = 3, top_k: int = 1, width: int | None = None
    ) -> None:
        if not hasattr(layers, "cache_config"):
            raise ConfigError("layers has no cache_config; for transformers, pass load_mtp(model)")
        super().__init__(layers, layers.num_layers, depth, top_k, width)
        self.layers = layers

    def attach(self, worker: Any) -> None:
        super().attach(worker)
        # Per layer and request, the hidden state that goes in with the next token: that of the
        # last token, from the target for layer 0 and from the layer before for the rest.
        shape = (self._stages, len(self._spare_numbers), self.layers.hidden_size)
        self._carried = lasting_zeros(*shape, dtype=self._layers.dtype, device=self.cache.device)

    def detach(self) -> None:
        super().detach()
        del self._carried

    def fork(self, source: Request, request: Request) -> None:
        super().fork(source, request)
        if request in self._numbers:
            self._carried[:, self._numbers[request]] = self._carried[:, self._numbers[source]]

    def _expander(self, requests: Sequence[Request]) -> "partial[Tensor]":
        numbers = upload([self._numbers[request] for request in requests], self.cache.device)
        return partial(self._expand, requests, self._carried[:, numbers], [])

    def _expand(
        self,
        requests: Sequence[Request],
        carried: Tensor,
        outputs: list[Tensor],
        level: int,
        tokens: Tensor,
        parents: Tensor,
    ) -> Tensor:
        hidden = carried[level % self._stages, :, None]
        if level:
            above = parents[:, 1:, None].expand(-1, -1, hidden.shape[-1])
            hidden = torch.cat([hidden, outputs.pop().gather(1, above)], 1)
        logits, output = self._try_level(requests, level, self._nodes(tokens, parents, hidden))
        outputs.append(output)
        return logits

    def _absorb(self, committed: Committed, width: int | None) -> None:
        requests, hidden, device = committed.requests, committed.hidden, self.cache.device
        if hidden is None or hidden.shape[-1] != self.layers.hidden_size:
            raise ConfigError("these MTP layers do not fit the target; load them from that model")
        hidden = hidden.to(self._carried.dtype)
        sizes = [len(tokens) for tokens in committed.tokens]
        bounds = list(accumulate(sizes, initial=0))
        numbers = [self._numbers[request] for request in requests]
        own, firsts, lasts = upload([numbers, bounds[:-1], [end - 1 for end in bounds[1:]]], device)
        tokens = upload([*chain(*committed.tokens)], device)
        for layer in range(self._stages):
            before = hidden.roll(1, 0)
            before[firsts] = self._carried[layer, own]
            self._carried[layer, own] = hidden[lasts]
            counts = [
                min(size, max(request.num_cached - self._lag(layer), 0))
                for request, size in zip(requests, sizes, strict=True)
            ]
            rows = self._rows(layer, requests, counts, width)
            if counts == sizes:
                hidden = self._extend(layer, rows, width, tokens, before)[: len(tokens)]
                continue
            hidden = torch.zeros_like(before)
            if rows:
                spans = (range(end - n, end) for end, n in zip(bounds[1:], counts, strict=True))
                places = upload([*chain(*spans)], device)
                output = self._extend(layer, rows, width, tokens[places], before[places])
                hidden[places] = output[: len(places)]

    def _absorb_accepted(self, requests: Sequence[Request], accepted: Accepted) -> None:
        assert accepted.hidden is not None  # The prompt has shown that the target gives them.
        hidden = accepted.hidden.to(self._carried.dtype)
        own = upload([self._numbers[request] for request in requests], self.cache.device)
        lasts = (accepted.counts - 1)[:, None, None].expand(-1, 1, hidden.shape[-1])
        for layer, carried in enumerate(self._carried):
            before = torch.cat([carried[own, None], hidden[:, :-1]], 1).flatten(0, 1)
            carried[own] = hidden.gather(1, lasts)[:, 0]
            output = self._extend_by_counts(layer, requests, accepted, before)
            hidden = output[: len(before)].view_as(hidden)

    def _start(self, request: Request, reused: int) -> None:
        super()._start(request, reused)
        self._carried[:, self._numbers[request]] = 0

    def _lag(self, stage: int) -> int:
        return stage + 1  # Before that, the layer has no hidden state to go on.

    def _no_hidden(self, *shape: int) -> Tensor:
        return self._carried.new_zeros(*shape, self.layers.hidden_size)

    def _run(self, stage: int, step: Step, runs: DraftNodes) -> Tensor:
        """No later stage reads what the last one returns."""
        is_last = stage == self._stages - 1
        call = getattr(self.layers, "fill_cache", self.layers) if is_last else self.layers
        return self._call(call, stage, step, runs)

    def _call(
        self, call: Callable[..., Tensor], stage: int, step: Step, runs: DraftNodes
    ) -> Tensor:
        assert runs.hidden is not None
        return call(self.cache, step, stage, runs.tokens.flatten(), runs.hidden.flatten(0, -2))

    def _explore(self, level: int, step: Step, nodes: DraftNodes) -> tuple[Tensor, Tensor]:
        output = self._call(self.layers, level % self._stages, step, nodes)
        output = output.unflatten(0, nodes.tokens.shape)
        return self.layers.logits(output[:, -self.top_k :].contiguous()), output
