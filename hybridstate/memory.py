"""The memory plan: every buffer that a cache allocates, and nothing else."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch

if TYPE_CHECKING:
    from hybridstate.config import CacheConfig

#: Columns of a step's table, before one ancestor mask per node.
ROW_FIELDS = 16
#: Rows of a state that share one `folded` cursor.
CURSOR_ROWS = 16
#: Numbers that the prompt kernel keeps per token and head, beside its two matrices.
PROMPT_SCALARS = 4
#: Steps that the host may be ahead of the device. The device's reports are this old when read.
REPORT_LAG = 3


@dataclass(frozen=True)
class BufferSpec:
    """One tensor of a cache.

    `per` is what it grows with. A `layered` buffer starts with a layer and a slot dimension, whose
    strides an arena may choose; all other dimensions are contiguous.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    per: Literal["slot", "request", "page", "cache"]
    layered: bool = False

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class MemoryPlan:
    """The buffers of one cache on one rank. Printing it gives a table."""

    buffers: tuple[BufferSpec, ...]
    #: One slot, and one request's share of every buffer that is kept per request.
    bytes_per_request: int

    @property
    def total_bytes(self) -> int:
        return sum(spec.bytes for spec in self.buffers)

    def __str__(self) -> str:
        lines = [("buffer", "shape", "dtype", "per", "bytes")]
        for spec in self.buffers:
            shape, dtype = " x ".join(map(str, spec.shape)), str(spec.dtype).removeprefix("torch.")
            lines.append((spec.name, shape, dtype, spec.per, f"{spec.bytes:,}"))
        lines.append(("total", "", "", "", f"{self.total_bytes:,}"))
        lines.append(("per request", "", "", "", f"{self.bytes_per_request:,}"))
        widths = [max(len(line[column]) for line in lines) for column in range(5)]
        return "\n".join(
            "  ".join([*map(str.ljust, line[:4], widths), line[4].rjust(widths[4])])
            for line in lines
        )


def prompt_chunk(config: "CacheConfig") -> int:
    """Tokens that the prompt kernel solves at once."""
    mixer = config.mixer
    # A decay per channel, and doubled beta, each need a walk through the chunk's tokens.
    return 16 if mixer and (mixer.channel_decay or getattr(mixer, "double_beta", False)) else 32


def has_low_parts(config: "CacheConfig") -> bool:
    return config.low_parts or config.dtype == torch.float32


def solve_parts(config: "CacheConfig") -> int:
    """The bf16 parts of the matrices that solve a window or a chunk."""
    # A 16-bit state or ring rounds away what a third part adds, unless doubled beta amplifies it.
    is_fine = config.state_dtype == torch.float32 or getattr(config.mixer, "double_beta", False)
    return 3 if config.dtype == torch.float32 or (config.low_parts and is_fine) else 2


def frame_rows(config: "CacheConfig") -> int:
    """Table rows that all of a cache's frames share."""
    return 1024 + 64 * config.max_requests


def checkpoint_marks(config: "CacheConfig") -> int:
    """Multiples of the interval that one step may cross, given that its start is uncertain."""
    if config.checkpoint_interval is None:
        return 1
    reach = config.max_step_tokens + (REPORT_LAG + 1) * config.max_width
    return reach // config.checkpoint_interval + 2


