"""Tiny random models in which the recurrent state matters, and transformers' tokens for them."""

import copy
from functools import cache

import pytest
import torch

transformers = pytest.importorskip("transformers")

from hybridstate.integrations.transformers import MTPHead  # noqa: E402

# One geometry per mixer and one width, since a GPU compiles kernels for each.
MAX_WIDTH = 8
COMMON = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
QWEN = COMMON | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
EXPERTS = ROUTED | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "shared_expert_intermediate_size": 32,
}
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
}
NEMOTRON = COMMON | {
    "hybrid_override_pattern": "M*-M",
    "head_dim": 32,
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 32,
}
GRANITE = COMMON | {
    "num_hidden_layers": 2,
    "layer_types": ["mamba", "attention"],
    "mamba_n_heads": 4,
    "mamba_d_head": 32,
    "mamba_d_state": 16,
    "mamba_n_groups": 2,
    "mamba_chunk_size": 32,
    "num_local_experts": 0,
    "shared_intermediate_size": 128,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 0.5,
    "logits_scaling": 2.0,
    "residual_multiplier": 0.8,
}
BAMBA = COMMON | {
    "num_hidden_layers": 3,
    "attn_layer_indices": [1],
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "mamba_n_groups": 2,
    "mamba_chunk_size": 32,
}
FALCON = {name: value for name, value in BAMBA.items() if name != "attn_layer_indices"} | {
    "num_hidden_layers": 2,
    "mamba_d_ssm": 128,
    "head_dim": 32,
    "ssm_in_multiplier": 1.3,
    "ssm_multipliers": [0.8, 1.2, 1.4, 1.1, 0.6],
    "ssm_out_multiplier": 1.5,
    "attention_in_multiplier": 0.9,
    "attention_out_multiplier": 0.7,
    "key_multiplier": 0.6,
    "mlp_multipliers": [0.8, 1.1],
    "embedding_multiplier": 0.5,
    "lm_head_multiplier": 2.0,
}
ZAMBA = COMMON | {
    "num_hidden_layers": 3,
    "layers_block_type": ["hybrid", "mamba", "hybrid"],
    "n_mamba_heads": 4,
    "mamba_d_state": 16,
    "mamba_ngroups": 2,
    "adapter_rank": 8,
    "tie_word_embeddings": False,
    "chunk_size": 32,
}
MAMBA2 = {name: value for name, value in COMMON.items() if "heads" not in name} | {
    "num_hidden_layers": 2,
    "num_heads": 4,
    "head_dim": 32,
    "state_size": 16,
    "n_groups": 2,
    "chunk_size": 32,
}
LATENT = COMMON | {
    "num_hidden_layers": 3,
    "layer_types": QWEN["layer_types"],
    "mlp_layer_types": ["dense"] * 3,
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
}
PLAIN = COMMON | {"num_hidden_layers": 1, "head_dim": 32}
WINDOWED = PLAIN | {"sliding_window": 20}
SWITCHED = WINDOWED | {"use_sliding_window": True, "max_window_layers": 0}
ATTENTION_ONLY = {
    "qwen3": ("Qwen3ForCausalLM", PLAIN),
    "llama": ("LlamaForCausalLM", PLAIN),
    "gemma": ("GemmaForCausalLM", PLAIN | {"tie_word_embeddings": False}),
    "granite_dense": ("GraniteForCausalLM", PLAIN | {"attention_multiplier": 0.2}),
    "granite_moe": ("GraniteMoeForCausalLM", PLAIN),
    "mistral": ("MistralForCausalLM", WINDOWED),
    "mixtral": ("MixtralForCausalLM", WINDOWED),
    "olmo2": ("Olmo2ForCausalLM", PLAIN),
    "phi3": ("Phi3ForCausalLM", WINDOWED),
    "qwen2": ("Qwen2ForCausalLM", SWITCHED),
    "qwen2_moe": ("Qwen2MoeForCausalLM", PLAIN | ROUTED | {"shared_expert_intermediate_size": 32}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", SWITCHED | ROUTED),
}
MODELS = ATTENTION_ONLY | {
    "qwen3_5": ("Qwen3_5ForCausalLM", QWEN),
    "qwen3_5_moe": ("Qwen3_5MoeForCausalLM", QWEN | EXPERTS),
    "qwen3_5_vision": (
        "Qwen3_5ForConditionalGeneration",
        {"text_config": QWEN, "vision_config": VISION},
    ),
    "qwen3_next": ("Qwen3NextForCausalLM", QWEN | EXPERTS),
    "nemotron_h": ("NemotronHForCausalLM", NEMOTRON),
    "granite": ("GraniteMoeHybridForCausalLM", GRANITE),
    "olmo_hybrid": ("OlmoHybridForCausalLM", QWEN),
    "bamba": ("BambaForCausalLM", BAMBA),
    "falcon_h1": ("FalconH1ForCausalLM", FALCON),
    "zamba2": ("Zamba2ForCausalLM", ZAMBA),
    "mamba2": ("Mamba2ForCausalLM", MAMBA2),
    "kimi_linear": (
        "KimiLinearForCausalLM",
        LATENT | {"linear_num_heads": 4, "linear_head_dim": 16},
    ),
    "ling": ("BailingHybridForCausalLM", LATENT | {"head_dim": 16, "kda_lower_bound": -0.2}),
    "gemma3": ("Gemma3ForCausalLM", PLAIN | {"tie_word_embeddings": False}),
    "olmo3": ("Olmo3ForCausalLM", PLAIN),
    "lara_mini": ("LaraMiniForCausalLM", QWEN | EXPERTS | {"tie_word_embeddings": False}),
}
_chance = torch.Generator().manual_seed(0)
PROMPTS = [torch.randint(256, (n,), generator=_chance).tolist() for n in (1, 2, 63, 300)]


@torch.no_grad()
def randomise(module):
    """With the default weights, a wrong state hardly ever changes a token."""
    for name, parameter in module.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(0.02, 0.2).log_()
        elif name.endswith("dt_bias"):
            parameter.fill_(-1)
        elif parameter.ndim > 1:
            parameter.normal_(std=1 if "embed" in name else parameter.shape[-1] ** -0.5)
        else:
            parameter.add_(0.1 * torch.randn_like(parameter))
    return module


@cache
def tiny_model(family, device="cpu"):
    if device != "cpu":
        return copy.deepcopy(tiny_model(family)).to(device)
    return variant(family)


def variant(family, **changes):
    name, options = MODELS[family]
    if (kind := getattr(transformers, name, None)) is None:
        pytest.skip(f"this transformers has no {name}")
    torch.manual_seed(0)
    return randomise(kind(kind.config_class(**copy.deepcopy(options | changes)))).eval()


def greedy(model, prompts, count, **options):
    """transformers' own tokens."""
    if len(prompts) > 1 and model.config.model_type == "falcon_h1":
        # transformers 5.17 decodes a batch of this family wrongly.
        return [greedy(model, [prompt], count, **options)[0] for prompt in prompts]
    longest = max(map(len, prompts))
    padded = torch.tensor([[-1] * (longest - len(p)) + p for p in prompts], device=model.device)
    output = model.generate(
        padded.clamp(min=0),
        attention_mask=(padded >= 0).long(),
        max_new_tokens=count,
        do_sample=False,
        **options,
    )
    return output[:, longest:].tolist()


@cache
def expected(family, count=256):
    return greedy(tiny_model(family), PROMPTS, count)


@torch.no_grad()
def sibling(model):
    """A model that often agrees with `model`."""
    other, chance = copy.deepcopy(model), torch.Generator().manual_seed(1)
    weight = other.lm_head.weight
    weight += 0.006 * torch.randn(weight.shape, generator=chance).to(weight.device)
    return other


@torch.no_grad()
def tiny_head(family, device, num_layers=1, **options):
    """MTP layers that lean on the newest token, as the target does, and so are sometimes right."""
    model = tiny_model(family)  # Building it sets the seed.
    torch.manual_seed(2)
    weights = randomise(MTPHead(model, num_layers)).state_dict()
    weights["fc.weight"][:, :64] += 5 * torch.eye(64)
    head = MTPHead(tiny_model(family, device), num_layers, **options)
    head.load_state_dict(weights)
    return head


def assert_idle(worker):
    assert worker.idle
    for holder in (worker, worker.drafter):
        if (held := getattr(holder, "cache", None)) is not None:
            held.check()
            assert not held.requests
            assert held.free_slots == held.config.num_slots
            assert not held.config.attention or held.free_pages == held.config.num_pages
