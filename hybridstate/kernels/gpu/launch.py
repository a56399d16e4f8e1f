"""What every launch shares: the compile-time shape of a cache, and its buffers."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.experimental import gluon

from hybridstate.errors import ConfigError
from hybridstate.kernels import hardware, integers, rounding
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.gpu import internals
from hybridstate.kernels.gpu.views import NOTHING, View, aligned, view
from hybridstate.memory import (
    CURSOR_ROWS,
    checkpoint_marks,
    has_low_parts,
    has_wide_chunks,
    prompt_chunk,
    readable_history,
    solve_parts,
)

DTYPES = {
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
    torch.int16: tl.int16,
    torch.int8: tl.int8,
}
REMEMBERED_LAUNCHES = 4096


@dataclass(frozen=True)
class Shape:
    """All that a kernel is compiled for. It follows from config and pools, never from a step."""

    # The numbers of key heads and value heads, and the size of each kind of head.
    H: int
    HV: int
    K: int
    V: int
    conv_dim: int
    q_start: int  # these three are channels of the convolution
    k_start: int
    v_start: int
    taps: int  # earlier inputs that the convolution reads
    channel_stride: int  # these two are strides in a slot's window
    tap_stride: int
    width: int
    tokens: int  # the most in a window: `width`, or less in a form for narrow steps
    history: int
    readable: int  # the most tokens of history that verify reads without folding them
    chunk: int
    cursors: int  # `folded` cursors per head
    # Sizes rounded up to powers of two: of a key, of a token's decay (1, or K with one for each
    # channel), of a value, of `tokens` (at least 4), of `history` and of `readable`.
    BK: int
    BG: int
    BV: int
    BT: int
    BH: int
    BR: int
    # The mixer.
    delta_rule: bool
    channel_decay: bool
    beta_scale: float
    dt_low: float
    dt_high: float
    gate_bound: float
    # Types, and bf16 parts: for reading the state, for what the outputs are mixed from, and for
    # sums of `d`, whose terms can cancel.
    dtype: Any
    state_dtype: Any
    d_dtype: Any
    parts: int
    mix_parts: int
    fine_parts: int
    scaled: bool  # the state is integers, with a scale for each row
    reach: float
    stochastic: bool
    fraction_bits: int
    least_step: float
    snapshots: bool
    aligned: bool  # the buffers are aligned to 16 bytes
    overlap: bool  # the GPU can start a kernel before the last one ends
    roomy: bool  # the GPU has as much shared memory as an H100
    is_nvidia: bool
    wide_chunks: bool  # prompts go to the kernels in `hopper`
    # In a form of verify: its warps if it names its layouts, and whether the window's factors wait
    # in shared memory instead of registers.
    warps: int = 0
    parks: bool = False


class Pool(NamedTuple):
    """A cache's buffers, as views whose outer and middle strides are those of layer and slot."""

    ssm: View
    conv: View
    conv_ring: View
    ring_d: View
    ring_k: View
    ring_g: View
    folded: View
    snapshots: View


class Marks(NamedTuple):
    """Where checkpoints at multiples of an interval go. An interval of 0 means none."""

    slots: View
    interval: Any  # these two are sent as a view's numbers are
    per_ring: Any


class CursorViews(NamedTuple):
    """Each ring's length, what a replay still owes it, and its faults; then all faults together."""

    committed: View
    owed: View
    faults: View
    all_faults: View


class Prepared(NamedTuple):
    shape: Shape
    pool: Pool
    marks: Marks
    cursors: CursorViews
    processors: int


def prepared(buffers: Buffers) -> Prepared:
    """The arguments that never change for these buffers."""
    if buffers.prepared is None:
        config, faults = buffers.config, buffers["faults"]
        pool = Pool(*(view(buffers[name]) if name in buffers else NOTHING for name in Pool._fields))
        slots = view(buffers["checkpoint_slots"]) if "checkpoint_slots" in buffers else NOTHING
        sizes = [
            internals.SCALE * size
            for size in (config.checkpoint_interval or 0, checkpoint_marks(config))
        ]
        cursors = CursorViews(
            *map(view, (buffers["committed"], buffers["owed"], faults, faults[-1:]))
        )
        processors = hardware.describe(buffers.device).processors
        shape: Any = _shape(buffers) if config.mixer is not None else None
        buffers.prepared = Prepared(shape, pool, Marks(slots, *sizes), cursors, processors)
    return buffers.prepared


