//! Some nodes of a graph as a graph of their own.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use pelton_ir::{Graph, GraphBuilder, Result, ValueId};

use crate::Uses;

/// Its inputs and outputs are named as values of the whole.
pub struct Piece {
    pub graph: Graph,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
}

impl Piece {
    /// `nodes` are positions, in order. The outputs are the values that the rest of the graph needs, and those that
    /// are `wanted`.
    pub fn of(whole: &Graph, uses: &Uses, nodes: &[usize], wanted: &dyn Fn(ValueId) -> bool) -> Result<Self> {
        let (mut builder, mut renamed) = (GraphBuilder::default(), HashMap::<ValueId, ValueId>::new());
        let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
        for node in nodes.iter().map(|&position| &whole.nodes()[position]) {
            let operand = |&value: &ValueId| match renamed.entry(value) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(unknown) => {
                    inputs.push(value);
                    *unknown.insert(builder.input(whole.type_of(value).clone()))
                }
            };
            let operands: Vec<_> = node.inputs.iter().map(operand).collect();
            renamed.extend(node.outputs.iter().copied().zip(builder.push(node.kind.clone(), &operands)?));
            builder.credit(node.site.as_ref());
            let leaves = |&&value: &&ValueId| {
                uses.is_output(value)
                    || wanted(value)
                    || uses.readers(value).iter().any(|reader| nodes.binary_search(reader).is_err())
            };
            outputs.extend(node.outputs.iter().filter(leaves));
        }
        let graph = builder.finish(&outputs.iter().map(|output| renamed[output]).collect::<Vec<_>>());
        Ok(Self { graph, inputs, outputs })
    }
}
