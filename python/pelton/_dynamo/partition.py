"""Rewrites an ATen graph as calls of Pelton's programs, with what stays in PyTorch between them.

The nodes get stages that alternate: even ones run in PyTorch, and each odd one is a program. Views and arithmetic on
sizes cost nothing, so they belong to no stage, and whoever needs one repeats it. No view therefore crosses between the
libraries, and results alias each other and the inputs exactly as they do in eager PyTorch.
"""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterable

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from pelton._dynamo.exchange import arranged
from pelton._dynamo.program import Program
from pelton._dynamo.values import is_dense, is_symbolic, memory_order, value_of


def partition(
    module: GraphModule,
    unsupported: Collection[Node],
    visible_outputs: int | None,
    has_saved_inputs: bool,
    freezing: bool,
) -> GraphModule:
    """Outputs after the `visible_outputs` are saved for a backward graph, which must take them in any layout."""
    *nodes, output = module.graph.nodes
    free = _free_nodes(nodes, unsupported)
    stages = _stages(nodes, unsupported, free)
    in_pelton = {node for node in nodes if stages[node] % 2 and node not in free}
    in_torch = _with_free_operands(
        [output, *(node for node in nodes if node not in in_pelton and node not in free)], free
    )

    # PyTorch's views and kernels were traced for certain strides, and callers expect them.
    laid_out = {operand for node in in_torch if node is not output for operand in node.all_input_nodes}
    laid_out.update(each for each in output.args[0][:visible_outputs] if isinstance(each, Node))

    members: dict[int, list[Node]] = defaultdict(list)
    for node in nodes:
        if node in in_pelton or node in in_torch:
            members[stages[node] + (stages[node] % 2 if node in free else 0)].append(node)
    parts = {stage: _with_free_operands(members[stage], free) for stage in members if stage % 2}
    crossing = {operand for part in (in_torch, *parts.values()) for operand in _operands(part)}

    graph, copies = Graph(), dict[Node, Node]()
    for stage in sorted(members):
        if stage in parts:
            inputs, outputs = _operands(parts[stage]), [node for node in members[stage] if node in crossing]
            program = Program(inputs, [node for node in nodes if node in parts[stage]], outputs, laid_out, freezing)
            call = graph.call_function(program, tuple(copies[node] for node in inputs))
            copies.update((node, graph.call_function(operator.getitem, (call, at))) for at, node in enumerate(outputs))
            continue
        for node in members[stage]:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if has_saved_inputs and node.op == "placeholder" and node in laid_out and is_dense(value_of(node)):
                copies[node] = graph.call_function(arranged, (copies[node], memory_order(value_of(node))))
    graph.output(map_arg(output.args[0], copies.__getitem__))
    return GraphModule(module, graph)


def _free_nodes(nodes: list[Node], unsupported: Collection[Node]) -> set[Node]:
    free: set[Node] = set()
    for node in nodes:
        if node.op != "call_function" or node in unsupported:
            continue
        if node.target is operator.getitem:
            is_free = node.args[0] in free
        else:
            on_sizes = all(is_symbolic(value_of(operand)) for operand in (node, *node.all_input_nodes))
            is_free = on_sizes or getattr(node.target, "is_view", False)
        if is_free:
            free.add(node)
    return free


def _stages(nodes: list[Node], unsupported: Collection[Node], free: Collection[Node]) -> dict[Node, int]:
    """Each node runs as early as it can. PyTorch's keep their order, and one with effects waits for all before it."""
    stages, latest_in_torch = dict[Node, int](), 0
    for node in nodes:
        stage = max((stages[operand] for operand in node.all_input_nodes), default=0)
        if node in unsupported and node.target is not operator.getitem:
            if node.is_impure():
                stage = max(stages.values(), default=0)
            stage = latest_in_torch = max(stage + stage % 2, latest_in_torch)
        elif node.op == "call_function" and node not in free and node not in unsupported:
            stage += 1 - stage % 2
        stages[node] = stage
    return stages


def _with_free_operands(nodes: Iterable[Node], free: Collection[Node]) -> dict[Node, None]:
    found, waiting = dict[Node, None](), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found[node] = None
            waiting += [operand for operand in node.all_input_nodes if operand in free]
    return found


def _operands(part: Collection[Node]) -> list[Node]:
    """What the nodes need from outside."""
    return list({operand: None for node in part for operand in node.all_input_nodes if operand not in part})
