"""An ONNX model whose graph can be edited. The extension checks, runs and writes it."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pelton import _core
from pelton._state.devices import CPU
from pelton.onnx import _values
from pelton.onnx._graph import Graph as LoadedGraph
from pelton.onnx._module import OnnxModule
from pelton.onnx._storage import Source, open_model
from pelton.onnx.training._errors import RefusedError
from pelton.onnx.training._protobuf import Message

MICROSOFT = "com.microsoft"

Shape: TypeAlias = tuple[int | str | None, ...]
Rewrite: TypeAlias = Callable[["Node"], Iterable["Node"]]


# The numbers that onnx.proto gives to the fields of its messages.
class _Model:
    IR_VERSION, PRODUCER, GRAPH, OPSET, METADATA, FUNCTION = 1, 2, 7, 8, 14, 25


class _Graph:
    NODE, NAME, INITIALIZER, INPUT, OUTPUT, VALUE_INFO = 1, 2, 5, 11, 12, 13


class _Node:
    INPUT, OUTPUT, NAME, OP, ATTRIBUTE, DOMAIN = 1, 2, 3, 4, 5, 7


class _Attribute:
    NAME, FLOAT, INT, TENSOR, GRAPH, KIND = 1, 2, 3, 5, 6, 20


class _Tensor:
    DIMS, ELEMENT, NAME, RAW_DATA, EXTERNAL_DATA = 1, 2, 8, 9, 13


class _Type:
    TENSOR, SEQUENCE = 1, 4


_FUNCTION_NODE = 7
# The other messages that are used here are pairs: a key and a value, an element type and a shape, a size and its name.
_FIRST, _SECOND = 1, 2


class TensorType(NamedTuple):
    """`element` is ONNX's number, or 0 if it is unknown. `shape` is None if even the rank is."""

    element: int
    shape: Shape | None

    @classmethod
    def of(cls, array: NDArray[Any]) -> Self:
        return cls(_values.CODES[array.dtype.name], array.shape)

    @classmethod
    def parse(cls, declared: Message) -> Self:
        tensor = declared.message(_Type.TENSOR)
        axes = tensor.message(_SECOND).messages(_FIRST)
        shape = tuple(axis.integer(_FIRST) if axis.has(_FIRST) else axis.text(_SECOND) or None for axis in axes)
        return cls(tensor.integer(_FIRST), shape if tensor.has(_SECOND) else None)

    def declared(self) -> Message:
        axes = [
            Message({_FIRST: size} if isinstance(size, int) else {_SECOND: size or []}) for size in self.shape or ()
        ]
        shape = [] if self.shape is None else [Message({_FIRST: axes})]
        return Message({_Type.TENSOR: Message({_FIRST: self.element, _SECOND: shape})} if self.element else {})

    def declared_sequence(self) -> Message:
        return Message({_Type.SEQUENCE: Message({_FIRST: self.declared()})})


def tensor(name: str, array: NDArray[Any], *, with_data: bool = True) -> Message:
    data = [array.astype(array.dtype.newbyteorder("<")).tobytes()] if with_data else []
    element = TensorType.of(array).element
    return Message({_Tensor.DIMS: array.shape, _Tensor.ELEMENT: element, _Tensor.NAME: name, _Tensor.RAW_DATA: data})


def attribute(name: str, value: int | float | NDArray[Any]) -> Message:
    if isinstance(value, np.ndarray):
        return Message({_Attribute.NAME: name, _Attribute.KIND: 4, _Attribute.TENSOR: tensor("", value)})
    kind, number = (2, _Attribute.INT) if isinstance(value, int) else (1, _Attribute.FLOAT)
    return Message({_Attribute.NAME: name, _Attribute.KIND: kind, number: value})


@dataclass(frozen=True)
class Node:
    op: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Message] = field(default_factory=dict)
    domain: str = ""
    source: Message = field(default_factory=Message)

    @classmethod
    def new(cls, op: str, inputs: Sequence[str], output: str, domain: str = "", **attributes: Any) -> Self:
        return cls(op, inputs, [output], {name: attribute(name, value) for name, value in attributes.items()}, domain)

    @classmethod
    def parse(cls, source: Message) -> Self:
        attributes = {each.text(_Attribute.NAME): each for each in source.messages(_Node.ATTRIBUTE)}
        inputs, outputs, domain = source.texts(_Node.INPUT), source.texts(_Node.OUTPUT), source.text(_Node.DOMAIN)
        return cls(source.text(_Node.OP), inputs, outputs, attributes, "" if domain == "ai.onnx" else domain, source)

    def encoded(self) -> Message:
        fields: dict[int, Any] = {_Node.INPUT: self.inputs, _Node.OUTPUT: self.outputs, _Node.OP: self.op}
        return self.source.replaced(fields | {_Node.ATTRIBUTE: self.attributes.values(), _Node.DOMAIN: self.domain})

    def input(self, position: int) -> str:
        """It is empty if it has been left out."""
        return self.inputs[position] if position < len(self.inputs) else ""

    def number(self, name: str, default: float) -> float:
        if (found := self.attributes.get(name)) is None:
            return default
        return found.real(_Attribute.FLOAT) if found.has(_Attribute.FLOAT) else found.integer(_Attribute.INT)

    def without(self, name: str) -> Self:
        return replace(self, attributes={own: value for own, value in self.attributes.items() if own != name})

    def subgraphs(self) -> dict[str, "Graph"]:
        holders = {name: each for name, each in self.attributes.items() if each.has(_Attribute.GRAPH)}
        return {name: Graph.parse(each.message(_Attribute.GRAPH)) for name, each in holders.items()}

    def reads(self) -> Iterator[str]:
        """Its inputs, and what its subgraphs take from outside."""
        yield from filter(None, self.inputs)
        for graph in self.subgraphs().values():
            yield from {*graph.outputs, *(name for node in graph.nodes for name in node.reads())} - graph.names()


