"""The engines that the tests start: a checkpoint, vLLM's options and an environment for each."""

from dataclasses import dataclass, field, replace

GRAPHS = [2, 8]  # batches of any other size are padded
QWEN = "qwen3_5_wide"
GRAPH_OPTIONS = {
    "mode": 0,  # vLLM's compiler passes need a later torch than the oldest that we support
    "cudagraph_mode": "FULL_DECODE_ONLY",
    "decode_cudagraph_capture_request_sizes": GRAPHS,
}
OPTIONS = {
    "skip_tokenizer_init": True,
    "seed": 0,
    # These need no kernel library but vLLM's own.
    "attention_backend": "TRITON_ATTN",
    "gdn_prefill_backend": "triton",
    "kernel_config": {"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
    "compilation_config": GRAPH_OPTIONS,
    # The cache has a stated size, so it does not matter what other engines take meanwhile.
    "kv_cache_memory_bytes": 2**28,
    "gpu_memory_utilization": 0.01,
    "max_model_len": 1024,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 128,
}


def drafts(method, count=3, **options):
    return {"speculative_config": {"method": method, "num_speculative_tokens": count, **options}}


MTP = drafts("mtp", attention_backend="TRITON_ATTN")
DFLASH = drafts("dflash", attention_backend="TRITON_ATTN")
NGRAM = drafts("ngram", 7, prompt_lookup_min=2, prompt_lookup_max=4)
PIECEWISE = {
    "compilation_config": GRAPH_OPTIONS
    | {
        "cudagraph_mode": "FULL_AND_PIECEWISE",
        "prefill_cudagraph_capture_token_sizes": [16, 128],
    }
}
#: Every prompt comes in chunks that are no wider than a draft, and may be cached after any 16.
SHORT_CHUNKS = {"long_prefill_token_threshold": 4, "prefix_match_unit": 16}
#: vLLM measures its memory, in either of its two ways, so these must have the GPU to themselves.
MEASURED = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.1}
PROFILED = MEASURED | {"enable_extensible_kv_cache": False}
#: The other families' attention is narrow, which makes their blocks hundreds of tokens long.
LONG = {
    "max_model_len": 8192,
    "max_num_batched_tokens": 2048,
    "hf_overrides": {"max_position_embeddings": 8192},
}
#: This is plain torch, so it runs on a GPU too, and needs no flash attention.
PLAIN_MLA = {"attention_backend": "TRITON_MLA", "attention_config": {"mla_prefill_backend": "CPU"}}
INT16, INT8 = ({"HYBRIDSTATE_STATE_DTYPE": name} for name in ("int16", "int8"))
OUR_PROMPTS = {"HYBRIDSTATE_PROMPTS": "1"}
#: Smaller states would have shorter blocks than the traffic needs.
SAME_BLOCKS = {"block_size": 64}


@dataclass(frozen=True)
class Case:
    model: str
    options: dict = field(default_factory=dict)
    environment: dict = field(default_factory=dict)
    draft: str | None = None
    #: vLLM's prompt kernels refuse float32, and this is the next finest.
    dtype: str = "float16"
    plugin: bool = True
    #: A fault that `probe.py` puts into every step.
    fault: str = ""
    #: What starts the engine and sends it requests.
    script: str = "traffic"

    def engine_options(self, checkpoints):
        """All of vLLM's options, for the models in this folder, which is named for their dtype."""
        options = OPTIONS | self.options | {"dtype": checkpoints.name}
        if self.draft:
            draft = {"model": str(checkpoints / self.draft)}
            options["speculative_config"] = options["speculative_config"] | draft
        return options | {"model": str(checkpoints / self.model)}

    @property
    def speculates(self):
        return "speculative_config" in self.options

    @property
    def runs_alone(self):
        return (OPTIONS | self.options)["kv_cache_memory_bytes"] is None


SERVING = {
    "mtp": Case(QWEN, MTP),
    "plain": Case(QWEN),
    "ngram": Case(QWEN, NGRAM),
    "dflash": Case(QWEN, DFLASH, draft="dflash_wide"),
    "piecewise": Case(QWEN, MTP | PIECEWISE),
    "no_prefixes": Case(QWEN, MTP | {"enable_prefix_caching": False}),
    "short_chunks": Case(QWEN, MTP | SHORT_CHUNKS),
    "synchronous": Case(QWEN, MTP | {"async_scheduling": False, "enforce_eager": True}),
    "turned_windows": Case(QWEN, MTP, {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}),
    "bfloat16": Case(QWEN, MTP, dtype="bfloat16"),
    "published_layout": Case("qwen3_5_published_wide", MTP | {"language_model_only": True}),
    "qwen3_next": Case("qwen3_next_wide", MTP),
    "nemotron_h": Case("nemotron_h", NGRAM | LONG),
    "granite": Case("granite", LONG),
    "falcon_h1": Case("falcon_h1", NGRAM | LONG),
    "kimi_linear": Case("kimi_linear", NGRAM | LONG | PLAIN_MLA),
    # A prompt's state is kept after any 16 tokens, and not only at the end of a block.
    "our_prompts": Case(QWEN, MTP | {"prefix_match_unit": 16}, OUR_PROMPTS),
    # On Hopper, these two run their prompts in our kernels unasked.
    "bfloat16_granite": Case("granite", LONG, dtype="bfloat16"),
    "bfloat16_kimi_linear": Case("kimi_linear", NGRAM | LONG | PLAIN_MLA, dtype="bfloat16"),
    "int16": Case(QWEN, MTP | SAME_BLOCKS, INT16),
    "int16_plain": Case(QWEN, SAME_BLOCKS, INT16),
    "int16_piecewise": Case(QWEN, MTP | PIECEWISE | SAME_BLOCKS, INT16),
    "int16_no_prefixes": Case(QWEN, MTP | SAME_BLOCKS | {"enable_prefix_caching": False}, INT16),
    "int16_nemotron_h": Case("nemotron_h", NGRAM | LONG, INT16),
    "int16_kimi_linear": Case("kimi_linear", NGRAM | LONG | PLAIN_MLA, INT16),
    "int8": Case(QWEN, MTP | SAME_BLOCKS, INT8, dtype="bfloat16"),
    "measured": Case(QWEN, MTP | MEASURED),
    "profiled": Case(QWEN, MTP | PROFILED),
}
OVER_HTTP = {"server": Case(QWEN, MTP, script="server")}
FAULTY = {
    "short_promote": replace(SERVING["mtp"], fault="short_promote"),
    "early_checkpoint": replace(SERVING["mtp"], fault="early_checkpoint"),
}
REFUSED = {"offloading": Case(QWEN, {"kv_offloading_size": 1})}


def without_drafts(case):
    """Stock vLLM takes the placeholder drafts of a one-token prompt into its state."""
    options = {name: value for name, value in case.options.items() if name != "speculative_config"}
    return replace(case, options=options, plugin=False)


#: Greedy tokens do not depend on the mode, so one stock engine serves for each checkpoint.
STOCK = {
    f"stock_{name}": without_drafts(SERVING[name])
    for name, case in SERVING.items()
    if (name == "plain" or (case.model, case.dtype) != (QWEN, "float16")) and not case.environment
}
CASES = SERVING | OVER_HTTP | FAULTY | REFUSED | STOCK


def stock_for(name):
    checkpoint = CASES[name].model, CASES[name].dtype
    return next(key for key, case in STOCK.items() if (case.model, case.dtype) == checkpoint)
