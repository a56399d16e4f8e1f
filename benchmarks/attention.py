"""One layer of paged attention in Qwen3.5-9B's shape, against reading its keys and values once.

python -m benchmarks.attention            # one GPU, with 6 GB free
python -m benchmarks.attention --sweep    # then other tiles and cuts, until --seconds have passed
python -m benchmarks.attention --tiny     # any machine: checks the script
"""

import argparse
import time
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import torch

from benchmarks.timing import copy_bandwidth, queued_time
from hybridstate import Attention, CacheConfig, HybridCacheManager, Verify

HEADS, KV_HEADS, DIM = 16, 4, 256


class Case(NamedTuple):
    requests: int
    tokens: int
    width: int = 4
    max_requests: int = 128


CASES = [Case(1, 131072), Case(128, 200), Case(32, 8192), Case(1, 16384), Case(1, 131072, 8, 8)]
#: The first three cases run with each of these changes to the launcher's own tiles.
TILES = [{}, {"num_stages": 7}, {"BN": 64, "num_warps": 8}, {"num_stages": 3}]
PROGRAMS = [128, 256, 512]


class Layer:
    """A step of drafts after long contexts. Each request has pages of its own."""

    def __init__(self, case, device):
        self.case, self.device = case, device
        config = CacheConfig(
            None,
            [],
            case.max_requests,
            case.width,
            attention=Attention([0], KV_HEADS, DIM),
            num_pages=case.requests * (case.tokens // 64 + 2),
        )
        self.cache, like = (
            HybridCacheManager(config, device),
            {"dtype": config.dtype, "device": device},
        )
        keys, values = torch.randn(2, 1, case.tokens, KV_HEADS, DIM, **like)
        self.bytes = case.requests * (keys.nbytes + values.nbytes)
        for request in range(case.requests):
            self.cache.allocate(request)
            state = self.cache.read(request)
            self.cache.write(
                request, replace(state, num_tokens=case.tokens, keys=keys, values=values)
            )
        self.step = self.cache.begin_step([Verify(r, case.width) for r in range(case.requests)])
        packed = torch.randn(self.step.num_tokens, HEADS + 2 * KV_HEADS, DIM, **like)
        self.inputs = q, k, v = packed.split([HEADS, KV_HEADS, KV_HEADS], 1)

        keys, values = torch.cat([keys[0], k[:1]]).float(), torch.cat([values[0], v[:1]]).float()
        scores = torch.einsum("hgd,thd->hgt", q[0].float().view(KV_HEADS, -1, DIM), keys)
        self.first = torch.einsum("hgt,thd->hgd", (scores * DIM**-0.5).softmax(-1), values)

    def attend(self):
        return self.cache.attend(self.step, 0, *self.inputs)

    def report(self, bandwidth, label=""):
        error = (self.attend()[0].view_as(self.first) - self.first).norm() / self.first.norm()
        taken, floor = queued_time(self.attend, self.device, 5), self.bytes / bandwidth
        print(
            f"{self.case.requests:>4} x {self.case.tokens:>7,}, width {self.case.width}: "
            f"{taken:7.1f} us, {taken / floor:5.2f} x the floor, error {error:.0e}  {label}",
            flush=True,
        )


def sweep(layers, bandwidth, deadline):
    from hybridstate.kernels.paged import gpu

    own = vars(gpu)["_tiles"]
    for changes in TILES:
        if time.monotonic() > deadline:
            return
        with mock.patch.object(gpu, "_tiles", lambda *shape, new=changes: own(*shape) | new):
            for programs in PROGRAMS:
                with mock.patch.object(gpu, "PROGRAMS", programs):
                    layers[0].report(bandwidth, changes | {"programs": programs})
            for layer in layers[1:3]:
                layer.report(bandwidth, changes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--seconds", type=float, default=20, help="compile no tile after this long")
    parser.add_argument("--tiny", action="store_true", help="short contexts, on a CPU")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    cases, device = ([Case(2, 300)], "cpu") if options.tiny else (CASES, "cuda")
    bandwidth, layers = 1e4 if options.tiny else copy_bandwidth(), []
    print(f"The floor is one read at {bandwidth / 1e3:,.0f} GB/s.")
    for case in cases:
        layers.append(Layer(case, device))
        layers[-1].report(bandwidth)
    if options.sweep:
        sweep(layers, bandwidth, deadline)


if __name__ == "__main__":
    main()
