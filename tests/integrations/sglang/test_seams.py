"""Every name and signature that the plugin relies on is in the source of the pinned SGLang.

SGLang does not import without a GPU, so both its source and the plugin's are read as syntax.
"""

import ast
import re

import pytest

from hybridstate.integrations import plugins
from hybridstate.integrations import sglang as plugin
from tests.integrations.engines.source import Plugin, defined_in, pinned_source, signature

PLUGIN = Plugin(plugin)
nodes = PLUGIN.nodes
ATTENTION = "sglang.srt.layers.attention"
HYBRID = f"{ATTENTION}.hybrid_linear_attn_backend"
QWEN_LAYER = "sglang.srt.models.qwen3_5.Qwen3_5GatedDeltaNet"
#: Our classes, and the classes of SGLang whose methods they override.
OVERRIDES = {
    "DeltaRuleOnRing": [
        f"{ATTENTION}.linear.gdn_backend.GDNAttnBackend",
        f"{ATTENTION}.linear.kda_backend.KDAAttnBackend",
    ],
    "KimiDeltaBackend": [f"{ATTENTION}.linear.kda_backend.KDAAttnBackend"],
    "Mamba2Backend": [f"{HYBRID}.Mamba2AttnBackend"],
    "HybridBackend": [f"{HYBRID}.HybridLinearAttnBackend"],
    "CopylessGatedDeltaNet": [QWEN_LAYER],
}
#: What the plugin reads or sets on SGLang's objects.
MEMBERS = {
    "sglang.srt.model_executor.forward_batch_info.ForwardBatch": """forward_mode req_pool_indices
        seq_lens spec_info extend_prefix_lens extend_seq_lens_cpu mamba_track_mask
        mamba_track_aligned_lens""",
    "sglang.srt.model_executor.forward_mode.ForwardMode": "is_decode is_extend is_target_verify",
    f"{ATTENTION}.mamba.mamba2_metadata.ForwardMetadata": """mamba_cache_indices query_start_loc
        mamba_track_indices retrieve_next_token retrieve_next_sibling""",
    f"{ATTENTION}.mamba.mamba.MambaMixer2": """A D dt_bias conv1d in_proj out_proj norm head_dim
        activation""",
    QWEN_LAYER: "_forward_input_proj attn norm out_proj",
    f"{HYBRID}.MambaAttnBackendBase": """forward_metadata init_forward_metadata
        supports_prefill_graph_extend""",
    f"{HYBRID}.HybridLinearAttnBackend": "linear_attn_backend full_attn_backend full_attn_layers",
    "sglang.srt.layers.radix_linear_attention.RadixLinearAttention": """layer_id conv_weights bias
        A_log dt_bias num_v_heads v_dim lower_bound""",
    "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator": """allocate_intermediate_ssm
        resolve_max_num_reqs mambaish_config model_config model_dtype""",
    "sglang.srt.mem_cache.memory_pool.HybridReqToTokenPool": "mamba_pool get_mamba_indices",
    "sglang.srt.mem_cache.memory_pool.MambaPool": "mamba_cache",
    "sglang.srt.mem_cache.memory_pool.MambaPool.State": "conv temporal",
    "sglang.srt.configs.mamba_utils.Mamba2StateDType": "conv temporal",
    "sglang.srt.configs.mamba_utils.Mamba2StateShape": "conv temporal conv_kernel",
    "sglang.srt.configs.mamba_utils.KimiLinearStateShape": "conv temporal conv_kernel",
    "sglang.srt.model_executor.model_runner.ModelRunner": "is_draft_worker req_to_token_pool",
    "sglang.srt.plugins.hook_registry.HookType": "AROUND",
}


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    return pinned_source("sglang", plugin.RELEASE, "manylinux_2_34_x86_64", folder)


def test_imports(sglang):
    imports = [node for node in nodes(ast.ImportFrom) if node.module.startswith("sglang")]
    assert imports
    for node in imports:
        assert not {alias.name for alias in node.names} - defined_in(sglang.find(node.module))


def test_hooks_take_the_arguments_of_what_they_wrap(sglang):
    hooks = [node for node in nodes(ast.FunctionDef, "hooks") if node.decorator_list]
    assert len(hooks) == PLUGIN["hooks"].count("@around")
    for hook in hooks:
        target = sglang.find(hook.decorator_list[0].args[0].value)
        (ours, _, our_keywords), (theirs, _, their_keywords) = map(signature, (hook, target))
        assert ours[1:] == (theirs[: len(ours) - 1] if hook.args.vararg else theirs), hook.name
        assert our_keywords <= their_keywords, hook.name
        assert hook.args.kwarg or our_keywords == their_keywords, hook.name


def test_methods_have_the_signatures_of_those_they_override(sglang):
    classes = {node.name: node for node in nodes(ast.ClassDef, "backends", "qwen3_5")}
    assert classes.keys() - OVERRIDES.keys() == {"OnRing", "GatedDeltaBackend"}
    for name, bases in OVERRIDES.items():
        methods = [node for node in classes[name].body if isinstance(node, ast.FunctionDef)]
        for base in bases:
            for method in (method for method in methods if method.name != "__init__"):
                assert signature(method) == signature(sglang.find(f"{base}.{method.name}"))


def test_members(sglang):
    used = set(re.findall(r"\w+", "".join(PLUGIN.values())))
    for owner, names in MEMBERS.items():
        assert not set(names.split()) - defined_in(sglang.find(owner)), owner
        assert not set(names.split()) - used, "the plugin no longer uses these"


def test_flags_variables_and_models(sglang):
    text = PLUGIN["support"] + PLUGIN["manager"]
    fields = set(re.findall(r"^    (\w+):", sglang.text("sglang/srt/arg_groups/fields"), re.M))
    flags = {flag.replace("-", "_") for flag in re.findall(r"--([a-z][\w-]+)", text)}
    read = set(re.findall(r"\.(enable_\w+|linear_attn_\w+|\w+_size|max_prefill_tokens)\b", text))
    assert flags and not (flags | read) - fields
    variables = set(re.findall(r"\bSGLANG_\w+", text))
    assert variables and not variables - defined_in(sglang.find("sglang.srt.environ"))
    models = {*plugins.GATED_DELTA, *plugins.MAMBA2, *plugins.KDA}
    assert models and not models - set(re.findall(r"class (\w+)", sglang.text("sglang/srt/models")))
