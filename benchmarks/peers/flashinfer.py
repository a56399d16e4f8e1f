"""FlashInfer's CuTe and CUDA kernels, which run after SGLang's convolution."""

import fcntl
import functools
import os
import site
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.peers import cute_name, load, require, stand_in
from benchmarks.peers.sglang import Verifier, kernels
from benchmarks.workload import Workload

Tensor = torch.Tensor


@functools.cache
def _unpack(name: str) -> Path:
    """The folder of an archive's files, from which Python can then import."""
    archive = require(f"{name}.tar.xz")
    folder = Path(
        tempfile.gettempdir(), f"hybridstate-{name}-{os.getuid()}-{archive.stat().st_size}"
    )
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user; set TMPDIR")
    with open(folder / "lock", "w") as lock:  # several workers get here at once
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "unpacked").exists():
            subprocess.run(["tar", "-C", folder, "-xf", archive], check=True)
            (folder / "unpacked").touch()
    site.addsitedir(str(folder))
    return folder


class Ring(Verifier):
    """A hand-scheduled Gated DeltaNet verify that folds as it goes. 16-bit state, no low parts."""

    LENGTH = 32

    def __init__(self, work: Workload) -> None:
        _unpack(cute_name())
        super().__init__(work)
        from benchmarks.peers.cursors import advance

        os.environ["SGLANG_GDN_WY_STRIDED_QKV"] = "1"
        self.module = load("flashinfer.gdn_kernels.gdn_decode_bf16_wy_ucache_flush")
        case, mixer, self.advance = work.case, work.case.mixer, advance
        self.u = self.pool(mixer.value_heads, self.LENGTH, mixer.value_dim)
        self.k = self.pool(mixer.key_heads, self.LENGTH, mixer.key_dim)
        self.g = self.pool(mixer.value_heads, self.LENGTH, dtype=torch.float32)
        self.filled, self.base = ([torch.zeros_like(s) for s in work.slots] for _ in range(2))
        self.flush_at = 16 - case.width + 1

    def layer(self, layer: int, turn: int, index: int) -> Tensor:
        work = self.work
        q, k, v, a, b = (
            part.unflatten(0, (work.case.batch, work.case.width))
            for part in (*self.convolve(layer, turn), work.a[layer], work.b[layer])
        )
        return self.module.gated_delta_rule_mtp_ucache_flush(
            *(work.weights.A_log, a, work.weights.dt_bias),
            **{"q": q, "k": k, "v": v, "b": b},
            initial_state_source=self.ssm[layer],
            initial_state_indices=work.slots[turn],
            k_cache=self.k[layer],
            u_cache=self.u[layer],
            g_cache=self.g[layer],
            hist_len=self.filled[turn],
            cache_base=self.base[turn],
            restart_hist_on_flush=False,
        )

    def commit(self, turn: int, index: int) -> None:
        cursors = self.filled[turn], self.base[turn], self.work.accepted[index]
        self.advance[(1,)](*cursors, self.work.case.batch, self.flush_at, self.LENGTH, 1024)
        super().commit(turn, index)


@functools.cache
def _load_mamba2() -> None:
    """Make `flashinfer.mamba` use the kernels that `python -m benchmarks.peers` compiled."""
    names = ("checkpointing_ssu", "replayssm_materialize")
    libraries = [_unpack("mamba2") / f"{name}.so" for name in names]
    _unpack(cute_name())
    import tvm_ffi

    def unchanged(function: Any) -> Any:
        return function

    def register(*args: object, **options: object) -> Any:
        return unchanged

    stand_in("flashinfer.api_logging", flashinfer_api=unchanged)
    stand_in("flashinfer.utils", register_custom_op=register, register_fake_op=register)
    # SGLang's call leaves nothing to tune.
    stand_in("flashinfer.autotuner", TunableRunner=_Runner, __getattr__=_placeholder)
    stand_in("flashinfer.fused_moe.utils", __getattr__=_placeholder)
    for name, library in zip(names, libraries, strict=True):
        spec = SimpleNamespace(build_and_load=functools.partial(tvm_ffi.load_module, str(library)))
        generate = {f"gen_{name}_module": lambda *settings, spec=spec: spec}
        stand_in(f"flashinfer.jit.mamba.{name}", **generate)
    functions = {name: getattr(load(f"flashinfer.mamba.{name}"), name) for name in names}
    sys.modules["flashinfer.mamba"].__dict__.update(functions)


class _Runner:
    def __call__(self: Any, inputs: list[Any], **options: object) -> None:
        self.forward(inputs, **options)


def _placeholder(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return object


class Mamba2Ring(Verifier):
    """SGLang's ring for Mamba2: FlashInfer's verify, and its fold at every commit."""

    def __init__(self, work: Workload) -> None:
        _load_mamba2()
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
