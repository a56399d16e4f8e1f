"""Sending a request from one group of tensor-parallel ranks to another, on torch.distributed.

Each head goes straight from a rank that has it to those that need it. Three rounds: the ranks agree
on what is sent, send it, and confirm that all of it has arrived.
"""

import hashlib
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from hybridstate.config import CacheConfig
from hybridstate.errors import ConfigError, HybridStateError, StepError, TransferError, whole_number
from hybridstate.parallel import conv_channels, head_range, kv_head_range
from hybridstate.state import RequestState, origin_of, require_fit, shapes_of, tensors_of
from hybridstate.state_file import DTYPES

__all__ = ["transfer_state"]

Tensor = torch.Tensor
#: Changes whenever the messages do, so that ranks on different releases refuse each other.
PROTOCOL = 1
MAX_TIMEOUT = 86_400

_HEAD_DIMS = {"conv": 1, "ssm": 1, "keys": 2, "values": 2}
_DTYPES = tuple(DTYPES)
_ABSENT = -1


class _Offer(NamedTuple):
    """What each rank tells every other before any state moves."""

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
) -> RequestState | None:
    """Move a request between two lists of global ranks, which all make this call.

    `config` is the whole model's. Sender i passes its state of `config.shard(i, len(senders))` and
    other ranks None. Receiver j gets its state of `config.shard(j, len(receivers))` and other ranks
    None. Once the call returns on any rank, every receiver has all of its bytes.
    """
    wire = _Wire(group, timeout)
    senders, receivers = wire.ranks("senders", senders), wire.ranks("receivers", receivers)
    if wire.rank not in (*senders, *receivers):
        raise ConfigError(f"rank {wire.rank} neither sends nor receives; leave out its call")
    others = sorted({*senders, *receivers} - {wire.rank})
    offer = _agree(wire, config, state, senders, receivers, others)
    dtypes = {n: _DTYPES[code] for n in _HEAD_DIMS if (code := getattr(offer, n)) != _ABSENT}

    outgoing: dict[int, list[Tensor]] = {}
    if state is not None:
        source = senders.index(wire.rank), len(senders)
        for index, rank in enumerate(receivers):
            pieces = _pieces(config, tensors_of(state), source, (index, len(receivers)), True)
            outgoing[rank] = [piece.detach().to(wire.device).contiguous() for piece in pieces]
    received, places = None, {}
    if wire.rank in receivers:
        target, paged = (receivers.index(wire.rank), len(receivers)), "keys" in dtypes
        tensors = {
            name: torch.empty(shape, dtype=dtypes[name], device=wire.device)
            for name, shape in shapes_of(config.shard(*target), offer.num_tokens, paged).items()
        }
        origin = origin_of(config, paged)
        received = RequestState(num_tokens=offer.num_tokens, origin=origin, **tensors)
        for index, rank in enumerate(senders):
            places[rank] = list(_pieces(config, tensors, (index, len(senders)), target, False))

    own = outgoing.pop(wire.rank, [])
    incoming = {r: [p.new_empty(p.shape) for p in places[r]] for r in places if r != wire.rank}
    wire.exchange(outgoing, incoming)
    for rank, views in places.items():
        for view, piece in zip(views, incoming.get(rank, own), strict=True):
            view.copy_(piece)
    wire.tell(others, [0])
    return received


def _agree(
    wire: "_Wire",
    config: CacheConfig,
    state: RequestState | None,
    senders: list[int],
    receivers: list[int],
    others: list[int],
) -> _Offer:
    """The senders' offer. Every rank sees the same offers, so all go on or all raise."""
    try:
        own = _offer(wire.rank, config, state, senders, receivers)
    except HybridStateError:
        wire.tell(others, _Offer(0, refused=1))
        raise
    offers = {rank: _Offer(*told) for rank, told in wire.tell(others, own).items()}
    if refusing := [rank for rank, offer in offers.items() if offer.refused]:
        raise TransferError(f"ranks {refusing} refused their arguments; see the errors there")
    if differing := [rank for rank, offer in offers.items() if offer.terms != own.terms]:
        raise TransferError(
            f"rank {wire.rank} and ranks {differing} differ in their model, their lists of ranks "
            "or their release; pass the whole model's config and the same lists on every rank"
        )
    sent = [offers.get(rank, own) for rank in senders]
    if len(set(sent)) > 1:
        raise TransferError(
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
    config.shard(0, len(receivers))  # raises if there are more ranks than heads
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


class _Wire:
    """Point-to-point messages in one process group, under one deadline."""

    def __init__(self, group: dist.ProcessGroup | None, timeout: float) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ConfigError("call torch.distributed.init_process_group before a transfer")
        if not (isinstance(timeout, int | float) and 0 < timeout <= MAX_TIMEOUT):
            raise ConfigError(f"timeout must be above 0 and at most {MAX_TIMEOUT:,} seconds")
        if not isinstance(group, dist.ProcessGroup | None):
            raise ConfigError("group must be a process group that this rank is in, or None")
        self.rank, self._group, self._timeout = dist.get_rank(), group, timeout
        self._members = dist.get_process_group_ranks(group or dist.group.WORLD)
        self._deadline = time.monotonic() + timeout
        on_gpu = "nccl" in dist.get_backend(group)
        self.device = torch.device(f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu")

    def ranks(self, name: str, ranks: Sequence[int]) -> list[int]:
        if not isinstance(ranks, Sequence) or not 0 < len(ranks) <= len(self._members):
            raise ConfigError(f"{name} must list some of the group's ranks, not be {ranks!r}")
        listed = [whole_number(f"each of {name}", rank, 0, 2**31) for rank in ranks]
        if len(set(listed) & set(self._members)) < len(listed):
            raise ConfigError(f"{name} must be distinct ranks of {self._members}, not {listed}")
        return listed

    def tell(self, peers: list[int], numbers: Sequence[int]) -> dict[int, list[int]]:
        """Send `numbers` to each peer, and return as many from each."""
        message = torch.tensor(list(numbers), dtype=torch.int64, device=self.device)
        answers = {peer: [torch.empty_like(message)] for peer in peers}
        self.exchange({peer: [message] for peer in peers}, answers)
        return {peer: answer.tolist() for peer, (answer,) in answers.items()}

    def exchange(
        self, outgoing: dict[int, list[Tensor]], incoming: dict[int, list[Tensor]]
    ) -> None:
        operations = [
            dist.P2POp(call, tensor, peer, self._group)
            for call, messages in ((dist.irecv, incoming), (dist.isend, outgoing))
            for peer, tensors in messages.items()
            for tensor in tensors
        ]
        try:
            for work in dist.batch_isend_irecv(operations) if operations else ():
                left = max(self._deadline - time.monotonic(), 0.01)  # zero would mean no limit
                work.wait(timedelta(seconds=left))
        except RuntimeError as error:
            raise TransferError(
                f"rank {self.rank} lost one of ranks {sorted({*outgoing, *incoming})}, or waited "
                f"past timeout={self._timeout:g} s; the senders keep their states, and this "
                "process group must be replaced"
            ) from error
