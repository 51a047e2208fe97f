"""The way from Dynamo's graph, through AOTAutograd, to Pelton's programs."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule

from pelton._dynamo.attention import keeping_attention_whole
from pelton._dynamo.composites import keep_composites
from pelton._dynamo.exchange import align
from pelton._dynamo.operators.table import aten, lowering_of
from pelton._dynamo.partition import partition
from pelton._dynamo.support import find_obstacles, report
from pelton._dynamo.values import example, value_of

# Operators of the core set, or beside it, that PyTorch can write in simpler ones.
_ALSO_DECOMPOSED = """
    addmv dist elu grid_sampler_2d leaky_relu narrow_copy permute_copy replication_pad1d_backward
    replication_pad2d_backward replication_pad3d_backward unbind_copy upsample_bicubic2d upsample_bilinear2d
    upsample_trilinear3d view_copy
"""


def compile_graph(graph: GraphModule, example_inputs: Sequence[Any], freezing: bool) -> Callable[..., Any]:
    for value in example_inputs:
        align(value)
    keep_composites(graph)
    visible_outputs: int | None = None

    def split(joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
        nonlocal visible_outputs
        visible_outputs = num_fwd_outputs
        _remove_aliases(joint)
        return min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)

    compile_passes = aot_autograd(
        inference_compiler=lambda module, _: _compile(module, "a graph", freezing=freezing),
        fw_compiler=lambda module, _: _compile(module, "a forward graph", visible_outputs=visible_outputs),
        bw_compiler=lambda module, _: _compile(module, "a backward graph", has_saved_inputs=True),
        partition_fn=split,
        decompositions=_decompositions(),
    )
    with keeping_attention_whole():
        compiled: Callable[..., Any] = compile_passes(graph, example_inputs)
    return compiled


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    known = {**core_aten_decompositions(), **get_decompositions([getattr(aten, n) for n in _ALSO_DECOMPOSED.split()])}
    return {operator: rule for operator, rule in known.items() if lowering_of(operator) is None}


def _remove_aliases(joint: GraphModule) -> None:
    """Autograd saves a result through an alias, which as a view would force the traced layout on it."""
    for target in (aten.alias.default, aten.detach.default):
        for node in joint.graph.find_nodes(op="call_function", target=target):
            node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")


def _settle_squeezes(module: GraphModule) -> None:
    """Names just the axes that go. PyTorch guards on whether each is 1, but may leave its size an expression."""
    for target in (aten.squeeze.dims, aten.squeeze.dim):
        for node in module.graph.find_nodes(op="call_function", target=target):
            x, dims = node.args
            shape, named = value_of(x).shape, [dims] if isinstance(dims, int) else dims
            axes = [axis % len(shape) for axis in named if shape and example(shape[axis]) == 1]
            node.target, node.args = aten.squeeze.dims, (x, axes)


def _compile(
    module: GraphModule,
    name: str,
    visible_outputs: int | None = None,
    has_saved_inputs: bool = False,
    freezing: bool = False,
) -> Any:
    _settle_squeezes(module)
    obstacles = find_obstacles(module.graph)
    report(obstacles, name)
    return make_boxed_func(partition(module, obstacles, visible_outputs, has_saved_inputs, freezing).forward)
