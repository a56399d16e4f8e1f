"""The recurrence: a window of tokens at a time, or token by token for snapshots.

Products with the state are in float32. Gates and the window's small system are in float64, which
costs little and keeps a request's bits independent of where it lies in the batch.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.rows import Rows
from hybridstate.kernels.twins.batch import Batch, checkpoints, zero_padding
from hybridstate.kernels.twins.states import (
    advance,
    ring_entries,
    round_state,
    state_at,
    store_state,
)
from hybridstate.memory import prompt_chunk
from hybridstate.mixers import KimiDelta, Mamba2, Mixer, MixerWeights

Tensor = torch.Tensor
Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]


class Window(NamedTuple):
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


def _load_window(mixer: Mixer, weights: MixerWeights, inputs: Inputs, tokens: Tensor) -> Window:
    q, k, v = (values[tokens].transpose(1, 2).float().contiguous() for values in inputs[:3])
    heads, b = mixer.value_heads, inputs[4]
    raw = inputs[3][tokens].reshape(*tokens.shape, heads, -1).transpose(1, 2).double()
    raw = raw + weights.dt_bias.reshape(heads, 1, -1)
    rate, dt = weights.A_log.double().exp()[:, None, None], F.softplus(raw)
    if isinstance(mixer, Mamba2):
        dt = dt.clamp(*mixer.dt_limit)
        g = (-rate * dt).float()
        return Window(q, k, v, g, dt.float(), torch.zeros_like(g), torch.ones_like(g))
    bound = mixer.gate_lower_bound if isinstance(mixer, KimiDelta) else None
    g = -rate * dt if bound is None else bound * (rate * raw).sigmoid()
    assert b is not None
    beta = b[tokens].transpose(1, 2)[..., None].double().sigmoid()
    beta = beta * (2 if getattr(mixer, "double_beta", False) else 1)
    q_norm, k_norm = (
        (x.double().square().sum(-1, keepdim=True) + 1e-6)
        .rsqrt()
        .repeat_interleave(heads // mixer.key_heads, 1)
        for x in (q, k)
    )
    factors = beta * k_norm, beta * k_norm.square(), q_norm * mixer.key_dim**-0.5
    return Window(q, k, v, g.float(), *(factor.float() for factor in factors))


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0)


def _solve(mixer: Mixer, state: Tensor, window: Window, lineage: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's `d` and output, from the state before them. `lineage` is `[rows, T, T]`."""
    size, lineage = lineage.shape[-1], lineage[:, None]
    # along[..., j, t, :] sums g over j's lineage from token t on: no sum is ever subtracted.
    along = torch.where(lineage[..., None], window.g[:, :, None].double(), 0)
    along = F.pad(along, (0, 0, 0, 1)).flip(3).cumsum(3).flip(3).exp_()
    from_start, between = along[:, :, :, 0].float(), along[:, :, :, 1:]

    def couple(x: Tensor) -> tuple[Tensor, Tensor]:
        """What `x` reads from the state, and its weight for each earlier token's `d`."""
        if mixer.channel_decay:
            weight = (between * window.k[:, :, None] * x[:, :, :, None]).sum(-1)
            return (x * from_start) @ state.mT, weight
        gram = window.per_value_head(x.double() @ window.k.double().mT)
        read = state.view(*x.shape[:2], -1, x.shape[-1]) @ x.mT
        return read.view(*state.shape[:3], size).mT * from_start, gram * between[..., 0]

    read, weight = couple(window.q)
    out, mix = read * window.gain, _finite(torch.where(lineage, weight * window.gain, 0).float())
    d = window.write * window.v
    if mixer.delta_rule:
        read, weight = couple(window.k)
        d -= window.erase * read
    else:  # a key or a gate that is not finite spoils `d` here too
        d += 0 * window.per_value_head(window.k.sum(-1, keepdim=True)) * from_start
    # A zero weight does not stop NaN, so it is taken out here and given back to its heirs below.
    clean = bool(d.sum().isfinite())
    broken, d = (None, d) if clean else (~d.isfinite(), _finite(d))
    if mixer.delta_rule:
        system = _finite(torch.where(lineage, weight * window.erase, 0))
        d = torch.linalg.solve_triangular(system, d.double(), upper=False, unitriangular=True)
        d = d.float().contiguous()
    out = out + mix @ (d if clean and d.sum().isfinite() else _finite(d))
    if broken is not None:
        heirs = lineage.float() @ broken.float() > 0
        d, out = d.masked_fill(heirs, torch.nan), out.masked_fill(heirs, torch.nan)
    return d, out


