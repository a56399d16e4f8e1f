"""A layer's inputs, and the factors by which each mixer makes `d` and the output from them.

With raw k and q, `d = write·v − erase·S k` and `out = gain·S q + skip·v`. The factors carry the
norms, so the ring can keep k exactly as it came.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hybridstate.kernels.gpu.arithmetic import divide, quick_softplus, softplus, state_decay
from hybridstate.kernels.gpu.launch import Shape
from hybridstate.kernels.gpu.layouts import (
    by_channel,
    column_numbers,
    columns_in,
    full_like,
    in_memory,
    layout_of,
    line_numbers,
    products,
)
from hybridstate.kernels.gpu.overlap import prefetch_lines
from hybridstate.kernels.gpu.table import Row
from hybridstate.kernels.gpu.views import View, element, load_float, view
from hybridstate.kernels.rows import LayerInputs
from hybridstate.mixers import MixerWeights


class InputViews(NamedTuple):
    q: View
    k: View
    v: View
    a: View
    b: View
    A_log: View
    dt_bias: View
    D: View


def input_views(tensors: LayerInputs, weights: MixerWeights) -> InputViews:
    q, k, v, a, b = tensors
    dt_bias: torch.Tensor = weights.dt_bias
    if dt_bias.numel() > v.shape[1]:  # one decay per key channel
        a, dt_bias = a.view(len(a), *k.shape[1:]), dt_bias.view(k.shape[1:])
    return InputViews(*map(view, (q, k, v, a, b, weights.A_log, dt_bias, weights.D)))


def in_whole_lines(inputs: LayerInputs, out: torch.Tensor, C: Shape) -> tuple[torch.Tensor, ...]:
    """The tensors that a kernel's aligned form reads or writes 16 bytes at a time."""
    decays = [inputs[3].view(len(out), -1, C.K)] if C.channel_decay else []
    return *inputs[:3], *decays, out


@triton.jit
def key_lines(
    source: View, token: tl.tensor, head: tl.tensor, C: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Pointers `[tokens, BK]` to the q or k that value head `head` uses; `token` is a column."""
    channel = column_numbers(C.BK, layout_of(token.type))
    return element(source, token, head // (C.HV // C.H), channel, C.dtype, ALIGNED)


@triton.jit
def load_keys(lines: tl.tensor, exists: tl.tensor, C: tl.constexpr) -> tl.tensor:
    # Triton gives all accesses of one shape the widest one's layout. Were these 16-bit lines shaped
    # like a float32 tile of the state, its loads would fetch every sector in two halves.
    mask = exists & (columns_in(lines) < C.K)
    return tl.trans(tl.load(tl.trans(lines), tl.trans(mask), 0.0))


@triton.jit
def load_window(
    inputs: InputViews,
    row: Row,
    head: tl.tensor,
    first_lane: tl.tensor,
    ROWS: tl.constexpr,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """The window's k, q and v, with a line for each token."""
    KEYS: tl.constexpr = (
        by_channel(C, C.BK) if C.channel_decay else in_memory(C, C.BT, C.BK, C.dtype)
    )
    node = line_numbers(C.BT, KEYS)
    token, exists = row.first + node, node < row.width
    keys = load_keys(key_lines(inputs.k, token, head, C, ALIGNED), exists, C)
    queries = load_keys(key_lines(inputs.q, token, head, C, ALIGNED), exists, C)
    VALUES: tl.constexpr = in_memory(C, C.BT, ROWS, C.dtype)
    node, lanes = line_numbers(C.BT, VALUES), first_lane + column_numbers(ROWS, VALUES)
    at = element(inputs.v, row.first + node, head, lanes, C.dtype, ALIGNED)
    return keys, queries, tl.load(at, (node < row.width) & (lanes < C.V), 0.0)


@triton.jit
def prefetch_inputs(
    inputs: InputViews, row: Row, head: tl.tensor, C: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    """Ask for a window's q, k and v. The L2 cache stays right even if they are not written yet."""
    node = line_numbers(C.BT, products(C))
    token, key_head = row.first + node, head // (C.HV // C.H)
    for index in tl.static_range(3):
        start = element(inputs[index], token, head if index == 2 else key_head, 0, C.dtype, ALIGNED)
        prefetch_lines(start, node < row.width, C.V if index == 2 else C.K, C)


@triton.jit
def load_decay(
    inputs: InputViews,
    token: tl.tensor,
    head: tl.tensor,
    exists: tl.tensor,
    C: tl.constexpr,
    ALIGNED: tl.constexpr = False,
) -> tl.tuple:
    """`g` and `dt`, `[tokens, BG]`, for a column of tokens. Absent ones do not decay."""
    channel = column_numbers(C.BG, layout_of(token.type))
    return decay_at(inputs, token, head, channel, exists, C, ALIGNED)


@triton.jit
def decay_at(
    inputs: InputViews,
    token: tl.tensor,
    head: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
    QUICK: tl.constexpr = False,
) -> tl.tuple:
    """`load_decay` for a line of channels."""
    inside = channel < C.K
    raw = load_float(
        inputs.a, token, head, channel, exists & inside, C.dtype, ALIGNED and C.channel_decay
    )
    raw += load_float(inputs.dt_bias, head, channel, 0, inside, C.dtype)
    rate = tl.exp(load_float(inputs.A_log, head, 0, 0, True, C.dtype))
    dt = quick_softplus(raw) if QUICK else softplus(raw)
    if not C.delta_rule:
        dt = tl.where(dt < C.dt_low, C.dt_low, tl.where(dt > C.dt_high, C.dt_high, dt))
    g = C.gate_bound * tl.sigmoid(rate * raw) if C.gate_bound != 0 else -rate * dt
    g = tl.where(g < -1e30, -1e30, g)  # it decays to the same zero, and sums stay finite
    return tl.where(exists & inside, g, 0.0), dt


@triton.jit
def load_strength(
    inputs: InputViews,
    token: tl.tensor,
    head: tl.tensor,
    exists: tl.tensor,
    dt: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """How strongly each token writes (beta, or Mamba2's `dt`), and the head's `skip`."""
    if C.delta_rule:
        b = load_float(inputs.b, token, head, 0, exists, C.dtype)
        return C.beta_scale * divide(full_like(b, 1.0), 1 + tl.exp(-b)), 0.0
    else:
        return dt, load_float(inputs.D, head, 0, 0, True, C.dtype)


@triton.jit
def key_factors(strength: tl.tensor, squared_norm: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """`write` and `erase`."""
    if C.delta_rule:
        return strength * tl.rsqrt(squared_norm + 1e-6), divide(strength, squared_norm + 1e-6)
    else:
        return strength, full_like(strength, 0.0)


@triton.jit
def query_gain(squared_norm: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.delta_rule:
        return tl.rsqrt(squared_norm + 1e-6) * C.K**-0.5
    else:
        return full_like(squared_norm, 1.0)


@triton.jit
def one_token(
    state: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, strength: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Rows of the state after a token's decay, and the `d` that it then adds with its key."""
    write, erase = key_factors(strength, tl.sum(k * k, 1, keep_dims=True), C)
    state, d = state * state_decay(g), write * v
    if C.delta_rule:
        d -= erase * tl.sum(state * k, 1, keep_dims=True)
    return state, d
