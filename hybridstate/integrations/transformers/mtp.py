"""The multi-token prediction layers of Qwen3.5 and Qwen3-Next, which transformers does not load."""

import copy
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers.utils import cached_file

from hybridstate.errors import ConfigError, whole_number
from hybridstate.integrations.transformers.layers import ATTENTION, Call
from hybridstate.integrations.transformers.model import describe, family
from hybridstate.managers import Step

_FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
_PREFIX = "mtp."
_MAX_LAYERS = 32


class _Shared(NamedTuple):
    """The target's modules, in a tuple so that they do not become the head's."""

    embed: nn.Module
    rotate: nn.Module
    project: nn.Module


class MTPHead(nn.Module):
    """Untrained `MTPLayers` for `model`, named as under `mtp.` in a checkpoint.

    The embedding and the output layer are the model's, and are not among the parameters.
    """

    def __init__(self, model: Any, num_layers: int = 1) -> None:
        super().__init__()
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
        self._shared = _Shared(
            model.get_input_embeddings(), decoder.rotary_emb, model.get_output_embeddings()
        )

        config, like = copy.deepcopy(decoder.config), target.attention.layers[-1]
        config._attn_implementation = ATTENTION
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
            if parameter.ndim > 1:  # experts are made empty
                nn.init.normal_(parameter, std=config.initializer_range)
        self.to(target.dtype).eval()

    def forward(
        self, cache: Any, step: Step, layer: int, tokens: torch.Tensor, hidden: torch.Tensor
    ) -> torch.Tensor:
        positions = cache.positions(step)[None]
        return self._run(layer, tokens[None], hidden[None], positions, Call(cache, step))[0]

    def predict(self, layer: int, tokens: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """`forward` without a cache, on whole sequences `[batch, length]`, as for training."""
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        return self._run(layer, tokens, hidden, positions, None)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._shared.project(hidden)

    def _run(
        self,
        layer: int,
        tokens: torch.Tensor,
        hidden: torch.Tensor,
        positions: torch.Tensor,
        call: Call | None,
    ) -> torch.Tensor:
        embedded = self.pre_fc_norm_embedding(self._shared.embed(tokens))
        joined = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], -1))
        if hasattr(self._shared.rotate, "mrope_section"):
            positions = positions.expand(3, -1, -1)
        rotation = self._shared.rotate(joined, positions)
        return self.norm(self.layers[layer](joined, position_embeddings=rotation, hybridstate=call))


def load_mtp(model: Any, source: str | os.PathLike[str] | None = None) -> MTPHead:
    """`model`'s MTP layers, from the safetensors of the checkpoint that it came from.

    `source` names another folder, hub repository or safetensors file.
    """
    describe(model)
    source = os.fspath(model.name_or_path if source is None else source)
    if not source:
        raise ConfigError("the model was not loaded from a checkpoint; pass source")
    try:
        weights = _stack_experts(_read(source))
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise ConfigError(f"cannot read MTP weights from {source}: {error}") from None
    layers = {name.split(".")[1] for name in weights if name.startswith("layers.")}
    if not layers:
        raise ConfigError(f"{source} has no {_PREFIX}* weights; use another drafter")
    head = MTPHead(model, len(layers))
    try:
        head.load_state_dict(weights)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:400]
        raise ConfigError(f"the MTP weights in {source} do not fit the model: {reason}") from None
    return head


def _read(source: str) -> dict[str, torch.Tensor]:
    weights: dict[str, torch.Tensor] = {}
    for path in _files(source):
        with safe_open(path, framework="pt") as file:
            names = [name for name in file.keys() if name.startswith(_PREFIX)]  # noqa: SIM118
            weights |= {name.removeprefix(_PREFIX): file.get_tensor(name) for name in names}
    return weights


def _files(source: str) -> list[str]:
    if Path(source).is_file():
        return [source]
    if Path(source).is_dir():
        return sorted(map(str, Path(source).glob("*.safetensors")))
    index = cached_file(
        source, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False
    )
    names = {"model.safetensors"}
    if index is not None:
        homes = json.loads(Path(index).read_text())["weight_map"]
        names = {home for name, home in homes.items() if name.startswith(_PREFIX)}
    return [cached_file(source, name) for name in sorted(names)]


def _stack_experts(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Checkpoints may keep experts one by one; transformers stacks them, gate before up."""
    stacked = dict(weights)
    for name in weights:
        if name.endswith(".experts.0.down_proj.weight"):
            base, gate_ups = name.removesuffix("0.down_proj.weight"), []
            downs: list[torch.Tensor] = []
            while (expert := f"{base}{len(downs)}.") + "down_proj.weight" in stacked:
                gate, up, down = (
                    stacked.pop(f"{expert}{part}_proj.weight") for part in ("gate", "up", "down")
                )
                gate_ups.append(torch.cat([gate, up]))
                downs.append(down)
            stacked[base + "gate_up_proj"] = torch.stack(gate_ups)
            stacked[base + "down_proj"] = torch.stack(downs)
    return stacked
