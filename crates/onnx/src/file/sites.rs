//! The places where a file stores tensors. Loading and saving visit them in one order, which numbers them.

use pelton_ir::Result;

use super::proto::{AttributeProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, kind};
use crate::value::Element;

pub enum Site<'a> {
    Dense(&'a mut TensorProto),
    Sparse(&'a mut SparseTensorProto),
}

type Visit<'a> = &'a mut dyn FnMut(Site<'_>) -> Result<()>;

pub fn for_each_site(model: &mut ModelProto, visit: Visit<'_>) -> Result<()> {
    model.graph.iter_mut().try_for_each(|graph| in_graph(graph, visit))?;
    for function in &mut model.functions {
        function.attribute_proto.iter_mut().try_for_each(|attribute| in_attribute(attribute, visit))?;
        function.node.iter_mut().try_for_each(|node| in_node(node, visit))?;
    }
    Ok(())
}

fn in_graph(graph: &mut GraphProto, visit: Visit<'_>) -> Result<()> {
    graph.initializer.iter_mut().try_for_each(|tensor| visit(Site::Dense(tensor)))?;
    graph.sparse_initializer.iter_mut().try_for_each(|sparse| visit(Site::Sparse(sparse)))?;
    graph.node.iter_mut().try_for_each(|node| in_node(node, visit))
}

fn in_node(node: &mut NodeProto, visit: Visit<'_>) -> Result<()> {
    if node.op_type() == "Constant" && matches!(node.domain(), "" | "ai.onnx") {
        node.attribute.iter_mut().for_each(floats_as_tensor);
    }
    node.attribute.iter_mut().try_for_each(|attribute| in_attribute(attribute, visit))
}

fn in_attribute(attribute: &mut AttributeProto, visit: Visit<'_>) -> Result<()> {
    attribute.t.iter_mut().try_for_each(|tensor| visit(Site::Dense(tensor)))?;
    attribute.sparse_tensor.iter_mut().try_for_each(|sparse| visit(Site::Sparse(sparse)))?;
    attribute.g.iter_mut().try_for_each(|graph| in_graph(graph, visit))
}

/// A Constant's plain floats may be weights too, so they get a site.
fn floats_as_tensor(attribute: &mut AttributeProto) {
    let (dims, float_data) = match (attribute.name(), attribute.kind(), &attribute.ref_attr_name) {
        ("value_float", kind::FLOAT, None) => (Vec::new(), vec![attribute.f()]),
        ("value_floats", kind::FLOATS, None) => (vec![attribute.floats.len() as i64], attribute.floats.clone()),
        _ => return,
    };
    let tensor = TensorProto { dims, float_data, data_type: Some(Element::FLOAT.code()), ..Default::default() };
    *attribute = AttributeProto::tensor("value", tensor);
}
