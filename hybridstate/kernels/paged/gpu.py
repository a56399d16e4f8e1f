"""Launches paged attention. Tiles depend on the config and the number of heads, never on a step."""

import math

import torch

from hybridstate.config import CacheConfig
from hybridstate.kernels import hardware
from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.gpu.launch import DTYPES, launch
from hybridstate.kernels.gpu.views import aligned, view
from hybridstate.kernels.paged import attention
from hybridstate.kernels.rows import Rows
from hybridstate.memory import pages_per_request, prompt_chunk

Tensor = torch.Tensor
#: One long request is cut for this many programs, which is two for each processor of an H100.
PROGRAMS = 256
#: Rows times splits that a launch may take scratch memory for, unless that is under four a row.
SCRATCH_SPLITS = 512


def _block(size: int, most: int = 2**30) -> int:
    return min(max(1 << (size - 1).bit_length(), 16), most)


def _cut(config: CacheConfig, kv_heads: int) -> attention.Cut:
    most = _block(PROGRAMS // kv_heads, 128)
    groups = min(max(SCRATCH_SPLITS // config.max_requests, 4), 16)
    return attention.Cut(most, 1 << groups.bit_length() - 1)


def _splits(config: CacheConfig, cut: attention.Cut, count: int, window: int) -> int:
    """The programs for a row's context: one for each segment if rows are few, or for each group."""
    longest = min(pages_per_request(config) * config.page_size, window)
    useful = -(-longest // attention.LEAST_SEGMENT.value)
    return min(cut.most if count * cut.most <= SCRATCH_SPLITS else cut.groups, useful)


def _tiles(dtype: torch.dtype, dim: int, pairs: int, prompts: bool, roomy: bool) -> dict[str, int]:
    """Sized for 99 KB of shared memory, as on smaller GPUs, unless the GPU is `roomy`."""
    if dtype == torch.float32:
        rows, keys, warps = 16, 16, 8 if dim > 64 else 4
    elif dim > 128:
        rows, keys, warps = _block(pairs, 64 if prompts else 32), 32, 4
    else:
        rows, keys, warps = _block(pairs, 64), 64, 4
    # Looking up a page takes half the stages, so it takes five to fetch two blocks ahead.
    stages = 5 if roomy and not prompts and dtype != torch.float32 else 3
    return {"BM": rows, "BN": keys, "num_warps": warps, "num_stages": stages}


def _pages(buffers: Buffers) -> attention.Pages:
    keys, values, pages = buffers["keys"], buffers["values"], buffers["page_table"]
    return attention.Pages(
        keys, keys.stride(0), keys.stride(1),
        values, values.stride(0), values.stride(1),
        pages, pages.stride(0),
    )  # fmt: skip


def _sizes(buffers: Buffers, group: int, is_aligned: bool) -> attention.PagedShape:
    (page, kv_heads, dim), dtype = buffers["keys"].shape[2:], DTYPES[buffers.config.dtype]
    return attention.PagedShape(page, kv_heads, group, dim, _block(dim), dtype, is_aligned)


def positions(buffers: Buffers, rows: Rows, out: Tensor) -> None:
    where = view(rows.table), rows.table.shape[0]
    launch(buffers, attention.place_tokens, (out.shape[0],), *where, out, num_warps=1)


def attend(
    buffers: Buffers,
    layer: int,
    rows: Rows,
    inputs: tuple[Tensor, Tensor, Tensor],
    scale: float,
    window: int,
    out: Tensor,
) -> None:
    config, (tokens, heads, dim), count = buffers.config, out.shape, rows.table.shape[0]
    C = _sizes(buffers, heads // inputs[1].shape[1], aligned(*inputs, out))
    q, k, v, result = map(view, (*inputs, out))
    where, cut = (view(rows.table), count, _pages(buffers), layer), _cut(config, C.kv_heads)
    roomy = hardware.describe(buffers.device).is_roomy

    def run_tiles(programs: int, span: int, splits: int, partials: Tensor | None) -> None:
        tiles = _tiles(config.dtype, dim, span * C.group, partials is None, roomy)
        grid = (programs, C.kv_heads * -(-span * C.group // tiles["BM"]), splits)
        launch(
            buffers, attention.attend, grid, *where, q, result, partials, scale * math.log2(math.e),
            window, cut, C, SPAN=span, PROMPTS=partials is None, **tiles,
        )  # fmt: skip

    launch(buffers, attention.append, (tokens, C.kv_heads), *where, k, v, result, C, num_warps=1)
    if rows.kinds & table.PROMPT:
        chunk = prompt_chunk(config)
        run_tiles(tokens // chunk + rows.num_prompts, chunk, 1, None)
    if rows.kinds & (table.VERIFY | table.EXTEND):
        width, splits = config.max_width, _splits(config, cut, count, window)
        size = count * width * heads * splits * (dim + 4) if splits > 1 else 1
        partials = torch.empty(size, dtype=torch.float32, device=out.device)
        run_tiles(count, width, splits, partials)
        if splits > 1:
            launch(
                buffers, attention.join_segments, (count, heads, width), where[0], result, partials,
                window, cut, splits, C, cut.groups, num_warps=max(cut.groups // 4, 2),
            )  # fmt: skip


def gather_paths(buffers: Buffers, rows: Rows) -> None:
    C = _sizes(buffers, 1, False)
    grid = (rows.table.shape[0], buffers["keys"].shape[0], C.kv_heads)
    launch(buffers, attention.move_paths, grid, view(rows.table), _pages(buffers), C, num_warps=1)


def warmup(buffers: Buffers, heads: int | None) -> None:
    """Run each kernel on a row of padding: those of attention only if `heads` is given."""
    config, padding = buffers.config, torch.zeros_like(buffers["frame_rows"][:1])
    padding[:, table.KIND] = table.PADDING
    rows = Rows(padding, 1, table.WINDOWS | table.PROMPT, 1)
    positions(buffers, rows, padding.new_empty(1, dtype=torch.int64))
    if heads is None:
        return
    gather_paths(buffers, rows)
    kv_heads, dim = buffers["keys"].shape[3:]
    for offset in (0, 1):
        wider = padding.new_empty(1, heads, dim + 8 - dim % 8, dtype=config.dtype)
        q = wider[..., offset : offset + dim]
        attend(buffers, 0, rows, (q, q[:, :kv_heads], q[:, :kv_heads]), 1.0, 2**30, q)
