"""Reads weights that transformers left behind in a checkpoint's files."""

import json
from pathlib import Path
from typing import Any

import torch
from einops import repeat
from safetensors import safe_open
from transformers.utils import cached_file, hub

Weights = dict[str, torch.Tensor]
#: The side of a block of FP8 weights that share a scale, unless the model's config gives another.
FP8_BLOCK = 128


def read_weights(
    model: Any, source: str, prefix: str, variant: str | None, options: dict[str, Any]
) -> Weights:
    """The tensors under `prefix`, named without it, and in the form that transformers holds."""
    if Path(source).is_file():
        weights = _read([source], prefix)
    else:
        if not Path(source).is_dir() and options.get("revision") is None:
            options = options | {"revision": _loaded_revision(model, source, options)}
        weights = _read(_files(model, source, prefix, variant, options), prefix)
        if not weights and Path(source).is_dir():  # Some tools save them in a file of their own.
            folder = Path(source, options.get("subfolder") or "")
            weights = _read(sorted(map(str, folder.glob("*.safetensors"))), prefix)
    quantization = getattr(model.config, "quantization_config", None) or {}
    settings = quantization if isinstance(quantization, dict) else vars(quantization)
    return _stack_experts(_dequantize(weights, settings.get("weight_block_size")))


def _files(
    model: Any, source: str, prefix: str, variant: str | None, options: dict[str, Any]
) -> list[str]:
    """Look where `from_pretrained` does: the file that the config names, one file, an index."""
    stem = f".{variant}" if variant else ""
    names = [f"model{stem}.safetensors", f"model.safetensors.index{stem}.json"]
    if source == model.name_or_path and getattr(model.config, "transformers_weights", None):
        names = [model.config.transformers_weights]
    quietly = {"_raise_exceptions_for_missing_entries": False}
    if not Path(source).is_dir():
        quietly["_raise_exceptions_for_connection_errors"] = False
    for name in names:
        if (path := cached_file(source, name, **options, **quietly)) is None:
            continue
        if not name.endswith(".json"):
            return [path]
        homes = json.loads(Path(path).read_text())["weight_map"]
        shards = {home for key, home in homes.items() if key.startswith(prefix)}
        return [cached_file(source, shard, **options) for shard in sorted(shards)]
    if Path(source).is_dir():
        return []
    raise OSError(f"found no {names[0]}; pass the revision, subfolder and so on that the model had")


def _loaded_revision(model: Any, repository: str, options: dict[str, Any]) -> str | None:
    """The downloaded revision whose weights are most like the model's, if one stands out.

    transformers does not record which revision a model came from.
    """
    if repository != model.name_or_path:
        return None
    cache = Path(options.get("cache_dir") or hub.constants.HF_HUB_CACHE)
    snapshots = cache / f"models--{repository.replace('/', '--')}" / "snapshots"
    own = {name: p for name, p in model.get_decoder().named_parameters() if p.ndim}
    matches: dict[str, int] = {}
    for path in snapshots.glob(str(Path("*", options.get("subfolder") or "", "*.safetensors"))):
        revision = path.relative_to(snapshots).parts[0]
        with safe_open(path, framework="pt") as file:
            for key in file.keys():  # noqa: SIM118
                weight = own.get(key.removeprefix("model.").removeprefix("language_model."))
                if weight is not None:
                    same = torch.equal(file.get_slice(key)[:1].to(weight.dtype), weight[:1].cpu())
                    matches[revision] = matches.get(revision, 0) + same
    best = [name for name, count in matches.items() if count == max(matches.values())]
    return best[0] if len(best) == 1 else None


def _read(paths: list[str], prefix: str) -> Weights:
    weights: Weights = {}
    for path in paths:
        with safe_open(path, framework="pt") as file, torch.device("cpu"):
            for key in file.keys():  # noqa: SIM118
                if key.startswith(prefix):
                    if key.removeprefix(prefix) in weights:
                        raise ValueError(f"two files hold {key}; pass the right one as source")
                    weights[key.removeprefix(prefix)] = file.get_tensor(key)
    return weights


def _dequantize(weights: Weights, block: list[int] | None) -> Weights:
    """Multiply each FP8 weight by its scales, of which there is one, or one per row or block."""
    plain = {name: w for name, w in weights.items() if not name.endswith(("_scale", "_scale_inv"))}
    for name, weight in plain.items():
        if not weight.is_floating_point():
            raise ValueError(f"{name} is quantized as {weight.dtype}, and only FP8 can be read")
        if weight.element_size() > 1:
            continue
        scales = weights.get(f"{name}_scale_inv", weights.get(f"{name}_scale"))
        if scales is None or not scales.is_floating_point():
            raise ValueError(f"{name} is in FP8, and has no floating-point scales")
        if scales.numel() > 1:
            shape, grid = weight.shape[-2:], scales.shape[-2:]
            sides = map(_block_side, shape, grid, block or [FP8_BLOCK] * 2)
            sizes = dict(zip("ij", sides, strict=True))
            scales = repeat(scales.float(), "... r c -> ... (r i) (c j)", **sizes)
            scales = scales[..., : shape[0], : shape[1]]
        plain[name] = weight.float() * scales.float()
    return plain


def _block_side(length: int, blocks: int, usual: int) -> int:
    """The last block of the usual size may be cut short. Blocks of any other size must be whole."""
    if -(-length // usual) == blocks:
        return usual
    if length % blocks:
        raise ValueError(f"{blocks} FP8 scales do not cover {length} weights in blocks of {usual}")
    return length // blocks


def _stack_experts(weights: Weights) -> Weights:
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