@dataclass(frozen=True)
class Graph:
    """Inputs, outputs and hints map names to declared types."""

    nodes: Sequence[Node]
    inputs: Mapping[str, Message]
    outputs: Mapping[str, Message]
    initializers: Mapping[str, Message] = field(default_factory=dict)
    hints: Mapping[str, Message] = field(default_factory=dict)
    source: Message = field(default_factory=lambda: Message({_Graph.NAME: "graph"}))

    @classmethod
    def parse(cls, source: Message) -> Self:
        inputs, outputs, hints = (
            {port.text(_FIRST): port.message(_SECOND) for port in source.messages(number)}
            for number in (_Graph.INPUT, _Graph.OUTPUT, _Graph.VALUE_INFO)
        )
        initializers = {each.text(_Tensor.NAME): each for each in source.messages(_Graph.INITIALIZER)}
        return cls([*map(Node.parse, source.messages(_Graph.NODE))], inputs, outputs, initializers, hints, source)

    def encoded(self) -> Message:
        ports = {_Graph.INPUT: self.inputs, _Graph.OUTPUT: self.outputs, _Graph.VALUE_INFO: self.hints}
        fields: dict[int, Any] = {
            number: [Message({_FIRST: name, _SECOND: bytes(declared) or []}) for name, declared in types.items()]
            for number, types in ports.items()
        }
        nodes = map(Node.encoded, self.nodes)
        return self.source.replaced(fields | {_Graph.NODE: nodes, _Graph.INITIALIZER: self.initializers.values()})

    def names(self) -> set[str]:
        """Of the values that it defines."""
        return {*self.inputs, *self.initializers, *(name for node in self.nodes for name in node.outputs)} - {""}

    def makers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    def pruned(self) -> Self:
        """Without what the outputs do not need."""
        makers, needed, waiting = self.makers(), set[str](), list(self.outputs)
        while waiting:
            if (name := waiting.pop()) not in needed:
                needed.add(name)
                waiting += makers[name].reads() if name in makers else ()

        def kept(values: Mapping[str, Message]) -> dict[str, Message]:
            return {name: value for name, value in values.items() if name in needed}

        nodes = [node for node in self.nodes if not needed.isdisjoint(node.outputs)]
        hints = {name: declared for name, declared in kept(self.hints).items() if name not in self.outputs}
        return replace(self, nodes=nodes, inputs=kept(self.inputs), initializers=kept(self.initializers), hints=hints)


def _rewritten(nodes: Iterable[Node], rewrite: Rewrite) -> Iterator[Node]:
    for node in nodes:
        attributes = dict(node.attributes)
        for name, graph in node.subgraphs().items():
            inner = replace(graph, nodes=[*_rewritten(graph.nodes, rewrite)])
            attributes[name] = attributes[name].replaced({_Attribute.GRAPH: inner.encoded()})
        yield from rewrite(replace(node, attributes=attributes))


