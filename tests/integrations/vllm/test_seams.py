"""Every name and signature that the plugin relies on is in the source of the pinned vLLM."""

import ast
import re

import pytest

from hybridstate.integrations import plugins
from hybridstate.integrations import vllm as plugin
from tests.integrations.engines.source import Plugin, defined_in, pinned_source, signature

PLUGIN = Plugin(plugin)
MAMBA, WORKER = "vllm.model_executor.layers.mamba", "vllm.v1.worker.gpu"
BACKENDS = "vllm.v1.attention.backends"
QWEN = f"{MAMBA}.gdn.qwen_gdn_linear_attn.QwenGatedDeltaNetAttention"
KIMI = f"{MAMBA}.gdn.kimi_gdn_linear_attn.KimiGatedDeltaNetAttention"
MAMBA2 = f"{MAMBA}.mamba_mixer2.MambaMixer2"
STATE = f"{WORKER}.model_states.mamba_hybrid.MambaHybridModelState"
#: Our classes, the class of vLLM whose methods each overrides, and the methods that it adds.
OVERRIDES = {
    "OnRing": (f"{MAMBA}.abstract.MambaBase", "split_batch"),
    "GatedDeltaLayer": (QWEN, "__init__"),
    "KimiDeltaLayer": (KIMI, ""),
    "Mamba2Layer": (MAMBA2, ""),
    "RingModelState": (STATE, "release_pools _find_places _begin _checkpoints_in_prompts"),
}
#: What the plugin reads or sets on vLLM's objects.
MEMBERS = {
    f"{MAMBA}.abstract.MambaBase": "kv_cache get_state_shape get_state_dtype",
    f"{MAMBA}.gdn.base.GatedDeltaNetAttention": "prefix activation",
    QWEN: "conv1d A_log dt_bias beta_scale enable_fused_gdn_spec_decode",
    KIMI: "conv1d A_log dt_bias o_norm gate_lower_bound",
    MAMBA2: """prefix activation A D dt_bias conv1d conv_weights head_dim tped_intermediate_size
        tped_conv_size tped_dt_size""",
    STATE: "prefix_caching cache_config _mamba_state_idx_gpu",
    f"{WORKER}.input_batch.InputBatch": """num_reqs num_reqs_after_padding num_tokens
        num_tokens_after_padding idx_mapping num_scheduled_tokens query_start_loc
        query_start_loc_np seq_lens seq_lens_cpu_upper_bound is_prefilling_np
        num_computed_tokens_np""",
    f"{WORKER}.model_runner.GPUModelRunner": "model_state",
    f"{BACKENDS}.gdn_attn.GDNAttentionMetadataBuilder": "mamba_aligned_state_indices",
    f"{BACKENDS}.mamba2_attn.Mamba2AttentionMetadataBuilder": """
        mamba_aligned_state_indices""",
    "vllm.v1.worker.utils.AttentionGroup": "get_metadata_builder",
    "vllm.v1.worker.worker_base.WorkerWrapperBase": "vllm_config",
    "vllm.v1.request.Request": "resumable",
    "vllm.v1.kv_cache_interface.KVCacheConfig": "kv_cache_groups",
    "vllm.v1.kv_cache_interface.KVCacheGroup": "layer_names block_size",
    "vllm.v1.kv_cache_interface.KVCacheLayerConfig": "manager_config",
    "vllm.v1.kv_cache_interface.ManagerConfig": "replace_params",
    "vllm.v1.core.single_type_kv_cache_manager.MambaManager.Params": "num_speculative_blocks",
    "vllm.forward_context.ForwardContext": "attn_metadata",
    "vllm.config.vllm.VllmConfig": """num_speculative_tokens kv_transfer_config mamba_config
        num_hash_lookahead_tokens""",
    "vllm.config.cache.CacheConfig": "use_replayssm hash_block_size cache_hit_alignment_tokens",
    "vllm.config.kernel.KernelConfig": "monokernel",
    "vllm.config.mamba.MambaConfig": "enable_stochastic_rounding",
    "vllm.config.model.ModelConfig": "enable_sleep_mode runner_type dtype",
    "vllm.config.parallel.ParallelConfig": """use_ubatching pipeline_parallel_size
        data_parallel_size decode_context_parallel_size prefill_context_parallel_size""",
    "vllm.config.scheduler.SchedulerConfig": "max_num_seqs max_num_batched_tokens",
    "vllm.config.speculative.SpeculativeConfig": "method enable_adaptive_verification",
}


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    return pinned_source("vllm", plugin.RELEASE, "manylinux_2_28_x86_64", folder)


def test_imports(vllm):
    imports = [node for node in PLUGIN.nodes(ast.ImportFrom) if node.module.startswith("vllm")]
    assert imports
    for node in imports:
        module = vllm.find(node.module)
        passed_on = {alias.name for alias in ast.walk(module) if isinstance(alias, ast.alias)}
        for name in {alias.name for alias in node.names} - defined_in(module) - passed_on:
            assert vllm.module(f"{node.module}.{name}"), name


