"""Simulate what each way of storing a state does to the output, on the same inputs.

python -m benchmarks.rounding

One Gated DeltaNet head runs in float64, and only the roundings under test are applied. The peers
are modelled by what they round. None of their code runs, and none of our kernels.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from hybridstate.kernels import decode_state, encode_state
from hybridstate.testing import relative_error

Tensor = torch.Tensor
SIZE = 128
#: The outputs at the end of a run that are compared.
COMPARED = 256
#: Each token's decay, and its beta.
GATES = ((0.9, 0.5), (0.999, 0.1), (0.99995, 0.01))


class Scheme(NamedTuple):
    state_dtype: torch.dtype
    #: Tokens between two roundings of the state.
    period: int
    #: The dtype of the normalised q and k, and of d.
    operands: torch.dtype = torch.float64


EXACT = Scheme(torch.float64, 64)
SCHEMES = {
    "a peer's ring over float32": Scheme(torch.float32, 12, torch.bfloat16),
    "bfloat16 snapshots": Scheme(torch.bfloat16, 1),
    "our ring over bfloat16": Scheme(torch.bfloat16, 12),
    "our ring over float16": Scheme(torch.float16, 12),
    "our ring over int16": Scheme(torch.int16, 12),
    "our ring over int8": Scheme(torch.int8, 28),
    "our ring over int8, history=16": Scheme(torch.int8, 12),
}


def draw(tokens: int, large: float, activation: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """q, k and v. Four channels of k, and four of v, are `large` times the others."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = activation(torch.randn(3, tokens, SIZE, generator=generator))
    for values in (k, v):
        values[:, torch.randperm(SIZE, generator=generator)[:4]] *= large
    q, k, v = (values.bfloat16().double() for values in (q, k, v))
    return [F.normalize(q, dim=1), F.normalize(k, dim=1), v]


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point:
        return values.to(dtype).double()
    return decode_state(encode_state(values, dtype)).double()


def run(scheme: Scheme, inputs: list[Tensor], decay: float, beta: float) -> tuple[Tensor, Tensor]:
    """The last outputs, and the last state."""
    state, outputs = torch.zeros(SIZE, SIZE, dtype=torch.float64), []
    age = torch.arange(scheme.period, dtype=torch.float64)[:, None]
    all_between, all_from_start = (decay ** (age - age.T)).tril(), decay ** (age + 1)
    q, k = (rounded(values, scheme.operands) for values in inputs[:2])
    for queries, keys, values in zip(
        *(x.split(scheme.period) for x in (q, k, inputs[2])), strict=True
    ):
        between, from_start = all_between[: len(keys), : len(keys)], all_from_start[: len(keys)]
        system, missing = beta * keys @ keys.T * between, values - from_start * (keys @ state.T)
        d = torch.linalg.solve_triangular(system, beta * missing, upper=False, unitriangular=True)
        d = rounded(d, scheme.operands)
        outputs.append(from_start * (queries @ state.T) + (queries @ keys.T * between) @ d)
        state = rounded(state * from_start[-1] + d.T * between[-1] @ keys, scheme.state_dtype)
    return torch.cat(outputs)[-COMPARED:], state


def measure(inputs: list[Tensor], decay: float, beta: float) -> dict[str, tuple[float, ...]]:
    """For each scheme, the error of the output and of the state."""
    exact = run(EXACT, inputs, decay, beta)
    return {
        name: tuple(map(relative_error, run(scheme, inputs, decay, beta), exact))
        for name, scheme in SCHEMES.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--large", type=float, default=8, help="the factor of the large channels")
    parser.add_argument("--no-silu", action="store_true", help="inputs whose mean is zero")
    options = parser.parse_args()
    if options.tokens < 1 or not 0 < options.large < 1e6:
        parser.error("--tokens must be positive, and --large between 0 and a million")
    inputs = draw(options.tokens, options.large, torch.clone if options.no_silu else F.silu)
    columns = [measure(inputs, *gates) for gates in GATES]
    print(f"{'output (state) at decay, beta':<32}", *(f"{a}, {b}".rjust(18) for a, b in GATES))
    for name in SCHEMES:
        print(f"{name:<32}", *(" {:.1e} ({:.1e})".format(*column[name]) for column in columns))


if __name__ == "__main__":
    main()
