"""One Gated DeltaNet layer on the CPU, in float32, beside transformers' torch code for it."""

import importlib.util
import inspect
from collections.abc import Callable

import torch
import torch.nn.functional as F

from benchmarks.peers import Missing
from benchmarks.timing import wall_time
from benchmarks.workload import Inputs
from hybridstate import CacheConfig, Extend, RecurrentCacheManager, Verify
from hybridstate.mixers import Mixer
from hybridstate.testing import Oracle, relative_error

Tensor = torch.Tensor
Run = Callable[[], Tensor]
MAX_WIDTH = 8
CHECKED_TOKENS = 80
STEPS = 12


def ours(inputs: Inputs, batch: int, width: int) -> Run:
    config = CacheConfig(inputs.mixer, [0], batch, min(width, MAX_WIDTH), dtype=torch.float32)
    cache = RecurrentCacheManager(config, "cpu")
    for request in range(batch):
        cache.allocate(request)
    rows = [(Extend if width > MAX_WIDTH else Verify)(request, width) for request in range(batch)]
    accepted = [1 + request % width for request in range(batch)]

    def run() -> Tensor:
        step = cache.begin_step(rows)
        out = cache.forward(step, 0, inputs.weights, inputs.x, inputs.a, inputs.b)
        cache.promote(step, accepted)
        return out

    return run


def transformers_layer(inputs: Inputs, batch: int, width: int, *, kernel: str) -> Run:
    """Qwen3.5's layer between its projections. It keeps every token: no rollback is timed."""
    if importlib.util.find_spec("transformers") is None:
        raise Missing('no transformers: pip install ".[transformers]"')
    from transformers.models.qwen3_5 import modeling_qwen3_5 as model

    # Unwrapped, since they would hand over to other packages' GPU kernels where those are found.
    convolve = inspect.unwrap(model.causal_conv1d_fn)
    recur = inspect.unwrap(getattr(model, f"torch_{kernel}_gated_delta_rule"))
    mixer, weights = inputs.mixer, inputs.weights
    x, a, b = (part.unflatten(0, (batch, width)) for part in inputs.tokens(slice(None)))
    window = torch.zeros(batch, mixer.conv_dim, mixer.conv_width)
    state = torch.zeros(batch, mixer.value_heads, mixer.key_dim, mixer.value_dim)

    def run() -> Tensor:
        joined = torch.cat([window, x.mT], -1)
        window.copy_(joined[..., -mixer.conv_width :])
        mixed = convolve(joined, weights.conv_weight, None, activation="silu")[..., -width:]
        q, k, v = mixer.split(mixed.mT)
        q, k = (part.repeat_interleave(mixer.value_heads // mixer.key_heads, 2) for part in (q, k))
        out, final = recur(
            *(q, k, v),
            g=-weights.A_log.exp() * F.softplus(a + weights.dt_bias),
            beta=b.sigmoid(),
            initial_state=state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        state.copy_(final)
        return out.flatten(0, 1)

    return run


def measure_cpu(
    mixer: Mixer,
    batch: int,
    width: int,
    kind: Callable[..., Run] = ours,
    *,
    repeats: int = 5,
    **options: str,
) -> dict[str, float]:
    """Microseconds per step and the first step's error. Short steps are timed with their folds."""
    inputs = Inputs(mixer, batch * width, torch.float32, "cpu")
    run = kind(inputs, batch, width, **options)
    if not repeats:
        return {}
    checked, steps = slice(min(width, CHECKED_TOKENS)), 1 if width > MAX_WIDTH else STEPS
    answer = Oracle(mixer, inputs.weights).extend(*inputs.tokens(checked))
    error = relative_error(run()[checked], answer)
    time = wall_time(lambda: [run() for _ in range(steps)], "cpu", min(repeats, 3))
    return {"us": time / steps, "error": error, "threads": torch.get_num_threads()}