def _shape(buffers: Buffers) -> Shape:
    config, mixer, power = buffers.config, buffers.mixer, triton.next_power_of_2
    gates, gpu = mixer.gates, hardware.describe(buffers.device)
    fraction_bits, least_step = rounding.SPACING.get(config.state_dtype, (0, 0.0))
    exact = has_low_parts(config)
    # With beta near 2 and equal keys, rounding errors alternate in sign instead of dying out.
    parts = 1 if not exact else 3 if config.dtype == torch.float32 or gates.overshoots else 2
    lines = ["ssm", "conv_ring", "ring_d", "ring_k", "snapshots", *["ring_g"] * mixer.channel_decay]
    sections = mixer.split(torch.empty(mixer.conv_dim, device="meta"))
    q_start, k_start, v_start = (int(section.storage_offset()) for section in sections)
    return Shape(
        H=mixer.key_heads,
        HV=mixer.value_heads,
        K=mixer.key_dim,
        V=mixer.value_dim,
        conv_dim=mixer.conv_dim,
        q_start=q_start,
        k_start=k_start,
        v_start=v_start,
        taps=mixer.conv_width - 1,
        channel_stride=buffers["conv"].stride(2),
        tap_stride=buffers["conv"].stride(3),
        width=config.max_width,
        tokens=config.max_width,
        history=int(config.history),
        readable=readable_history(config),
        chunk=prompt_chunk(config),
        cursors=triton.cdiv(mixer.value_dim, CURSOR_ROWS),
        BK=power(mixer.key_dim),
        BG=power(mixer.decay_dim),
        BV=power(mixer.value_dim),
        BT=max(4, power(config.max_width)),
        BH=max(16, power(config.history)),
        BR=power(readable_history(config)),
        delta_rule=mixer.delta_rule,
        channel_decay=mixer.channel_decay,
        beta_scale=gates.beta_scale,
        dt_low=gates.dt_limit[0],
        dt_high=min(gates.dt_limit[1], 3e38),
        gate_bound=gates.lower_bound or 0.0,
        dtype=DTYPES[config.dtype],
        state_dtype=DTYPES[config.state_dtype],
        d_dtype=tl.float32 if exact else tl.bfloat16,
        parts=parts,
        mix_parts=max(2, parts),
        fine_parts=solve_parts(config),
        scaled=not config.state_dtype.is_floating_point,
        reach=integers.reach(8 * config.state_dtype.itemsize),
        stochastic=config.stochastic_rounding,
        fraction_bits=fraction_bits,
        least_step=least_step,
        snapshots=config.rollback == "snapshot",
        aligned=aligned(*(buffers[name] for name in lines if name in buffers)),
        overlap=gpu.can_overlap,
        roomy=gpu.is_roomy,
        is_nvidia=gpu.capability is not None,
        wide_chunks=has_wide_chunks(config) and (gpu.is_hopper or triton.knobs.runtime.interpret),
    )


def kernel(function: Callable[..., None], jit: Any = triton.jit) -> Any:
    """A Triton kernel that is specialised on its constexprs alone."""
    parameters = inspect.signature(function).parameters.values()
    return jit(do_not_specialize=[p.name for p in parameters if p.annotation is tl.int32])(function)


def with_named_layouts(plain: Any) -> Any:
    """The same kernel as Gluon. See `layouts.py`."""
    return kernel(plain.fn, gluon.jit)


def launch(
    buffers: Buffers, function: Any, grid: tuple[int, ...], *args: Any, **options: Any
) -> Any:
    """Launch on the buffers' device. With `overlap=True` the kernel must call `await_previous`."""
    # Otherwise which products fuse with their sums, and so the last bit, differs between forms.
    options["enable_fp_fusion"] = False
    buffers.notes.captured_verify = None
    if options.pop("overlap", False):
        options["launch_pdl"] = True
    try:
        if _is_current(buffers.device):
            return function[grid](*args, **options)
        with torch.cuda.device(buffers.device):
            return function[grid](*args, **options)
    except triton.OutOfResources as error:
        raise ConfigError(
            f"this config needs {error.required:,} of {error.name}; the GPU has {error.limit:,}. "
            "Lower max_width or history, use 16-bit activations, or pass backend='torch'"
        ) from error


def launch_often(
    buffers: Buffers, function: Any, grid: tuple[int, ...], *args: Any, **options: Any
) -> None:
    """`launch` for a kernel of every step, which remembers the kernel's compiled form.

    `args` must be plain values, and must decide the `options`.
    """
    if not internals.IS_TESTED_RELEASE:
        launch(buffers, function, grid, *args, **options)
        return
    known, call = buffers.launched, (function.fn, args)
    if (compiled := known.get(call)) and _is_current(buffers.device):
        buffers.notes.captured_verify = None
        return internals.launch_compiled(compiled, grid, args)
    if len(known) >= REMEMBERED_LAUNCHES:
        known.clear()
    known[call] = compiled = launch(buffers, function, grid, *args, **options)
    if compiled and options.get("overlap"):
        internals.share_processors(compiled)


def _is_current(device: torch.device) -> bool:
    return device.type != "cuda" or device.index == torch.cuda.current_device()
