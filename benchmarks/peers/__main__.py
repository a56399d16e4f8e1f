"""Fetch the peers' wheels from PyPI and keep the parts that are timed, in a folder of about 60 MB.

Keep that folder out of git. The peers are there to be timed, never to be copied from.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from benchmarks.peers import PYTHON, VERSIONS, cute_name

OPS = "sglang/kernels/ops/"
FILES = {
    "sglang": (
        "sglang/kernels/numerics.py",
        OPS + "attention/fla/fused_recurrent.py",
        OPS + "attention/fla/op.py",
        OPS + "attention/linear/fused_recurrent_linear_replayssm.py",
        OPS + "attention/linear/fused_sigmoid_gating_recurrent.py",
        OPS + "attention/linear/gdn_replayssm_spec_decode.py",
        OPS + "attention/linear/gdn_replayssm_spec_fold.py",
        OPS + "attention/linear/kda_replayssm_spec_decode.py",
        OPS + "mamba/causal_conv1d_triton.py",
        OPS + "mamba/mamba2_replayssm_spec.py",
        OPS + "mamba/mamba_state_scatter_triton.py",
        OPS + "mamba/triton_ops/mamba_ssm.py",
    ),
    "fla-core": (
        "fla/__init__.py",
        "fla/backends.py",
        "fla/modules/causal_conv1d/",
        "fla/modules/norm/",
        "fla/ops/common/",
        "fla/ops/cp/",
        "fla/ops/gated_delta_rule/",
        "fla/ops/utils/",
        "fla/utils/",
    ),
    "flashinfer-python": (
        "flashinfer/gdn_kernels/device_target.py",
        "flashinfer/gdn_kernels/gdn_decode_bf16_wy_ucache_flush.py",
        "flashinfer/mamba/checkpointing_ssu.py",
        "flashinfer/mamba/replayssm_materialize.py",
    ),
}
OTHER_HARDWARE = re.compile(r"triton_ascend(?!/__init__)")
CUTE_COMPILER = [
    *(f"nvidia-cutlass-dsl{part}" for part in ("", "-libs-base", "-libs-core", "-libs-cu13")),
    "apache-tvm-ffi",
]
# What FlashInfer would compile on first use for the mamba2 suite's shape.
MAMBA2_SETTINGS = {
    **dict.fromkeys(("state_dtype", "weight_dtype", "matrixA_dtype"), "float"),
    **dict.fromkeys(("input_dtype", "dt_dtype"), "nv_bfloat16"),
    **{"stateIndex_dtype": "int32_t", "state_scale_type": "void", "enable_pdl": "false"},
    **{"dim": 64, "dstate": 128, "heads_per_group": 8, "num_groups": 8},
    **{"npredicted": 4, "max_window": 4, "philox_rounds": 0},
}
NVCC_FLAGS = [
    *(
        "-w",
        "-Xlinker=-s",
        "-shared",
        "-Xcompiler=-fPIC",
        "-std=c++17",
        "-O3",
        "-DNDEBUG",
        "-use_fast_math",
    ),
    *("--expt-relaxed-constexpr", "-static-global-template-stub=false", "--compress-mode=size"),
    *(f"-DFLASHINFER_ENABLE_{name}" for name in ("F16", "BF16", "FP8_E4M3", "FP8_E5M2")),
]


def download(name: str, folder: Path, python: str) -> zipfile.ZipFile:
    version = VERSIONS[name.partition("-libs")[0]]
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (34, 28, 27, 17)]
    options = ["-q", "--no-deps", "--only-binary=:all:", f"--python-version={python}", *platforms]
    print(f"fetching {name} {version}", flush=True)
    pip = [sys.executable, "-m", "pip", "download", *options, "-d", folder / name]
    subprocess.run([*pip, f"{name}=={version}"], check=True)
    return zipfile.ZipFile(next((folder / name).glob("*.whl")))


def extract(wheel: zipfile.ZipFile, prefixes: tuple[str, ...], folder: Path) -> None:
    names = [name for name in wheel.namelist() if name.startswith(prefixes)]
    wheel.extractall(folder, [name for name in names if not OTHER_HARDWARE.search(name)])


def pack_cute(wheels: list[zipfile.ZipFile], tree: Path, archive: Path) -> None:
    print("packing FlashInfer's compiler, which takes minutes", flush=True)
    for wheel in wheels:
        needed = [n for n in wheel.namelist() if not ("/iket/" in n and n.endswith(".so"))]
        wheel.extractall(tree, needed)
    xz = "xz --x86 --lzma2=preset=6,dict=128MiB"
    subprocess.run(["tar", "-C", tree, "-I", xz, "-cf", archive, "."], check=True)


def build_mamba2(
    flashinfer: zipfile.ZipFile, ffi: zipfile.ZipFile, tree: Path, folder: Path, arch: str
) -> None:
    """Compile the two CUDA kernels behind SGLang's Mamba2 ring, with FlashInfer's own flags."""
    data = "flashinfer/data/"
    includes = [data + "include", data + "cutlass/include", data + "spdlog/include"]
    includes += [data + "cccl/" + part for part in ("cub", "libcudacxx/include", "thrust")]
    kernels = ("checkpointing_ssu", "replayssm_materialize")
    sources = [data + "csrc/" + name for name in (*kernels, "tvm_ffi_utils.h")]
    extract(flashinfer, (*includes, *sources), tree)
    extract(ffi, ("tvm_ffi/include",), tree)
    csrc = tree / data / "csrc"
    for kernel in kernels:
        print(f"compiling {kernel}", flush=True)
        template = (csrc / f"{kernel}_customize_config.jinja").read_text()
        config = re.sub(r"{{ (\w+) }}", lambda match: str(MAMBA2_SETTINGS[match[1]]), template)
        (csrc / f"{kernel}_config.inc").write_text(config)
        command = ["nvcc", *NVCC_FLAGS, f"-gencode=arch=compute_{arch},code=sm_{arch}"]
        command += [f"-I{tree / path}" for path in (*includes, "tvm_ffi/include")]
        command += [*map(str, csrc.glob(f"{kernel}*.cu")), "-o", str(tree / f"{kernel}.so")]
        subprocess.run(command, check=True)
    libraries = [f"{kernel}.so" for kernel in kernels]
    subprocess.run(["tar", "-C", tree, "-cJf", folder / "mamba2.tar.xz", *libraries], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("folder", type=Path, help="the benchmarks look in $PEERS, or in .peers")
    parser.add_argument("--triton-only", action="store_true", help="no FlashInfer: seconds, 2 MB")
    parser.add_argument("--arch", default="90a", help="of the GPU to be timed (default: 90a)")
    parser.add_argument("--python", default=PYTHON, help="version that will run the benchmarks")
    args = parser.parse_args()
    folder = args.folder.resolve()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for peer in ("sglang", "fla-core"):
            extract(download(peer, scratch, args.python), FILES[peer], folder)
        if args.triton_only:
            return
        flashinfer = download("flashinfer-python", scratch, args.python)
        extract(flashinfer, FILES["flashinfer-python"], folder)
        compiler = [download(part, scratch, args.python) for part in CUTE_COMPILER]
        pack_cute(compiler, scratch / "cute", folder / f"{cute_name(args.python)}.tar.xz")
        if shutil.which("nvcc"):
            build_mamba2(flashinfer, compiler[-1], scratch / "cuda", folder, args.arch)
        else:
            print("nvcc is not on the PATH, so SGLang's Mamba2 ring is left out")


if __name__ == "__main__":
    main()
