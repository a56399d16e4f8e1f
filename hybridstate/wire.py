"""Point-to-point messages among some ranks of a process group, under one deadline."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import NoReturn
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from hybridstate.errors import ConfigError, TransferError, whole_number

MAX_TIMEOUT = 86_400

Messages = dict[int, list[torch.Tensor]]

#: For each group, the ranks whose last conversation with this one has not come to its end. A new
#: message would be taken for the one that such a rank still expects, which can end the process.
_out_of_step: WeakKeyDictionary[dist.ProcessGroup, set[int]] = WeakKeyDictionary()
_lock = threading.Lock()


class Wire:
    """With NCCL, messages go through the first GPU among `devices`, or else the current one."""

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        timeout: float,
        devices: Iterable[torch.device | None] = (),
    ) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ConfigError("call torch.distributed.init_process_group before a transfer")
        if not (isinstance(timeout, int | float) and 0 < timeout <= MAX_TIMEOUT):
            raise ConfigError(f"timeout must be above 0 and at most {MAX_TIMEOUT:,} seconds")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise ConfigError("group must be a process group that this rank is in, or None")
        self.rank: int = dist.get_rank()
        self._group, self._timeout = group, float(timeout)
        self._members = dist.get_process_group_ranks(group)
        self._deadline = time.monotonic() + self._timeout
        self._ranks: list[int] = []
        self._has_stopped = False
        self.device = torch.device("cpu")
        # get_backend would say "undefined" of a group that was made without naming a back end.
        if "nccl" in dist.get_backend_config(group):
            gpus = [d for d in (group.bound_device_id, *devices) if d and d.type == "cuda"]
            self.device = gpus[0] if gpus else torch.device("cuda", torch.cuda.current_device())

    def ranks(self, name: str, ranks: Sequence[int]) -> list[int]:
        """`ranks` as a list, if they are distinct members of the group."""
        if not isinstance(ranks, Sequence) or not 0 < len(ranks) <= len(self._members):
            raise ConfigError(f"{name} must list some of the group's ranks, not be {ranks!r}")
        listed = [whole_number(f"each of {name}", rank, 0, 2**31) for rank in ranks]
        if len(set(listed) & set(self._members)) < len(listed):
            raise ConfigError(f"{name} must be distinct ranks of {self._members}, not {listed}")
        return listed

    @contextmanager
    def conversation(self, ranks: set[int]) -> Iterator[None]:
        """Talk with `ranks`. If that breaks off part-way, the group refuses every later one."""
        self._ranks, peers = sorted(ranks), ranks - {self.rank}
        with _lock:
            out_of_step = _out_of_step.setdefault(self._group, set())
            if out_of_step & peers:
                raise TransferError(
                    "an earlier transfer in this process group broke off, or still runs in "
                    "another thread; after one that broke off, pass a new group on every rank"
                )
            out_of_step |= peers
        try:
            # NCCL can hang unless its GPU is the current one.
            with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                yield
            self._has_stopped = True
        finally:
            with _lock:
                if self._has_stopped:
                    out_of_step -= peers
                else:
                    out_of_step.update(self._members)

    def stop(self, reason: str) -> NoReturn:
        """End the conversation at a point where every rank does, so that the group lives on."""
        self._has_stopped = True
        raise TransferError(reason)

    @contextmanager
    def telling_failure(self, numbers: Sequence[int]) -> Iterator[None]:
        """If the block raises, tell the ranks `numbers` in their next round, so that all stop."""
        try:
            yield
        except Exception:
            self.tell(numbers)
            self._has_stopped = True
            raise

    def tell(self, numbers: Sequence[int]) -> dict[int, list[int]]:
        """Send `numbers` to each rank, and return as many from each, this one included."""
        message = torch.tensor(list(numbers), dtype=torch.int64, device=self.device)
        answers = {rank: [torch.empty_like(message)] for rank in self._ranks}
        self.exchange({rank: [message] for rank in self._ranks}, answers)
        return {rank: answer.tolist() for rank, (answer,) in answers.items()}

    def tensor(self, data: bytes) -> torch.Tensor:
        return torch.tensor(list(data), dtype=torch.uint8, device=self.device)

    def exchange(self, outgoing: Messages, incoming: Messages) -> None:
        """Send tensors to some ranks, and fill tensors from some. This rank may be among both."""
        own = incoming.get(self.rank, ()), outgoing.get(self.rank, ())
        for place, tensor in zip(*own, strict=True):
            place.copy_(tensor)
        operations = [
            dist.P2POp(call, tensor, peer, self._group)
            for call, messages in ((dist.irecv, incoming), (dist.isend, outgoing))
            for peer, tensors in messages.items()
            for tensor in tensors
            if peer != self.rank
        ]
        try:
            for work in dist.batch_isend_irecv(operations) if operations else ():
                left = max(self._deadline - time.monotonic(), 0.01)  # Zero would mean no limit.
                work.wait(timedelta(seconds=left))
        except RuntimeError as error:
            raise TransferError(
                f"rank {self.rank} lost one of ranks {sorted({*outgoing, *incoming} - {self.rank})}"
                f", or waited past timeout={self._timeout:g} s; the senders keep their states, and "
                "this process group must be replaced"
            ) from error
