"""An SGLang plugin for the tests alone: it counts what the engine does, and can spoil a promote."""

import importlib.util
import json
import os
import sys
from collections import Counter
from pathlib import Path

import torch

from tests.integrations.engines.traffic import RETRACTED
from tests.integrations.sglang.cases import TRACK

SCHEDULER = "sglang.srt.managers.scheduler"
#: Libraries that the packed SGLang lacks, and what must say no for it to start without them. These
#: choose a faster product for Kimi's MLP, and rehearse sampling for DFlash, which is greedy here.
OPTIONAL = {
    "cutlass": "sglang.srt.layers.dual_gemm.DualGemm._select_mode",
    "flashinfer": "sglang.srt.speculative.dflash_utils.is_dflash_sampling_verify_available",
}

forwards = Counter()
# These hold device tensors, since a sync would hide the overlap scheduler's races.
later_branches, inner_checkpoints = [], []


def count_forward(output, runner, forward_batch, *_, **__):
    if not runner.is_draft_worker:
        batch = forward_batch
        # By now SGLang has renamed a mixed batch's mode.
        mode = "MIXED" if batch.eager_mixed_as_extend else batch.forward_mode.name
        forwards[mode, bool(output.can_run_graph), batch.batch_size] += 1


def count_paths(target_worker, batch, accept_lens, accept_index, *_, **__):
    if accept_index.numel():
        # Node 1 is the root's first child, so a path that goes on by another left the first branch.
        second_node = accept_index[:, 1] - accept_index[:, 0]
        later_branches.append(((accept_lens > 1) & (second_node > 1)).sum())
        to_checkpoint = TRACK - batch.seq_lens % TRACK
        inner_checkpoints.append(((to_checkpoint > 1) & (to_checkpoint <= accept_lens)).sum())


def force_retraction(scheduler, batch):
    """Turn SGLang's own switch on while requests that ask for it are running."""
    sys.modules[SCHEDULER].TEST_RETRACT = any(r.rid.startswith(RETRACTED) for r in batch.reqs)


def save_counts(*_, **__):
    counts = {
        "forwards": [[*key, count] for key, count in sorted(forwards.items())],
        "later_branches": int(sum(later_branches)),
        "inner_checkpoints": int(sum(inner_checkpoints)),
    }
    Path(os.environ["PROBE_COUNTS"]).write_text(json.dumps(counts))


def spoil_promote(keyword):
    """Name the node before the right one. The root has none before it, and -1 means no node."""
    from hybridstate import SlotCacheManager

    promote = SlotCacheManager.promote

    def off_by_one(*arguments, **options):
        if (nodes := options.get(keyword)) is not None:
            options[keyword] = torch.where(nodes > 0, nodes - 1, nodes)
        return promote(*arguments, **options)

    SlotCacheManager.promote = off_by_one


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    runner = "sglang.srt.model_executor.model_runner.ModelRunner"
    commit = "sglang.srt.speculative.spec_utils.commit_mamba_states_after_verify"
    HookRegistry.register(f"{runner}.forward", count_forward, HookType.AFTER)
    for target, hook in {
        commit: count_paths,
        f"{SCHEDULER}.Scheduler.update_running_batch": force_retraction,
        f"{SCHEDULER}.Scheduler.flush_cache": save_counts,
    }.items():
        HookRegistry.register(target, hook, HookType.BEFORE)
    for library, target in OPTIONAL.items():
        if not importlib.util.find_spec(library):
            HookRegistry.register(target, lambda *_: None, HookType.REPLACE)
    if keyword := os.environ.get("PROBE_FAULT"):
        spoil_promote(keyword)


def install(folder):
    """Make the entry point visible to a process with `folder` on its path."""
    info = Path(folder, "hybridstate_probe-0.dist-info")
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: hybridstate-probe\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[sglang.srt.plugins]\nprobe = {__name__}:register\n")
