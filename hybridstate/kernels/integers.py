"""The format of int16 and int8 states, which both back ends share.

A row of a state is `key_dim` integers, and its values are those integers times the row's scale.
The scale is a positive float32 with three bits of fraction, so a code of eleven bits describes it.
The row's first eleven integers are each rounded to an odd or an even number, so that their lowest
bits spell that code, lowest first. So a row depends on no byte outside itself, bytes of zero are a
row of zeros, and every value is exact in float32. A row that is not finite has NaN as its scale.
"""

import torch

from hybridstate.config import STATE_DTYPES
from hybridstate.errors import ConfigError, StepError
from hybridstate.mixers import HEAD_SIZES

Tensor = torch.Tensor

CODE_BITS = 11
#: A code, shifted left by this, is the bits of its scale.
CODE_SHIFT = 31 - CODE_BITS
#: The code of the smallest normal float32, which is the smallest scale whose inverse is finite.
LEAST_CODE = 8
NAN_CODE = 2**CODE_BITS - 1


def reach(bits: int) -> float:
    """The most that a value may be in units of its scale, and still round either way."""
    return 2.0 ** (bits - 1) - 2


def value_dtype(state_dtype: torch.dtype) -> torch.dtype:
    """The float dtype that holds a stored state's values exactly."""
    return state_dtype if state_dtype.is_floating_point else torch.float32


def decode_state(stored: Tensor) -> Tensor:
    """The values of an `ssm` buffer, or of any whole rows of one.

    Integers give a new float32 tensor. A tensor of floats is returned as it is.
    """
    _require_rows("stored", stored)
    if stored.is_floating_point():
        return stored
    if stored.dtype not in STATE_DTYPES:
        raise StepError(f"stored must hold int16, int8 or floats, not {stored.dtype}")
    bits = stored[..., :CODE_BITS].int() & 1
    code = (bits << _places(stored)).sum(-1, keepdim=True, dtype=torch.int32)
    return stored.float().mul_(_scale(code))


@torch.no_grad()
def encode_state(values: Tensor, state_dtype: torch.dtype) -> Tensor:
    """`values`, `[..., key_dim]`, as an `ssm` buffer of this dtype holds them.

    What `decode_state` gave is encoded without any further error.
    """
    _require_rows("values", values)
    if not values.is_floating_point():
        raise StepError(f"values must be floats, not {values.dtype}; is it encoded already?")
    if state_dtype not in STATE_DTYPES:
        raise ConfigError(f"state_dtype must be one of {STATE_DTYPES}, not {state_dtype!r}")
    if state_dtype.is_floating_point:
        return values.to(state_dtype)
    values, bits = values.float(), 8 * state_dtype.itemsize
    largest = values.abs().amax(-1, keepdim=True)
    least_scale = largest / reach(bits)
    code = (((least_scale.view(torch.int32) - 1) >> CODE_SHIFT) + 1).clamp_(min=LEAST_CODE)
    # Rounding may have moved a decoded row's largest value into the range of a neighbouring scale.
    for near in ((code - 1).clamp_(min=LEAST_CODE), code + 1):
        is_exact = (_round(values, near).mul_(_scale(near)) == values).all(-1, keepdim=True)
        code = torch.where(is_exact & (largest < _scale(near) * 2 ** (bits - 1)), near, code)
    code = torch.where(largest.isfinite(), code * (largest > 0), NAN_CODE)
    return _round(values, code).to(state_dtype)


def _require_rows(name: str, rows: object) -> None:
    if not isinstance(rows, Tensor) or not rows.ndim or rows.shape[-1] < HEAD_SIZES[0]:
        found = list(rows.shape) if isinstance(rows, Tensor) else type(rows).__name__
        raise StepError(f"{name} must be a tensor of whole rows, [..., key_dim], not {found}")


def _places(rows: Tensor) -> Tensor:
    return torch.arange(CODE_BITS, dtype=torch.int32, device=rows.device)


def _scale(code: Tensor) -> Tensor:
    return (code << CODE_SHIFT).view(torch.float32)


def _round(values: Tensor, code: Tensor) -> Tensor:
    """As floats, the integers that come nearest to `values` and spell this code."""
    multiples, bits = values / _scale(code), code >> _places(values) & 1
    spelling = ((multiples[..., :CODE_BITS] - bits) / 2).nan_to_num_(0.0).round_() * 2 + bits
    multiples.nan_to_num_(0.0).round_()[..., :CODE_BITS] = spelling
    return multiples
