"""The engines that the tests start: a checkpoint, SGLang's options and an environment for each."""

from dataclasses import dataclass, field, replace

#: States are kept for the radix cache at multiples of this, in prompts and in decoding.
TRACK = 64
CHUNK = 2 * TRACK
GRAPHS = [2, 8]  # batches of any other size are padded
RUNNING = 8
OPTIONS = {
    "skip_tokenizer_init": True,
    "host": "127.0.0.1",
    "log_level": "info",
    "random_seed": 0,
    # These need no kernel library but SGLang's own.
    "attention_backend": "triton",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "moe_runner_backend": "triton",
    "linear_attn_backend": "triton",
    "linear_attn_prefill_backend": "triton",
    "linear_attn_decode_backend": "triton",
    "disable_flashinfer_autotune": True,
    "disable_prefill_cuda_graph": True,
    "cuda_graph_bs_decode": GRAPHS,
    "chunked_prefill_size": CHUNK,
    "mamba_track_interval": TRACK,
    # Each pool has a stated size, so it does not matter what other engines take meanwhile.
    "context_length": 1024,
    "max_running_requests": RUNNING,
    "max_total_tokens": 16384,
    "max_mamba_cache_size": 160,
    "mem_fraction_static": 0.95,
}


def mtp(steps, branches, width):
    return {
        "speculative_algorithm": "NEXTN",
        "speculative_num_steps": steps,
        "speculative_eagle_topk": branches,
        "speculative_num_draft_tokens": width,
    }


CHAIN, TREE = mtp(3, 1, 4), mtp(3, 3, 8)
NGRAM = {
    "speculative_algorithm": "NGRAM",
    "speculative_num_draft_tokens": 8,
    "speculative_ngram_min_bfs_breadth": 2,
    "speculative_ngram_max_bfs_breadth": 3,
    "speculative_ngram_max_trie_depth": 4,  # short matches have several continuations
    "speculative_ngram_capacity": 100_000,
}
DFLASH = {"speculative_algorithm": "DFLASH", "speculative_num_draft_tokens": 4}
NO_BUFFER = {"mamba_radix_cache_strategy": "no_buffer", "disable_overlap_schedule": True}
#: On Hopper, SGLang turns them off again for the Mamba2 and KDA models.
PROMPT_GRAPHS = {"disable_prefill_cuda_graph": False, "cuda_graph_bs_prefill": [TRACK, CHUNK]}
INT16, INT8 = ({"HYBRIDSTATE_STATE_DTYPE": name} for name in ("int16", "int8"))
OUR_PROMPTS = {"HYBRIDSTATE_PROMPTS": "1"}


@dataclass(frozen=True)
class Case:
    model: str
    options: dict = field(default_factory=dict)
    environment: dict = field(default_factory=dict)
    draft: str | None = None
    #: SGLang does not run these models in float32, and this is the next finest.
    dtype: str = "float16"
    plugin: bool = True
    #: A fault that `probe.py` puts into every promote.
    fault: str = ""
    #: What starts the engine and sends it requests.
    script: str = "traffic"

    def engine_options(self, checkpoints):
        """All of SGLang's options but the dtype and the port, for the models in this folder."""
        options = OPTIONS | self.options | {"model_path": str(checkpoints / self.model)}
        if self.draft:
            options["speculative_draft_model_path"] = str(checkpoints / self.draft)
        return options

    @property
    def speculates(self):
        return "speculative_algorithm" in self.options

    @property
    def branches(self):
        return self.options.items() >= TREE.items() or self.options.items() >= NGRAM.items()


SERVING = {
    "chain": Case("qwen3_5", CHAIN),
    "plain": Case("qwen3_5"),
    "tree": Case("qwen3_5", TREE),
    "ngram": Case("qwen3_5", NGRAM),
    "dflash": Case("qwen3_5", DFLASH, draft="dflash"),
    "our_prompts": Case("qwen3_5", CHAIN, OUR_PROMPTS),
    "prompt_graphs": Case("qwen3_5", CHAIN | PROMPT_GRAPHS),
    "no_buffer": Case("qwen3_5", NO_BUFFER),
    "lazy_buffer": Case("qwen3_5", CHAIN | {"mamba_radix_cache_strategy": "extra_buffer_lazy"}),
    "mixed": Case("qwen3_5", CHAIN | {"enable_mixed_chunk": True}),
    "bfloat16": Case("qwen3_5", CHAIN, dtype="bfloat16"),
    "published_layout": Case("qwen3_5_published", CHAIN | {"disable_multimodal": True}),
    "qwen3_next": Case("qwen3_next", CHAIN),
    "nemotron_h": Case("nemotron_h", NGRAM),
    "granite": Case("granite"),
    "falcon_h1": Case("falcon_h1", NGRAM),
    "kimi_linear": Case("kimi_linear", NGRAM),
    "our_prompts_nemotron_h": Case("nemotron_h", NGRAM, OUR_PROMPTS),
    # On Hopper, these two run their prompts in our kernels unasked.
    "bfloat16_granite": Case("granite", dtype="bfloat16"),
    "bfloat16_kimi_linear": Case("kimi_linear", NGRAM, dtype="bfloat16"),
    "int16": Case("qwen3_5", CHAIN, INT16),
    "int16_plain": Case("qwen3_5", environment=INT16),
    "int16_prompt_graphs": Case("qwen3_5", CHAIN | PROMPT_GRAPHS, INT16),
    "int16_mixed": Case("qwen3_5", CHAIN | {"enable_mixed_chunk": True}, INT16),
    "int16_nemotron_h": Case("nemotron_h", NGRAM, INT16),
    "int16_kimi_linear": Case("kimi_linear", NGRAM, INT16),
    "int8": Case("qwen3_5", CHAIN, INT8, dtype="bfloat16"),
}
OVER_HTTP = {"server": Case("qwen3_5", CHAIN, script="server")}
FAULTY = {
    "short_promote": replace(SERVING["chain"], fault="leaves"),
    "early_checkpoint": replace(SERVING["chain"], fault="checkpoint_nodes"),
}
REFUSED = {"deterministic": Case("qwen3_5", {"enable_deterministic_inference": True})}
STOCK = {
    f"stock_{name}": replace(case, plugin=False)
    for name, case in SERVING.items()
    if not case.environment
}
CASES = SERVING | OVER_HTTP | FAULTY | REFUSED | STOCK


def stock_for(name):
    """Greedy tokens do not depend on the mode, so one stock engine serves for each checkpoint."""
    checkpoint = CASES[name].model, CASES[name].dtype
    return next(key for key, case in STOCK.items() if (case.model, case.dtype) == checkpoint)
