"""Speculative decoding on a cache: drafters, acceptance, trees, and the worker that joins them."""

from hybridstate.spec.accept import Acceptance, accept_greedy, accept_sampled
from hybridstate.spec.draft_model import DraftModelDrafter
from hybridstate.spec.drafter import Committed, Draft, Drafter
from hybridstate.spec.model import Model, MTPLayers
from hybridstate.spec.mtp import MTPDrafter
from hybridstate.spec.request import Request, Stats
from hybridstate.spec.sampling import Sampling
from hybridstate.spec.suffix import SuffixDrafter
from hybridstate.spec.tree import Tree, grow_tree
from hybridstate.spec.worker import SpecWorker

__all__ = [
    "Acceptance",
    "Committed",
    "Draft",
    "DraftModelDrafter",
    "Drafter",
    "MTPDrafter",
    "MTPLayers",
    "Model",
    "Request",
    "Sampling",
    "SpecWorker",
    "Stats",
    "SuffixDrafter",
    "Tree",
    "accept_greedy",
    "accept_sampled",
    "grow_tree",
]
