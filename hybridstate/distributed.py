"""Sending a request from one group of tensor-parallel ranks to another, on torch.distributed.

Each head goes straight from a rank that has it to those that need it. There are four rounds: the
ranks agree on what is sent, say that they have the memory for it, send it, and confirm its arrival.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch
import torch.distributed as dist

from hybridstate.config import CacheConfig
from hybridstate.errors import ConfigError, StepError
from hybridstate.heads import conv_channels, head_range, kv_head_range
from hybridstate.kernels.buffers import resolve_device
from hybridstate.state import (
    RequestState,
    joined_origin,
    origin_of,
    require_fit,
    shapes_of,
    tensors_of,
)
from hybridstate.state_file import DTYPES, origin_as_json
from hybridstate.wire import Wire

__all__ = ["transfer_state"]

Tensor = torch.Tensor
#: This changes whenever the messages do, so that ranks on different releases refuse each other.
PROTOCOL = 2

_HEAD_DIMS = {"conv": 1, "ssm": 1, "keys": 2, "values": 2}
_DTYPES = tuple(DTYPES)
_ABSENT = -1


class _Offer(NamedTuple):
    """What each rank tells every other first.

    Its length must never change: gloo ends a process that gets a longer message than it expects.
    """

    #: A digest of the geometry and of the lists of ranks.
    terms: int
    refused: int = 0
    num_tokens: int = 0
    #: Each tensor's place in `_DTYPES`.
    conv: int = _ABSENT
    ssm: int = _ABSENT
    keys: int = _ABSENT
    values: int = _ABSENT


def transfer_state(
    config: CacheConfig,
    state: RequestState | None,
    senders: Sequence[int],
    receivers: Sequence[int],
    *,
    group: dist.ProcessGroup | None = None,
    timeout: float = 60.0,
    device: torch.device | str | int | None = None,
) -> RequestState | None:
    """Move a request between two lists of global ranks, which all make this call.

    `config` is the whole model's. Sender i passes its state of `config.shard(i, len(senders))` and
    other ranks None. Receiver j gets its state of `config.shard(j, len(receivers))` and other ranks
    None. Once the call returns on any rank, every receiver has all of its bytes.

    `device` is that of this rank's cache. A receiver's state arrives there, and NCCL uses that GPU.
    """
    device = None if device is None else resolve_device(device)
    wire = Wire(group, timeout, [device, getattr(getattr(state, "ssm", None), "device", None)])
    senders, receivers = wire.ranks("senders", senders), wire.ranks("receivers", receivers)
    if wire.rank not in (*senders, *receivers):
        raise ConfigError(f"rank {wire.rank} neither sends nor receives; leave out its call")
    with wire.conversation({*senders, *receivers}):
        with wire.telling_failure(_Offer(0, refused=1)):
            own = _offer(wire.rank, config, state, senders, receivers)
        offer = _agree(wire, own, senders)
        with wire.telling_failure([_ABSENT]):
            outgoing = _outgoing(wire, config, state, senders, receivers)
            origin = origin_as_json(state.origin, StepError).encode() if state else b""
            arrival = _Arrival(wire, config, offer, senders, receivers, device or wire.device)
        origin_sizes = {rank: size for rank, (size,) in wire.tell([len(origin)]).items()}
        if failed := [rank for rank, size in origin_sizes.items() if size == _ABSENT]:
            wire.stop(f"ranks {failed} could not prepare their part; see the errors there")

        origins = {rank: wire.tensor(bytes(origin_sizes[rank])) for rank in arrival.pieces}
        wire.exchange(
            {rank: [*pieces, wire.tensor(origin)] for rank, pieces in outgoing.items()},
            {rank: [*pieces, origins[rank]] for rank, pieces in arrival.pieces.items()},
        )
        arrival.unpack()
        wire.tell([0])
    if wire.rank not in receivers:
        return None
    sent = [json.loads(bytes(text.tolist())) for text in origins.values()]
    joined = joined_origin(config, [*sent, origin_of(config, "keys" in arrival.tensors)])
    return RequestState(num_tokens=offer.num_tokens, origin=joined, **arrival.tensors)


def _agree(wire: Wire, own: _Offer, senders: list[int]) -> _Offer:
    """The senders' offer. Every rank sees the same offers, so all go on or all raise."""
    offers = {rank: _Offer(*told) for rank, told in wire.tell(own).items()}
    if refusing := [rank for rank, offer in offers.items() if offer.refused]:
        wire.stop(f"ranks {refusing} refused their arguments; see the errors there")
    if differing := [rank for rank, offer in offers.items() if offer.terms != own.terms]:
        wire.stop(
            f"rank {wire.rank} and ranks {differing} differ in their model, their lists of ranks "
            "or their release; pass the whole model's config and the same lists on every rank"
        )
    sent = [offers[rank] for rank in senders]
    if len(set(sent)) > 1:
        wire.stop(
            f"the senders' states differ in their tensors, dtypes or lengths "
            f"({[offer.num_tokens for offer in sent]} tokens); read them all at the same point"
        )
    return sent[0]


