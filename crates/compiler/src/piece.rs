//! Some nodes of a graph as a graph of their own.

use std::collections::HashMap;

use pelton_ir::{Graph, GraphBuilder, Result, ValueId};

use crate::Uses;

/// `inputs` and `outputs` are the values of the whole graph for which those of `graph` stand.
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
            for &value in &node.inputs {
                renamed.entry(value).or_insert_with(|| {
                    inputs.push(value);
                    builder.input(whole.type_of(value).clone())
                });
            }
            let operands: Vec<_> = node.inputs.iter().map(|input| renamed[input]).collect();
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
