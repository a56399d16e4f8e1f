"""Runs a loaded transformers model on our cache, with its own weights, projections and MLPs."""

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError(
        'this needs transformers; run `pip install ".[transformers]"` in a clone of hybridstate'
    ) from error

from hybridstate.integrations.transformers.generation import generate, make_worker, stream
from hybridstate.integrations.transformers.model import CachedModel
from hybridstate.integrations.transformers.mtp import MTPHead, load_mtp

__all__ = ["CachedModel", "MTPHead", "generate", "load_mtp", "make_worker", "stream"]
