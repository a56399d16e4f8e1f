"""The kernels that open and close a step, behind their checks.

Each hands its work to the buffers' back end. Nothing here waits for the device, except `check`.
"""

from collections.abc import Callable

import torch

from hybridstate.config import MAX_LENGTH
from hybridstate.errors import CapacityError, StepError, whole_number
from hybridstate.kernels import rows as table
from hybridstate.kernels.backend import backend_of
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.checks import INDEX_DTYPES, check_parents, check_tensor
from hybridstate.kernels.rows import Accepted, Rows
from hybridstate.kernels.traced import trace, traceable
from hybridstate.memory import prompt_chunk

Tensor = torch.Tensor


def reset(buffers: Buffers, slot: int, *, ring: int | None = None, num_tokens: int = 0) -> None:
    """Start a request in `slot`: from zero, or from the slot's contents if `num_tokens > 0`.

    The request uses ring number `ring`, by default the slot's number.
    """
    config = buffers.config
    slot = whole_number("slot", slot, 0, config.num_slots - 1, StepError)
    ring = whole_number(
        "ring", slot if ring is None else ring, 0, config.max_requests - 1, StepError
    )
    num_tokens = whole_number("num_tokens", num_tokens, 0, MAX_LENGTH, StepError)
    if num_tokens == 0 and config.mixer is not None:
        buffers["ssm"][:, slot].zero_()
        buffers["conv"][:, slot].zero_()
    resume(buffers, slot, ring, num_tokens)


def resume(buffers: Buffers, slot: int, ring: int, num_tokens: int) -> None:
    """Empty a ring and point it at the state and window in `slot`."""
    config = buffers.config
    buffers["committed"][ring].fill_(num_tokens)
    buffers["owed"][ring].zero_()
    buffers["faults"][ring].zero_()
    if config.checkpoint_interval is not None:
        buffers["checkpoint_slots"][ring].fill_(-1)
    if config.mixer is None:
        return
    window, conv_ring = buffers["conv"][:, slot], buffers["conv_ring"][:, ring]
    taps, length = window.shape[-1], conv_ring.shape[1]
    start = (num_tokens - taps) % length
    unwrapped = min(taps, length - start)
    conv_ring[:, start : start + unwrapped].copy_(window.mT[:, :unwrapped])
    conv_ring[:, : taps - unwrapped].copy_(window.mT[:, unwrapped:])
    if "folded" in buffers:
        buffers["folded"][:, ring].fill_(num_tokens)


def begin(
    buffers: Buffers,
    slots: Tensor,
    widths: Tensor | int,
    *,
    num_tokens: int | None = None,
    final: Tensor | bool = False,
    rings: Tensor | None = None,
    parents: Tensor | None = None,
) -> Rows:
    """Describe a step from device tensors with one entry per row. A negative slot is padding.

    Rows are packed in order, `widths` tokens each, in inputs of `num_tokens` rows (needed when
    `widths` is a tensor). The tokens of a `final` row are committed at once; other rows wait for
    `commit`, and are trees if `parents`, `[rows, width]`, is given. No request may have two rows.
    """
    config, device = buffers.config, buffers.device
    count = len(slots) if isinstance(slots, Tensor) and slots.ndim else 1
    check_tensor("slots", slots, (count,), INDEX_DTYPES, device)
    rings = slots if rings is None else rings
    check_tensor("rings", rings, (count,), INDEX_DTYPES, device)
    may_prompt, width = final is not False, config.max_width
    if not isinstance(widths, Tensor):
        widest = config.max_step_tokens if may_prompt else config.max_width
        width = whole_number("widths", widths, 0, widest, StepError)
        num_tokens = count * width if num_tokens is None else num_tokens
        may_prompt &= width > config.max_width
        widths = torch.full((count,), width, device=device)
    check_tensor("widths", widths, (count,), INDEX_DTYPES, device)
    num_tokens = whole_number("num_tokens", num_tokens, 0, MAX_LENGTH, StepError)
    if num_tokens > config.max_step_tokens:
        raise CapacityError(
            f"the step has {num_tokens:,} tokens and max_step_tokens is "
            f"{config.max_step_tokens:,}; split the step or raise the limit"
        )
    if isinstance(final, bool):
        final = torch.full((count,), final, device=device)
    check_tensor("final", final, (count,), (torch.bool,), device)
    if parents is not None:
        check_parents(buffers, parents, count)

    staged = _describe(buffers, slots, rings, widths.long(), final, num_tokens)
    kinds = table.WINDOWS | (table.PROMPT if may_prompt else 0)
    rows = Rows(torch.empty_like(staged[1:]), num_tokens, kinds, count * may_prompt, widest=width)
    backend_of(buffers).begin(buffers, staged, rows, False)
    if parents is not None:
        rows = rows._replace(trees=True)
        backend_of(buffers).set_parents(buffers, rows, parents, True)
    return rows