@dataclass(frozen=True)
class Model:
    graph: Graph
    source: Message
    # Where its external data is.
    folder: str | None = None

    @classmethod
    def new(cls, graph: Graph, opsets: Mapping[str, int]) -> Self:
        imports = [Message({_FIRST: domain, _SECOND: version}) for domain, version in opsets.items()]
        return cls(graph, Message({_Model.IR_VERSION: 8, _Model.PRODUCER: "pelton", _Model.OPSET: imports}))

    @classmethod
    def read(cls, source: Source) -> Self:
        # What the extension has accepted is well formed, and within the limits on size and nesting.
        open_model(source, must_run=False)
        if isinstance(source, bytes | bytearray | memoryview):
            data, folder = bytes(source), None
        else:
            with open(source, "rb") as file:
                data, folder = file.read(), os.path.dirname(os.path.abspath(source))
        message = Message.parse(data)
        return cls(Graph.parse(message.message(_Model.GRAPH)), message, folder)

    def __bytes__(self) -> bytes:
        # Before version 4, every initializer had to be an input too.
        version = max(self.source.integer(_Model.IR_VERSION), 4)
        return bytes(self.source.replaced({_Model.IR_VERSION: version, _Model.GRAPH: self.graph.encoded()}))

    @property
    def opset(self) -> int:
        versions = {each.text(_FIRST): each.integer(_SECOND) for each in self.source.messages(_Model.OPSET)}
        return versions.get("") or versions.get("ai.onnx", 1)

    @property
    def metadata(self) -> dict[str, str]:
        return {each.text(_FIRST): each.text(_SECOND) for each in self.source.messages(_Model.METADATA)}

    def with_metadata(self, added: dict[str, str]) -> Self:
        entries = [Message({_FIRST: key, _SECOND: value}) for key, value in (self.metadata | added).items()]
        return replace(self, source=self.source.replaced({_Model.METADATA: entries}))

    def with_graph(self, **changes: Any) -> Self:
        return replace(self, graph=replace(self.graph, **changes))

    def rewritten(self, rewrite: Rewrite) -> Self:
        """With each node replaced by what `rewrite` makes of it, in subgraphs and functions too."""
        functions = []
        for function in self.source.messages(_Model.FUNCTION):
            nodes = _rewritten(map(Node.parse, function.messages(_FUNCTION_NODE)), rewrite)
            functions.append(function.replaced({_FUNCTION_NODE: map(Node.encoded, nodes)}))
        source = self.source.replaced({_Model.FUNCTION: functions})
        return replace(self, source=source).with_graph(nodes=[*_rewritten(self.graph.nodes, rewrite)])

    def giving(self, outputs: Mapping[str, Message]) -> Self:
        """The part of the model that computes these values."""
        return replace(self, graph=replace(self.graph, outputs=outputs).pruned())

    def type_of(self, name: str) -> Message:
        """As the file declares it, or else as a trace finds it. It is empty if neither tells."""
        graph = self.graph
        if name not in graph.names():
            raise RefusedError(f"the model has no value {name!r}; its outputs are {list(graph.outputs)}")
        for types in (graph.outputs, graph.inputs, graph.hints):
            if bytes(declared := types.get(name, Message())):
                return declared
        part = self.giving({name: Message()}).opened()
        # A trace may fix a size that is really open. Two of them do not agree on such a one.
        first, second = (_survey(part, batch, size) for batch, size in ((2, 64), (3, 96)))
        if first is None or second is None or len(first[1]) != len(second[1]):
            return Message()
        names = {size for _, _, shape, _ in part.inputs for size in shape or ()}
        shape = tuple(
            size if size == other and (isinstance(size, int) or size in names) else None
            for size, other in zip(first[1], second[1], strict=True)
        )
        return TensorType(_values.CODES.get(first[0], 0), shape).declared()

    def opened(
        self,
        arrays: Mapping[str, NDArray[Any]] | None = None,
        share: bool = True,
        origin: _core.OnnxModel | None = None,
    ) -> _core.OnnxModel:
        """`arrays` become initializers, in place of any inputs of those names.

        External data is taken from `origin`, where there is one, since its files may have changed since it was opened.
        """
        graph, arrays = self.graph, arrays or {}
        # Their data does not go through protobuf, which holds only 2 GiB.
        empty = {name: tensor(name, array, with_data=False) for name, array in arrays.items()}
        inputs = {name: declared for name, declared in graph.inputs.items() if name not in arrays}
        values = {name: _values.from_array(array, repr(name), share) for name, array in arrays.items()}
        if origin is not None:
            names = [name for name, stored in graph.initializers.items() if stored.has(_Tensor.EXTERNAL_DATA)]
            values = stored_values(origin, names) | values
        model = self.with_graph(inputs=inputs, initializers={**graph.initializers, **empty})
        return open_model(bytes(model), folder=self.folder, initializers=values)

    def loaded(self, arrays: Mapping[str, NDArray[Any]] | None = None) -> OnnxModule:
        """The same as a module, which has copies of `arrays`."""
        return OnnxModule(LoadedGraph(self.opened(arrays, share=False), None))


def stored_values(model: _core.OnnxModel, names: list[str]) -> dict[str, Any]:
    """Of some initializers. The extension knows all the ways in which a file can store a tensor."""
    values = _core.OnnxSession(model.giving(names), False, None, [CPU]).run({}, _core.OnnxStop()) if names else []
    return dict(zip(names, values, strict=True))


def _survey(model: _core.OnnxModel, batch: int, size: int) -> tuple[str, list[Any]] | None:
    """The type of the one output, where open sizes are `batch` on a first axis and `size` on the others."""
    lengths: dict[str, int] = {}

    def axis_of(port: str, axis: int, declared: int | str | None) -> tuple[int, str | None]:
        if isinstance(declared, int):
            return declared, None
        name = declared or f"{port}[{axis}]"
        return lengths.setdefault(name, size if axis else batch), name

    examples = [
        None if shape is None or has_default else [axis_of(port, *axis) for axis in enumerate(shape)]
        for port, _, shape, has_default in model.inputs
    ]
    return model.survey(examples)[0]
