"""vLLM 0.35.0 without FlashInfer, DeepGEMM, flash attention or `torch.compile`.

None of its source is edited.
"""

import multiprocessing
import os
import time
from pathlib import Path
from typing import Any

from benchmarks.engines.device_code import keep_only_sm90
from benchmarks.engines.workload import ACCEPTED, NoRoom, Setup

#: What it needs beside torch 2.11, Triton and transformers 5.17 with their usual company.
WHEELS = """
    vllm==0.35.0 annotated-types==0.8.0 apache-tvm-ffi==0.1.11 blake3==1.0.12 cachetools==8.0.5
    cbor2==6.3.0 compressed-tensors==0.20.1 distro==1.9.0 fastapi==0.136.3 httpcore2==2.18.2
    httpx2==2.18.2 ijson==3.6.0 jiter==0.21.0 jsonschema==4.26.0 jsonschema-specifications==2025.9.1
    lark==1.2.2 llguidance==1.7.6 loguru==0.8.0 mistral-common==1.13.1 msgspec==0.23.0
    openai==3.76.1 orjson==3.13.0 oss-harmony==0.0.12 partial-json-parser==0.2.1.1.post7
    pybase64==1.5.3 pydantic==2.14.4 pydantic-core==2.50.5 pydantic-extra-types==2.11.1
    python-json-logger==4.2.0 python-multipart==0.0.37 pyzmq==27.3.0 referencing==0.37.0
    rpds-py==2026.9.1 setproctitle==1.3.8 sniffio==1.3.1 starlette==1.11.2 truststore==0.10.5
    typing-inspection==0.4.5 uvicorn==0.58.0 xgrammar==0.2.9 jmespath==1.1.0 watchfiles==1.3.0
    model-hosting-container-standards==0.1.16 prometheus-fastapi-instrumentator==8.1.0
"""
LEFT_OUT = (
    "vllm/_deepselect*.so",
    "vllm/_flash*.so",
    "vllm/cumem_allocator*.so",
    "vllm/fs_io*.so",
    "vllm/spinloop*.so",
    "vllm/vllm_flash_attn/*.so",
    "vllm/vllm-rs",
    "vllm/third_party/deep_gemm/*",
    "vllm/third_party/fmha_sm100/*",
    "vllm/entrypoints/serve/*swagger*",
    "mistral_common/data/*.model*",
    "mistral_common/data/tekken*",
)
#: For running without those parts.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_KIMI_K3_GEMM_AR": "0",
}
DISTRIBUTIONS = ("vllm",)
#: vLLM logs nothing when it does not run the whole batch at once, so `Engine` looks for itself.
SMALLER_BATCH = ()
#: vLLM's own ring for Gated DeltaNet cannot verify drafts.
RING_WIDTHS = (1,)
#: The most that one of a request's states takes, and one block of its attention, with padding.
REQUEST_GIBIBYTES = {
    "9B": (0.062, 0.04),
    "granite": (0.08, 0.02),
    "shallow": (0.01, 0.006),
    "tiny": (0.001, 0.001),
}
#: What an H100 has left for the cache beside the 9B model.
MOST_CACHE_GIBIBYTES = 52


def finish_packing(site: Path) -> None:
    for library in site.glob("vllm/*_stable_libtorch.abi3.so"):
        keep_only_sm90(library)
    (site / "vllm/vllm_flash_attn/_vllm_fa2_C.py").touch()  # imported whatever attention is chosen


def cache_gibibytes(setup: Setup) -> float:
    """Enough for the batch. A short request fills less than one block of attention."""
    state, attention = REQUEST_GIBIBYTES[setup.model]
    attention *= setup.max_length // 1024
    states = setup.width if setup.side == "stock" else 1 + (setup.side == "ring") / 4
    return min((max(setup.batches) + 8) * (states * state + attention), MOST_CACHE_GIBIBYTES)


def gibibytes(setup: Setup) -> float:
    """A generous estimate of the GPU memory: weights, graphs and rings, then the cache."""
    if setup.whole_gpu:
        return float("inf")
    return {"9B": 24, "granite": 12}.get(setup.model, 4) + cache_gibibytes(setup)


