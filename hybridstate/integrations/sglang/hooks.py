"""Where the plugin enters SGLang, in the order in which a scheduler reaches each place."""

import pkgutil
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from hybridstate.integrations.plugins import prompts_choice, refusal
from hybridstate.integrations.ranks import state_dtype
from hybridstate.integrations.sglang.manager import SGLangCacheManager, cache_config
from hybridstate.integrations.sglang.support import require_support

Tensor = torch.Tensor
Hook = TypeVar("Hook", bound=Callable[..., Any])

#: Each hook by the function that it wraps. It takes that function, and then its arguments.
_hooks: dict[str, Callable[..., Any]] = {}
#: A scheduler's process has one model with recurrent layers, and so one manager.
_cache: SGLangCacheManager | None = None


def install() -> None:
    for target, hook in _hooks.items():
        pkgutil.resolve_name(target)  # SGLang would only log a target that it cannot find
        HookRegistry.register(target, hook, HookType.AROUND)


def around(target: str) -> Callable[[Hook], Hook]:
    def note(hook: Hook) -> Hook:
        _hooks[target] = hook
        return hook

    return note


def cache() -> SGLangCacheManager:
    if _cache is None:
        raise refusal(
            "SGLang built its state pool in a way that the plugin does not know",
            "start with fewer optional flags",
        )
    return _cache


@around("sglang.srt.configs.mamba_utils.mamba2_state_dtype")
def choose_state_dtype(original: Callable[..., Any], config: Any = None) -> Any:
    """SGLang sizes and builds its pool by this answer, and moves slots without converting them."""
    dtypes = original(config)
    return replace(dtypes, temporal=state_dtype(dtypes.temporal))


@around("sglang.srt.model_executor.model_runner.ModelRunner.load_model")
def refuse_before_loading(original: Callable[..., Any], self: Any) -> Any:
    if not self.is_draft_worker:
        require_support(self.model_config)
    return original(self)


@around(
    "sglang.srt.model_executor.model_runner.ModelRunner"
    ".maybe_precompile_model_kernels_after_loading"
)
def skip_unused_prompt_kernels(original: Callable[..., None], self: Any) -> None:
    """Nemotron-H would run SGLang's prompt kernels here, on states of the pool's dtype."""
    if self.is_draft_worker or not prompts_choice():
        original(self)


@around("sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator._handle_max_mamba_cache")
def charge_our_bytes(original: Callable[..., float], self: Any, total_rest_memory: float) -> float:
    """Returns the GiB that are left for keys and values."""
    self.allocate_intermediate_ssm = False
    rest = original(self, total_rest_memory)
    # The pool of keys is not sized yet. If it turns out to limit the requests, we take less.
    config = cache_config(self, self.resolve_max_num_reqs(token_capacity=2**40))
    return rest - SGLangCacheManager.plan(config).total_bytes / 2**30


@around("sglang.srt.mem_cache.memory_pool.MambaPool.__init__")
def allocate_no_scratch(
    original: Callable[..., None],
    self: Any,
    *,
    speculative_num_draft_tokens: int | None = None,
    **options: Any,
) -> None:
    original(self, speculative_num_draft_tokens=None, **options)


@around("sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator._build_hybrid_req_pool")
def adopt_pools(original: Callable[..., Any], self: Any, *, max_num_reqs: int, **sizes: int) -> Any:
    global _cache
    requests = original(self, max_num_reqs=max_num_reqs, **sizes)
    _cache = SGLangCacheManager(cache_config(self, max_num_reqs), requests.mamba_pool)
    return requests


@around("sglang.srt.layers.attention.attention_registry.attn_backend_wrapper")
def use_our_backend(original: Callable[..., Any], runner: Any, full_attn_backend: Any) -> Any:
    # Importing SGLang's back ends starts CUDA, which its other processes must not do.
    from hybridstate.integrations.sglang.backends import replace_backend

    stock = original(runner, full_attn_backend)
    # The supported drafters have attention layers only.
    return stock if runner.is_draft_worker else replace_backend(stock, runner, cache())


@around(
    "sglang.srt.model_executor.model_runner.ModelRunner._maybe_execute_deferred_mamba_cow_and_clear"
)
def fold_for_their_prompts(original: Callable[..., None], self: Any, forward_batch: Any) -> None:
    """A prompt's batch may hold requests that have decoded, such as with mixed chunks."""
    original(self, forward_batch)
    is_prompt = not self.is_draft_worker and forward_batch.forward_mode.is_extend()
    if is_prompt and not cache().serves(forward_batch):
        cache().fold(self.req_to_token_pool.get_mamba_indices(forward_batch.req_pool_indices))


@around("sglang.srt.mem_cache.static_kv_storage.StaticKVStorage.copy_state")
def fold_before_a_copy(
    original: Callable[..., None], self: Any, sub_pool: str, src: Tensor, dst: Tensor
) -> None:
    cache().fold(src)
    original(self, sub_pool, src, dst)


@around("sglang.srt.mem_cache.static_kv_storage.StaticKVStorage.settle_replay")
def fold_for_the_tree(original: Callable[..., int], self: Any, sub_pool: str, slot: Tensor) -> int:
    """With the strategy `no_buffer`, the radix cache takes a finished request's own slot."""
    cache().fold(slot.reshape(-1))
    return original(self, sub_pool, slot)


@around(
    "sglang.srt.managers.scheduler_components.output_streamer.SchedulerOutputStreamer.stream_output"
)
def check_before_output(
    original: Callable[..., None], self: Any, *args: Any, **kwargs: Any
) -> None:
    """The steps that made these tokens have ended, so any fault of theirs is known by now."""
    cache().check(wait=False)
    original(self, *args, **kwargs)
