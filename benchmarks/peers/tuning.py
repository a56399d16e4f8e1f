"""Triton's autotuner, for the peers whose kernels use it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

#: Processes that compile a peer's many candidates side by side.
SHARES = 6


@contextmanager
def autotuning(share: int | None = None) -> Iterator[None]:
    """Tune afresh for the shapes in this block, with every candidate but short trials.

    With a `share`, only compile that one of `SHARES` parts of the candidates, for Triton's cache.
    """
    from triton.runtime.autotuner import Autotuner
    from triton.testing import do_bench

    tuners, prune = set(), Autotuner.prune_configs

    def candidates(tuner: Any, arguments: Any) -> list[Any]:
        tuners.add(tuner)
        configs = prune(tuner, arguments)
        return configs if share is None else configs[share % len(configs) :: SHARES]

    def trial(tuner: Any, launch: Any, quantiles: Any) -> Any:
        if share is None:
            return do_bench(launch, warmup=1, rep=4, quantiles=quantiles)
        launch()
        return [0.0] * len(quantiles)

    with mock.patch.multiple(Autotuner, prune_configs=candidates, do_bench=trial):
        try:
            yield
        finally:
            for tuner in tuners:
                tuner.cache.clear()
