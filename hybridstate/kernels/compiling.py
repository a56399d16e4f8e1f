"""Compiling every kernel that a config can need, by running each on a row of padding."""

import torch

from hybridstate.kernels import hardware
from hybridstate.kernels import rows as table
from hybridstate.kernels.backend import backend_of
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.rows import Accepted, Rows
from hybridstate.mixers import MixerWeights


def warmup(buffers: Buffers) -> None:
    """Compile all kernels now, for any strides and weights, so that no later call compiles."""
    config, mixer, backend = buffers.config, buffers.config.mixer, backend_of(buffers)
    if buffers.backend != "triton":
        return
    staged = torch.zeros_like(buffers["frame_rows"][:2])
    staged[:, table.KIND] = table.PADDING
    rows = Rows(staged[:1].clone(), 1, table.WINDOWS | table.PROMPT, 1)
    backend.begin(buffers, staged, rows, False)
    backend.start_run(buffers, rows)
    backend.set_parents(buffers, rows, staged, True)
    backend.accept(buffers, rows, Accepted(staged[0], None))
    if mixer is None:
        return
    final = rows._replace(kinds=table.EXTEND)
    backend.fold(buffers, range(1), final, None)
    backend.adopt(buffers, 0, final)
    backend.checkpoint(buffers, final)
    backend.gather_paths(buffers, rows)
    if config.rollback == "snapshot":
        backend.restore_snapshots(buffers, rows)
    # A read's own tensors have smaller strides than a large pool's, which is another form.
    memory = torch.zeros(1, dtype=config.dtype, device=buffers.device)
    backend.fold(buffers, range(1), final, (memory, memory))
    warm_layer(buffers, rows)


def warm_layer(buffers: Buffers, rows: Rows) -> None:
    """Compile every form of a layer's kernels. `rows` is one row of padding, of every kind."""
    config, mixer, backend = buffers.config, buffers.mixer, backend_of(buffers)
    # Padding writes nothing, so one stretch of memory can stand for every tensor.
    memory = torch.zeros(
        mixer.conv_dim * mixer.conv_width, dtype=config.dtype, device=buffers.device
    )
    gate = memory[: mixer.value_heads * mixer.decay_dim]
    weights = MixerWeights(memory.view(mixer.conv_dim, -1), gate, gate)
    # Verify has a form for each of these sizes of batch, at each of these widths.
    filling = hardware.describe(buffers.device).processors // mixer.value_heads + 1
    sizes = sorted({1, min(filling, config.max_requests), config.max_requests})
    widths = sorted({min(2**power, config.max_width) for power in range(2, 6)})
    batches = [
        rows._replace(table=rows.table.expand(size, -1), widest=widest)
        for size in sizes
        for widest in widths
    ]
    longest = rows._replace(num_tokens=config.max_step_tokens, checkpoints=True)
    for offset in (0, 1):
        x = memory[None, offset:][:, : mixer.conv_dim]
        inputs = (*mixer.split(x), gate[None], gate[None])
        backend.convolve(buffers, 0, rows, weights, x, x)
        for batch in batches:
            for unconvolved in (x, None):
                backend.verify(buffers, 0, batch, weights, inputs, inputs[2], unconvolved)
        for batch in (rows, longest):
            backend.prefill(buffers, 0, batch, weights, inputs, inputs[2])
