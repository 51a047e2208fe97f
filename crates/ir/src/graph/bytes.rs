//! A graph as bytes: its inputs, its nodes and its outputs. The types of the nodes' results are inferred again.

use std::sync::Arc;

use super::{Graph, GraphBuilder, ListOp, NodeKind, Type, ValueId};
use crate::encoding::{self, Decode, Encode, Reader};
use crate::{Result, encode_enums, ensure};

impl Graph {
    /// Bytes that every later release reads.
    ///
    /// # Panics
    /// On an operation that only the compiler's passes make.
    pub fn to_bytes(&self) -> Vec<u8> {
        encoding::to_bytes(self)
    }

    /// Takes any bytes. The caller is left to check that it can supply the callbacks and [`Self::free_symbols`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let graph: Self = encoding::from_bytes(bytes, "the graph")?;
        graph.check_measures().map_err(|error| error.within("cannot read the graph"))?;
        Ok(graph)
    }
}

// Files hold these names and fields, so rows may be added, but never changed or removed.
encode_enums! {
    Type "kind of value" {
        "tensor" Tensor(ty),
        "list" List(item),
    }
    NodeKind "kind of node" {
        "op" Op(op),
        "cond" Cond { if_true, if_false },
        "loop" Loop { condition, body },
        "list" List(op),
        "measure" Measure(symbol),
        "callback" Callback { function, results },
    }
    ListOp "list operation" {
        "empty" Empty(item),
        "push" Push,
        "get" Get,
        "len" Len,
        "stack" Stack(len),
    }
}

impl Encode for ValueId {
    fn write(&self, out: &mut Vec<u8>) {
        self.0.write(out);
    }
}

impl Encode for Graph {
    fn write(&self, out: &mut Vec<u8>) {
        self.inputs.len().write(out);
        for &input in &self.inputs {
            input.write(out);
            self.type_of(input).write(out);
        }
        self.nodes.len().write(out);
        for node in &self.nodes {
            node.kind.write(out);
            node.inputs.write(out);
        }
        self.outputs.write(out);
    }
}

impl Decode for Graph {
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let inputs = (0..reader.length()?).map(|_| Ok((reader.read()?, reader.read()?)));
        let mut inputs = inputs.collect::<Result<Vec<(usize, Type)>>>()?.into_iter().peekable();
        let (mut builder, mut defined) = (GraphBuilder::default(), 0);
        let node_count = reader.length()?;
        for position in 0..=node_count {
            // A trace adds inputs between nodes, and values keep their numbers.
            while let Some((_, ty)) = inputs.next_if(|(number, _)| *number == defined) {
                defined = builder.input(ty).0 + 1;
            }
            if position < node_count {
                let kind: NodeKind = reader.read()?;
                defined += builder.push(kind, &read_values(reader, defined)?)?.len();
            }
        }
        ensure!(inputs.peek().is_none(), Value, "the number of an input is taken or out of order");
        Ok(builder.finish(&read_values(reader, defined)?))
    }
}

impl Decode for Arc<Graph> {
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        reader.nested(Graph::read).map(Self::new)
    }
}

fn read_values(reader: &mut Reader<'_>, defined: usize) -> Result<Vec<ValueId>> {
    let checked = |number| {
        ensure!(number < defined, Value, "the value %{number} is used before it is defined");
        Ok(ValueId(number))
    };
    reader.read::<Vec<usize>>()?.into_iter().map(checked).collect()
}