def _describe(
    buffers: Buffers, slots: Tensor, rings: Tensor, widths: Tensor, final: Tensor, num_tokens: int
) -> Tensor:
    """The staged table of `begin`: its rows, then one more for the device's report."""
    config = buffers.config
    ends = widths.clamp(0, num_tokens + 1).cumsum(0)
    long = widths > config.max_width
    bad = (slots >= config.num_slots) | (rings < 0) | (rings >= config.max_requests)
    bad = (slots >= 0) & (bad | (widths < 0) | (ends > num_tokens) | (long & ~final))
    buffers["faults"][-1] |= bad.any() * table.BAD_ROW
    kind = torch.where(final, torch.where(long, table.PROMPT, table.EXTEND), table.VERIFY)
    kind = torch.where(widths == 0, table.FLUSH, kind).masked_fill(bad | (slots < 0), table.PADDING)
    ends = ends.clamp(max=num_tokens)
    widths = ends.diff(prepend=ends.new_zeros(1))
    prompt, live = kind == table.PROMPT, kind != table.PADDING
    chunks = prompt * -(-widths // prompt_chunk(config))
    staged = torch.zeros(
        (len(slots) + 1, table.ANCESTORS + config.max_width), dtype=torch.int32, device=slots.device
    )
    for column, values in {
        table.KIND: kind,
        table.SLOT: slots * live,
        table.RING: rings * live,
        table.FIRST: ends - widths,
        table.WIDTH: widths,
        table.PAD_FIRST: ends,
        table.KEPT: widths * final,
        table.RECEIVER_RING: torch.where(kind == table.FLUSH, -1, 0),
        table.CHUNKS_BEFORE: chunks.cumsum(0) - chunks,
        table.PROMPTS_BEFORE: prompt.cumsum(0) - prompt.long(),
    }.items():
        staged[:-1, column] = values
    staged[-2:-1, table.PAD_COUNT] = num_tokens - ends[-1:]
    return staged


@traceable
def commit(
    buffers: Buffers,
    rows: Rows,
    num_accepted: Tensor | None = None,
    *,
    leaves: Tensor | None = None,
) -> None:
    """Keep each waiting row's accepted tokens, in every layer. Tensors have one entry per row.

    An entry out of range keeps nothing, and `check` reports it.
    """
    if torch.compiler.is_compiling():
        trace("commit", (buffers, rows, num_accepted, leaves))
        return
    if num_accepted is None and leaves is None:
        raise StepError("commit needs num_accepted or leaves")
    if rows.trees and leaves is None:
        raise StepError("a count does not say which branch of a tree was accepted; pass leaves")
    for name, tensor in (("num_accepted", num_accepted), ("leaves", leaves)):
        if tensor is not None:
            check_tensor(name, tensor, (len(rows.table),), INDEX_DTYPES, buffers.device)
    keep(buffers, rows, Accepted(num_accepted, leaves, first_row=0))


def keep(buffers: Buffers, rows: Rows, accepted: Accepted) -> None:
    """`commit`, once its arguments are known to be sound."""
    if not len(rows.table):
        return
    backend = backend_of(buffers)
    backend.accept(buffers, rows, accepted)
    if buffers.config.mixer is None:
        return
    if rows.trees:
        backend.gather_paths(buffers, rows)
    if buffers.config.rollback == "snapshot":
        backend.restore_snapshots(buffers, rows)
    if rows.checkpoints:
        backend.checkpoint(buffers, rows._replace(kinds=table.PROMOTED))


def fold(buffers: Buffers, slots: Tensor, *, rings: Tensor | None = None) -> None:
    """Bring the `ssm` and `conv` buffers up to date at `slots`, in every layer."""
    rows = begin(buffers, slots, 0, rings=rings)
    if buffers.config.mixer is not None and len(slots):
        layers = range(len(buffers.config.layers))
        backend_of(buffers).fold(buffers, layers, rows._replace(kinds=table.FLUSH), None)


def check(buffers: Buffers) -> None:
    """Wait for the device, and raise `StepError` if it has seen misuse since the last call."""
    raise_faults(buffers, lambda ring, fault: f"ring {ring}")


def raise_faults(
    buffers: Buffers,
    name: Callable[[int, int], str],
    nameless: str = "a request that is no longer held",
) -> None:
    """`check`, with `name(ring, fault)` to say whose fault it was, or `nameless` if no ring's."""
    *per_ring, unnamed = buffers["faults"].tolist()
    if not unnamed:
        return
    buffers["faults"].zero_()
    found = [(name(ring, fault), fault) for ring, fault in enumerate(per_ring) if fault]
    for _, fault in found:
        unnamed &= ~fault
    found.append((nameless, unnamed))
    lines = [
        f"{who}: {text}"
        for who, fault in found
        for bit, text in table.FAULTS.items()
        if fault & bit
    ]
    more = [f"and {len(lines) - 8} more"] if len(lines) > 8 else []
    raise StepError("\n".join(lines[:8] + more))