def environment(setup: Setup) -> dict[str, str]:
    return {
        "VLLM_ENABLE_V1_MULTIPROCESSING": str(int(setup.two_processes)),
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # so that the scheduler's process has our wrappers
        "VLLM_LOGGING_LEVEL": "INFO",
    }


def options(setup: Setup) -> dict[str, Any]:
    most = max(setup.batches)
    graphs = {1, 2, 4, 8, *range(16, most, 16), *setup.batches}
    chosen: dict[str, Any] = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "seed": 0,
        "attention_backend": "TRITON_ATTN",
        "gdn_prefill_backend": "triton",
        "kernel_config": {"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
        "compilation_config": {
            "mode": 0,  # vLLM's compiler passes need a later torch
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "decode_cudagraph_capture_request_sizes": sorted(n for n in graphs if n <= most),
        },
        "enable_prefix_caching": setup.prefix_cache,
        "use_replayssm": setup.side == "ring",
        "max_model_len": setup.max_length,
        "max_num_seqs": most,
        "max_num_batched_tokens": 8192,
        "gpu_memory_utilization": 0.9,
    }
    if not setup.whole_gpu:
        # The cache has a stated size, so it does not matter what other engines take meanwhile.
        chosen["kv_cache_memory_bytes"] = int(cache_gibibytes(setup) * 2**30)
        chosen["gpu_memory_utilization"] = 0.01
    if setup.width > 1:
        chosen["speculative_config"] = {
            "method": "mtp",
            "num_speculative_tokens": setup.width - 1,
            "attention_backend": "TRITON_ATTN",
            "rejection_sample_method": "synthetic",
            "synthetic_acceptance_length": ACCEPTED[setup.width],
        }
    return chosen


def count_steps() -> Any:
    """Shared with the scheduler: the rows of all steps, the most in one, and the preemptions."""
    from vllm.v1.core.sched.scheduler import Scheduler

    counts, schedule = multiprocessing.RawArray("q", 3), Scheduler.schedule

    def counting(*arguments: Any, **keywords: Any) -> Any:
        step, (rows, most, preempted) = schedule(*arguments, **keywords), counts
        batch = len(step.num_scheduled_tokens)
        counts[:] = rows + batch, max(most, batch), preempted + len(step.preempted_req_ids or ())
        return step

    Scheduler.schedule = counting
    return counts


class Engine:
    """Calling it generates, and counts the tokens and each request's steps."""

    def __init__(self, llm: Any, counts: Any) -> None:
        self.llm, self.counts = llm, counts
        #: How many requests of `max_model_len` tokens the cache holds, by vLLM's own count.
        self.room = int(llm.llm_engine.vllm_config.cache_config.kv_cache_max_concurrency)

    def __call__(self, prompts: list[list[int]], count: int) -> tuple[int, int]:
        from vllm import SamplingParams

        self.counts[:] = 0, 0, 0
        sampling = SamplingParams(
            temperature=0, max_tokens=count, ignore_eos=True, detokenize=False
        )
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        answers = self.llm.generate(inputs, sampling, use_tqdm=False)
        rows, most, preempted = self.counts
        if preempted or most < len(prompts):
            raise NoRoom(f"the engine ran at most {most} requests, or preempted")
        return sum(len(answer.outputs[0].token_ids) for answer in answers), rows


def skip_autotuning() -> None:
    """Gated DeltaNet's prompt kernels take the first of their configs, and do not compile 90."""
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs

    def first_only(self: Autotuner, keywords: dict[str, Any]) -> list[Any]:
        configs = prune(self, keywords)
        return configs[:1] if "flash_linear_attention" in self.base_fn.__module__ else configs

    Autotuner.prune_configs = first_only


def start(setup: Setup, model: Path, port: int) -> Engine:
    """Import, which is slow, then wait until the GPU has room."""
    from vllm import LLM

    if setup.untuned:
        skip_autotuning()
    while not os.path.exists(os.environ["ADMISSION_FILE"]):
        time.sleep(0.05)
    counts = count_steps()
    return Engine(LLM(str(model), **options(setup)), counts)