def test_hooks_take_the_arguments_of_what_they_wrap(vllm):
    checked = 0
    for hook in PLUGIN.nodes(ast.FunctionDef, "hooks", "worker_hooks"):
        for call in (node for node in hook.decorator_list if isinstance(node, ast.Call)):
            target = vllm.find(call.args[0].value)
            ours, theirs = signature(hook)[0][1:], signature(target)[0]
            assert ours == (theirs[: len(ours)] if hook.args.vararg else theirs), hook.name
            assert hook.name != "leave_drafts_out" or "num_spec" in theirs
            checked += 1
    assert checked == "".join(PLUGIN.values()).count("@around")


def test_wrapped_functions_are_looked_up_where_they_are_replaced(vllm):
    """A module that had imported one of them by name would go on calling the original."""
    for caller, name in {
        f"{WORKER}.model_states.init_model_state": "resolve_model_state_cls",
        f"{WORKER}.cudagraph_utils.profile_cudagraph_memory": "_teardown_profiling_state",
    }.items():
        assert f" {name}(" in ast.unparse(vllm.find(caller))
        assert f'"{caller.rpartition(".")[0]}.{name}"' in PLUGIN["worker_hooks"]


def test_the_supported_layers_get_their_states_dtype_through_the_hooks(vllm):
    dtypes = f"{MAMBA}.mamba_utils.MambaStateDtypeCalculator"
    for owner, function in {
        QWEN: "gated_delta_net_state_dtype",
        MAMBA2: "mamba2_state_dtype",
        KIMI: "kda_state_dtype",
    }.items():
        assert f".{function}(" in ast.unparse(vllm.find(f"{owner}.get_state_dtype"))
        is_hooked = f"MambaStateDtypeCalculator.{function}" in PLUGIN["worker_hooks"]
        calls = ast.unparse(vllm.find(f"{dtypes}.{function}"))
        assert is_hooked or "cls._mamba_state_dtype(" in calls


def test_methods_have_the_signatures_of_those_they_override(vllm):
    classes = {node.name: node for node in PLUGIN.nodes(ast.ClassDef, "layers", "model_state")}
    assert classes.keys() - OVERRIDES.keys() == {"OurRows", "Begun"}
    for name, (base, own) in OVERRIDES.items():
        for method in classes[name].body:
            if isinstance(method, ast.FunctionDef) and method.name not in own.split():
                theirs = vllm.find(f"{base}.{method.name}")
                assert signature(method) == signature(theirs)
                assert [*map(ast.unparse, method.decorator_list)] == [
                    *map(ast.unparse, theirs.decorator_list)
                ]


def test_layers_are_registered_under_the_names_of_their_bases():
    registered = [node for node in PLUGIN.nodes(ast.ClassDef, "layers") if len(node.bases) == 2]
    assert len(registered) == 3
    for node in registered:
        assert node.decorator_list[0].keywords[0].value.value == node.bases[1].id


@pytest.mark.parametrize(
    ("module", "function"),
    [
        (f"{WORKER}.attn_utils", "build_attn_metadata"),
        (f"{MAMBA}.checkpoint", "compute_mamba_prefill_checkpoints"),
    ],
)
def test_calls_for_prompts_have_every_argument_that_they_need(vllm, module, function):
    (call,) = (c for c in PLUGIN.nodes(ast.Call) if ast.unparse(c.func) == function)
    names, defaults, _ = signature(vllm.find(f"{module}.{function}"))
    needed = names[: len(names) - defaults]
    assert set(needed) <= {keyword.arg for keyword in call.keywords} <= set(names)


def test_short_rows_are_sorted_to_the_front(vllm):
    scope = {}
    exec(ast.unparse(vllm.find(f"{WORKER}.model_runner.sort_batch_req_ids")), scope)
    widths = {"long": 70, "one": 1, "just too long": 5, "draft": 3, "full": 4, "two": 2}
    order = scope["sort_batch_req_ids"](widths, {"draft": [7, 8]}, 4)
    assert order[-2:] == ["just too long", "long"]


def test_members(vllm):
    used = set(re.findall(r"\w+", "".join(PLUGIN.values())))
    for owner, names in MEMBERS.items():
        assert not set(names.split()) - defined_in(vllm.find(owner)), owner
        assert not set(names.split()) - used, "the plugin no longer uses these"


def test_flags_variables_and_models(vllm):
    text = "".join(PLUGIN.values())
    flags = set(re.findall(r"--[a-z][\w-]+", text))
    known = set(re.findall(r"--[a-z][\w-]+", ast.unparse(vllm.find("vllm.engine.arg_utils"))))
    assert flags and not flags - known
    variables = set(re.findall(r"\bVLLM_\w+", text))
    assert variables and not variables - defined_in(vllm.find("vllm.envs"))
    registry = ast.unparse(vllm.find("vllm.model_executor.models.registry"))
    for model in plugins.GATED_DELTA + plugins.MAMBA2 + plugins.KDA:
        assert f"'{model}':" in registry
