"""Tiny random checkpoints that the engines and transformers load, and in which the state matters.

python -m tests.integrations.engines.checkpoints FOLDER [DTYPE [NAME ...]]
"""

import json
import re
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 64
#: The output layer can only choose among this many tokens, so even a random draft is often right.
LIKELY = 4
HIDDEN = 256
DFLASH_BLOCK = 4
RIDGE = 0.03
AVOID = 5

# Heads have the sizes of the released models, which are the ones that the engines' kernels expect.
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
LAYERS = ["linear_attention", "full_attention", "linear_attention"]
QWEN = COMMON | {
    "num_hidden_layers": 3,
    "layer_types": LAYERS,
    "full_attention_interval": 2,
    "head_dim": 128,
    "rms_norm_eps": 1e-6,
    "partial_rotary_factor": 0.25,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
CONFIGS = {
    "qwen3_5": QWEN
    | {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "attn_output_gate": True,
        "mtp_num_hidden_layers": 1,
    },
    "qwen3_next": QWEN
    | {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
    "nemotron_h": COMMON
    | {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M*-M",
        "head_dim": 128,
        "mamba_num_heads": 8,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 2,
        "mamba_n_groups": 2,  # SGLang reads both names
        "conv_kernel": 4,
        "chunk_size": 64,
    },
    "granite": COMMON
    | {
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "model_type": "granitemoehybrid",
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "position_embedding_type": "nope",
        "rms_norm_eps": 1e-5,
        "mamba_n_heads": 8,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "mamba_n_groups": 1,  # releases of transformers disagree about the norm of several
        "mamba_chunk_size": 64,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 256,
        "attention_multiplier": 0.09,
        "embedding_multiplier": 1.0,
        "logits_scaling": 1.0,
        "residual_multiplier": 1.0,
    },
    "falcon_h1": COMMON
    | {
        "architectures": ["FalconH1ForCausalLM"],
        "model_type": "falcon_h1",
        "num_hidden_layers": 2,
        "head_dim": 128,
        "rope_theta": 1e4,
        "mamba_d_ssm": 512,
        "mamba_n_heads": 8,
        "mamba_d_head": 64,
        "mamba_d_state": 256,
        "mamba_chunk_size": 64,
        "mamba_rms_norm": True,
        "mamba_norm_before_gate": False,
        "ssm_multipliers": [1.0, 0.5, 2.0, 1.0, 0.5],
    },
    "kimi_linear": COMMON
    | {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "num_hidden_layers": 3,
        "first_k_dense_replace": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "rms_norm_eps": 1e-5,
        "mla_use_nope": True,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "linear_attn_config": {
            "kda_layers": [1, 3],
            "full_attn_layers": [2],
            "num_heads": 4,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
        },
    },
    "dflash": COMMON
    | {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": 1,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
        "block_size": DFLASH_BLOCK,
        "num_target_layers": 3,
        "dflash_config": {"target_layer_ids": [1], "mask_token_id": VOCABULARY - 1},
    },
}
#: Qwen3.5's text model, saved as the released ones are: inside a vision model's config and names.
PUBLISHED = "qwen3_5_published"
CONFIGS[PUBLISHED] = CONFIGS["qwen3_5"]
AROUND_TEXT = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "language_model_only": True,  # SGLang then builds no vision tower
    "tie_word_embeddings": False,
}
#: vLLM's block has as many tokens as fill the bytes of one state. With these heads, that is 64.
WIDE = {"num_attention_heads": 9, "num_key_value_heads": 9}
for narrow in ("qwen3_5", PUBLISHED, "qwen3_next", "dflash"):
    CONFIGS[f"{narrow}_wide"] = CONFIGS[narrow] | WIDE
TARGETS = [name for name in CONFIGS if not name.startswith(("dflash", f"{PUBLISHED}_"))]


def short_chunks(config):
    """Options that leave a Mamba2 model's results alone, and make it quick on a CPU."""
    return {key: 24 for key in config if key.endswith("chunk_size")}


@torch.no_grad()
def build(name):
    """The model in float32. Default weights would hide a wrong state."""
    options = json.loads(json.dumps(CONFIGS[name]))
    torch.manual_seed(0)
    options |= short_chunks(options)
    config = transformers.AutoConfig.for_model(options.pop("model_type"), **options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    chance = torch.Generator().manual_seed(0)
    for key, weight in sorted(model.named_parameters()):
        if key.endswith("A_log"):  # a token is remembered for tens of steps
            weight.uniform_(0.05, 0.3, generator=chance).log_()
        elif key.endswith("dt_bias"):
            weight.fill_(-1)
        elif key.endswith(".D"):  # the path around the state
            weight.uniform_(0.1, 0.3, generator=chance)
        elif weight.ndim > 1:
            weight.normal_(std=1 if "embed" in key else weight.shape[-1] ** -0.5, generator=chance)
        else:
            weight.add_(0.1 * torch.randn(weight.shape, generator=chance))
        if ".experts." in key:  # all alike, or a rounding that changes the route would look wrong
            weight.copy_(weight[:1].clone())
    model.lm_head.weight.copy_(output_layer(model, chance))
    return model


def output_layer(model, chance):
    """Logits that follow the whole history and shun loops, in which a random model soon sticks.

    They are fitted to noise on random text, which discounts the newest token, and to the opposite
    of every short loop's next token.
    """
    loops = [(a, b, a, b, a, b) for a in range(LIKELY) for b in range(a + 1)]
    looping = torch.tensor(loops).repeat(1, 8)
    text = torch.cat([looping, torch.randint(LIKELY, looping.shape, generator=chance)])
    hidden = model.base_model(text, use_cache=False).last_hidden_state.flatten(0, 1)
    wanted = torch.randn(*text.shape, LIKELY, generator=chance)
    wanted[: len(loops)] -= (
        torch.eye(LIKELY)[looping.roll(-1, 1)] * torch.linspace(0, AVOID, 48)[:, None]
    )
    # These logits sum to 0, so one of them always beats the other tokens' zeros.
    wanted = (wanted - wanted.mean(-1, keepdim=True)).flatten(0, 1)
    ridge = RIDGE * len(hidden) * torch.eye(HIDDEN)
    rows = torch.linalg.solve(hidden.T @ hidden + ridge, hidden.T @ wanted).T
    rows /= (hidden @ rows.T).std()
    return torch.cat([rows, torch.zeros(VOCABULARY - LIKELY, HIDDEN)])


def mtp_weights(target):
    """An MTP head made of the target's attention layer, which leans on the newest token."""
    chance = torch.Generator().manual_seed(1)
    layer = f"model.layers.{LAYERS.index('full_attention')}."
    weights = {
        key.replace(layer, "mtp.layers.0."): weight.clone()
        for key, weight in target.items()
        if key.startswith(layer)
    }
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        weights[f"mtp.{norm}.weight"] = torch.zeros(HIDDEN)
    mix = torch.randn(HIDDEN, 2 * HIDDEN, generator=chance) * (2 * HIDDEN) ** -0.5
    return weights | {"mtp.fc.weight": mix + torch.eye(HIDDEN, 2 * HIDDEN)}


def dflash_weights(decoder):
    """A DFlash draft is a Qwen3 decoder that borrows the target's embedding and output layer."""
    chance = torch.Generator().manual_seed(2)
    return {
        **{
            key.removeprefix("model."): weight
            for key, weight in decoder.items()
            if key.startswith(("model.layers.", "model.norm."))
        },
        "fc.weight": torch.randn(HIDDEN, HIDDEN, generator=chance) * HIDDEN**-0.5,
        "hidden_norm.weight": torch.ones(HIDDEN),
    }


def save(name, folder, dtype="float16"):
    """Write the checkpoint to `folder`, under the names that the released ones use."""
    folder = Path(folder)
    build(name).save_pretrained(folder)
    file = folder / "model.safetensors"
    weights = {key: weight.clone() for key, weight in load_file(file).items()}
    if name.startswith("dflash"):
        weights = dflash_weights(weights)
    elif name.startswith("qwen"):
        weights |= mtp_weights(weights)
    elif name == "kimi_linear":  # transformers saves dense layers under the sparse ones' name
        weights = {key.replace("block_sparse_moe", "mlp"): w for key, w in weights.items()}
    config = CONFIGS[name] | {"dtype": dtype}
    if name.startswith(PUBLISHED):
        weights = {re.sub(r"^model\.", "model.language_model.", k): w for k, w in weights.items()}
        del config["architectures"]
        config = AROUND_TEXT | {"dtype": dtype, "text_config": config}
    rounded = {key: weight.to(getattr(torch, dtype)) for key, weight in weights.items()}
    save_file(rounded, file, metadata={"format": "pt"})
    # transformers would write its own names for some fields, which the engines do not read.
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    (folder / "generation_config.json").unlink(missing_ok=True)
    return folder


def load(folder):
    """The saved weights in transformers, computing in float32."""
    config = json.loads(Path(folder, "config.json").read_text())
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **short_chunks(config)
    )
    assert not report["missing_keys"], report
    return model.eval().requires_grad_(False)


if __name__ == "__main__":
    for name in sys.argv[3:] or CONFIGS:
        print(save(name, Path(sys.argv[1], name), *sys.argv[2:3]))
