//! The places where a file stores tensors. Loading and saving visit them in one order, which numbers them.

use super::proto::{AttributeProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, kind};
use crate::value::Element;

pub enum Site<'a> {
    Dense(&'a mut TensorProto),
    Sparse(&'a mut SparseTensorProto),
}

pub fn sites(model: &mut ModelProto) -> Vec<Site<'_>> {
    let mut sites = Vec::new();
    model.graph.iter_mut().for_each(|graph| in_graph(graph, &mut sites));
    for function in &mut model.functions {
        function.attribute_proto.iter_mut().for_each(|attribute| in_attribute(attribute, &mut sites));
        function.node.iter_mut().for_each(|node| in_node(node, &mut sites));
    }
    sites
}

fn in_graph<'a>(graph: &'a mut GraphProto, sites: &mut Vec<Site<'a>>) {
    sites.extend(graph.initializer.iter_mut().map(Site::Dense));
    sites.extend(graph.sparse_initializer.iter_mut().map(Site::Sparse));
    graph.node.iter_mut().for_each(|node| in_node(node, sites));
}

fn in_node<'a>(node: &'a mut NodeProto, sites: &mut Vec<Site<'a>>) {
    if node.op_type() == "Constant" && matches!(node.domain(), "" | "ai.onnx") {
        node.attribute.iter_mut().for_each(floats_as_tensor);
    }
    node.attribute.iter_mut().for_each(|attribute| in_attribute(attribute, sites));
}

fn in_attribute<'a>(attribute: &'a mut AttributeProto, sites: &mut Vec<Site<'a>>) {
    sites.extend(attribute.t.as_deref_mut().map(Site::Dense));
    sites.extend(attribute.sparse_tensor.as_deref_mut().map(Site::Sparse));
    attribute.g.iter_mut().for_each(|graph| in_graph(graph, sites));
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
