"""The multi-token prediction layers of Qwen3.5 and Qwen3-Next, which transformers does not load."""

import copy
import os
from dataclasses import replace
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from hybridstate.errors import ConfigError, whole_number
from hybridstate.integrations.transformers.checkpoint import read_weights
from hybridstate.integrations.transformers.layers import ATTENTION, StepContext
from hybridstate.integrations.transformers.model import describe, family, flag, unwrap
from hybridstate.integrations.transformers.regions import run_region
from hybridstate.managers import Step

_FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
_PREFIX = "mtp."
_MAX_LAYERS = 32


class _Target:
    """Holds the target so that its modules are neither among the head's, nor copied with it."""

    def __init__(self, model: Any) -> None:
        self.model, self.rotate = model, model.get_decoder().rotary_emb

    def __deepcopy__(self, memo: object) -> "_Target":
        return self


class MTPHead(nn.Module):
    """Untrained `MTPLayers` for `model`, named as under `mtp.` in a checkpoint.

    The embedding and the output layer are the model's, and are not among the parameters. With
    `compile`, `torch.compile` fuses the elementwise work of drafting, as in `CachedModel`.
    """

    def __init__(self, model: Any, num_layers: int = 1, *, compile: bool = False) -> None:
        super().__init__()
        self._compile = flag("compile", compile)
        model = unwrap(model)
        target = describe(model)
        if family(model) not in _FAMILIES or target.attention is None:
            raise ConfigError(
                f"MTP layers are known for {', '.join(_FAMILIES)}, not for {family(model)}; "
                "use another drafter"
            )
        decoder = model.get_decoder()
        self.num_layers = whole_number("num_layers", num_layers, 1, _MAX_LAYERS)
        self.hidden_size: int = decoder.config.hidden_size
        attention = replace(target.attention, layers=[0])
        self.cache_config = replace(target, mixer=None, layers=[], attention=attention)
        self._target = _Target(model)

        config, like = copy.deepcopy(decoder.config), target.attention.layers[-1]
        config.update({"_attn_implementation": ATTENTION})
        norm = type(decoder.norm)
        with torch.device(model.device):
            self.pre_fc_norm_embedding = norm(self.hidden_size, eps=config.rms_norm_eps)
            self.pre_fc_norm_hidden = norm(self.hidden_size, eps=config.rms_norm_eps)
            self.fc = nn.Linear(2 * self.hidden_size, self.hidden_size, bias=False)
            layers = [type(decoder.layers[like])(config, like) for _ in range(self.num_layers)]
            self.norm = norm(self.hidden_size, eps=config.rms_norm_eps)
        self.layers = nn.ModuleList(layers)
        for layer in layers:
            layer.self_attn.layer_idx = 0
        for parameter in self.parameters():
            if parameter.ndim > 1:  # transformers leaves the experts empty.
                nn.init.normal_(parameter, std=config.initializer_range)
        self.to(target.dtype).eval()

    def forward(
        self, cache: Any, step: Step, layer: int, tokens: torch.Tensor, hidden: torch.Tensor
    ) -> torch.Tensor:
        return self._on_cache("_run", StepContext(cache, step), layer, tokens, hidden)

    def fill_cache(
        self, cache: Any, step: Step, layer: int, tokens: torch.Tensor, hidden: torch.Tensor
    ) -> torch.Tensor:
        """`forward` up to the layer's attention, whose output it returns."""
        return self._on_cache("_attend", StepContext(cache, step), layer, tokens, hidden)

    def predict(self, layer: int, tokens: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """`forward` without a cache, on whole sequences `[batch, length]`, as for training."""
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        return self._run(layer, tokens, hidden, positions, hybridstate=None)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._target.model.get_output_embeddings()(hidden)

    def _on_cache(
        self, method: str, context: StepContext, layer: int, *given: torch.Tensor
    ) -> torch.Tensor:
        inputs = (*given, context.cache.positions(context.step))
        if not self._compile:
            return getattr(self, method)(layer, *(t[None] for t in inputs), hybridstate=context)[0]
        batch = (part[None] for part in context.at_least_two(*inputs))
        return run_region(self, method, 0, layer, *batch, hybridstate=context)[0, : len(given[0])]

    def _run(
        self, layer: int, *inputs: torch.Tensor, hybridstate: StepContext | None
    ) -> torch.Tensor:
        joined, rotation = self._layer_inputs(*inputs)
        return self.norm(
            self.layers[layer](joined, position_embeddings=rotation, hybridstate=hybridstate)
        )

    def _attend(self, layer: int, *inputs: torch.Tensor, hybridstate: StepContext) -> torch.Tensor:
        block: Any = self.layers[layer]
        joined, rotation = self._layer_inputs(*inputs)
        options = {"position_embeddings": rotation, "attention_mask": None}
        return block.self_attn(block.input_layernorm(joined), **options, hybridstate=hybridstate)[0]

    def _layer_inputs(
        self, tokens: torch.Tensor, hidden: torch.Tensor, positions: torch.Tensor
    ) -> tuple[torch.Tensor, Any]:
        embedded = self.pre_fc_norm_embedding(self._target.model.get_input_embeddings()(tokens))
        joined = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], -1))
        if hasattr(self._target.rotate, "mrope_section"):
            positions = positions.expand(3, -1, -1)
        return joined, self._target.rotate(joined, positions)


def load_mtp(
    model: Any,
    source: str | os.PathLike[str] | None = None,
    *,
    revision: str | None = None,
    subfolder: str = "",
    variant: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
    compile: bool = False,
) -> MTPHead:
    """`model`'s MTP layers, from the safetensors of the checkpoint that it came from.

    `source` names another folder, hub repository or safetensors file. `compile` is `MTPHead`'s.
    The other keywords are those of `from_pretrained`: repeat any that it was given. FP8 weights are
    converted to the model's dtype.
    """
    describe(model := unwrap(model))
    source = os.fspath(model.name_or_path if source is None else source)
    options = {
        "revision": revision,
        "subfolder": subfolder,
        "cache_dir": cache_dir,
        "token": token,
        "local_files_only": local_files_only,
    }
    if not source:
        raise ConfigError("the model was not loaded from a checkpoint; pass source")
    try:
        weights = read_weights(model, source, _PREFIX, variant, options)
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise ConfigError(f"cannot read MTP weights from {source}: {error}") from None
    layers = {name.split(".")[1] for name in weights if name.startswith("layers.")}
    if not layers:
        raise ConfigError(f"{source} has no {_PREFIX}* weights; use another drafter")
    head = MTPHead(model, len(layers), compile=compile)
    try:
        head.load_state_dict(weights)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:400]
        raise ConfigError(f"the MTP weights in {source} do not fit the model: {reason}") from None
    return head
