"""FlashInfer's CUDA kernels for Mamba2, as SGLang calls them and as vLLM does."""

import functools
import sys
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.peers import load, stand_in, vllm
from benchmarks.peers.libraries import FOLD, LAZY_WINDOW, VERIFY, Mamba2Library
from benchmarks.peers.sglang import Verifier, kernels
from benchmarks.timing import capture, device_time
from benchmarks.workload import DTYPE_NAMES, Workload

Tensor = torch.Tensor
#: Where the runner's inputs hold the state and the rings, and how full the rings are.
POOLS, FILLED = (0, 7, 8, 9), 11
#: The tactics that are timed a second time, for longer.
FINALISTS = 8
UNTUNED = -1


class _Runner:
    def __call__(self: Any, inputs: list[Any], **options: object) -> None:
        self.forward(inputs, **options)


class _Tuner:
    """Stands in for FlashInfer's, which vLLM runs at its start. It tries all the same tactics."""

    tactic: object = None

    def get(self) -> "_Tuner":
        return self

    def choose_one(self, name: str, runners: list[Any], config: object, inputs: list[Any]) -> tuple:
        if self.tactic is None:
            self.tactic = _fastest_tactic(runners[0], list(inputs))
        return runners[0], self.tactic


def _fastest_tactic(runner: Any, inputs: list[Any]) -> object:
    for place in POOLS:
        inputs[place] = inputs[place].clone()
    inputs[FILLED] = (torch.arange(len(inputs[FILLED])) % LAZY_WINDOW + 1).to(inputs[FILLED])

    def time(tactic: object, launches: int, repeats: int) -> float:
        try:
            runner(inputs, tactic=tactic)
        except RuntimeError:  # Its own tuner also passes over a tactic that the GPU refuses.
            return float("inf")
        graph = capture(lambda: [runner(inputs, tactic=tactic) for _ in range(launches)], "cuda")
        return device_time(graph, "cuda", repeats)

    ranked = sorted(runner.get_valid_tactics(inputs, None), key=lambda tactic: time(tactic, 2, 1))
    return min([UNTUNED, *ranked[:FINALISTS]], key=lambda tactic: time(tactic, 8, 3))


_TUNER = _Tuner()


def _placeholder(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return SimpleNamespace


def _verify_library(state: torch.dtype, *settings: Any) -> SimpleNamespace:
    width, window = settings[8:10]
    library = Mamba2Library(VERIFY, DTYPE_NAMES[state], width, window)
    return SimpleNamespace(build_and_load=library.load)


@functools.cache
def _module() -> Any:
    """Make `flashinfer.mamba` use the kernels that `python -m benchmarks.peers` compiled."""

    def unchanged(function: Any) -> Any:
        return function

    def register(*args: object, **options: object) -> Any:
        return unchanged

    stand_in("flashinfer.api_logging", flashinfer_api=unchanged)
    stand_in("flashinfer.utils", register_custom_op=register, register_fake_op=register)
    tuning = {"TunableRunner": _Runner, "AutoTuner": _TUNER}
    stand_in("flashinfer.autotuner", **tuning, __getattr__=_placeholder)
    stand_in("flashinfer.fused_moe.utils", __getattr__=_placeholder)
    fold = SimpleNamespace(build_and_load=Mamba2Library(FOLD, "fp32", 4, 4).load)
    for name, generate in ((VERIFY, _verify_library), (FOLD, lambda *settings: fold)):
        stand_in(f"flashinfer.jit.mamba.{name}", **{f"gen_{name}_module": generate})
    modules = {name: load(f"flashinfer.mamba.{name}") for name in (VERIFY, FOLD)}
    functions = {name: getattr(module, name) for name, module in modules.items()}
    sys.modules["flashinfer.mamba"].__dict__.update(functions)
    return modules[VERIFY]


class LazyRing(vllm.Mamba2Ring):
    """vLLM's call: tuned, with scratch for the form in two kernels, and a fold only when needed."""

    def __init__(self, work: Workload) -> None:
        self.module, case = _module(), work.case
        super().__init__(work)
        sizes = case.batch, case.mixer.value_heads, case.width, LAZY_WINDOW
        scratch = self.module.allocate_checkpointing_ssu_scratch(*sizes, case.dtype, case.device)
        self.scratch = dict(zip(("cb_scaled", "cumAdt_vec", "cb_old"), scratch, strict=True))
        warming_up = work.layers < case.layers  # The GPU is then busy, and trials mean nothing.
        _TUNER.tactic = UNTUNED if warming_up else None

    def layer(self, layer: int, turn: int, index: int) -> Tensor:
        arguments = self.arguments(layer, turn, -1, self.work.case.width)
        return self.module.checkpointing_ssu(
            **arguments, **self.cursors, **self.scratch, pad_slot_id=0
        )


class Ring(Verifier):
    """SGLang's ring for Mamba2: FlashInfer's verify, and its fold at every commit."""

    def __init__(self, work: Workload) -> None:
        _module()
        super().__init__(work)
        mixer, length = work.case.mixer, 2 * work.case.width
        self.module, self.rates = kernels("mamba.mamba2_replayssm_spec"), -work.weights.A_log.exp()
        self.cursor = work.zeros(work.num_slots, dtype=torch.int32)
        self.pools = SimpleNamespace(
            temporal=self.ssm,
            replayssm_rawv=self.pool(mixer.value_heads, length, mixer.value_dim),
            replayssm_rawk=self.pool(mixer.key_heads, length, mixer.key_dim),
            replayssm_g=self.pool(mixer.value_heads, length, dtype=torch.float32),
            conv=[],  # rolled back as in the other paths
            intermediate_conv_window=[],
        )

    def layer(self, layer: int, turn: int, index: int) -> Tensor:
        arguments = self.mamba2_arguments(layer, turn, self.rates)
        self.module.verify_mamba2_replayssm_spec(
            **arguments,
            x_ring=self.pools.replayssm_rawv[layer],
            b_ring=self.pools.replayssm_rawk[layer],
            dt_ring=self.pools.replayssm_g[layer],
            cursor=self.cursor,
        )
        return arguments["out"]

    def commit(self, turn: int, index: int) -> None:
        self.module.commit_mamba2_replayssm_after_verify(
            spec_state=self.pools,
            A_by_layer=[self.rates] * self.work.layers,
            state_batch_indices=self.work.slots[turn],
            last_correct_step_indices=self.work.last[index],
        )
        super().commit(turn, index)
