"""Checks on the tensors with which an engine describes its batch, before anything is launched."""

import torch

from hybridstate.config import MAX_LENGTH
from hybridstate.errors import CapacityError, StepError, whole_number
from hybridstate.kernels.checks import INDEX_DTYPES, check_tensor
from hybridstate.kernels.slots import SlotBatch, SlotBuffers, Verdicts

Tensor = torch.Tensor


def count_rows(buffers: SlotBuffers, name: str, tensor: object) -> int:
    """The number of rows that a tensor has entries for, along its last dimension."""
    if not isinstance(tensor, Tensor) or not tensor.ndim:
        raise StepError(
            f"{name} must be a tensor on {buffers.device} with an entry for each row, "
            f"not {tensor!r}"
        )
    if tensor.shape[-1] > buffers.config.max_requests:
        raise CapacityError(
            f"{name} has {tensor.shape[-1]:,} rows and max_requests is "
            f"{buffers.config.max_requests:,}; raise it, counting rows of padding too"
        )
    return tensor.shape[-1]


def check_indices(buffers: SlotBuffers, shape: tuple[int, ...], **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            check_tensor(name, tensor, shape, INDEX_DTYPES, buffers.device)


def by_group(buffers: SlotBuffers, name: str, slots: Tensor, count: int) -> Tensor:
    """`slots` as `[groups, rows]`. With one group, it may come as `[rows]`."""
    is_flat = buffers.num_groups == 1 and getattr(slots, "ndim", 1) == 1
    shape = (count,) if is_flat else (buffers.num_groups, count)
    check_tensor(name, slots, shape, INDEX_DTYPES, buffers.device)
    return slots[None] if is_flat else slots


def checked_batch(buffers: SlotBuffers, batch: SlotBatch) -> SlotBatch:
    """The batch as the kernels take it."""
    config, count = buffers.config, count_rows(buffers, "slots", batch.slots)
    for name in ("rings", "lengths"):
        check_tensor(name, getattr(batch, name), (count,), INDEX_DTYPES, buffers.device)
    check_indices(buffers, (count + 1,), offsets=batch.offsets)
    if not isinstance(batch.final, bool):
        check_tensor("final", batch.final, (count,), (torch.bool,), buffers.device)
    if batch.final is False and batch.width > config.max_width:
        raise CapacityError(
            f"width is {batch.width:,} and max_width is {config.max_width}; raise max_width, or "
            "pass final=True if these rows are prompts"
        )
    least = count * batch.width if batch.offsets is None else 0
    tokens = whole_number("num_tokens", batch.num_tokens, least, max(least, MAX_LENGTH), StepError)
    if tokens > config.max_step_tokens:
        raise CapacityError(
            f"the step has {tokens:,} tokens and max_step_tokens is {config.max_step_tokens:,}; "
            "split the step or raise the limit"
        )
    _check_trees(buffers, batch, count)
    positions = {"checkpoint_positions": batch.checkpoint_positions}
    return batch._replace(
        slots=by_group(buffers, "slots", batch.slots, count),
        num_tokens=tokens,
        checkpoint_slots=_checkpoint_slots(buffers, count, batch.checkpoint_slots, positions),
    )


def checked_verdicts(buffers: SlotBuffers, verdicts: Verdicts, count: int) -> Verdicts:
    """The arguments of `promote` as the kernels take them."""
    check_indices(buffers, (count,), num_accepted=verdicts.counts, leaves=verdicts.leaves)
    nodes = {"checkpoint_nodes": verdicts.checkpoint_nodes}
    slots = _checkpoint_slots(buffers, count, verdicts.checkpoint_slots, nodes)
    return verdicts._replace(checkpoint_slots=slots)


def _check_trees(buffers: SlotBuffers, batch: SlotBatch, count: int) -> None:
    links = {"first_children": batch.first_children, "next_siblings": batch.next_siblings}
    num_links = sum(tensor is not None for tensor in links.values())
    if num_links == 1 or (num_links and batch.parents is not None):
        raise StepError("give trees as parents, or as both first_children and next_siblings")
    shape = (count, min(batch.width, buffers.config.max_width))
    check_indices(buffers, shape, parents=batch.parents, **links)


def _checkpoint_slots(
    buffers: SlotBuffers, count: int, slots: Tensor | None, where: dict[str, Tensor | None]
) -> Tensor | None:
    """The checkpoints' slots by group. `where` is the argument that says after which token."""
    [(name, tensor)] = where.items()
    if (slots is None) != (tensor is None):
        raise StepError(f"give both checkpoint_slots and {name}, or neither")
    check_indices(buffers, (count,), **where)
    return None if slots is None else by_group(buffers, "checkpoint_slots", slots, count)
