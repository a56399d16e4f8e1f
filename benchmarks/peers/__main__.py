"""Fetch the peers' wheels from PyPI and keep the parts that are timed, in a folder of about 60 MB.

Keep that folder out of git. The peers are there to be timed, never to be copied from.
Archives that the folder already holds are not built again.
"""

import argparse
import ast
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from benchmarks.peers import PYTHON, VERSIONS, cute_name, libraries

OPS, VLLM_OPS = "sglang/kernels/ops/", "vllm/model_executor/layers/mamba/ops/"
GDN_PROMPTS = "flashinfer/gdn_kernels/delta_rule_dsl/"
GDN_PROMPT_MODULES = (
    *("alpha", "collective_inverse_hmma", "collective_store_tma", "custom_compile_cache"),
    *("delta_rule_cp_sm90", "delta_rule_sm90", "helpers", "schedule", "varlen_helper"),
)
FILES = {
    "sglang": (
        "sglang/kernels/numerics.py",
        OPS + "attention/fla/fused_recurrent.py",
        OPS + "attention/fla/kda_packed_decode_rowstream.py",
        OPS + "attention/fla/op.py",
        OPS + "attention/kda_decode_mtp.py",
        OPS + "attention/kda_packed_decode.py",
        OPS + "attention/linear/fused_recurrent_linear_replayssm.py",
        OPS + "attention/linear/fused_sigmoid_gating_recurrent.py",
        OPS + "attention/linear/gdn_replayssm_spec_decode.py",
        OPS + "attention/linear/gdn_replayssm_spec_fold.py",
        OPS + "attention/linear/kda_replayssm_spec_decode.py",
        OPS + "mamba/causal_conv1d_triton.py",
        OPS + "mamba/mamba2_replayssm_spec.py",
        OPS + "mamba/mamba_state_scatter_triton.py",
        OPS + "mamba/triton_ops/autotune.py",
        OPS + "mamba/triton_ops/mamba_ssm.py",
        OPS + "mamba/triton_ops/ssd_",
        OPS + "memory/ptr_table.py",
    ),
    "vllm": (
        VLLM_OPS + "causal_conv1d.py",
        VLLM_OPS + "mamba_ssm.py",
        VLLM_OPS + "replayssm_config.py",
        VLLM_OPS + "selective_state_update_replayssm_",
        *(VLLM_OPS + "ssd_" + name for name in ("bmm", "chunk_", "combined", "state_passing")),
        VLLM_OPS + "triton_helpers.py",
        "vllm/third_party/flash_linear_attention/ops/fused_recurrent",
        "vllm/third_party/flash_linear_attention/ops/op.py",
    ),
    "fla-core": (
        "fla/__init__.py",
        "fla/backends.py",
        "fla/modules/causal_conv1d/",
        "fla/modules/norm/",
        "fla/ops/common/",
        "fla/ops/cp/",
        "fla/ops/gated_delta_rule/",
        "fla/ops/gla/chunk.py",
        "fla/ops/kda/chunk",
        "fla/ops/kda/fused_recurrent.py",
        "fla/ops/utils/",
        "fla/utils/",
    ),
    "flashinfer-python": (
        "flashinfer/experimental/kda_ucache_flush/kda_decode_bf16_wy_ucache_flush.py",
        "flashinfer/gdn_kernels/cute_dsl_cache_naming.py",
        *(f"{GDN_PROMPTS}{name}.py" for name in GDN_PROMPT_MODULES),
        "flashinfer/gdn_kernels/device_target.py",
        "flashinfer/gdn_kernels/gdn_decode_bf16_wy_ucache_flush.py",
        "flashinfer/gdn_kernels/qk_l2norm.py",
        "flashinfer/mamba/checkpointing_ssu.py",
        "flashinfer/mamba/replayssm_materialize.py",
    ),
}
#: SGLang's default replay lies in a module that imports the whole engine. These parts are kept.
REPLAY_SOURCE = "sglang/srt/layers/attention/hybrid_linear_attn_backend.py"
REPLAY_PARTS = re.compile(
    r"import (torch|triton)|from typing|_REPLAY_USE_PTX =|def _(mul_rn|fma_rn|decay_rank1|recon)"
)
OTHER_HARDWARE = re.compile(r"triton_ascend(?!/__init__)")
UNUSED = re.compile(r"/iket/.*\.so$|^tvm_ffi/(3rdparty/libbacktrace|src)/")
CUTE_COMPILER = [
    *(f"nvidia-cutlass-dsl{part}" for part in ("", "-libs-base", "-libs-core", "-libs-cu13")),
    "apache-tvm-ffi",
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


def excerpt(source: str, wanted: re.Pattern[str]) -> str:
    """The module's statements whose first line, after any decorators, matches."""
    lines = source.splitlines()
    kept = [node for node in ast.parse(source).body if wanted.match(lines[node.lineno - 1])]
    return "\n\n".join(map(ast.unparse, kept)) + "\n"


def pack(tree: Path, archive: Path) -> None:
    partial = archive.with_suffix(".partial")
    xz = "xz --x86 --lzma2=preset=6,dict=256MiB"  # The compiler's two libraries are much alike.
    subprocess.run(["tar", "-C", tree, "-I", xz, "-cf", partial, "."], check=True)
    partial.replace(archive)


def pack_cute(wheels: list[zipfile.ZipFile], tree: Path, archive: Path) -> None:
    print("packing the CuTe compiler, which takes minutes", flush=True)
    for wheel in wheels:
        wheel.extractall(tree, [name for name in wheel.namelist() if not UNUSED.search(name)])
    pack(tree, archive)


def build_libraries(wheels: list[zipfile.ZipFile], tree: Path, folder: Path, arch: str) -> None:
    for wheel in wheels:
        extract(wheel, libraries.SOURCES, tree)
    for library in libraries.ALL:
        if not (archive := folder / f"{library.name}.tar.xz").exists():
            print(f"compiling {library.name}", flush=True)
            (out := tree / library.name).mkdir()
            library.build(tree, out / "library.so", arch)
            pack(out, archive)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("folder", type=Path, help="the benchmarks look in $PEERS, or in .peers")
    parser.add_argument("--triton-only", action="store_true", help="no CuTe or CUDA: seconds, 2 MB")
    parser.add_argument("--arch", default="90a", help="of the GPU to be timed (default: 90a)")
    parser.add_argument("--python", default=PYTHON, help="version that will run the benchmarks")
    args = parser.parse_args()
    folder = args.folder.resolve()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        peers = [peer for peer in FILES if not (args.triton_only and peer == "flashinfer-python")]
        wheels = {peer: download(peer, scratch, args.python) for peer in peers}
        for peer, wheel in wheels.items():
            extract(wheel, FILES[peer], folder)
        replay = excerpt(wheels["sglang"].read(REPLAY_SOURCE).decode(), REPLAY_PARTS)
        (folder / OPS / "replay.py").write_text(replay)
        if args.triton_only:
            return
        compiler = [download(part, scratch, args.python) for part in CUTE_COMPILER]
        if not (archive := folder / f"{cute_name(args.python)}.tar.xz").exists():
            pack_cute(compiler, scratch / "cute", archive)
        if shutil.which("nvcc"):
            build_libraries([*wheels.values(), compiler[-1]], scratch / "cuda", folder, args.arch)
        else:
            print("nvcc is not on the PATH, so the peers that are written in CUDA are left out")


if __name__ == "__main__":
    main()
