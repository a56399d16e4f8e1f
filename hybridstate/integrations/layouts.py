"""A request's state in the layouts of transformers, flash-linear-attention and vLLM.

None of those packages is imported. Results are copies, on the source's device and in its dtypes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange

from hybridstate.config import MAX_LENGTH, MAX_WIDTH, CacheConfig
from hybridstate.errors import ConfigError, StepError, whole_number
from hybridstate.mixers import Mixer
from hybridstate.state import RequestState, origin_of, require_fit, shapes_of

__all__ = ["from_fla", "from_transformers", "from_vllm", "to_fla", "to_transformers", "to_vllm"]

Tensor = torch.Tensor


@contextmanager
def _plain_tensors() -> Iterator[None]:
    """Autocast cannot join the other 16-bit dtype, and a model must be able to update its cache."""
    with torch.autocast("cpu", enabled=False), torch.inference_mode(False), torch.no_grad():
        yield


@_plain_tensors()
def to_transformers(state: RequestState, config: CacheConfig, cache: Any) -> None:
    """Fill an empty `DynamicCache(config=model.config)` with this one request."""
    attending = _attention_layers(config)
    require_fit(state, config, paged=True)
    mixer, layers = _mixer(config), {n: _layer(cache, n, "conv_states") for n in config.layers}
    used = [any(layer.has_previous_state.values()) for layer in layers.values()]
    if any(used) or any(_layer(cache, number, "keys").get_seq_length() for number in attending):
        raise StepError("the cache is in use; pass a new DynamicCache(config=model.config)")
    for index, (number, layer) in enumerate(layers.items()):
        window = _widened(state.conv[index])
        parts = _sections(mixer, window) if len(layer.conv_states) > 1 else (window,)
        for position, part in enumerate(parts):
            cache.update_conv_state(part, number, state_idx=position)
        ssm = state.ssm[index, None]
        cache.update_recurrent_state((ssm.mT if mixer.delta_rule else ssm).contiguous(), number)
        if hasattr(layer, "cumulative_length_linear"):  # It counted the window, not the tokens.
            layer.cumulative_length_linear.fill_(state.num_tokens)
    for index, number in enumerate(attending):
        assert state.keys is not None and state.values is not None
        pair = state.keys[index], state.values[index]
        cache.update(*(rearrange(t, "token head dim -> 1 head token dim") for t in pair), number)


@_plain_tensors()
def from_transformers(
    cache: Any, config: CacheConfig, num_tokens: int, *, row: int = 0
) -> RequestState:
    """One row of a transformers cache. `num_tokens` does not count the row's left padding."""
    mixer, attending = _mixer(config), _attention_layers(config)
    num_tokens = whole_number("num_tokens", num_tokens, 0, MAX_LENGTH, StepError)

    def recurrent(number: int) -> tuple[Tensor, Tensor]:
        layer = _layer(cache, number, "conv_states")
        windows, ssm = list(layer.conv_states.values()), layer.recurrent_states[0]
        return _from_batch(mixer, windows, ssm, row, transposed=mixer.delta_rule)

    def attended(number: int, name: str) -> Tensor:
        layer = _layer(cache, number, "keys")
        tensor, length = getattr(layer, name), int(layer.get_seq_length())
        heads = _batch_row(tensor, row)
        if length < num_tokens or (length > num_tokens and len(tensor) == 1):
            raise StepError(f"the cache has taken in {length} tokens, not num_tokens={num_tokens}")
        if heads.shape[1] < length:
            raise StepError(f"layer {number} has dropped keys outside its window; none may be lost")
        return rearrange(heads[:, length - num_tokens : length], "head token dim -> token head dim")

    paged = {
        name: torch.stack([attended(number, name) for number in attending])
        for name in (("keys", "values") if attending else ())
    }
    return _gather(config, num_tokens, recurrent, paged)


@_plain_tensors()
def to_fla(
    state: RequestState, config: CacheConfig, *, state_v_first: bool
) -> dict[int, dict[str, Any]]:
    """By layer number, the `recurrent_state` and `conv_state` of a batch of one.

    `state_v_first` is the option of the delta-rule kernels that will read it.
    """
    require_fit(state, config, paged=False)
    mixer, layers = _mixer(config), {}
    for number, conv, ssm in zip(config.layers, state.conv, state.ssm, strict=True):
        window, transposed = _widened(conv), mixer.delta_rule and not state_v_first
        layers[number] = {
            "recurrent_state": _copy(ssm.mT if transposed else ssm)[None],
            "conv_state": _sections(mixer, window) if mixer.delta_rule else window,
        }
    return layers


@_plain_tensors()
def from_fla(
    layers: Any, config: CacheConfig, num_tokens: int, *, state_v_first: bool, row: int = 0
) -> RequestState:
    """One row of flash-linear-attention's `Cache`, or of what `to_fla` returns."""
    mixer = _mixer(config)

    def recurrent(number: int) -> tuple[Tensor, Tensor]:
        try:
            windows, ssm = layers[number]["conv_state"], layers[number]["recurrent_state"]
        except (LookupError, TypeError):
            raise StepError(f"layer {number} has no conv_state and recurrent_state") from None
        windows = windows if isinstance(windows, Sequence) else [windows]
        return _from_batch(mixer, windows, ssm, row, mixer.delta_rule and not state_v_first)

    return _gather(config, num_tokens, recurrent, {})