def pages_per_request(config: "CacheConfig") -> int:
    return min(config.num_pages, -(-config.max_length // config.page_size))


def plan_memory(config: "CacheConfig") -> MemoryPlan:
    return _plan(config, *_state_buffers(config), *_page_buffers(config), *_step_buffers(config))


def plan_slot_memory(config: "CacheConfig", max_groups: int) -> MemoryPlan:
    """For a cache whose states lie in an engine's pools, which are not part of the plan."""
    requests, columns = config.max_requests, ROW_FIELDS + config.max_width
    # One table more than steps: a fold needs one too.
    tables = (config.max_open_steps + 1, max_groups, requests, columns)
    return _plan(
        config,
        *(spec for spec in _state_buffers(config) if spec.per != "slot"),
        *(
            BufferSpec(name, (requests,), torch.int32, "request")
            for name in ("committed", "earliest", "owed", "arrivals")
        ),
        BufferSpec("owners", (requests, max_groups), torch.int32, "request"),
        BufferSpec("step_rows", tables, torch.int32, "request"),
        BufferSpec("layer_places", (len(config.layers), 3), torch.int64, "cache"),
        BufferSpec("seal_places", (max_groups,), torch.int64, "cache"),
        BufferSpec("faults", (requests + 1,), torch.int32, "cache"),
    )


def _plan(config: "CacheConfig", *specs: BufferSpec) -> MemoryPlan:
    owners = {"slot": config.num_slots, "request": config.max_requests}
    return MemoryPlan(specs, sum(s.bytes // owners[s.per] for s in specs if s.per in owners))


def _state_buffers(config: "CacheConfig") -> list[BufferSpec]:
    mixer = config.mixer
    if mixer is None:
        return []
    layers, width, history, dtype = (
        len(config.layers),
        config.max_width,
        config.history,
        config.dtype,
    )
    heads, taps = mixer.value_heads, mixer.conv_width - 1
    state = (heads, mixer.value_dim, mixer.key_dim)

    def per_slot(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> BufferSpec:
        return BufferSpec(name, (layers, config.num_slots, *shape), dtype, "slot", layered=True)

    def per_request(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> BufferSpec:
        return BufferSpec(name, (layers, config.max_requests, *shape), dtype, "request", True)

    specs = [
        per_slot("ssm", state, config.state_dtype),
        per_slot("conv", (mixer.conv_dim, taps), dtype),
        per_request("conv_ring", (taps + width, mixer.conv_dim), dtype),
    ]
    if config.rollback == "snapshot":
        specs.append(per_request("snapshots", (width, *state), config.state_dtype))
    else:
        d_dtype = torch.float32 if has_low_parts(config) else torch.bfloat16
        specs += [
            per_request("ring_d", (heads, history, mixer.value_dim), d_dtype),
            per_request("ring_k", (mixer.key_heads, history + width, mixer.key_dim), dtype),
            per_request("ring_g", (heads, history + width, mixer.decay_dim), torch.float32),
            per_request("folded", (heads, -(-mixer.value_dim // CURSOR_ROWS)), torch.int32),
        ]
    tokens = config.max_step_tokens
    matrices = (heads, (1 + mixer.delta_rule) * solve_parts(config), tokens, prompt_chunk(config))
    return [
        *specs,
        BufferSpec("convolved", (tokens, mixer.conv_dim), dtype, "cache"),
        BufferSpec("prompt_matrices", matrices, torch.bfloat16, "cache"),
        BufferSpec("prompt_scalars", (heads, PROMPT_SCALARS, tokens), torch.float32, "cache"),
    ]


def _page_buffers(config: "CacheConfig") -> list[BufferSpec]:
    attention = config.attention
    if attention is None or not (attention.layers and config.num_pages):
        return []
    page = (config.page_size, attention.kv_heads, attention.head_dim)
    shape = (len(attention.layers), config.num_pages, *page)
    table = (config.max_requests, pages_per_request(config))
    return [
        BufferSpec("keys", shape, config.dtype, "page", layered=True),
        BufferSpec("values", shape, config.dtype, "page", layered=True),
        BufferSpec("page_table", table, torch.int32, "request"),
    ]


def _step_buffers(config: "CacheConfig") -> list[BufferSpec]:
    requests, columns = config.max_requests, ROW_FIELDS + config.max_width
    return [
        BufferSpec("committed", (requests,), torch.int32, "request"),
        BufferSpec("owed", (requests,), torch.int32, "request"),
        BufferSpec(
            "checkpoint_slots", (requests, checkpoint_marks(config)), torch.int32, "request"
        ),
        # One table more than steps: reading or flushing a request needs one too.
        BufferSpec(
            "step_rows", (config.max_open_steps + 1, requests, columns), torch.int32, "request"
        ),
        BufferSpec("frame_rows", (frame_rows(config), columns), torch.int32, "cache"),
        BufferSpec("faults", (requests + 1,), torch.int32, "cache"),
    ]
