"""Whatever is drafted, the tokens are those of transformers' own greedy `generate`."""

import os
from contextlib import suppress

import pytest
import torch

from hybridstate import ConfigError
from hybridstate.integrations.transformers import CachedModel, generate, load_mtp, make_worker
from hybridstate.spec import DraftModelDrafter, MTPDrafter, Stats, SuffixDrafter
from tests.harness.tiny_models import (
    ATTENTION_ONLY,
    MAX_WIDTH,
    PROMPTS,
    expected,
    greedy,
    sibling,
    tiny_head,
    tiny_model,
    transformers,
    variant,
)

pytestmark = pytest.mark.filterwarnings("ignore:running without CUDA graphs")

QWENS = ["qwen3_5", "qwen3_5_moe", "qwen3_5_vision", "qwen3_next"]
FAMILIES = [*QWENS, "nemotron_h", "granite"]
#: These run fewer tokens, to keep the tests short.
FURTHER = ["olmo_hybrid", "bamba", "falcon_h1", "zamba2", "mamba2", "kimi_linear", "ling"]
PAGE_SIZES = [1, 64, 256]


def right_tokens(family):
    if family in FAMILIES:
        return expected(family)
    return expected(family, 32 if family in FURTHER else 12)


def make_drafter(kind, family, device, tree):
    shape = {"depth": 3, "top_k": 2, "width": 6} if tree else {"depth": 3}
    if kind == "model":
        return DraftModelDrafter(CachedModel(sibling(tiny_model(family, device))), **shape)
    if kind == "mtp":
        return MTPDrafter(tiny_head(family, device, 1 + tree), **shape | {"depth": 2})
    return SuffixDrafter()


@pytest.mark.parametrize("rollback", ["ring", "snapshot"])
@pytest.mark.parametrize(
    "family, kind",
    [(f, k) for f in FAMILIES for k in ("suffix", "model", "mtp") if k != "mtp" or f in QWENS],
)
def test_speculation_gives_the_plain_tokens(family, kind, rollback, device):
    turn = FAMILIES.index(family) + (rollback == "ring")  # shapes and page sizes take turns
    count = 32 if family == "qwen3_5_vision" else 256  # the wrapper of a family that is run in full
    stats = Stats()
    tokens = generate(
        tiny_model(family, device),
        PROMPTS,
        max_new_tokens=count,
        drafter=make_drafter(kind, family, device, tree=turn % 2),
        stats=stats,
        rollback=rollback,
        page_size=PAGE_SIZES[turn % 3],
        max_width=MAX_WIDTH,
        max_step_tokens=200,
    )
    assert tokens == [row[:count] for row in expected(family)]
    assert stats.accepted >= count // 32
    assert stats.drafted - stats.accepted >= count // 8
    assert stats.new_tokens == count * len(PROMPTS)
    if device == "cuda" and family not in ("qwen3_5_moe", "qwen3_next"):
        assert stats.graph_steps >= stats.steps - 3


@pytest.mark.parametrize("family", FURTHER)
@pytest.mark.parametrize("rollback, tree", [("ring", False), ("ring", True), ("snapshot", True)])
def test_further_families_speculate_and_draft(family, rollback, tree, device):
    model, stats = tiny_model(family, device), Stats()
    options = {"rollback": rollback, "max_width": MAX_WIDTH, "max_step_tokens": 200, "stats": stats}
    tokens = generate(model, PROMPTS, 32, make_drafter("model", family, device, tree), **options)
    assert tokens == right_tokens(family)
    assert stats.drafted > stats.accepted > 32


@pytest.mark.parametrize("family", [*FAMILIES, *FURTHER, *ATTENTION_ONLY])
def test_plain_decoding_gives_the_plain_tokens(family, device):
    tokens = generate(tiny_model(family, device), PROMPTS, 12, max_width=MAX_WIDTH)
    assert tokens == [row[:12] for row in right_tokens(family)]


def test_dt_limits_hold_for_every_token():
    model, prompt = variant("granite", time_step_limit=(0.3, 0.4)), PROMPTS[1:2]
    # transformers can leave the limit out when it decodes from its cache.
    right = greedy(model, prompt, 12, use_cache=False)
    assert generate(model, prompt, 12, SuffixDrafter()) == right
    assert right[0] != expected("granite")[1][:12]


@pytest.mark.parametrize(
    "small, family, top_k",
    [
        ("qwen3", "qwen3_5", 1),
        ("qwen3", "qwen3_5", 2),
        ("qwen3", "mamba2", 1),
        ("mamba2", "bamba", 2),
    ],
)
def test_a_model_drafts_for_one_with_other_kinds_of_layer(small, family, top_k, device):
    drafter = DraftModelDrafter(CachedModel(tiny_model(small, device)), depth=2, top_k=top_k)
    tokens = generate(tiny_model(family, device), PROMPTS, 16, drafter, max_width=MAX_WIDTH)
    assert tokens == [row[:16] for row in right_tokens(family)]


@pytest.mark.parametrize("family", [*FAMILIES, *FURTHER])
def test_one_rejected_token_left_in_the_recurrent_state_changes_the_tokens(family, device):
    worker = make_worker(tiny_model(family, device), max_tokens=128, max_width=MAX_WIDTH)
    prompt, right = PROMPTS[2], right_tokens(family)[2]
    request, spoiled = worker.submit(prompt, 24), worker.submit([*prompt, right[0] ^ 1], 24)
    worker.step()
    slots = [worker.cache.slot(request), worker.cache.slot(spoiled)]
    worker.cache.flush()
    worker.cache.buffers["ssm"][:, slots[0]] = worker.cache.buffers["ssm"][:, slots[1]]
    worker.cancel(spoiled)
    worker.run()
    assert request.output[0] == right[0]
    assert request.output != right[:24]


@pytest.mark.skipif("HYBRIDSTATE_MODEL" not in os.environ, reason="set HYBRIDSTATE_MODEL")
def test_a_real_checkpoint(device):
    name = os.environ["HYBRIDSTATE_MODEL"]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    model.generation_config = transformers.GenerationConfig()  # no penalties and no early end
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = tokenizer("Count the sheep: one sheep, two sheep, three sheep. " * 60).input_ids
    prompts = [text[:length] for length in (1, 63, 300)]
    right = [greedy(model, [prompt], 256)[0] for prompt in prompts]
    drafters = [SuffixDrafter()]
    with suppress(ConfigError):  # not every checkpoint has MTP layers
        drafters.append(MTPDrafter(load_mtp(model)))
    for drafter in drafters:
        for rollback in ("ring", "snapshot"):
            stats = Stats()
            options = {"stop_tokens": [], "rollback": rollback, "stats": stats}
            assert generate(model, prompts, 256, drafter, **options) == right
            assert stats.accepted > 0
