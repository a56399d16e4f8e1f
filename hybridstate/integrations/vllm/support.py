"""The flags that the plugin cannot run with. Any of them stops the start."""

from typing import Any

from vllm import envs
from vllm.platforms import current_platform

from hybridstate.config import MAX_WIDTH
from hybridstate.integrations import plugins
from hybridstate.integrations.plugins import BYPASSES, INTERLEAVES, READS_SLOTS, UNTESTED, refusal

#: The drafters of these methods make chains, and have no recurrent layers of their own.
METHODS = ("mtp", "eagle", "eagle3", "dflash", "ngram", "ngram_gpu")


def require_support(vllm_config: Any) -> None:
    if not current_platform.is_cuda():
        raise refusal("vLLM runs on another platform than CUDA", "use an NVIDIA GPU")
    plugins.require_model(vllm_config.model_config)
    plugins.require_no_conflict(_conflicts(vllm_config))
    if (drafts := vllm_config.num_speculative_tokens) >= MAX_WIDTH:
        raise refusal(
            f"a step may verify {MAX_WIDTH - 1} draft tokens, not {drafts}",
            "lower num_speculative_tokens",
        )


def _conflicts(config: Any) -> list[plugins.Conflict]:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    spec = config.speculative_config
    method = spec and spec.method
    rounds_integers = config.mamba_config.enable_stochastic_rounding and plugins.integer_states()
    return [
        ("VLLM_BATCH_INVARIANT", envs.VLLM_BATCH_INVARIANT, plugins.SAME_BITS),
        ("--use-replayssm", cache.use_replayssm, "is vLLM's own ring, which hybridstate replaces"),
        ("--enable-mamba-cache-stochastic-rounding", bool(rounds_integers), plugins.NEEDS_FLOATS),
        # vLLM offloads through a connector too.
        (
            "--kv-transfer-config or --kv-offloading-size",
            config.kv_transfer_config is not None,
            READS_SLOTS,
        ),
        ("--monokernel", config.kernel_config.monokernel, BYPASSES),
        ("--pipeline-parallel-size above 1", parallel.pipeline_parallel_size > 1, INTERLEAVES),
        ("--enable-dbo or --ubatch-size", parallel.use_ubatching, INTERLEAVES),
        ("--enable-sleep-mode", model.enable_sleep_mode, "may discard hybridstate's buffers"),
        (
            "enable_adaptive_verification",
            bool(spec and spec.enable_adaptive_verification),
            "chooses the drafts' lengths where the host cannot see them",
        ),
        (f"the speculative method {method}", method not in (None, *METHODS), UNTESTED),
        (f"--runner {model.runner_type}", model.runner_type != "generate", UNTESTED),
        ("--data-parallel-size above 1", parallel.data_parallel_size > 1, UNTESTED),
        (
            "--decode-context-parallel-size above 1",
            parallel.decode_context_parallel_size > 1,
            UNTESTED,
        ),
        (
            "--prefill-context-parallel-size above 1",
            parallel.prefill_context_parallel_size > 1,
            UNTESTED,
        ),
    ]
