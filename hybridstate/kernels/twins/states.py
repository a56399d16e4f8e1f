"""Whole states: folding a ring into one, rounding it, and moving what a commit keeps."""

import torch

from hybridstate.kernels import rounding
from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.rows import Rows
from hybridstate.kernels.twins.batch import Batch, bits, checkpoints
from hybridstate.kernels.twins.convolution import window_entries

Tensor = torch.Tensor


def round_state(buffers: Buffers, layer: int, state: Tensor, position: Tensor) -> Tensor:
    """`[rows, HV, V, K]` in the state's dtype. `position` seeds each row's stochastic rounding."""
    dtype = buffers.config.state_dtype
    if not buffers.config.stochastic_rounding:
        return state.to(dtype)
    element = torch.arange(state[0].numel(), device=state.device).view(state.shape[1:])
    seed = position * rounding.POSITION_FACTOR + layer * rounding.LAYER_FACTOR
    noise = (element + seed[:, None, None, None]) & 0xFFFFFFFF
    for factor in (rounding.FIRST_MIX, rounding.SECOND_MIX):
        noise = (noise ^ noise >> 16) * factor & 0xFFFFFFFF
    fraction_bits, least = rounding.SPACING[dtype]
    power = (state.view(torch.int32) & 0x7F800000).view(torch.float32)
    step = (power * 2.0**-fraction_bits).clamp(min=least)
    return ((state / step + (noise >> 20) / 4096).floor() * step).to(dtype)


def decay_to_end(g: Tensor) -> tuple[Tensor, Tensor]:
    """For `g` of `[..., tokens, G]`: the decay from after each token to the end, and in all."""
    later = (
        torch.cat([g, torch.zeros_like(g[..., :1, :])], -2).double().flip(-2).cumsum(-2).flip(-2)
    )
    decay = later.exp().float()
    return decay[..., 1:, :], decay[..., :1, :]


def advance(state: Tensor, d: Tensor, k: Tensor, g: Tensor) -> Tensor:
    """Move float32 `state`, `[rows, HV, V, K]`, past tokens with `d`, `k` and `g`, in place."""
    to_end, total = decay_to_end(g)
    state.mul_(total).flatten(0, 1).baddbmm_(d.mT.flatten(0, 1), (k * to_end).flatten(0, 1))
    return state


def ring_entries(
    batch: Batch, start: Tensor, size: int, ring: Tensor
) -> tuple[Tensor, slice, Tensor]:
    """The index of `size` entries from `start` in a ring; gives `[rows, size, heads, _]`."""
    return batch.ring[:, None], slice(None), (start[:, None] + batch.count(size)) % ring.shape[2]


def state_at(buffers: Buffers, layer: int, batch: Batch, position: Tensor) -> Tensor:
    """The rows' float32 states at `position`: the stored ones with their rings folded in."""
    state = buffers["ssm"][layer].index_select(0, batch.slot).float()
    if "folded" not in buffers:
        return state
    folded, size = buffers["folded"][layer, batch.ring, 0, 0].long(), buffers.config.history
    live = (batch.count(size) < (position - folded)[:, None])[..., None, None]
    if not live.any():
        return state
    d, k, g = (
        torch.where(live, ring[ring_entries(batch, folded, size, ring)], 0).float().transpose(1, 2)
        for ring in (buffers[name][layer] for name in ("ring_d", "ring_k", "ring_g"))
    )
    return advance(state, d, k.repeat_interleave(d.shape[1] // k.shape[1], 1), g)


def store_state(
    buffers: Buffers, layer: int, batch: Batch, state: Tensor, position: Tensor
) -> Tensor:
    """Make `state` the rows' stored one, with nothing left to fold. Returns it as stored."""
    stored = round_state(buffers, layer, state, position)
    buffers["ssm"][layer, batch.slot] = stored
    if "folded" in buffers:
        buffers["folded"][layer, batch.ring] = position[:, None, None].int()
    return stored


def _window_at(buffers: Buffers, layer: int, batch: Batch, position: Tensor) -> Tensor:
    ring = buffers["conv_ring"][layer]
    return ring[window_entries(batch, position, buffers._mixer.conv_width - 1, ring.shape[1])].mT


def fold(buffers: Buffers, layers: range, rows: Rows, into: tuple[Tensor, Tensor] | None) -> None:
    batch = Batch.of(rows, rows.kinds)
    for layer in layers if len(batch) else ():
        state = state_at(buffers, layer, batch, batch.position)
        window = _window_at(buffers, layer, batch, batch.position)
        if into is None:
            store_state(buffers, layer, batch, state, batch.position)
            buffers["conv"][layer, batch.slot] = window
        else:
            into[0][layer] = window
            into[1][layer] = round_state(buffers, layer, state, batch.position)


def adopt(buffers: Buffers, layer: int, rows: Rows) -> None:
    batch, ring = Batch.of(rows, rows.kinds), buffers["conv_ring"][layer]
    end = batch.position + batch.width
    entries = window_entries(batch, end, buffers._mixer.conv_width - 1, ring.shape[1])
    ring[entries] = buffers["conv"][layer, batch.slot].mT
    if "folded" in buffers:
        buffers["folded"][layer, batch.ring] = end[:, None, None].int()


def _path(buffers: Buffers, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Every kept token as its row, its node, and its place on the path."""
    kept = bits(batch.fields[:, table.PATH], buffers.config.max_width)
    row, node = kept.nonzero(as_tuple=True)
    return row, node, kept.cumsum(1)[row, node] - 1


def gather_paths(buffers: Buffers, rows: Rows) -> None:
    batch = Batch.of(rows._replace(kinds=table.SPENT), table.SPENT)
    row, node, place = _path(buffers, batch)
    row, node, place = (values[node != place] for values in (row, node, place))
    rings = [buffers[name] for name in ("ring_d", "ring_k", "ring_g") if name in buffers]
    for ring in (*rings, buffers["conv_ring"][:, :, None]):
        source, target = ((batch.position[row] + at) % ring.shape[3] for at in (node, place))
        ring[:, batch.ring[row], :, target] = ring[:, batch.ring[row], :, source]


def restore_snapshots(buffers: Buffers, rows: Rows) -> None:
    batch = Batch.of(rows._replace(kinds=table.SPENT), table.SPENT)
    row, node, place = _path(buffers, batch)
    last = place == batch.fields[row, table.KEPT] - 1
    row, node = row[last], node[last]
    buffers["ssm"][:, batch.slot[row]] = buffers["snapshots"][:, batch.ring[row], node]


def checkpoint(buffers: Buffers, rows: Rows) -> None:
    for row in Batch.of(rows, rows.kinds).each():
        for kept, slot in checkpoints(buffers, rows, row):
            position = row.position + kept
            for layer in range(len(buffers.config.layers)):
                if "snapshots" in buffers and kept < row.fields[0, table.KEPT]:
                    node = _path(buffers, row)[1][kept - 1] if row.kind == table.SPENT else kept - 1
                    state = buffers["snapshots"][layer, row.ring, node]
                else:
                    state = round_state(
                        buffers, layer, state_at(buffers, layer, row, position), position
                    )
                buffers["ssm"][layer, slot] = state[0]
                buffers["conv"][layer, slot] = _window_at(buffers, layer, row, position)[0]
