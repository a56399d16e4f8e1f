"""Each family's options give transformers' tokens, or are refused with their cause."""

import pytest
import torch

from hybridstate import ConfigError
from hybridstate.integrations.transformers import generate
from hybridstate.spec import SuffixDrafter
from tests.harness.tiny_models import COMMON, PROMPTS, transformers, variant

pytestmark = pytest.mark.filterwarnings("ignore:running without CUDA graphs")

YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "mscale_all_dim": 1.0}
BIASES = {"attention_bias": True, "mlp_bias": True, "mamba_proj_bias": True}
LIMIT = {"time_step_limit": (0.3, 0.4)}
SPARSE = {"mlp_layer_types": ["dense", "sparse", "sparse"]}
KDA = {"head_dim": 32, "num_heads": 2, "short_conv_kernel_size": 3}
SHARED = {"use_shared_attention_adapter": True, "num_key_value_heads": 4}
WINDOW = {"sliding_window": 8}
KINDS = ["sliding_attention", "full_attention"]
MIXED = WINDOW | {"num_hidden_layers": 2, "layer_types": KINDS}
SWITCH = {"use_sliding_window": True}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}


def name_of(value):
    return ",".join(value) if isinstance(value, dict) else value


@pytest.mark.parametrize(
    "family, changes",
    [
        ("olmo_hybrid", {"linear_allow_neg_eigval": False, "linear_conv_kernel_dim": 2}),
        ("olmo_hybrid", {"rope_parameters": {"rope_type": "default", "rope_theta": None}}),
        ("bamba", BIASES | LIMIT | {"mamba_conv_bias": False, "mamba_n_groups": 1}),
        ("bamba", {"attn_layer_indices": None}),
        ("bamba", {"attn_layer_indices": [0, 1, 2]}),
        ("falcon_h1", BIASES | LIMIT | {"projectors_bias": True, "mamba_d_ssm": 64}),
        ("falcon_h1", {"mamba_rms_norm": True, "mamba_d_ssm": None}),
        ("falcon_h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": False}),
        ("zamba2", SHARED | {"use_mem_rope": True, "add_bias_linear": True}),
        ("zamba2", SHARED | {"num_mem_blocks": 2, "time_step_min": 0.35, "time_step_max": 0.5}),
        ("zamba2", {"attention_head_dim": 16}),
        ("mamba2", LIMIT | {"use_bias": True, "use_conv_bias": False, "residual_in_fp32": False}),
        ("kimi_linear", SPARSE | {"q_lora_rank": 16, "attention_bias": True}),
        ("kimi_linear", {"v_head_dim": 48, "linear_attn_config": KDA}),
        ("ling", SPARSE | {"kda_safe_gate": False, "linear_conv_kernel_dim": 2}),
        ("ling", {"kda_lower_bound": -0.5, "rope_parameters": YARN}),
        ("lara_mini", WINDOW | {"layer_types": ["linear_attention", "sliding_attention"]}),
        (
            "lara_mini",
            MIXED | {"num_hidden_layers": 3, "layer_types": ["linear_attention", *KINDS]},
        ),
        ("gemma3", MIXED | {"query_pre_attn_scalar": 16, "final_logit_softcapping": 5.0}),
        ("olmo3", MIXED),
        ("qwen2", MIXED | SWITCH),
        ("qwen2_moe", MIXED | SWITCH | {"layer_types": KINDS[::-1], "qkv_bias": False}),
        ("qwen3", MIXED | SWITCH),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 3}),
    ],
    ids=name_of,
)
@torch.no_grad()
def test_an_option_gives_transformers_tokens(family, changes, device):
    model, prompts = variant(family, **changes), PROMPTS[1:3]
    outputs = generate(model.to(device), prompts, 12, SuffixDrafter())
    for prompt, output in zip(prompts, outputs, strict=True):
        # transformers can leave a limit on dt out when it decodes from its cache.
        logits = model.cpu()(torch.tensor([prompt + output]), use_cache=False).logits
        assert output == logits[0, len(prompt) - 1 : -1].argmax(-1).tolist()
        assert len(set(output)) > 4


@pytest.mark.parametrize(
    "family, changes, cause",
    [
        ("olmo_hybrid", {"hidden_act": "gelu"}, "must be silu"),
        ("falcon_h1", {"mamba_d_state": 8}, "from 16 to 256"),
        ("bamba", {"mamba_dt_limit": (0.3, 0.4)}, "as time_step_limit"),
        ("kimi_linear", {"linear_attn_config": {"gate_lower_bound": -5.0}}, "gate_lower_bound"),
        ("gemma3", MIXED | {"use_bidirectional_attention": True}, "must be causal"),
        ("gemma3", MIXED | {"rope_parameters": dict.fromkeys(KINDS, DYNAMIC)}, "dynamic rotary"),
        ("kimi_linear", {"qk_nope_head_dim": 256}, "heads of 264"),
        (
            "ling",
            {"layer_types": None, "layer_group_size": 2, "auto_map": {"a": "b"}},
            r"made layers \[0, 2\]",
        ),
    ],
    ids=name_of,
)
def test_an_option_is_refused_with_its_cause(family, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        generate(variant(family, **changes), [[1]])


@pytest.mark.parametrize(
    "name, cause",
    [
        ("Qwen4ExpForCausalLM", "is sparse"),
        ("Glm5NextForConditionalGeneration", "is sparse"),
        ("Gemma2ForCausalLM", "caps its scores"),
        ("GptOssForCausalLM", "has sinks"),
    ],
)
def test_a_family_is_refused_with_its_cause(name, cause):
    kind = getattr(transformers, name)
    options = COMMON | {"num_hidden_layers": 4, "num_key_value_heads": 4}
    if "Qwen4" in name:
        options |= {f"indexer_{size}": 1 for size in ("n_heads", "kv_heads", "compress_ratio")}
        options |= {"indexer_head_dim": 256, "indexer_budget": 16}
    if "Conditional" in name:
        options = {"text_config": options, "vision_config": {"depth": 1}}
    with torch.device("meta"):
        model = kind(kind.config_class(**options))
    with pytest.raises(ConfigError, match=cause):
        generate(model, [[1]])
