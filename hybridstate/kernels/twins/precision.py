"""Keeping torch's ambient settings out of the twins' arithmetic."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch

from hybridstate.kernels.buffers import Buffers

Twin = TypeVar("Twin", bound=Callable[..., None])
#: These settings belong to the process, so only one thread at a time may change them.
_precision_lock = threading.RLock()


def in_full_precision(twin: Twin) -> Twin:
    """Run a twin without gradients or autocast, and with float32 products in float32."""

    @functools.wraps(twin)
    def run(buffers: Buffers, *arguments: Any) -> None:
        kind = buffers.device.type
        with torch.no_grad(), torch.autocast(kind, enabled=False), _exact_products(kind):
            twin(buffers, *arguments)

    return cast(Twin, run)


@contextlib.contextmanager
def _exact_products(device_type: str) -> Iterator[None]:
    library: Any = torch.backends.cuda if device_type == "cuda" else torch.backends.mkldnn
    with _precision_lock:
        ambient = library.matmul.fp32_precision
        if ambient not in ("none", "ieee"):
            try:
                library.matmul.fp32_precision = "ieee"
                yield
            finally:
                library.matmul.fp32_precision = ambient
            return
    yield
