"""The models and flags that the plugin runs with. Any other stops the start."""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg, get_exec, get_memory, get_parallel, get_spec

from hybridstate.errors import ConfigError
from hybridstate.integrations.plugins import is_on, refusal_text

#: With this switch on, prompts run through our kernels too.
PROMPTS = "HYBRIDSTATE_PROMPTS"

# Other models share SGLang's back ends with these, but keep more state or bypass the back end.
GATED_DELTA = (
    "Qwen3_5ForCausalLM",
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
    "Qwen3NextForCausalLM",
)
MAMBA2 = ("NemotronHForCausalLM", "GraniteMoeHybridForCausalLM", "FalconH1ForCausalLM")
KDA = ("KimiLinearForCausalLM",)


def refusal(cause: str, cure: str) -> ConfigError:
    """The error with which SGLang's scheduler fails to start."""
    return ConfigError(refusal_text(cause, cure))


def architecture(model_config: Any) -> str:
    return (model_config.hf_config.architectures or ["a model without an architecture"])[0]


def require_support(model_config: Any) -> None:
    supported = GATED_DELTA + MAMBA2 + KDA
    if architecture(model_config) not in supported:
        raise refusal(
            f"it does not support {architecture(model_config)}",
            f"serve one of {', '.join(supported)}",
        )
    if problems := [f"{flag} {why}" for flag, is_set, why in _conflicts() if is_set]:
        raise refusal("; ".join(problems), "leave that out")
    if is_on(PROMPTS) and get_exec().graph.cuda_graph_config.prefill.backend != "disabled":
        raise refusal(
            f"with {PROMPTS}=1, prompts cannot be captured in a graph",
            "add --disable-prefill-cuda-graph",
        )


def _conflicts() -> list[tuple[str, bool, str]]:
    """Each flag that the plugin cannot run with, whether it is set, and why not."""
    run, memory, parallel, spec = get_exec(), get_memory(), get_parallel(), get_spec()
    mamba = run.mamba
    own_ring = "turns on SGLang's own ring, which hybridstate replaces"
    reads_slots = "reads state slots without telling hybridstate, whose rings hold the last tokens"
    bypasses = "runs the recurrent layers without hybridstate"
    interleaves = "may run another batch between a verify and its commit"
    untested = "has not been tested with hybridstate"
    return [
        (
            "--enable-deterministic-inference",
            run.deterministic.enable_deterministic_inference,
            "promises the same bits however a request is cut into steps; a ring does not",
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