def _finish(weights: MixerWeights, window: Window, out: Tensor) -> Tensor:
    """Outputs as `[rows, tokens, heads, V]`, with Mamba2's skip connection."""
    if weights.D is not None:
        out = out + weights.D[:, None, None] * window.v
    return out.transpose(1, 2)


@torch.no_grad()
def verify(
    buffers: Buffers,
    layer: int,
    rows: Rows,
    weights: MixerWeights,
    inputs: Inputs,
    out: Tensor,
    after_convolve: bool,
) -> None:
    zero_padding(rows, out)
    batch = Batch.of(rows, table.VERIFY | table.EXTEND)
    if not len(batch):
        return
    tokens, exists = batch.tokens(buffers.config.max_width)
    window = _load_window(buffers._mixer, weights, inputs, tokens)
    run = _verify_on_ring if buffers.config.rollback == "ring" else _verify_with_snapshots
    result = _finish(weights, window, run(buffers, layer, batch, window, exists))
    out[tokens[exists]] = result[exists].to(out.dtype)


def _verify_on_ring(
    buffers: Buffers, layer: int, batch: Batch, window: Window, exists: Tensor
) -> Tensor:
    size = buffers.config.max_width
    state = state_at(buffers, layer, batch, batch.position)
    pending = batch.position - buffers["folded"][layer, batch.ring, 0, 0]
    full = pending + batch.width > buffers.config.history
    if full.any():
        folding = Batch(batch.fields[full])
        state[full] = store_state(buffers, layer, folding, state[full], folding.position).float()
    d, out = _solve(buffers._mixer, state, window, batch.lineage(size))
    for name, values in (("ring_d", d), ("ring_k", window.k), ("ring_g", window.g)):
        ring = buffers[name][layer]
        rings, heads, entries = ring_entries(batch, batch.position, size, ring)
        new = values.transpose(1, 2)[exists].to(ring.dtype)
        ring[rings.expand_as(entries)[exists], heads, entries[exists]] = new
    return out


def _verify_with_snapshots(
    buffers: Buffers, layer: int, batch: Batch, window: Window, exists: Tensor
) -> Tensor:
    stored, snapshots = buffers["ssm"][layer], buffers["snapshots"][layer]
    lineage, out = batch.lineage(buffers.config.max_width), torch.zeros_like(window.v)
    window = window._replace(q=window.per_value_head(window.q), k=window.per_value_head(window.k))
    for node in range(int(batch.width.max())):
        live = exists[:, node]
        q, k, v, g, write, erase, gain = (values[live, :, node, None] for values in window)
        if node == 0:
            state = stored[batch.slot].float()
        else:
            parent = (lineage[live, node, :node] * batch.count(node)).amax(1)
            state = snapshots[batch.ring[live], parent].float()
        state *= g.double().exp().float()
        state += (write * v - erase * (state * k).sum(-1)[:, :, None]).mT * k
        out[live, :, node] = gain[:, :, 0] * (state * q).sum(-1)
        state = round_state(buffers, layer, state, (batch.position + lineage[:, node].sum(1))[live])
        last = ((batch.kind == table.EXTEND) & (batch.width == node + 1))[live]
        snapshots[batch.ring[live][~last], node] = state[~last]
        stored[batch.slot[live][last]] = state[last]
    return out


@torch.no_grad()
def prefill(
    buffers: Buffers, layer: int, rows: Rows, weights: MixerWeights, inputs: Inputs, out: Tensor
) -> None:
    mixer, size = buffers._mixer, prompt_chunk(buffers.config)
    chain = torch.ones(1, size, size, dtype=torch.bool, device=buffers.device).tril()
    for row in Batch.of(rows, table.PROMPT).each():
        state, marks = state_at(buffers, layer, row, row.position), checkpoints(buffers, rows, row)
        for chunk, tokens in enumerate(row.tokens(int(row.width))[0].split(size, 1)):
            window, count = _load_window(mixer, weights, inputs, tokens), tokens.shape[1]
            d, result = _solve(mixer, state, window, chain[:, :count, :count])
            out[tokens] = _finish(weights, window, result).to(out.dtype)
            keys = window.per_value_head(window.k)
            for kept, slot in marks:
                if 0 < (inside := kept - chunk * size) <= count:
                    early = advance(state.clone(), *(x[:, :, :inside] for x in (d, keys, window.g)))
                    early = round_state(buffers, layer, early, row.position + kept)
                    buffers["ssm"][layer, slot] = early[0]
            advance(state, d, keys, window.g)
        store_state(buffers, layer, row, state, row.position + row.width)
