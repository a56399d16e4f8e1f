"""What a `Sampling` should do, by transformers' own logits processors."""

import pytest
import torch

transformers = pytest.importorskip("transformers")


def distribution(sampling, logits, prompt, output):
    """The next token's probabilities. The two penalties that transformers lacks follow vLLM."""
    seen, scores = torch.tensor([prompt + output]), logits[None].float().cpu()
    scores = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(
        seen, scores
    )
    for token in set(output):
        scores[0, token] -= sampling.presence_penalty + sampling.frequency_penalty * output.count(
            token
        )
    if not sampling.temperature:
        return torch.eye(len(logits))[scores.argmax()]
    for processor in (
        transformers.TemperatureLogitsWarper(float(sampling.temperature)),
        transformers.TopKLogitsWarper(sampling.top_k or len(logits)),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ):
        scores = processor(seen, scores)
    return scores[0].softmax(-1)


def misfit(requests, logits_of):
    """How many standard deviations the tokens lie from their distributions, in the worst respect.

    Each respect is a number that every token has, and its sum over the outputs is about normal.
    `logits_of` gives a row for each token of a request's output.
    """
    excess = variance = 0
    for request in requests:
        for length, logits in enumerate(logits_of(request)):
            token, before = request.output[length], request.output[:length]
            due = distribution(request.sampling, logits, request.prompt, before)
            if not due[token]:
                return torch.inf
            ids, counts = (
                torch.arange(len(due)),
                torch.tensor(before).long().bincount(minlength=len(due)),
            )
            surprise, is_repeat = (
                -due.clamp(min=1e-30).log(),
                ids == request.tokens()[len(request.prompt) + length - 1],
            )
            respects = torch.stack([ids, surprise, due == due.max(), counts, counts > 0, is_repeat])
            respects -= (respects @ due)[:, None]
            excess, variance = excess + respects[:, token], variance + respects.square() @ due
    return float((excess.abs() / variance.sqrt()).max())


#: A right sampler passes this in one of six respects about three times in a thousand.
FITS = 3.5
