"""The engines' tests can fail: their checkpoints show a wrong state, and their measure sees it."""

import pytest
import torch

pytest.importorskip("transformers")

from tests.integrations.engines import verdict
from tests.integrations.engines.checkpoints import LIKELY, TARGETS

PROMPTS = torch.randint(8, (6, 1, 12), generator=torch.Generator().manual_seed(0))


def answer(model, prompt, forget):
    """A greedy answer. `forget` keeps the last token but one out of the recurrent states alone."""
    cache = model(prompt[:, :-2], use_cache=True).past_key_values
    layers = [layer for layer in cache.layers if getattr(layer, "recurrent_states", None)]
    states = [layer.recurrent_states[0] for layer in layers]
    before = {n: state.clone() for n, state in enumerate(states) if state is not None}
    assert len(before) == 2
    model(prompt[:, -2:-1], past_key_values=cache)
    for n, state in before.items() if forget else ():
        layers[n].recurrent_states[0].copy_(state)
    steps, tokens = [], prompt[:, -1:]
    for _ in range(12):
        steps.append(model(tokens, past_key_values=cache).logits[:, -1].log_softmax(-1).max(-1))
        tokens = steps[-1].indices[:, None]
    logprobs, tokens = (torch.cat(part).tolist() for part in zip(*steps, strict=True))
    return {"prompt": prompt[0].tolist(), "tokens": tokens, "logprobs": logprobs}


@pytest.mark.filterwarnings("ignore:`past_key_values`")  # the oldest release has no other name
@pytest.mark.parametrize("name", TARGETS)
def test_one_token_missing_from_the_state_changes_the_answers(name):
    model = verdict.reference_model(name, "float16")
    # One at a time, since transformers 5.17 decodes a batch of Falcon-H1 wrongly.
    right, wrong = ([answer(model, p, forget) for p in PROMPTS] for forget in (False, True))
    assert {token for each in right for token in each["tokens"]} == set(range(LIKELY))
    assert max(verdict.distance(model, each).implied_error for each in right) < 1e-4
    distances = [verdict.distance(model, each) for each in wrong]
    assert max(found.error for found in distances) > verdict.WRONG_STATE
    assert sum(found.error > verdict.LARGEST_BOUND["float16"] for found in distances) >= 5
    assert any(found.regret > 0 for found in distances)
