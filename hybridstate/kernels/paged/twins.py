"""Paged attention in torch, a row at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.rows import Rows
from hybridstate.kernels.twins.batch import bits

Tensor = torch.Tensor
QUERY_BLOCK = 512  # bounds the mask of a long prompt


def _live(rows: Rows) -> Iterator[list[int]]:
    kinds = table.VERIFY | table.EXTEND | table.PROMPT
    return (row for row in rows.table.tolist() if row[table.KIND] & kinds)


def _tokens(row: list[int]) -> slice:
    return slice(row[table.FIRST], row[table.FIRST] + row[table.WIDTH])


def _lineage(row: list[int], device: torch.device) -> Tensor | None:
    if row[table.SHAPE] != table.TREE:
        return None
    width = row[table.WIDTH]
    return bits(torch.tensor(row[table.ANCESTORS :][:width], device=device), width)


def _positions(row: list[int], device: torch.device) -> Tensor:
    lineage = _lineage(row, device)
    depth = torch.arange(row[table.WIDTH], device=device) if lineage is None else lineage.sum(1) - 1
    return row[table.POSITION] + depth


def _places(buffers: Buffers, row: list[int], index: Tensor) -> tuple[Tensor, Tensor]:
    """The page, and the place in it, of these entries of the row's request."""
    size = buffers.config.page_size
    return buffers["page_table"][row[table.RING]][index // size].long(), index % size


def warmup(buffers: Buffers, heads: int | None) -> None:
    """There is nothing to compile."""


def positions(buffers: Buffers, rows: Rows, out: Tensor) -> None:
    out.zero_()
    for row in _live(rows):
        out[_tokens(row)] = _positions(row, out.device)


@torch.no_grad()
def attend(
    buffers: Buffers,
    layer: int,
    rows: Rows,
    inputs: tuple[Tensor, Tensor, Tensor],
    scale: float,
    window: int,
    out: Tensor,
) -> None:
    (q, k, v), device = inputs, out.device
    keys, values = buffers["keys"][layer], buffers["values"][layer]
    out.zero_()
    for row in _live(rows):
        tokens, start, width = _tokens(row), row[table.POSITION], row[table.WIDTH]
        index = torch.arange(max(start - window + 1, 0), start + width, device=device)
        pages, places = _places(buffers, row, index)
        own = pages[-width:], places[-width:]
        keys[own], values[own] = k[tokens], v[tokens]
        context = keys[pages, places].float(), values[pages, places].float()
        lineage, at = _lineage(row, device), _positions(row, device)
        index[-width:] = at
        for first in range(0, width, QUERY_BLOCK):
            block = slice(first, first + QUERY_BLOCK)
            visible = (index <= at[block, None]) & (index > at[block, None] - window)
            if lineage is not None:
                visible[:, -width:] &= lineage
            out[tokens][block] = _softmax_rows(q[tokens][block].float(), *context, visible, scale)


def _softmax_rows(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Tensor:
    """`[queries, heads, dim]`. A token that is not finite spoils only the queries that see it."""
    broken = None
    if not (k.sum() + v.sum()).isfinite():
        broken = ~(k.isfinite() & v.isfinite()).all(-1)
        k, v = (x.masked_fill(broken[..., None], 0) for x in (k, v))
    heads_first = [x.contiguous().transpose(0, 1)[None] for x in (q, k, v)]
    out = F.scaled_dot_product_attention(
        heads_first[0], heads_first[1], heads_first[2], visible, scale=scale, enable_gqa=True
    )
    out = out[0].transpose(0, 1)
    if broken is None:
        return out
    spoilt = (visible.float() @ broken.float() > 0).repeat_interleave(q.shape[1] // k.shape[1], 1)
    return out.masked_fill(spoilt[..., None], torch.nan)


def gather_paths(buffers: Buffers, rows: Rows) -> None:
    for row in rows.table.tolist():
        if row[table.KIND] != table.SPENT or row[table.SHAPE] != table.TREE:
            continue
        path = torch.tensor(row[table.PATH], device=buffers.device)
        nodes = bits(path, row[table.WIDTH]).nonzero()[:, 0]
        source, target = (
            (slice(None), *_places(buffers, row, row[table.POSITION] + index))
            for index in (nodes, torch.arange(len(nodes), device=buffers.device))
        )
        for name in ("keys", "values"):
            buffers[name][target] = buffers[name][source]