def _offer(
    rank: int,
    config: CacheConfig,
    state: RequestState | None,
    senders: list[int],
    receivers: list[int],
) -> _Offer:
    if not isinstance(config, CacheConfig):
        raise ConfigError(f"config must be the whole model's CacheConfig, not {config!r}")
    config.shard(0, len(receivers))  # This raises if there are more ranks than heads.
    facts = (PROTOCOL, origin_of(config, True), shapes_of(config, 0, True), senders, receivers)
    terms = int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:7], "little")
    if rank not in senders:
        if state is not None:
            raise StepError(f"rank {rank} is not a sender; pass None as its state")
        return _Offer(terms)
    paged = any(getattr(state, name, None) is not None for name in ("keys", "values"))
    if paged and config.attention is None:
        raise ConfigError("the state has keys and values; pass a config with its attention")
    require_fit(state, config.shard(senders.index(rank), len(senders)), paged)
    assert state is not None
    dtypes = {name: tensor.dtype for name, tensor in tensors_of(state).items()}
    if not set(dtypes.values()) <= set(_DTYPES):
        raise StepError("a state's tensors must be float64, float32, float16 or bfloat16")
    codes = {name: _DTYPES.index(dtype) for name, dtype in dtypes.items()}
    return _Offer(terms, 0, int(state.num_tokens), **codes)


def _outgoing(
    wire: Wire,
    config: CacheConfig,
    state: RequestState | None,
    senders: list[int],
    receivers: list[int],
) -> dict[int, list[Tensor]]:
    """What this rank sends to each receiver, ready for the wire."""
    if state is None:
        return {}
    source, outgoing = (senders.index(wire.rank), len(senders)), {}
    for index, rank in enumerate(receivers):
        pieces = _pieces(config, tensors_of(state), source, (index, len(receivers)), sending=True)
        outgoing[rank] = [piece.detach().to(wire.device).contiguous() for piece in pieces]
    return outgoing


class _Arrival:
    """The memory for what this rank receives. It is empty on a rank that only sends."""

    def __init__(
        self,
        wire: Wire,
        config: CacheConfig,
        offer: _Offer,
        senders: list[int],
        receivers: list[int],
        device: torch.device,
    ) -> None:
        #: The state's tensors, and the pieces of them that come from each sender.
        self.tensors: dict[str, Tensor] = {}
        self.pieces: dict[int, list[Tensor]] = {}
        self._places: list[Tensor] = []
        if wire.rank not in receivers:
            return
        target = receivers.index(wire.rank), len(receivers)
        shapes = shapes_of(config.shard(*target), offer.num_tokens, offer.keys != _ABSENT)
        for name, shape in shapes.items():
            dtype = _DTYPES[getattr(offer, name)]
            self.tensors[name] = torch.empty(shape, dtype=dtype, device=device)
        for index, rank in enumerate(senders):
            places = list(
                _pieces(config, self.tensors, (index, len(senders)), target, sending=False)
            )
            self.pieces[rank] = [
                place.new_empty(place.shape, device=wire.device) for place in places
            ]
            self._places += places

    def unpack(self) -> None:
        for place, piece in zip(self._places, chain(*self.pieces.values()), strict=True):
            place.copy_(piece)


def _runs(config: CacheConfig, name: str, rank: int, ranks: int) -> list[range]:
    """What a rank holds of the whole model's tensor, along the dimension of its heads."""
    if name in ("keys", "values"):
        return [kv_head_range(config.attention.kv_heads, rank, ranks)] if config.attention else []
    if config.mixer is None:
        return []
    heads = head_range(config.mixer, rank, ranks)
    return conv_channels(config.mixer, heads) if name == "conv" else [heads.values]


def _pieces(
    config: CacheConfig,
    tensors: dict[str, Tensor],
    source: tuple[int, int],
    target: tuple[int, int],
    sending: bool,
) -> Iterator[Tensor]:
    """Views of what one `(rank, ranks)` sends to another, in the tensors of either of them."""
    for name, tensor in tensors.items():
        held, wanted = _runs(config, name, *source), _runs(config, name, *target)
        # A head that several senders repeat comes from the first of them.
        earlier = _runs(config, name, source[0] - 1, source[1]) if source[0] else []
        offset = 0
        for have, want in zip(held, wanted, strict=True):
            local = have if sending else want
            start, stop = max(have.start, want.start), min(have.stop, want.stop)
            if start < stop and have not in earlier and tensor.numel():
                yield tensor.narrow(_HEAD_DIMS[name], offset + start - local.start, stop - start)
            offset += len(local)
