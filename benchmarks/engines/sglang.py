"""SGLang 1.0.1 without FlashInfer, DeepGEMM or flash attention. None of its source is edited."""

import importlib.util
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.engines.workload import ACCEPTED, NEW_TOKENS, Setup

#: What it needs beside torch 2.11, Triton and transformers 5.17 with their usual company.
WHEELS = """
    sglang==1.0.1 sglang-kernel==0.4.5 annotated-types==0.8.0 apache-tvm-ffi==0.1.11 blake3==1.0.12
    compressed-tensors==0.18.0 dill==0.4.1 distro==1.9.0 fastapi==0.136.3 gguf==0.19.0 jiter==0.21.0
    jsonschema==4.26.0 jsonschema-specifications==2025.9.1 loguru==0.8.0 meteorjson==3.13.0
    msgspec==0.23.0 openai==2.8.0 orjson==3.13.0 partial-json-parser==0.2.1.1.post7 pybase64==1.5.3
    pydantic==2.14.4 pydantic-core==2.50.5 python-multipart==0.0.37 pyzmq==27.3.0
    referencing==0.37.0 rpds-py==2026.9.1 setproctitle==1.3.8 sniffio==1.3.1 starlette==1.11.2
    typing-inspection==0.4.5 uvicorn==0.58.0 xgrammar==0.2.9 zstandard==0.26.0
    soundfile==0.13.1 cffi==2.1.1 pycparser==3.12
"""
LEFT_OUT = (
    "sglang/multimodal_gen/*",
    "sglang/test/*",
    "sglang/srt/*.so",
    "sgl_kernel/flash*.so",
    "sgl_kernel/infllm*.so",
    "sgl_kernel/sm100/*.so",
    "zstandard/_cffi*.so",
)
#: For running without those parts, and with the kernel library that suits torch 2.11.
ENVIRONMENT = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",
    "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
    "SGLANG_IS_FLASHINFER_AVAILABLE": "false",
}
DISTRIBUTIONS = ("sglang", "sglang-kernel")
#: What SGLang logs when it will not run the whole batch at once.
SMALLER_BATCH = ("max_running_requests is capped", "max_running_requests was reduced", "Retract")
#: SGLang's own ring is for drafts.
RING_WIDTHS = (4, 8)


def finish_packing(site: Path) -> None:
    """SGLang packs small enough as it is."""


def state_slots(setup: Setup) -> int:
    """With its radix cache, SGLang admits a request for every five slots."""
    return max(setup.batches) * (5 if setup.prefix_cache else 1)


def gibibytes(setup: Setup) -> float:
    """A generous estimate of the GPU memory: weights, graphs, attention's cache, then states."""
    fixed, slot = {"9B": (29, 0.05), "granite": (14, 0.08)}.get(setup.model, (5, 0.0063))
    return fixed + slot * state_slots(setup)


def skip_other_models(*families: str) -> dict[str, str]:
    """A variable that saves a start the ten seconds of importing every model that SGLang has."""
    spec = importlib.util.find_spec("sglang")
    files = Path(spec.origin).parent.glob("srt/models/*.py") if spec and spec.origin else ()
    others = [file.stem for file in files if not file.stem.startswith(families)]
    return {"SGLANG_DISABLED_MODEL_ARCHS": ",".join(others)}


def environment(setup: Setup) -> dict[str, str]:
    return {
        **({"SGLANG_SIMULATE_ACC_LEN": str(ACCEPTED[setup.width])} if setup.width > 1 else {}),
        **skip_other_models("qwen3_5", "granite"),
        "SGLANG_MAMBA_CONV_DTYPE": "bfloat16",
        "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
        "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
    }


def options(setup: Setup) -> dict[str, Any]:
    chosen = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "host": "127.0.0.1",
        "log_level": "warning",
        "random_seed": 0,
        "attention_backend": "triton",
        "sampling_backend": "pytorch",
        "grammar_backend": "none",
        "linear_attn_backend": "triton",
        "linear_attn_prefill_backend": "triton",
        "linear_attn_decode_backend": "triton",
        "disable_prefill_cuda_graph": True,
        "cuda_graph_bs_decode": sorted(setup.batches),
        "disable_radix_cache": not setup.prefix_cache,
        # Each pool has a stated size, so it does not matter what other engines take meanwhile.
        "context_length": setup.max_length,
        "max_running_requests": max(setup.batches),
        "max_total_tokens": max(setup.batches) * (setup.prompt_tokens + NEW_TOKENS + 128) + 1024,
        "max_mamba_cache_size": state_slots(setup),
        "mem_fraction_static": 0.98,
    }
    if setup.width > 1:
        chosen |= {
            "speculative_algorithm": "NEXTN",
            "speculative_eagle_topk": 1,
            "speculative_num_steps": setup.width - 1,
            "speculative_num_draft_tokens": setup.width,
            "enable_linear_replayssm_spec": setup.side == "ring",
        }
    return chosen


def schedule_when_admitted(*arguments: Any, **keywords: Any) -> None:
    """The scheduler's process: import, which is slow, then wait until the GPU has room."""
    from sglang.srt.managers.scheduler import run_scheduler_process

    while not os.path.exists(os.environ["ADMISSION_FILE"]):
        time.sleep(0.05)
    run_scheduler_process(*arguments, **keywords)


def start(
    setup: Setup, model: Path, port: int
) -> Callable[[list[list[int]], int], tuple[int, int]]:
    """Start the engine. The result generates, and counts the tokens and each request's steps."""
    from sglang.srt.entrypoints.engine import Engine

    class PatientEngine(Engine):
        run_scheduler_process_func = staticmethod(schedule_when_admitted)

    engine = PatientEngine(**options(setup), model_path=str(model), nccl_port=port)

    def generate(prompts: list[list[int]], count: int) -> tuple[int, int]:
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        answers = engine.generate(input_ids=prompts, sampling_params=sampling)
        notes = [answer["meta_info"] for answer in answers]
        steps = sum(note.get("spec_verify_ct", note["completion_tokens"]) for note in notes)
        return sum(note["completion_tokens"] for note in notes), steps

    return generate
