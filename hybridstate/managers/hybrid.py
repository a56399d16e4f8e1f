"""The cache manager that also holds the attention layers' keys and values, in pages."""

from collections.abc import Hashable, Sequence
from numbers import Real

import torch

from hybridstate.config import MAX_LENGTH, CacheConfig
from hybridstate.errors import ConfigError, StepError, whole_number
from hybridstate.kernels import Rows
from hybridstate.kernels.checks import check_tensor, output
from hybridstate.kernels.paged import MAX_HEAD_DIM
from hybridstate.kernels.traced import trace, traceable
from hybridstate.managers.guard import between_replays, guarded
from hybridstate.managers.recurrent import RecurrentCacheManager
from hybridstate.managers.step import ATTEND, Step
from hybridstate.mixers import MAX_HEADS, Attention

Tensor = torch.Tensor


class HybridCacheManager(RecurrentCacheManager):
    """A `RecurrentCacheManager` with paged keys and values. One `promote` commits both kinds."""

    def __init__(
        self,
        config: CacheConfig,
        device: torch.device | str | int | None = None,
        *,
        backend: str | None = None,
    ) -> None:
        self._attention = _pageable_attention(config)
        self._attention_layers = {layer: i for i, layer in enumerate(self._attention.layers)}
        super().__init__(config, device, backend=backend)
        self._promoter.path_movers.append(self._paged_kernels.gather_paths)

    def _paged_layers(self) -> Sequence[int]:
        return self._attention.layers

    @property
    def free_pages(self) -> int:
        """Pages that no request holds. Those of stored prefixes count, unless they are in use.

        It does not wait: pages of drafts that only the device knows to be rejected count later.
        """
        return self._books.room.free_pages

    @between_replays
    def warmup(self, *, heads: int | None = None) -> None:
        """Compile every kernel now. Attention's are among them if you give the query `heads`."""
        if heads is not None:
            heads = whole_number("heads", heads, 1, MAX_HEADS, StepError)
            self._check_heads(heads)
        super().warmup()
        self._paged_kernels.warmup(self.buffers, heads)

    @traceable
    @guarded
    def attend(
        self,
        step: Step,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        sliding_window: int | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Store `k` and `v`, `[tokens, kv_heads, dim]`; attend with `q`, `[tokens, heads, dim]`.

        A token sees its request's committed tokens, its ancestors in the row, and itself.
        `scale` and `sliding_window` replace the config's for this layer.
        """
        if torch.compiler.is_compiling():
            arguments = self, step, layer, q, k, v, scale, sliding_window
            return trace("HybridCacheManager.attend", arguments, q.shape, out)
        attention, dtypes = self._attention, (self.config.dtype,)
        try:
            index = self._attention_layers[layer]
        except (KeyError, TypeError):
            raise StepError(
                f"layer {layer!r} is not an attention layer of this cache; "
                f"config.attention.layers is {list(attention.layers)}"
            ) from None
        kv_heads, dim = attention.kv_heads, attention.head_dim
        heads = q.shape[1] if isinstance(q, Tensor) and q.ndim == 3 else kv_heads
        self._check_heads(heads)
        if scale is None:
            scale = attention.scale or dim**-0.5
        elif isinstance(scale, bool) or not isinstance(scale, Real) or not 0 < scale < 1e38:
            raise StepError(f"scale must be a positive number, or None, not {scale!r}")
        window = attention.sliding_window or MAX_LENGTH
        if sliding_window is not None:
            window = whole_number("sliding_window", sliding_window, 1, MAX_LENGTH, StepError)

        def launch(rows: Rows) -> Tensor:
            for name, tensor, count in (("q", q, heads), ("k", k, kv_heads), ("v", v, kv_heads)):
                check_tensor(name, tensor, (rows.num_tokens, count, dim), dtypes, self.device)
            result = output(self.buffers, out, q.shape, (q, k, v))
            if rows.num_tokens:
                arguments = (q, k, v), float(scale), window, result
                self._paged_kernels.attend(self.buffers, index, rows, *arguments)
            return result

        return self._layer_order.run(step, layer, ATTEND, launch, out)

    @between_replays
    def truncate(self, request: Hashable, num_tokens: int) -> None:
        """Forget all but the first `num_tokens` tokens. Only for a cache with no mixer."""
        if self.config.mixer is not None:
            raise StepError(
                "a recurrent state cannot be truncated; put tokens that may be dropped in a Verify "
                "row, or start again from a checkpoint"
            )
        self._lifecycle.truncate(request, num_tokens)

    def _check_heads(self, heads: int) -> None:
        if not heads or heads % self._attention.kv_heads:
            raise StepError(
                f"q is [tokens, heads, dim], and its heads must be a whole multiple of "
                f"kv_heads={self._attention.kv_heads}, not {heads}"
            )


def _pageable_attention(config: CacheConfig) -> Attention:
    if not isinstance(config, CacheConfig):
        raise ConfigError(f"config must be a CacheConfig, not {config!r}")
    attention = config.attention
    if attention is None or not attention.layers:
        raise ConfigError(
            "config.attention names no layer; give it an Attention, or use a RecurrentCacheManager"
        )
    if attention.latent:
        raise ConfigError(
            "latent attention (MLA) is not supported by the paged cache; keep the recurrent layers "
            "in a RecurrentCacheManager, beside your own attention"
        )
    if attention.head_dim > MAX_HEAD_DIM:
        raise ConfigError(
            f"attention's head_dim is {attention.head_dim} and the paged cache takes up to "
            f"{MAX_HEAD_DIM}; use a RecurrentCacheManager beside your own attention"
        )
    if not config.num_pages:
        pages = config.max_requests * -(-4096 // config.page_size)
        raise ConfigError(
            f"this config plans no pages; set num_pages, such as num_pages={pages} for 4,096 "
            "tokens in each request"
        )
    return attention
