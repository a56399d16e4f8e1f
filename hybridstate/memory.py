"""The memory plan: every tensor that a cache holds, on its device and on the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch

from hybridstate.mixers import Attention, Mixer

#: Columns of a step's table, before one ancestor mask per node.
ROW_FIELDS = 16
#: Lists that `promote` may pass to the device, with an entry for each request.
PROMOTE_FIELDS = 3
#: Rows of a state that share one `folded` cursor.
CURSOR_ROWS = 16
#: Numbers that the prompt kernel keeps per token and head, beside its two matrices.
PROMPT_SCALARS = 4
#: Tokens that the prompt kernels for Hopper solve at once.
WIDE_CHUNK = 64
#: Numbers per token in a triangular matrix of such a chunk, which is kept in blocks of 16.
TRIANGLE_WIDTH = 40
#: The least tokens in a segment of a prompt that those kernels cut up.
SEGMENT_TOKENS = 1024
#: Programs of their scan that keep about half of an H100 busy.
HALF_THE_PROCESSORS = 64
#: Steps that the host may be ahead of the device. The device's reports are this old when read.
REPORT_LAG = 3
#: Reads, flushes and copies of states that the host may queue before it waits for the first.
READS_IN_FLIGHT = 4


@dataclass(frozen=True, init=False, match_args=False)  # This makes the fields read-only.
class Sizes(Protocol):
    """The fields of a `CacheConfig` that decide its plan."""

    mixer: Mixer | None
    layers: Sequence[int]
    attention: Attention | None
    dtype: torch.dtype
    state_dtype: torch.dtype
    rollback: Literal["ring", "snapshot"]
    low_parts: bool
    max_requests: int
    max_width: int
    history: int
    num_slots: int
    max_step_tokens: int
    max_open_steps: int
    checkpoint_interval: int | None
    num_pages: int
    page_size: int
    max_length: int


@dataclass(frozen=True)
class Cut:
    """A prompt has a segment for every `tokens`, up to `most`, if that makes at least `fewest`."""

    tokens: int
    fewest: int
    most: int

    @property
    def only_halves(self) -> bool:
        """Halves give the bits of the whole, so they can be kept for a prompt that is alone."""
        return self.most == 2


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
    """The tensors of one cache on one rank. Printing it gives a table."""

    #: The tensors on the cache's device.
    buffers: tuple[BufferSpec, ...]
    #: One slot, and one request's share of each of `buffers` that is kept per request.
    bytes_per_request: int
    #: The tensors in host memory, through which the host and the kernels exchange numbers.
    host_buffers: tuple[BufferSpec, ...] = ()

    @property
    def total_bytes(self) -> int:
        """The bytes on the cache's device."""
        return sum(spec.bytes for spec in self.buffers)

    @property
    def host_bytes(self) -> int:
        """The bytes in host memory, which `total_bytes` leaves out."""
        return sum(spec.bytes for spec in self.host_buffers)

    def __str__(self) -> str:
        def line_of(spec: BufferSpec) -> tuple[str, ...]:
            shape = " x ".join(map(str, spec.shape))
            return spec.name, shape, dtype_name(spec.dtype), spec.per, f"{spec.bytes:,}"

        lines = [
            ("buffer", "shape", "dtype", "per", "bytes"),
            *map(line_of, self.buffers),
            ("total", "", "", "", f"{self.total_bytes:,}"),
            ("per request", "", "", "", f"{self.bytes_per_request:,}"),
            ("on the host", "", "", "", f"{self.host_bytes:,}"),
        ]
        widths = [max(len(line[column]) for line in lines) for column in range(5)]
        return "\n".join(
            "  ".join([*map(str.ljust, line[:4], widths), line[4].rjust(widths[4])])
            for line in lines
        )


#: A kernel sets this when it finds a fault, so that the host can notice without waiting.
FAULT_ALARM = BufferSpec("fault_alarm", (1,), torch.int32, "cache")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def prompt_chunk(config: Sizes) -> int:
    """Tokens that the prompt kernel solves at once."""
    mixer = config.mixer
    # A decay per channel, and doubled beta, each need a walk through the chunk's tokens.
    return 16 if mixer and (mixer.channel_decay or mixer.gates.overshoots) else 32


