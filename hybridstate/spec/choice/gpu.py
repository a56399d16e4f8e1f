"""Penalties and the filters' cutoff in Triton. `twins.py` says what each function returns.

The cutoff is found by a search, with a program for each node. A pass reads only the chunks whose
best score reaches its pivot. Under top-k those are about k chunks, whatever the vocabulary.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybridstate.spec.choice.settings import Settings

#: The distance between two rows' values in a column of the settings.
STRIDE = tl.constexpr(len(Settings._fields))
INFINITY = tl.constexpr(float("inf"))
#: The tokens that a program penalises, and the chunks that one reads at a time.
TOKENS, TILE = tl.constexpr(2048), tl.constexpr(8)
#: The tiles that are on their way from memory at once.
STAGES = tl.constexpr(5)
#: The passes whose pivot may be a guess. Later ones halve the range, which is sure to end soon.
GUESSES = tl.constexpr(12)


@triton.jit(do_not_specialize=["width"])
def _penalise(
    logits: tl.tensor,
    scores: tl.tensor,
    marks: tl.tensor,
    lines: tl.tensor,
    repetition: tl.tensor,
    presence: tl.tensor,
    frequency: tl.tensor,
    width: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:
    node = tl.program_id(0).to(tl.int64)
    row = node // width
    tokens = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    inside = tokens < VOCABULARY
    logit = tl.load(logits + node * VOCABULARY + tokens, inside, 0).to(tl.float32)
    mark = tl.load(marks + tl.load(lines + row) * VOCABULARY + tokens, inside, 0)
    factor = tl.where(mark > 0, tl.load(repetition + row * STRIDE), 1.0)
    logit = tl.where(logit < 0, logit * factor, tl.div_rn(logit, factor))
    penalty = tl.load(frequency + row * STRIDE) * (mark >> 1).to(tl.float32)
    penalty += tl.where(mark > 1, tl.load(presence + row * STRIDE), 0.0)
    tl.store(scores + node * VOCABULARY + tokens, logit - penalty, inside)


def penalise(logits: Tensor, marks: Tensor, lines: Tensor, settings: Settings) -> Tensor:
    rows, width, vocabulary = logits.shape
    scores = logits.new_empty(logits.shape, dtype=torch.float32)
    penalties = settings.repetition, settings.presence, settings.frequency
    with torch.cuda.device_of(logits):  # Triton launches on the current device.
        _penalise[rows * width, triton.cdiv(vocabulary, TOKENS.value)](
            logits.contiguous(), scores, marks, lines.contiguous(), *penalties, width, vocabulary,
            enable_fp_fusion=False,
        )  # fmt: skip
    return scores


class Node(NamedTuple):
    """One node's vocabulary."""

    #: Pointers to its scores, and to the numbers of its chunks from the best down.
    scores: Any
    order: Any
    #: Each chunk's best score in that order, the best of all, and one over the temperature.
    peaks: Any
    peak: Any
    scale: Any


