"""Verify with snapshots: token by token, keeping the whole state after each."""

import torch
import triton.language as tl

from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.gpu.arithmetic import count_bits, widen
from hybridstate.kernels.gpu.history import (
    head_state,
    load_tile,
    round_tile,
    store_tile,
    tile_lanes,
)
from hybridstate.kernels.gpu.launch import Pool, kernel, launch_often, prepared
from hybridstate.kernels.gpu.mixer import (
    InputViews,
)
from hybridstate.kernels.gpu.overlap import await_previous
from hybridstate.kernels.gpu.serial import TILE, run_token
from hybridstate.kernels.gpu.table import ancestors, load_row, parent_of, zero_padding
from hybridstate.kernels.gpu.views import View, view
from hybridstate.kernels.rows import Rows


@kernel
def _verify_with_snapshots(
    pool: Pool,
    layer: tl.int32,
    rows: View,
    kinds: tl.int32,
    inputs: InputViews,
    out: View,
    C: tl.constexpr,
) -> None:
    await_previous(C)
    TILES: tl.constexpr = (C.V + TILE - 1) // TILE
    row, head = load_row(rows, tl.program_id(0) // (TILES * C.HV)), tl.program_id(0) // TILES % C.HV
    lane = tl.program_id(0) % TILES * TILE
    lanes, inside = tile_lanes(lane, TILE, C)
    if row.kind & kinds & (table.VERIFY | table.EXTEND) != 0:
        stored = head_state(pool.ssm, layer, row.slot, head, C)
        tile = load_tile(stored, lane, TILE, C)
        # One loop body for decoding and for drafts: that is why their bits agree.
        for node in range(row.width):
            lineage = ancestors(row.fields, node, True)
            parent = parent_of(lineage, tl.cast(node, tl.int32))
            if parent != node - 1:
                tl.debug_barrier()
                tile = load_tile(
                    head_state(pool.snapshots, layer, row.ring, parent * C.HV + head, C),
                    lane,
                    TILE,
                    C,
                )
            state, _ = run_token(
                widen(tile), inputs, out, row.first + node, head, lane, tl.float32, C
            )
            tile = round_tile(state, layer, head, lane, row.position + count_bits(lineage), C)
            snapshot = head_state(pool.snapshots, layer, row.ring, node * C.HV + head, C)
            is_final = (row.kind == table.EXTEND) & (node == row.width - 1)
            store_tile(tl.where(is_final, stored, snapshot), lane, tile, C)
    zero_padding(row, out, head, lanes, inside, C.dtype)


def verify_with_snapshots(
    buffers: Buffers, layer: int, rows: Rows, inputs: InputViews, out: torch.Tensor
) -> None:
    C, pool, *_ = prepared(buffers)
    grid = (rows.table.shape[0] * C.HV * -(-C.V // TILE.value),)
    arguments = pool, layer, view(rows.table), rows.kinds, inputs, view(out), C
    launch_often(buffers, _verify_with_snapshots, grid, *arguments, num_warps=1, overlap=C.overlap)
