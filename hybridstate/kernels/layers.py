"""A layer's kernels behind their checks. `layer` is always the model's layer number."""

import torch

from hybridstate.kernels import rows as table
from hybridstate.kernels.backend import backend_of
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.checks import check_convolution, check_gates, check_heads, output
from hybridstate.kernels.rows import LayerInputs, Rows
from hybridstate.kernels.traced import trace, traceable
from hybridstate.mixers import MixerWeights

Tensor = torch.Tensor


@traceable
def convolve(
    buffers: Buffers,
    layer: int,
    rows: Rows,
    weights: MixerWeights,
    x: Tensor,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The causal convolution and SiLU of every row of `x`, `[tokens, conv_dim]`."""
    if torch.compiler.is_compiling():
        return trace("convolve", (buffers, layer, rows, weights, x), x.shape, out)
    index = buffers.index_of(layer)
    check_convolution(buffers, rows.num_tokens, weights, x)
    out = output(buffers, out, x.shape, (x,))
    if rows.num_tokens:
        backend_of(buffers).convolve(buffers, index, rows, weights, x, out)
    return out


@traceable
def verify(
    buffers: Buffers,
    layer: int,
    rows: Rows,
    weights: MixerWeights,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor | None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The recurrence for rows of at most `max_width` tokens. Other outputs are not written."""
    if torch.compiler.is_compiling():
        return trace("verify", (buffers, layer, rows, weights, q, k, v, a, b), v.shape, out)
    return recur(buffers, layer, rows.only(table.WINDOWS), weights, q, k, v, a, b, out)


@traceable
def prefill(
    buffers: Buffers,
    layer: int,
    rows: Rows,
    weights: MixerWeights,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor | None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The recurrence for final rows longer than `max_width`. Other outputs are not written."""
    if torch.compiler.is_compiling():
        return trace("prefill", (buffers, layer, rows, weights, q, k, v, a, b), v.shape, out)
    return recur(buffers, layer, rows.only(table.PROMPT), weights, q, k, v, a, b, out)


def recur(
    buffers: Buffers,
    layer: int,
    rows: Rows,
    weights: MixerWeights,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    """`verify` and `prefill`, each on its own rows."""
    index = buffers.index_of(layer)
    check_heads(buffers, rows.num_tokens, q, k, v)
    check_gates(buffers, rows.num_tokens, weights, a, b)
    out = output(buffers, out, v.shape, (q, k, v, a) if b is None else (q, k, v, a, b))
    _recur(buffers, index, rows, weights, (q, k, v, a, b), out, None)
    return out


def forward(
    buffers: Buffers,
    layer: int,
    rows: Rows,
    weights: MixerWeights,
    x: Tensor,
    a: Tensor,
    b: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    """`convolve` into the workspace, then `recur`, with every check before the first launch."""
    index, mixer, tokens = buffers.index_of(layer), buffers.mixer, rows.num_tokens
    check_convolution(buffers, tokens, weights, x)
    check_gates(buffers, tokens, weights, a, b)
    shape = (tokens, mixer.value_heads, mixer.value_dim)
    out = output(buffers, out, shape, (x, a) if b is None else (x, a, b))
    if tokens:
        mixed = buffers["convolved"][:tokens]
        _recur(buffers, index, rows, weights, (*mixer.split(mixed), a, b), out, x)
    return out


def _recur(
    buffers: Buffers,
    index: int,
    rows: Rows,
    weights: MixerWeights,
    inputs: LayerInputs,
    out: Tensor,
    x: Tensor | None,
) -> None:
    """With `x`, the q, k and v of `inputs` are parts of the workspace, yet to be filled."""
    backend = backend_of(buffers)
    if rows.num_tokens and rows.kinds & table.WINDOWS:
        backend.verify(buffers, index, rows, weights, inputs, out, x)
    if rows.num_tokens and rows.kinds & table.PROMPT:
        if x is not None:
            mixed = buffers["convolved"][: len(x)]
            backend.convolve(buffers, index, rows.only(table.PROMPT), weights, x, mixed)
        backend.prefill(buffers, index, rows, weights, inputs, out)
