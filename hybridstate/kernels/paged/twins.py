"""Paged attention in torch, a row at a time."""

import torch
import torch.nn.functional as F

from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.rows import Rows
from hybridstate.kernels.twins.precision import in_full_precision
from hybridstate.kernels.twins.table import HostRow, lineage, rows_of

Tensor = torch.Tensor
QUERY_BLOCK = 512  # bounds the mask of a long prompt
LIVE = table.VERIFY | table.EXTEND | table.PROMPT


def _positions(row: HostRow, device: torch.device) -> Tensor:
    if row.shape != table.TREE:
        return torch.arange(row.position, row.position + row.width, device=device)
    return torch.tensor([row.position + n.bit_count() - 1 for n in row.masks()], device=device)


def _places(buffers: Buffers, row: HostRow, index: Tensor) -> tuple[Tensor, Tensor]:
    """The page, and the place in it, of these entries of the row's request."""
    size = buffers.config.page_size
    return buffers["page_table"][row.ring][index // size].long(), index % size


def warmup(buffers: Buffers, heads: int | None) -> None:
    """There is nothing to compile."""


def positions(buffers: Buffers, rows: Rows, out: Tensor) -> None:
    out.zero_()
    for row in rows_of(rows, LIVE):
        out[row.tokens] = _positions(row, out.device)


@in_full_precision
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
    for row in rows_of(rows, LIVE):
        tokens, start, width = row.tokens, row.position, row.width
        index = torch.arange(max(start - window + 1, 0), start + width, device=device)
        pages, places = _places(buffers, row, index)
        own = pages[-width:], places[-width:]
        keys[own], values[own] = k[tokens], v[tokens]
        context = keys[pages, places].float(), values[pages, places].float()
        index[-width:] = at = _positions(row, device)
        for first in range(0, width, QUERY_BLOCK):
            block = slice(first, first + QUERY_BLOCK)
            visible = (index <= at[block, None]) & (index > at[block, None] - window)
            if row.shape == table.TREE:
                visible[:, -width:] &= lineage([row.masks()], width, device)[0]
            out[tokens][block] = _softmax_rows(q[tokens][block].float(), *context, visible, scale)


def _softmax_rows(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Tensor:
    """`[queries, heads, dim]`. A token bears only on the queries that see it, whatever it holds."""
    spoiled = torch.zeros(q.shape[:2], dtype=torch.bool, device=q.device)
    if not (k.sum() + v.sum()).isfinite():
        broken = ~(k.isfinite() & v.isfinite()).all(-1)
        k, v = (x.masked_fill(broken[..., None], 0) for x in (k, v))
        spoiled = visible.float() @ broken.float() > 0
        spoiled = spoiled.repeat_interleave(q.shape[1] // k.shape[1], 1)
    out = _softmax(q, k, v, visible, scale)
    if not out.sum().isfinite():
        # torch adds its mask to the scores, so a hidden score that overflows comes out as NaN.
        doubtful = ~out.isfinite().all(-1) & q.isfinite().all(-1) & ~spoiled
        for query in doubtful.any(1).nonzero()[:, 0].tolist():
            seen = k * visible[query, :, None, None]
            out[query] = _softmax(q, seen, v, visible, scale)[query]
    return out.masked_fill_(spoiled[..., None], torch.nan)


def _softmax(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Tensor:
    q, k, v = (x.contiguous().transpose(0, 1)[None] for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)


def gather_paths(buffers: Buffers, rows: Rows) -> None:
    for row in rows_of(rows, table.PROMOTED):
        if row.shape != table.TREE or not row.kept:
            continue
        nodes = torch.tensor(row.path(), device=buffers.device)
        source, target = (
            (slice(None), *_places(buffers, row, row.position + index))
            for index in (nodes, torch.arange(len(nodes), device=buffers.device))
        )
        for name in ("keys", "values"):
            buffers[name][target] = buffers[name][source]
