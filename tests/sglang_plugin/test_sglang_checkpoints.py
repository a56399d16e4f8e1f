"""The tests of SGLang can fail: their checkpoints show a wrong state, and their measure sees it."""

import pytest
import torch

pytest.importorskip("transformers")

import verdict
from checkpoints import LIKELY, TARGETS

PROMPTS = torch.randint(8, (6, 12), generator=torch.Generator().manual_seed(0))


def answers(model, forget):
    """Greedy answers. `forget` keeps the last token but one out of the recurrent states alone."""
    cache = model(PROMPTS[:, :-2], use_cache=True).past_key_values
    layers = [layer for layer in cache.layers if getattr(layer, "recurrent_states", None)]
    states = [layer.recurrent_states[0] for layer in layers]
    before = {n: state.clone() for n, state in enumerate(states) if state is not None}
    assert len(before) == 2
    model(PROMPTS[:, -2:-1], past_key_values=cache)
    for n, state in before.items() if forget else ():
        layers[n].recurrent_states[0].copy_(state)
    steps, tokens = [], PROMPTS[:, -1:]
    for _ in range(12):
        steps.append(model(tokens, past_key_values=cache).logits[:, -1].log_softmax(-1).max(-1))
        tokens = steps[-1].indices[:, None]
    logprobs, tokens = (torch.stack(part, 1).tolist() for part in zip(*steps, strict=True))
    rows = zip(PROMPTS.tolist(), tokens, logprobs, strict=True)
    return [dict(zip(("prompt", "tokens", "logprobs"), row, strict=True)) for row in rows]


@pytest.mark.filterwarnings("ignore:`past_key_values`")  # the oldest release has no other name
@pytest.mark.parametrize("name", TARGETS)
def test_one_token_missing_from_the_state_changes_the_answers(name):
    model = verdict.reference_model(name, "float16")
    right, wrong = answers(model, forget=False), answers(model, forget=True)
    assert {token for answer in right for token in answer["tokens"]} == set(range(LIKELY))
    assert max(verdict.distance(model, answer).implied_error for answer in right) < 1e-4
    distances = [verdict.distance(model, answer) for answer in wrong]
    assert max(found.error for found in distances) > verdict.WRONG_STATE
    assert sum(found.error > verdict.LARGEST_BOUND["float16"] for found in distances) >= 5
    assert any(found.regret > 0 for found in distances)