@triton.jit
def _load_tile(node: Node, first: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> tuple:
    """From rank `first` on, the best `count` chunks: their numbers, scores and weights."""
    ranks = first + tl.arange(0, TILE)
    chunks = tl.load(node.order + ranks, ranks < count, 0).to(tl.int32)
    places = chunks[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    values = tl.load(node.scores + places, (ranks < count)[:, None], -INFINITY).to(tl.float32)
    return chunks, values, tl.exp((values - node.peak) * node.scale)


@triton.jit
def _measure(node: Node, pivot: tl.tensor, BY_WEIGHT: tl.constexpr, SIZE: tl.constexpr) -> tuple:
    """The count or weight of the scores from `pivot` up, the lowest of them, and the best other."""
    count = tl.sum((node.peaks >= pivot).to(tl.int32))
    amount = tl.zeros((TILE, SIZE), tl.float32)
    lowest = tl.full((TILE, SIZE), INFINITY, tl.float32)
    other = tl.full((TILE, SIZE), -INFINITY, tl.float32)
    for first in tl.range(0, count, TILE, num_stages=STAGES):
        _, values, weights = _load_tile(node, first, count, SIZE)
        reaches = values >= pivot
        if BY_WEIGHT:
            amount += tl.where(reaches, weights, 0.0)
        else:
            amount += reaches.to(tl.float32)
        lowest = tl.minimum(lowest, tl.where(reaches, values, INFINITY))
        other = tl.maximum(other, tl.where(reaches, -INFINITY, values))
    unread = tl.max(tl.where(node.peaks < pivot, node.peaks, -INFINITY))
    return tl.sum(amount), tl.min(lowest), tl.maximum(tl.max(other), unread)


@triton.jit
def _pivot(low: tl.tensor, high: tl.tensor, guess: tl.tensor) -> tl.tensor:
    """A score above `low` and up to `high`: next to `guess`, or midway if that is far off."""
    span = high - low
    is_near = (guess > low - 0.25 * span) & (guess < high + 0.25 * span)
    pivot = tl.where(is_near, tl.maximum(guess, low + 1e-3 * span), 0.5 * low + 0.5 * high)
    return tl.where((low < pivot) & (pivot < high), pivot, high)


@triton.jit
def _search(
    node: Node, low: tl.tensor, goal: tl.tensor, total: tl.tensor, BY_WEIGHT: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest score from which the count or weight reaches `goal`, but at least `low`.

    Each pass moves a bound past the pivot and onto a score, so the loop ends for any input, and
    the pivots do not change the result. The log odds of the amount are nearly linear in the score,
    so the line through the last two passes guesses well.
    """
    high, passes = node.peak, 0
    unknown = tl.full((), INFINITY, tl.float32)
    guess, last_score, last_miss = unknown, unknown, unknown
    while low < high:
        amount, lowest, other = _measure(node, _pivot(low, high, guess), BY_WEIGHT, SIZE)
        low = tl.where(amount >= goal, lowest, low)
        high = tl.where(amount >= goal, high, other)
        score, passes, guess = 0.5 * lowest + 0.5 * other, passes + 1, unknown
        if (passes < GUESSES) & (other > -INFINITY) & (tl.maximum(amount, goal) < total):
            miss = tl.log((total - amount) / amount * goal / (total - goal))
            if last_score == INFINITY:
                guess = score - miss / node.scale
            elif miss != last_miss:
                guess = score - miss * (score - last_score) / (miss - last_miss)
            last_score, last_miss = score, miss
    return low


@triton.jit(do_not_specialize=["width"])
def _find_cutoff(
    scores: tl.tensor,
    ranked: tl.tensor,
    order: tl.tensor,
    scales: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    reaches: tl.tensor,
    margins: tl.tensor,
    cutoffs: tl.tensor,
    goals: tl.tensor,
    above: tl.tensor,
    ties: tl.tensor,
    width: tl.tensor,
    CHUNKS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    own, start = index // width * STRIDE, index * CHUNKS
    scale, top_k, top_p = tl.load(scales + own), tl.load(top_ks + own), tl.load(top_ps + own)
    ranks = tl.arange(0, BLOCK)
    peaks = tl.load(ranked + start + ranks, ranks < CHUNKS, -INFINITY)
    peak = tl.load(ranked + start)
    if not tl.abs(peak) < INFINITY:  # The caller makes no token of such a node.
        return
    node = Node(scores + start * SIZE, order + start, peaks, peak, scale)

    cutoff = peak - tl.load(reaches + own)
    if (top_k > 0) & (top_k < CHUNKS * SIZE):
        # The k best chunks hold k scores that reach the worst of their peaks.
        bound = tl.max(tl.where(ranks >= top_k - 1, peaks, -INFINITY))
        cutoff = _search(node, tl.maximum(cutoff, bound), top_k, 1.0 * CHUNKS * SIZE, False, SIZE)
    goal = tl.full((), INFINITY, tl.float32)
    if top_p < 1:
        total = _measure(node, cutoff, True, SIZE)[0]
        goal = top_p * total
        if cutoff < peak:
            # All the tokens below this bound together weigh less than what top-p drops.
            least = peak + tl.log((1 - top_p) * total / (2 * CHUNKS * SIZE)) / scale
            cutoff = _search(node, tl.maximum(cutoff, least), goal, total, True, SIZE)
    cutoff = tl.maximum(cutoff, peak - tl.load(margins + own))
    tl.store(cutoffs + index, cutoff)
    tl.store(goals + index, goal)

    count = tl.sum((peaks >= cutoff).to(tl.int32))
    for first in tl.range(0, count, TILE, num_stages=STAGES):
        chunks, values, weights = _load_tile(node, first, count, SIZE)
        read = first + tl.arange(0, TILE) < count
        tl.store(above + start + chunks, tl.sum(tl.where(values > cutoff, weights, 0.0), 1), read)
        tl.store(ties + start + chunks, tl.sum((values == cutoff).to(tl.int32), 1), read)


def find_cutoff(chunks: Tensor, peaks: Tensor, settings: Settings) -> tuple[Tensor, ...]:
    rows, width, count, size = chunks.shape
    ranked, order = peaks.contiguous().sort(descending=True, stable=True)
    cutoff, goal = peaks.new_zeros(rows, width, 1), peaks.new_zeros(rows, width, 1)
    above, ties = torch.zeros_like(ranked), torch.zeros_like(ranked, dtype=torch.int32)
    filters = settings.scale, settings.top_k, settings.top_p, settings.reach, settings.margin
    with torch.cuda.device_of(chunks):
        _find_cutoff[(rows * width,)](
            chunks.contiguous(), ranked, order, *filters, cutoff, goal, above, ties,
            width, count, size, triton.next_power_of_2(count), num_warps=4, enable_fp_fusion=False,
        )  # fmt: skip
    return cutoff, goal, above, ties
