"""The flags that the plugin cannot run with. Any of them stops the start."""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg, get_exec, get_memory, get_parallel, get_spec

from hybridstate.integrations import plugins
from hybridstate.integrations.plugins import refusal


def captures_whole_prompts() -> bool:
    """SGLang's default graphs for prompts can leave the recurrent layers out, and these cannot."""
    return bool(get_exec().graph.cuda_graph_config.prefill.backend == "full")


def require_support(model_config: Any) -> None:
    plugins.require_model(model_config)
    plugins.require_no_conflict(_conflicts())
    if plugins.integer_states():
        plugins.require_no_conflict(_conflicts_with_integers())
    if plugins.prompts_choice() and captures_whole_prompts():
        variable = plugins.STATE_DTYPE if plugins.integer_states() else plugins.PROMPTS
        raise refusal(
            f"with {variable}, prompts run in hybridstate and cannot be captured in a graph",
            "leave --cuda-graph-backend-prefill out",
        )


def _conflicts_with_integers() -> list[plugins.Conflict]:
    """SGLang would warm the other back ends' kernels up on states of the pool's dtype."""
    mamba = get_exec().mamba
    backends = {
        "--linear-attn-backend": mamba.linear_attn_backend,
        "--linear-attn-decode-backend": mamba.linear_attn_decode_backend,
        "--linear-attn-prefill-backend": mamba.linear_attn_prefill_backend,
        "--linear-attn-verify-backend": mamba.linear_attn_verify_backend,
    }
    flags = {f"{flag} {name}": name not in (None, "triton") for flag, name in backends.items()}
    flags["--enable-mamba-cache-stochastic-rounding"] = mamba.enable_mamba_cache_stochastic_rounding
    return [(flag, is_set, plugins.NEEDS_FLOATS) for flag, is_set in flags.items()]


def _conflicts() -> list[plugins.Conflict]:
    """Each flag that the plugin cannot run with, whether it is set, and why not."""
    run, memory, parallel, spec = get_exec(), get_memory(), get_parallel(), get_spec()
    mamba = run.mamba
    own_ring = "turns on SGLang's own ring, which hybridstate replaces"
    reads_slots, bypasses = plugins.READS_SLOTS, plugins.BYPASSES
    interleaves, untested = plugins.INTERLEAVES, plugins.UNTESTED
    return [
        (
            "--enable-deterministic-inference",
            run.deterministic.enable_deterministic_inference,
            plugins.SAME_BITS,
        ),
        ("--enable-linear-replayssm", mamba.enable_linear_replayssm, own_ring),
        ("--enable-linear-replayssm-spec", mamba.enable_linear_replayssm_spec, own_ring),
        ("--enable-unified-memory", memory.enable_unified_memory, "moves state slots"),
        ("--enable-hierarchical-cache", memory.enable_hierarchical_cache, reads_slots),
        ("--enable-lmcache", memory.enable_lmcache, reads_slots),
        ("--enable-flexkv", memory.enable_flexkv, reads_slots),
        (
            "--enable-unified-cache-external-linker",
            memory.enable_unified_cache_external_linker,
            reads_slots,
        ),
        ("--enable-int8-mamba-checkpoint", mamba.enable_int8_mamba_checkpoint, reads_slots),
        ("--enable-paged-experts", run.moe.enable_paged_experts, reads_slots),
        ("--disaggregation-mode", get_disagg().disaggregation_mode != "null", reads_slots),
        ("--enable-pd-role-switch", get_disagg().enable_pd_role_switch, reads_slots),
        ("--enable-mis", run.features.enable_mis, bypasses),
        ("--enable-nvidia-megakernel", run.kernel.enable_nvidia_megakernel, bypasses),
        ("--enable-amd-monokernel", run.kernel.enable_amd_monokernel, bypasses),
        ("--pp-size above 1", parallel.pp_size > 1, interleaves),
        ("--enable-two-batch-overlap", run.overlap.enable_two_batch_overlap, interleaves),
        ("--attn-dp-size above 1", parallel.attn_dp_size > 1, untested),
        ("--attn-cp-size above 1", parallel.attn_cp_size > 1, untested),
        ("--enable-torch-compile", run.graph.enable_torch_compile, untested),
        ("--enable-multi-layer-eagle", spec.enable_multi_layer_eagle, untested),
        (
            f"--speculative-algorithm {spec.speculative_algorithm}",
            spec.speculative_algorithm not in (None, "EAGLE", "EAGLE3", "NEXTN", "NGRAM", "DFLASH"),
            untested,
        ),
        (
            "SGLANG_ENABLE_OVERLAP_PLAN_STREAM",
            envs.SGLANG_ENABLE_OVERLAP_PLAN_STREAM.get(),
            untested,
        ),
        (
            "SGLANG_ENABLE_EAGLE_POST_VERIFY_CUDA_GRAPH",
            envs.SGLANG_ENABLE_EAGLE_POST_VERIFY_CUDA_GRAPH.get(),
            "commits on another stream",
        ),
        (
            "SGLANG_RAGGED_VERIFY_MODE",
            envs.SGLANG_RAGGED_VERIFY_MODE.get() != "static",
            untested,
        ),
    ]
