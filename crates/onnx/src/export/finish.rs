//! The last steps: naming the outputs, and dropping what they do not need.

use std::collections::{HashMap, HashSet};

use pelton_ir::{Result, Size, TensorType};

use super::builder::Builder;
use super::wire::Wire;
use crate::file::proto::{DimensionProto, GraphProto, NodeProto, ShapeProto, ValueInfo};
use crate::value::Element;

impl Builder {
    /// The main graph, without the weights. The outputs' names have been claimed.
    pub fn finish(&self, inputs: &[Wire<'_>], outputs: &[(String, Wire<'_>)]) -> Result<GraphProto> {
        let nodes = self.0.borrow().scope.nodes.iter().flat_map(|node| node.output.clone()).collect();
        let (mut computed, mut renaming): (HashSet<_>, _) = (nodes, HashMap::new());
        for (name, wire) in outputs {
            let own = if computed.remove(&wire.name()) { *wire } else { wire.then("Identity") };
            renaming.insert(own.name(), name.clone());
        }
        let input = inputs.iter().map(|wire| describe(wire.name(), &wire.ty(), true)).collect();
        let output = outputs.iter().map(|(name, wire)| describe(name.clone(), &wire.ty(), true)).collect();

        let state = &mut *self.0.borrow_mut();
        state.error.take().map_or(Ok(()), Err)?;
        let node = std::mem::take(&mut state.scope.nodes);
        let mut graph = GraphProto { name: Some("main".into()), node, input, output, ..Default::default() };
        rename(&mut graph.node, &renaming);
        graph.initializer = std::mem::take(&mut state.constants);
        graph.prune(&|_| true).map(|()| graph)
    }
}

/// Declares a value's type. With `names_sizes`, a symbolic size gets a name, unless it depends on data.
pub(super) fn describe(name: String, ty: &TensorType, names_sizes: bool) -> ValueInfo {
    let dimension = |size: &Size| {
        let text = (names_sizes && size.constant().is_none()).then(|| size.to_string());
        let dim_param = text.filter(|text| !text.contains('#'));
        DimensionProto { dim_value: size.constant(), dim_param, denotation: None }
    };
    let shape = Some(ShapeProto { dim: ty.shape.iter().map(dimension).collect() });
    ValueInfo::tensor(&name, Element::Plain(ty.dtype).code(), shape)
}

fn rename(nodes: &mut [NodeProto], renaming: &HashMap<String, String>) {
    for node in nodes {
        for name in node.input.iter_mut().chain(&mut node.output) {
            renaming.get(name).into_iter().for_each(|new| name.clone_from(new));
        }
        node.subgraphs().for_each(|graph| rename(&mut graph.node, renaming));
    }
}
