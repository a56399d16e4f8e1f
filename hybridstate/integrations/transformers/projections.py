"""Joins the linear layers of a compiled region that read the same input.

With a few tokens, a product takes as long as reading its weights, plus the time for the GPU to fill
and drain. One kernel for several layers pays that once. The weights stay where they are.
"""

from collections import defaultdict
from operator import getitem

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensor

from hybridstate.kernels import hardware

#: Beyond this many tokens, torch's own products run.
FEW_TOKENS = 16


def join_projections(graph: fx.Graph) -> None:
    """Replace each such set of layers, in a graph that `torch.compile` has traced, by one call."""
    readers: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in filter(_is_plain_linear, graph.nodes):
        readers[node.all_input_nodes[0]].append(node)
    for hidden, layers in readers.items():
        # An input that is written in place might change between two of the layers.
        if len(layers) == 1 or _example(hidden)._version:  # noqa: SLF001
            continue
        with graph.inserting_before(layers[0]):
            weights = [layer.args[1] for layer in layers]
            joined = graph.call_function(torch.ops.hybridstate.project.default, (hidden, weights))
            outputs = [graph.call_function(getitem, (joined, n)) for n in range(len(layers))]
        for layer, output in zip(layers, outputs, strict=True):
            layer.replace_all_uses_with(output, propagate_meta=True)
            graph.erase_node(layer)


def _is_plain_linear(node: fx.Node) -> bool:
    """Whether it has no bias, no autocast, and a weight that is neither computed nor quantized."""
    if node.target is not nn.functional.linear or node.kwargs or node.args[2:] not in ((), (None,)):
        return False
    hidden, weight = node.all_input_nodes[0], node.all_input_nodes[-1]
    examples = [_example(own) for own in (node, hidden, weight)]
    return (
        weight.op == "placeholder"
        and all(type(own) is FakeTensor and own.dtype == examples[0].dtype for own in examples)
        and examples[2].ndim == 2
    )


def _example(node: fx.Node) -> Tensor:
    return node.meta["example_value"]


@torch.library.custom_op("hybridstate::project", mutates_args=())
def _project(hidden: Tensor, weights: list[Tensor]) -> list[Tensor]:
    if not _suits_kernel(hidden, weights):
        return [nn.functional.linear(hidden, weight) for weight in weights]
    # Triton is imported only when it is used, since it may be missing.
    from hybridstate.integrations.transformers.projection_kernel import project

    return project(hidden, weights)


def _suits_kernel(hidden: Tensor, weights: list[Tensor]) -> bool:
    return (
        hidden.numel() <= FEW_TOKENS * hidden.shape[-1]
        and hidden.dtype in (torch.bfloat16, torch.float16)
        and all(weight.is_contiguous() for weight in weights)
        and hardware.describe(hidden.device).is_roomy
    )


_project.register_fake(
    lambda hidden, weights: [hidden.new_empty(*hidden.shape[:-1], len(own)) for own in weights]
)
