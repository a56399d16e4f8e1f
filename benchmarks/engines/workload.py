"""What is timed, whatever the engine: the model, the requests, and the ways to set an engine up."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

PROMPT_TOKENS, NEW_TOKENS = 32, 384
#: The prompt whose first token is waited for.
LONG_PROMPT_TOKENS = 8192
#: The simulated number of tokens that a step yields, by the number that it verifies.
ACCEPTED = {1: 1.0, 4: 3.0, 8: 4.5}
#: The engine's default, the engine with its own opt-in ring, and the engine with hybridstate,
#: which keeps the engine's float32 states or has its own int16 ones.
SIDES = ("stock", "ring", "plugin", "int16")
#: The last one runs prompts in hybridstate, whether or not the plugin would choose to.
FIRST_TOKEN_SIDES = ("stock", "plugin", "our-prompts")
#: What turns the plugin on, for the sides that have it.
VARIABLES = {
    "plugin": {"HYBRIDSTATE": "1"},
    "int16": {"HYBRIDSTATE": "1", "HYBRIDSTATE_STATE_DTYPE": "int16"},
    "our-prompts": {"HYBRIDSTATE": "1", "HYBRIDSTATE_PROMPTS": "1"},
}
ACTIVE = "hybridstate is active"

#: Qwen3.5-9B without its vision tower, so that no processor or tokenizer is needed.
QWEN35_9B: dict[str, Any] = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "mamba_ssm_dtype": "float32",
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "attn_output_gate": True,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
    "tie_word_embeddings": False,
    "eos_token_id": 1,
}
#: Granite 4.0 H Micro, a dense hybrid with Mamba2.
GRANITE_MICRO: dict[str, Any] = {
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "model_type": "granitemoehybrid",
    "dtype": "bfloat16",
    "mamba_ssm_dtype": "float32",
    "vocab_size": 100352,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "shared_intermediate_size": 8192,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "num_hidden_layers": 40,
    "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "position_embedding_type": "nope",
    "mamba_n_heads": 64,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "mamba_n_groups": 1,
    "mamba_chunk_size": 256,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12,
    "logits_scaling": 8,
    "residual_multiplier": 0.22,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
_SHALLOW = {"num_hidden_layers": 4, "vocab_size": 32768}
_NARROW = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 256}
_FEW_HEADS = {"num_attention_heads": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
MODELS = {
    "9B": QWEN35_9B,
    "granite": GRANITE_MICRO,
    # Its layers need the same kernels, and many fit on a GPU at once to compile them.
    "shallow": QWEN35_9B | _SHALLOW,
    "tiny": QWEN35_9B | _SHALLOW | _NARROW | _FEW_HEADS,
}


class NoRoom(Exception):
    """The engine could not run the whole batch at once. It can still run a smaller one."""


def model_config(model: str) -> dict[str, Any]:
    config = MODELS[model]
    period = ["linear_attention"] * 3 + ["full_attention"]
    return {"layer_types": period * (config["num_hidden_layers"] // len(period))} | config


@dataclass(frozen=True)
class Setup:
    """One start of an engine, which then serves each of the batches."""

    side: str
    width: int
    prefix_cache: bool
    batches: tuple[int, ...]
    model: str = "9B"
    #: The engine has the GPU to itself and sizes its own cache, which then limits the batches.
    whole_gpu: bool = False
    #: vLLM's prompt kernels are not autotuned, which spares most of a first start.
    untuned: bool = False
    prompt_tokens: int = PROMPT_TOKENS
    #: vLLM's scheduler and model have a process apart from the requests', as in its server.
    two_processes: bool = False

    @property
    def max_length(self) -> int:
        """Also the length of the requests by which vLLM says how many fit."""
        return max(1024, self.prompt_tokens + 512)

    @property
    def name(self) -> str:
        cache = "on" if self.prefix_cache else "off"
        return f"{self.model}-{self.side}-width{self.width}-cache-{cache}"


def grid(
    sides: Sequence[str],
    widths: Sequence[int],
    caches: Sequence[bool],
    batches: Sequence[int],
    model: str,
    ring_widths: Sequence[int],
    whole_gpu: bool = False,
    untuned: bool = False,
) -> list[Setup]:
    """Sides that are compared come together, so a run that is cut short still has ratios."""
    return [
        Setup(side, width, cache, tuple(batches), model, whole_gpu, untuned)
        for cache, width, side in itertools.product(caches, widths, sides)
        if side != "ring" or width in ring_widths
    ]