@_plain_tensors()
def to_vllm(
    state: RequestState, config: CacheConfig, *, num_spec: int = 0
) -> dict[int, tuple[Tensor, Tensor]]:
    """By layer number, one block of vLLM's two pools, with room for `num_spec` draft tokens."""
    require_fit(state, config, paged=False)
    spare = whole_number("num_spec", num_spec, 0, 2 * MAX_WIDTH, StepError)
    return {
        number: (_copy(F.pad(conv, (0, spare)).mT), _copy(ssm))
        for number, conv, ssm in zip(config.layers, state.conv, state.ssm, strict=True)
    }


@_plain_tensors()
def from_vllm(
    layers: Mapping[int, Sequence[Tensor]],
    config: CacheConfig,
    num_tokens: int,
    *,
    num_accepted: int | None = None,
) -> RequestState:
    """The state in each layer's `(conv, ssm)` block.

    A window with room for drafts needs the last step's `num_accepted`, which says where it starts.
    """
    mixer = _mixer(config)
    taps = mixer.conv_width - 1

    def recurrent(number: int) -> tuple[Tensor, Tensor]:
        try:
            conv, ssm = layers[number]
        except (LookupError, TypeError, ValueError):
            raise StepError(f"layer {number} has no (conv, ssm) pair") from None
        if not isinstance(conv, Tensor) or conv.shape[1:] != (mixer.conv_dim,) or len(conv) < taps:
            raise StepError(
                f"the window of layer {number} must be one block, [{taps} + num_spec, "
                f"{mixer.conv_dim}]; transpose it if vLLM's layout is DS"
            )
        if len(conv) > taps and num_accepted is None:
            raise StepError(
                "the windows have room for drafts; pass num_accepted (1 after a prompt)"
            )
        accepted = 1 if num_accepted is None else num_accepted
        start = whole_number("num_accepted", accepted, 1, len(conv) - taps + 1, StepError) - 1
        return conv[start : start + taps].mT, ssm

    return _gather(config, num_tokens, recurrent, {})


def _mixer(config: CacheConfig) -> Mixer:
    if config.mixer is None:
        raise ConfigError("this config has no recurrent layer, so there is no state to convert")
    return config.mixer


def _attention_layers(config: CacheConfig) -> Sequence[int]:
    if config.attention is not None and config.attention.latent:
        raise ConfigError(
            "latent attention's cache is not converted; pass dataclasses.replace(config, "
            "attention=None) for the recurrent layers alone"
        )
    return config.attention.layers if config.attention else ()


def _layer(cache: Any, number: int, holding: str) -> Any:
    layers = getattr(cache, "layers", ())
    if number >= len(layers) or not hasattr(layers[number], holding):
        raise StepError(
            f"the cache has no {holding} in layer {number}; it must be a transformers cache of "
            "this model, such as DynamicCache(config=model.config)"
        )
    return layers[number]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _widened(conv: Tensor) -> Tensor:
    """A batch of one window of `conv_width` inputs. The oldest is never used again, and is zero."""
    return F.pad(conv, (1, 0))[None]


def _sections(mixer: Mixer, window: Tensor) -> tuple[Tensor, ...]:
    """The windows of q, k and v, from one of all the convolution's channels."""
    parts = mixer.split(rearrange(window, "batch channel tap -> batch tap channel"))
    return tuple(_copy(rearrange(p, "batch tap head dim -> batch (head dim) tap")) for p in parts)


def _batch_row(tensor: object, row: int) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.ndim < 3:
        raise StepError("a layer of the cache holds no batch of states; run the model on it first")
    return tensor[whole_number("row", row, 0, len(tensor) - 1, StepError)]


def _from_batch(
    mixer: Mixer, windows: Sequence[object], ssm: object, row: int, transposed: bool
) -> tuple[Tensor, Tensor]:
    parts, state = [_batch_row(window, row) for window in windows], _batch_row(ssm, row)
    if not parts or any(part.shape[1:] != (mixer.conv_width,) for part in parts):
        raise StepError(
            f"each window must be [batch, channels, {mixer.conv_width}]; check conv_width, and "
            "crop a cache that records its past"
        )
    return torch.cat(parts)[:, 1:], state.mT if transposed else state


def _gather(
    config: CacheConfig,
    num_tokens: int,
    recurrent: Callable[[int], tuple[Tensor, Tensor]],
    paged: dict[str, Tensor],
) -> RequestState:
    shapes = shapes_of(config, 0, paged=False)
    layers = [recurrent(number) for number in config.layers]
    for number, pair in zip(config.layers, layers, strict=True):
        for (name, shape), tensor in zip(shapes.items(), pair, strict=True):
            if not isinstance(tensor, Tensor) or tensor.shape != shape[1:]:
                raise StepError(
                    f"the {name} of layer {number} comes to {list(getattr(tensor, 'shape', ()))} "
                    f"and the config's is {list(shape[1:])}; it is from another model or layout"
                )
    conv, ssm = (torch.stack(tensors) for tensors in zip(*layers, strict=True))
    state = RequestState(conv, ssm, num_tokens, origin=origin_of(config, bool(paged)), **paged)
    require_fit(state, config, bool(paged))
    return state
