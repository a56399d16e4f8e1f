"""The library's exceptions. A call that raises one of them has changed nothing."""

from numbers import Integral


class HybridStateError(Exception):
    """The base of every error that hybridstate raises on purpose."""


class ConfigError(HybridStateError, ValueError):
    """A geometry, an option or a model's description cannot be used."""


class CapacityError(HybridStateError):
    """A pool, a budget or a configured limit is too small for the call."""


class StepError(HybridStateError):
    """A call is out of order, or its requests, counts or tensors do not fit the step."""


class StateFileError(HybridStateError):
    """A file is not a whole, unaltered request state that this release can read."""


class TransferError(HybridStateError):
    """Another rank disagreed, failed or did not answer in time. The senders' states are intact."""


def whole_number(
    name: str, value: object, low: int, high: int, error: type[HybridStateError] = ConfigError
) -> int:
    """`value` as an int, or `error` unless it is a whole number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise error(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}")
    return int(value)