def has_wide_chunks(config: Sizes) -> bool:
    """Whether the prompt kernels for Hopper can serve this config."""
    mixer = config.mixer
    if mixer is None or mixer.gates.overshoots or config.dtype != torch.bfloat16:
        return False
    return mixer.key_dim in (64, 128) and mixer.value_dim % 64 == 0


def wide_chunks(config: Sizes, tokens: int, prompts: int) -> int:
    """A bound on the numbers that those kernels give to the chunks of a step."""
    narrow = prompt_chunk(config)
    return (tokens // narrow + prompts) // (WIDE_CHUNK // narrow) + 2 * prompts


def prompt_cut(config: Sizes) -> Cut:
    """Segments that fill an H100 in a step of 16,384 tokens. More heads fill it without any."""
    mixer = config.mixer
    assert mixer is not None
    programs = mixer.value_heads * mixer.value_dim // 64
    if programs > HALF_THE_PROCESSORS:
        return Cut(SEGMENT_TOKENS, 3, 0)
    # A third segment would need what the second erases, which takes twice the programs.
    if mixer.delta_rule and 2 * programs > HALF_THE_PROCESSORS:
        return Cut(2 * SEGMENT_TOKENS, 2, 2)
    most = min(16, 4 * HALF_THE_PROCESSORS // programs)
    tokens = SEGMENT_TOKENS * (16 // most)
    if mixer.delta_rule:  # The longest prompts do better with fewer of those costly segments.
        most = min(16, 2 * HALF_THE_PROCESSORS // programs)
    return Cut(tokens, 3, most)


def prompt_segments(config: Sizes, tokens: int, prompts: int) -> int:
    """A bound on the numbers that those kernels give to the segments of a step."""
    cut, narrow = prompt_cut(config), prompt_chunk(config)
    if not cut.most or tokens < cut.fewest * cut.tokens:
        return 0
    return 2 if cut.only_halves else (tokens // narrow + prompts) // (cut.tokens // narrow)


def readable_history(config: Sizes) -> int:
    """The most tokens that a step reads from a ring. A ring that holds more is folded first."""
    return max(16, config.history - config.max_width)


def has_low_parts(config: Sizes) -> bool:
    return config.low_parts or config.dtype == torch.float32


def solve_parts(config: Sizes) -> int:
    """The bf16 parts of the matrices that solve a window or a chunk."""
    mixer = config.mixer
    # A 16-bit state or ring rounds away what a third part adds, unless doubled beta amplifies it.
    is_fine = config.state_dtype == torch.float32 or (mixer and mixer.gates.overshoots)
    return 3 if config.dtype == torch.float32 or (config.low_parts and is_fine) else 2


def frame_rows(config: Sizes) -> int:
    """Table rows that all of a cache's frames share."""
    return 1024 + 64 * config.max_requests


def checkpoint_marks(config: Sizes) -> int:
    """Multiples of the interval that one step may cross, given that its start is uncertain."""
    if config.checkpoint_interval is None:
        return 1
    reach = config.max_step_tokens + (REPORT_LAG + 1) * config.max_width
    return reach // config.checkpoint_interval + 2


def pages_per_request(config: Sizes) -> int:
    return min(config.num_pages, -(-config.max_length // config.page_size))


def plan_memory(config: Sizes) -> MemoryPlan:
    """The plan of a cache that owns its states."""
    buffers = [*_state_buffers(config), *_page_buffers(config), *_step_buffers(config)]
    return _plan(config, buffers, [*staging_buffers(config).values(), _trace_handles(2)])


def plan_slot_memory(config: Sizes, max_groups: int) -> MemoryPlan:
    """The plan of a cache whose states lie in an engine's pools, which it leaves out."""
    requests, columns = config.max_requests, ROW_FIELDS + config.max_width
    # There is one table more than there are steps, because a fold needs one too.
    tables = (config.max_open_steps + 1, max_groups, requests, columns)
    buffers = [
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
    ]
    return _plan(config, buffers, [FAULT_ALARM, _trace_handles(1)])


def staging_buffers(config: Sizes) -> dict[str, BufferSpec]:
    """The host's tables, by name. Each holds several copies, which are used in turn."""
    # A step's table has one more row on the host, where the device reports any fault.
    table = (config.max_requests + 1, ROW_FIELDS + config.max_width)
    shapes = {
        "step_staging": (REPORT_LAG, *table),
        "promote_staging": (
            REPORT_LAG + config.max_open_steps,
            PROMOTE_FIELDS,
            config.max_requests,
        ),
        "read_staging": (READS_IN_FLIGHT, *table),
    }
    return {name: BufferSpec(name, shape, torch.int32, "request") for name, shape in shapes.items()}


def _trace_handles(count: int) -> BufferSpec:
    """The one-number tensors that stand for a manager and its buffers in a compiled graph."""
    return BufferSpec("trace_handles", (count,), torch.int64, "cache")


def _plan(config: Sizes, buffers: list[BufferSpec], on_host: list[BufferSpec]) -> MemoryPlan:
    owners = {"slot": config.num_slots, "request": config.max_requests}
    shares = (spec.bytes // owners[spec.per] for spec in buffers if spec.per in owners)
    return MemoryPlan(tuple(buffers), sum(shares), tuple(on_host))


def _state_buffers(config: Sizes) -> list[BufferSpec]:
    mixer = config.mixer
    if mixer is None:
        return []
    layers, width, history = len(config.layers), config.max_width, config.history
    dtype = config.dtype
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
    convolved = BufferSpec("convolved", (config.max_step_tokens, mixer.conv_dim), dtype, "cache")
    return [*specs, convolved, *_prompt_buffers(config, mixer)]


def _prompt_buffers(config: Sizes, mixer: Mixer) -> list[BufferSpec]:
    """What the solve of a prompt's chunks leaves for the scan. It is the same on every device."""
    heads, tokens, is_wide = mixer.value_heads, config.max_step_tokens, has_wide_chunks(config)
    width = TRIANGLE_WIDTH if is_wide else prompt_chunk(config)
    matrices = (heads, (1 + mixer.delta_rule) * solve_parts(config), tokens, width)
    specs = [
        BufferSpec("prompt_matrices", matrices, torch.bfloat16, "cache"),
        BufferSpec("prompt_scalars", (heads, PROMPT_SCALARS, tokens), torch.float32, "cache"),
    ]
    if is_wide and mixer.channel_decay:
        keys = (heads, 3 * (1 + config.low_parts), tokens, mixer.key_dim)
        totals = (heads, wide_chunks(config, tokens, config.max_requests), mixer.key_dim)
        specs += [
            BufferSpec("prompt_keys", keys, torch.bfloat16, "cache"),
            BufferSpec("prompt_totals", totals, torch.float32, "cache"),
        ]
    if is_wide and (segments := prompt_segments(config, tokens, config.max_requests)):
        lines = mixer.value_dim + mixer.key_dim * mixer.delta_rule
        summaries = (segments, heads, lines, mixer.key_dim)
        specs.append(BufferSpec("prompt_segments", summaries, torch.float32, "cache"))
    return specs


def _page_buffers(config: Sizes) -> list[BufferSpec]:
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


def _step_buffers(config: Sizes) -> list[BufferSpec]:
    requests, columns = config.max_requests, ROW_FIELDS + config.max_width
    return [
        BufferSpec("committed", (requests,), torch.int32, "request"),
        BufferSpec("owed", (requests,), torch.int32, "request"),
        BufferSpec(
            "checkpoint_slots", (requests, checkpoint_marks(config)), torch.int32, "request"
        ),
        # There is one table more than there are steps, because a read or a flush needs one too.
        BufferSpec(
            "step_rows", (config.max_open_steps + 1, requests, columns), torch.int32, "request"
        ),
        BufferSpec("frame_rows", (frame_rows(config), columns), torch.int32, "cache"),
        BufferSpec("faults", (requests + 1,), torch.int32, "cache"),
    ]
