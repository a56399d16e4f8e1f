"""The recurrence: a window of tokens at a time, or token by token for snapshots.

A step's windows are solved together. Products with the state are in float32. Gates and a window's
small system are in float64, which costs little and keeps a request's bits independent of where it
lies in the batch.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.rows import LayerInputs, Rows
from hybridstate.kernels.twins.convolution import convolve
from hybridstate.kernels.twins.precision import in_full_precision
from hybridstate.kernels.twins.states import (
    Change,
    extend_rings,
    num_unfolded,
    read_state,
    round_state,
    state_at,
    store_state,
)
from hybridstate.kernels.twins.table import HostRow, checkpoints, lineage, rows_of, zero_padding
from hybridstate.memory import prompt_chunk, readable_history
from hybridstate.mixers import Mixer, MixerWeights

Tensor = torch.Tensor


class WindowTokens(NamedTuple):
    """Tokens as `[rows, heads, tokens, _]`, with `d = write·v − erase·S k` and `out = gain·S q`.

    q and k stay raw, with one head per key head: the factors carry their norms.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    write: Tensor
    erase: Tensor
    gain: Tensor

    def per_value_head(self, values: Tensor) -> Tensor:
        return values.repeat_interleave(self.v.shape[1] // self.k.shape[1], 1)


def _load_window(
    mixer: Mixer, weights: MixerWeights, inputs: LayerInputs, tokens: Tensor
) -> WindowTokens:
    """`tokens` is `[rows, T]`, of places in the packed inputs."""

    def load(values: Tensor, heads: int) -> Tensor:
        return values.index_select(0, places).view(*tokens.shape, heads, -1).transpose(1, 2)

    heads, places, b = mixer.value_heads, tokens.flatten(), inputs[4]
    q, k, v = (load(values, values.shape[1]).float().contiguous() for values in inputs[:3])
    raw = load(inputs[3], heads).double() + weights.dt_bias.reshape(heads, 1, -1)
    rate, dt = weights.A_log.double().exp()[:, None, None], F.softplus(raw)
    if not mixer.delta_rule:
        dt = dt.clamp(*mixer.gates.dt_limit)
        g = (-rate * dt).float()
        return WindowTokens(q, k, v, g, dt.float(), torch.zeros_like(g), torch.ones_like(g))
    bound = mixer.gates.lower_bound
    g = -rate * dt if bound is None else bound * (rate * raw).sigmoid()
    assert b is not None
    beta = load(b, heads).double().sigmoid() * mixer.gates.beta_scale
    q_norm, k_norm = (
        (x.double().square().sum(-1, keepdim=True) + 1e-6)
        .rsqrt()
        .repeat_interleave(heads // mixer.key_heads, 1)
        for x in (q, k)
    )
    factors = beta * k_norm, beta * k_norm.square(), q_norm * mixer.key_dim**-0.5
    return WindowTokens(q, k, v, g.float(), *(factor.float() for factor in factors))


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0)


def _substitute(system: Tensor, d: Tensor, kept_as: torch.dtype) -> Tensor:
    """Solve for `d`. A 16-bit ring's is rounded on the way, so that later tokens correct for it."""
    if kept_as == torch.float32:
        return torch.linalg.solve_triangular(system, d, upper=False, unitriangular=True)
    for node in range(d.shape[2] - 1):
        d[:, :, node] = d[:, :, node].to(kept_as)
        d[:, :, node + 1 :] -= system[:, :, node + 1 :, node, None] * _finite(d[:, :, node, None])
    return d


def _solve(
    mixer: Mixer,
    read: Callable[[Tensor], Tensor],
    window: WindowTokens,
    lineage: Tensor,
    kept_as: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """Each token's `d` and output. `read(x)` is `S x` before them; `lineage` is `[rows, T, T]`."""
    size, lineage = lineage.shape[-1], lineage[:, None]
    # along[..., j, t, :] sums g over j's lineage from token t on: no sum is ever subtracted.
    along = torch.where(lineage[..., None], window.g[:, :, None].double(), 0)
    along = F.pad(along, (0, 0, 0, 1)).flip(3).cumsum(3).flip(3).exp_()
    from_start, between = along[:, :, :, 0].float(), along[:, :, None, :, 1:]

    # q and k go together, so that the state is read once. `weight` is for each earlier token's d.
    x = torch.stack([window.q, window.k] if mixer.delta_rule else [window.q], 2)
    if mixer.channel_decay:
        weight = (between * window.k[:, :, None, None] * x[..., None, :]).sum(-1)
    else:
        gram = (x.flatten(2, 3).double() @ window.k.double().mT).unflatten(2, (-1, size))
        weight = window.per_value_head(gram) * between[..., 0]
    x = window.per_value_head(x).mul_(from_start[:, :, None])
    seen = read(x.flatten(2, 3)).unflatten(2, (-1, size))

    mix = _finite(torch.where(lineage, weight[:, :, 0] * window.gain, 0).float())
    out, d = seen[:, :, 0] * window.gain, window.write * window.v
    if mixer.delta_rule:
        d -= window.erase * seen[:, :, 1]
    else:  # a key or a gate that is not finite spoils `d` here too
        d += 0 * window.per_value_head(window.k.sum(-1, keepdim=True)) * from_start
    # A zero weight does not stop NaN, so it is taken out here and put into its descendants below.
    clean = math.isfinite(d.sum())
    broken, d = (None, d) if clean else (~d.isfinite(), _finite(d))
    if mixer.delta_rule:
        system = _finite(torch.where(lineage, weight[:, :, 1] * window.erase, 0))
        d = _substitute(system, d.double(), kept_as).float().contiguous()
    out = out + mix @ (d if clean and math.isfinite(d.sum()) else _finite(d))
    if broken is not None:
        spoiled = lineage.float() @ broken.float() > 0
        d, out = d.masked_fill(spoiled, torch.nan), out.masked_fill(spoiled, torch.nan)
    return d, out


def _finish(weights: MixerWeights, window: WindowTokens, out: Tensor) -> Tensor:
    """Outputs as `[rows, tokens, heads, V]`, with Mamba2's skip connection."""
    if weights.D is not None:
        out = out + weights.D[:, None, None] * window.v
    return out.transpose(1, 2)


@in_full_precision
def verify(
    buffers: Buffers,
    layer: int,
    rows: Rows,
    weights: MixerWeights,
    inputs: LayerInputs,
    out: Tensor,
    x: Tensor | None,
) -> None:
    if x is not None:
        convolve(
            buffers, layer, rows.only(table.WINDOWS), weights, x, buffers["convolved"][: len(x)]
        )
    zero_padding(rows, out)
    batch = rows_of(rows, rows.kinds & (table.VERIFY | table.EXTEND))
    size = buffers.config.max_width
    if not batch:
        return
    # Every window is `max_width` wide, so that its arithmetic does not depend on its neighbours.
    places = [[row.first + node * (node < row.width) for node in range(size)] for row in batch]
    window = _load_window(buffers.mixer, weights, inputs, torch.tensor(places, device=out.device))
    run = _verify_on_ring if buffers.config.rollback == "ring" else _verify_with_snapshots
    results = _finish(weights, window, run(buffers, layer, batch, window))
    for row, result in zip(batch, results.unbind(), strict=True):
        out[row.tokens] = result[: row.width]


def _verify_on_ring(
    buffers: Buffers, layer: int, batch: list[HostRow], window: WindowTokens
) -> Tensor:
    def read(x: Tensor) -> Tensor:
        return torch.stack([read_state(buffers, layer, row, x[i]) for i, row in enumerate(batch)])

    config = buffers.config
    for row in batch:
        length = num_unfolded(buffers, layer, row, row.position)
        if length > min(config.history - row.width, readable_history(config)):
            state = state_at(buffers, layer, row, row.position)
            store_state(buffers, layer, row, state, row.position)
    trees = lineage([row.masks() for row in batch], config.max_width, buffers.device)
    d, out = _solve(buffers.mixer, read, window, trees, buffers["ring_d"].dtype)
    for index, row in enumerate(batch):
        extend_rings(buffers, layer, row, (d[index], window.k[index], window.g[index]))
    return out


def _verify_with_snapshots(
    buffers: Buffers, layer: int, batch: list[HostRow], window: WindowTokens
) -> Tensor:
    out, decays = torch.zeros_like(window.v), window.g.double().exp().float()
    q, k = window.per_value_head(window.q), window.per_value_head(window.k)
    columns = q, k, window.write * window.v, decays, window.erase
    for index, row in enumerate(batch):
        stored, snapshots = buffers["ssm"][layer, row.slot], buffers["snapshots"][layer, row.ring]
        nodes = zip(
            row.parents(), row.masks(), *(x[index].split(1, 1) for x in columns), strict=False
        )
        for node, (parent, mask, query, key, written, decay, erase) in enumerate(nodes):
            state = (snapshots[parent] if node else stored) * decay
            state += (written - erase * (state * key).sum(-1)[:, None]).mT * key
            out[index, :, node] = (state * query).sum(-1)
            target = stored if node + 1 == row.kept else snapshots[node]
            target.copy_(round_state(buffers, layer, state, row.position + mask.bit_count()))
    return out * window.gain


@in_full_precision
def prefill(
    buffers: Buffers,
    layer: int,
    rows: Rows,
    weights: MixerWeights,
    inputs: LayerInputs,
    out: Tensor,
) -> None:
    mixer, size = buffers.mixer, prompt_chunk(buffers.config)
    chain = torch.ones(1, size, size, dtype=torch.bool, device=buffers.device).tril()
    for row in rows_of(rows, rows.kinds & table.PROMPT):
        state, marks = state_at(buffers, layer, row, row.position), checkpoints(buffers, rows, row)
        places = torch.arange(row.first, row.first + row.width, device=buffers.device)
        for chunk, tokens in enumerate(places[None].split(size, 1)):
            window, count = _load_window(mixer, weights, inputs, tokens), tokens.shape[1]
            read = partial(torch.matmul, other=state.mT)
            d, result = _solve(mixer, read, window, chain[:, :count, :count])
            out[row.first + chunk * size :][:count] = _finish(weights, window, result)[0]
            taken = d[0], window.k[0], window.g[0]
            for kept, slot in marks:
                if 0 < (inside := kept - chunk * size) <= count:
                    early = Change.of(*(x[:, :inside] for x in taken)).apply(state)
                    position = row.position + kept
                    buffers["ssm"][layer, slot] = round_state(buffers, layer, early, position)
            state = Change.of(*taken).apply(state)
        store_state(buffers, layer, row, state, row.position + row.width)
