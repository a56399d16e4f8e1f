"""The peers' CUDA kernels. Their projects compile them on first use, and we do so beforehand."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.peers import VERSIONS, cute_name, unpack

DATA, JIT = "flashinfer/data/", "sglang/kernels/jit/"
FLASHINFER_INCLUDES = (
    *(DATA + part for part in ("include", "cutlass/include", "spdlog/include")),
    *(DATA + "cccl/" + part for part in ("cub", "libcudacxx/include", "thrust")),
)
SGLANG_INCLUDES = (JIT + "include", JIT + "csrc/attention")
FFI_INCLUDES = ("tvm_ffi/include",)
MAMBA2_KERNELS = VERIFY, FOLD = "checkpointing_ssu", "replayssm_materialize"
#: What a build needs from the wheels.
SOURCES = (
    *FLASHINFER_INCLUDES,
    *SGLANG_INCLUDES,
    *FFI_INCLUDES,
    *(DATA + "csrc/" + name for name in (*MAMBA2_KERNELS, "tvm_ffi_utils.h")),
)
COMMON_FLAGS = "-w -shared -Xcompiler=-fPIC -Xlinker=-s --compress-mode=size"
FLASHINFER_FLAGS = (
    "-std=c++17 -O3 -DNDEBUG -use_fast_math --expt-relaxed-constexpr "
    "-static-global-template-stub=false -DFLASHINFER_ENABLE_F16 -DFLASHINFER_ENABLE_BF16 "
    "-DFLASHINFER_ENABLE_FP8_E4M3 -DFLASHINFER_ENABLE_FP8_E5M2"
)
SGLANG_FLAGS = "-std=c++20 -O3 --expt-relaxed-constexpr"
#: The mamba2 suite's shape.
MAMBA2_SETTINGS = {
    **dict.fromkeys(("weight_dtype", "matrixA_dtype"), "float"),
    **dict.fromkeys(("input_dtype", "dt_dtype"), "nv_bfloat16"),
    **{"stateIndex_dtype": "int32_t", "state_scale_type": "void", "enable_pdl": "false"},
    **{"dim": 64, "dstate": 128, "heads_per_group": 8, "num_groups": 8, "philox_rounds": 0},
}
C_TYPES = {"fp32": "float", "bf16": "nv_bfloat16"}
#: The most tokens that vLLM lets a ring hold before it folds them.
LAZY_WINDOW = 16
LAUNCHER = DATA + "include/flashinfer/mamba/launch_checkpointing_ssu.cuh"
REFUSAL = 'FLASHINFER_CHECK(false, "this form was left out")'
#: Edits to that launcher which leave out forms that no engine's call for these cells reaches, and
#: so most of the compiler's work: uneven rows, no softplus, and warps set from the environment.
UNREACHED = {
    r"\S+ operator\(\)<(D_SPLIT, true|HEADS_PER_CTA, PNW, false)>\(\)": REFUSAL,
    r"<HEADS_PER_CTA, PNW, true>": "<HEADS_PER_CTA, (HEADS_PER_CTA > 4 ? HEADS_PER_CTA : 4), true>",
}


class Library:
    name: str

    def build(self, tree: Path, out: Path, arch: str) -> None:
        """Compile it from the `SOURCES` in `tree`, with its project's own flags."""
        raise NotImplementedError

    def load(self) -> Any:
        path = unpack(self.name) / "library.so"
        unpack(cute_name())
        import tvm_ffi

        return tvm_ffi.load_module(str(path))


def _nvcc(flags: str, includes: list[Path], sources: list[Path], out: Path, arch: str) -> None:
    flags = f"{COMMON_FLAGS} {flags} -gencode=arch=compute_{arch},code=sm_{arch}"
    command = ["nvcc", *flags.split(), *(f"-I{path}" for path in includes), *sources, "-o", out]
    subprocess.run(command, check=True)


@dataclass(frozen=True)
class Mamba2Library(Library):
    """FlashInfer's verify or its fold, which are compiled for each width and window."""

    kernel: str
    state: str
    width: int
    window: int

    @property
    def name(self) -> str:
        version = VERSIONS["flashinfer-python"]
        return f"{self.kernel}-{version}-{self.state}-{self.width}-{self.window}"

    def build(self, tree: Path, out: Path, arch: str) -> None:
        sizes = {"npredicted": self.width, "max_window": self.window}
        settings = {**MAMBA2_SETTINGS, **sizes, "state_dtype": C_TYPES[self.state]}
        csrc = tree / DATA / "csrc"
        template = (csrc / f"{self.kernel}_customize_config.jinja").read_text()
        config = re.sub(r"{{ (\w+) }}", lambda match: str(settings[match[1]]), template)
        (csrc / f"{self.kernel}_config.inc").write_text(config)
        for form, edited in UNREACHED.items():
            (tree / LAUNCHER).write_text(re.sub(form, edited, (tree / LAUNCHER).read_text()))
        includes = [tree / path for path in (*FLASHINFER_INCLUDES, *FFI_INCLUDES)]
        repeated = csrc / f"{VERIFY}_kernel_inst.cu"  # The main file holds the same kernels.
        sources = sorted(set(csrc.glob(f"{self.kernel}*.cu")) - {repeated})
        _nvcc(FLASHINFER_FLAGS, includes, sources, out, arch)


class KdaDecodeLibrary(Library):
    """SGLang's plain decoding for KDA with a float32 state."""

    name = f"kda_packed_decode-{VERSIONS['sglang']}"

    def build(self, tree: Path, out: Path, arch: str) -> None:
        major_minor = int(arch.rstrip("af"))
        early_start = str(major_minor >= 90).lower()
        ffi = ("container/tensor", "dtype", "error", "extra/c_env_api", "function")
        headers = [*(f"tvm/ffi/{name}.h" for name in ffi), "kda_packed_decode.cuh"]
        kernel = f"sglang::KdaPackedDecodeKernel<8, {early_start}>::run"
        lines = [f"#include <{header}>" for header in headers]
        source = tree / "kda_packed_decode.cu"
        source.write_text("\n".join([*lines, f"TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, ({kernel}));"]))
        includes = [tree / path for path in (*SGLANG_INCLUDES, *FFI_INCLUDES)]
        _nvcc(f"{SGLANG_FLAGS} -DSGL_CUDA_ARCH={10 * major_minor}", includes, [source], out, arch)


ALL = [
    *(Mamba2Library(VERIFY, state, width, LAZY_WINDOW) for width in (4, 1) for state in C_TYPES),
    KdaDecodeLibrary(),
    *(Mamba2Library(kernel, "fp32", 4, 4) for kernel in MAMBA2_KERNELS),
]
