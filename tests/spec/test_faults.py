"""What goes wrong for one request ends that request alone, and is raised."""

import pytest
import torch

from hybridstate import StepError
from hybridstate.spec import Draft, Drafter, Sampling, accept_sampled
from tests.harness.tiny_models import assert_idle
from tests.spec.toys import VOCABULARY, Ahead, counted, counting_worker

SAMPLINGS = [None, Sampling(1e-60), Sampling(), Sampling(0.7, top_k=3, top_p=0.9)]


class Spoiling(Drafter):
    """Drafts the right tokens, but for a fault in the row of request 1."""

    def __init__(self, fault, device):
        self.fault, self.device = fault, device

    def draft(self, requests):
        rows = [[0, *counted(request.output[-1], 3)] for request in requests]
        bad = [row for row, request in enumerate(requests) if request.number == 1]
        if not isinstance(self.fault, dict):
            return [self.fault if row in bad else rows[row][1:] for row in range(len(rows))]
        tokens = torch.tensor(rows, device=self.device)
        fields = {
            "parents": torch.arange(-1, 3, device=self.device).repeat(len(rows), 1),
            "probs": torch.nn.functional.one_hot(tokens, VOCABULARY).float(),
            "widths": [4] * len(rows),
        }
        for row in bad:
            for name, spoil in self.fault.items():
                fields[name][row] = spoil(fields[name][row])
        return Draft(tokens, **fields)


def serve(worker):
    """Step until idle. Returns the errors, and the tokens that the steps returned."""
    errors, returned = [], {}
    while not worker.idle:
        try:
            for request, tokens in worker.step().items():
                returned.setdefault(request, []).extend(tokens)
        except StepError as error:
            errors.append(str(error))
    return errors, returned


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(
    "fault, message",
    [
        ([1, 2, 3, 4], "width"),
        ([VOCABULARY], "each token"),
        (None, "list of token ids"),
        ({"widths": lambda width: 5}, "widths"),
        ({"parents": lambda parents: parents.flip(0)}, "not a tree"),
        ({"parents": lambda parents: parents.clamp(min=0)}, "not a tree"),
        ({"parents": lambda parents: parents.clamp(max=-1)}, "not a tree"),
        ({"probs": lambda probs: probs.log_softmax(-1)}, "log-probabilities"),
        ({"probs": lambda probs: probs * 2}, "sum to 1"),
        ({"probs": lambda probs: probs / 0}, "sum to 1"),
    ],
)
def test_a_bad_draft_ends_its_own_request(fault, message, graphs, captures, device):
    worker = counting_worker(device, Spoiling(fault, device), sampling=Sampling(), graphs=graphs)
    short, bad, long = (worker.submit([start], count) for start, count in [(0, 3), (1, 9), (2, 30)])
    (error,), returned = serve(worker)
    assert message in error
    assert message in bad.error
    assert (bad.output, bad.finish_reason) == ([2], "error")
    assert short.output == returned[short] == counted(0, 3)
    assert long.output == returned[long] == counted(2, 30)
    assert_idle(worker)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("drafter", [None, Ahead])
@pytest.mark.parametrize(
    "cells, value", [(5, torch.nan), (5, torch.inf), (slice(None), -torch.inf)]
)
def test_logits_that_are_not_finite_end_their_own_request(cells, value, drafter, sampling, device):
    worker = counting_worker(device, drafter and drafter(), sampling=sampling)
    worker.model.logits[:, 0] = -torch.inf  # A token that is merely ruled out is no fault.
    worker.model.logits[10, cells] = value
    at_once, later, sound = (worker.submit(prompt, 8) for prompt in ([10], [7], [10, 11]))
    errors, _ = serve(worker)
    assert len(errors) == 2
    assert all("not finite" in error for error in errors)
    assert (at_once.output, at_once.finish_reason) == ([], "error")
    assert (later.output, later.finish_reason) == ([8, 9, 10], "error")
    assert (sound.output, sound.finish_reason) == (counted(11, 8), "length")
    assert_idle(worker)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_logits_after_a_rejected_draft_do_not_matter(sampling, device):
    drafter = Drafter()
    drafter.draft = lambda requests: [[30, 30]]
    worker = counting_worker(device, drafter, sampling=sampling)
    worker.model.logits[30] = torch.nan
    request = worker.submit([0], 6)
    worker.run()
    assert request.output == counted(0, 6)


@pytest.mark.parametrize("sampling", SAMPLINGS[1:])
def test_sampled_acceptance_makes_no_token_of_logits_that_are_not_finite(sampling):
    logits = torch.tensor([[[0, 99.0], [torch.nan, 0], [0, 0]]])
    assert accept_sampled([[0, 1, 0]], logits, sampling=sampling).tokens.tolist() == [[1, -1, -1]]


def test_sampled_acceptance_refuses_what_would_skew_it():
    logits = torch.zeros(1, 2, 4)
    with pytest.raises(StepError, match="log-probabilities"):
        accept_sampled([[0, 1]], logits, draft_probs=logits.log_softmax(-1))
    with pytest.raises(StepError, match="float32"):
        accept_sampled([[0, 1]], logits, noise=torch.rand(1, 2, 2).bfloat16())


def test_a_top_k_of_zero_keeps_every_token():
    logits = torch.arange(4.0)
    torch.testing.assert_close(Sampling(top_k=0).probabilities(logits), logits.softmax(-1))
