"""Launches paged attention. Tiles depend on the config and the number of heads, never on a step."""

import math

import torch

from hybridstate.config import CacheConfig
from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.paged import attention
from hybridstate.kernels.rows import Rows
from hybridstate.memory import pages_per_request, prompt_chunk

Tensor = torch.Tensor
MOST_SPLITS = 16
MOVE_BLOCK = 1024


def _block(size: int, most: int = 2**30) -> int:
    return min(max(1 << (size - 1).bit_length(), 16), most)


def _splits(config: CacheConfig, window: int) -> int:
    """The most segments of a context: many where there are too few rows to fill the GPU."""
    longest = min(pages_per_request(config) * config.page_size, window)
    useful = -(-longest // attention.LEAST_SEGMENT.value)
    return min(max(512 // config.max_requests, 4), MOST_SPLITS, useful)


def _tiles(dtype: torch.dtype, dim: int, pairs: int, prompts: bool) -> dict[str, int]:
    """Sized to spill no registers, and for the 99 KB of shared memory that smaller GPUs have."""
    if dtype == torch.float32:
        rows, keys, warps = 16, 16, 8 if dim > 64 else 4
    elif dim > 128:
        rows, keys, warps = _block(pairs, 64 if prompts else 32), 32, 4
    else:
        rows, keys, warps = _block(pairs, 64), 64, 4
    return {"BLOCK_M": rows, "BLOCK_N": keys, "num_warps": warps, "num_stages": 3}


def _pool(buffers: Buffers, layer: int) -> attention.Pool:
    keys, values, pages = buffers["keys"][layer], buffers["values"][layer], buffers["page_table"]
    return attention.Pool(keys, values, keys.stride(0), values.stride(0), pages, pages.stride(0))


def positions(buffers: Buffers, rows: Rows, out: Tensor) -> None:
    with torch.cuda.device_of(out):
        attention.place_tokens[(len(out),)](rows.table, *rows.table.shape, out, num_warps=1)


def attend(
    buffers: Buffers,
    layer: int,
    rows: Rows,
    inputs: tuple[Tensor, Tensor, Tensor],
    scale: float,
    window: int,
    out: Tensor,
) -> None:
    config, (tokens, heads, dim), kv_heads = buffers.config, out.shape, inputs[1].shape[1]
    q, k, v, result = (attention.Heads(tensor, *tensor.stride()) for tensor in (*inputs, out))
    (count, columns), group, splits = rows.table.shape, heads // kv_heads, _splits(config, window)
    shared = (rows.table, count, columns, _pool(buffers, layer))
    sizes = (config.page_size, kv_heads, group, dim, _block(dim))

    def launch(programs: int, span: int, splits: int, partials: Tensor | None) -> None:
        prompts = partials is None
        tiles = _tiles(config.dtype, dim, span * group, prompts)
        grid = (programs, kv_heads * -(-span * group // tiles["BLOCK_M"]), splits)
        attention.attend[grid](
            *shared, q, result, partials, scale * math.log2(math.e), window, splits, *sizes,
            SPAN=span, PROMPTS=prompts, **tiles,
        )  # fmt: skip

    with torch.cuda.device_of(out):
        attention.append[(tokens, kv_heads)](*shared, k, v, result, *sizes, num_warps=1)
        if rows.kinds & table.PROMPT:
            chunk = prompt_chunk(config)
            launch(tokens // chunk + rows.num_prompts, chunk, 1, None)
        if rows.kinds & (table.VERIFY | table.EXTEND):
            width = config.max_width
            size = count * width * heads * splits * (dim + 4) if splits > 1 else 1
            partials = torch.empty(size, dtype=torch.float32, device=out.device)
            launch(count, width, splits, partials)
            if splits > 1:
                attention.join_segments[(count, heads, width)](
                    rows.table, columns, result, partials, window, splits,
                    heads, dim, _block(dim), MOST_SPLITS, num_warps=2,
                )  # fmt: skip


def gather_paths(buffers: Buffers, rows: Rows) -> None:
    keys, values = buffers["keys"], buffers["values"]
    (count, columns), token = rows.table.shape, keys.shape[3] * keys.shape[4]
    with torch.cuda.device_of(keys):
        attention.move_paths[(count, len(keys), -(-token // MOVE_BLOCK))](
            rows.table, columns, _pool(buffers, 0), keys.stride(0), values.stride(0),
            buffers.config.page_size, token, MOVE_BLOCK,
        )  # fmt: skip
