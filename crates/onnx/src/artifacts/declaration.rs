//! Finds the type of any value of a graph, which ONNX requires before the value can become an output.

use std::collections::HashMap;
use std::sync::Arc;

use pelton_ir::{Result, Shape, Size, ensure};
use prost::Message;

use crate::file::File;
use crate::file::proto::{DimensionProto, ShapeProto, ValueInfo};
use crate::graph::{Dimension, Example, Model, Port};
use crate::value::Element;

pub fn declarations(file: &Arc<File>, names: &[String]) -> Result<Vec<ValueInfo>> {
    names.iter().map(|name| declaration(file, name)).collect()
}

/// Gives the type that the file declares, or else the one that tracing finds. The type is absent if neither tells.
pub fn declaration(file: &Arc<File>, name: &str) -> Result<ValueInfo> {
    let graph = file.graph();
    let outputs = || graph.output.iter().map(|output| format!("'{}'", output.name())).collect::<Vec<_>>().join(", ");
    ensure!(
        graph.names().any(|own| own == name),
        Value,
        "the model has no value '{name}'; its outputs are [{}]",
        outputs()
    );
    let mut declared = graph.output.iter().chain(&graph.input).cloned().chain(graph.hints());
    if let Some(info) = declared.find(|info| info.name() == name && info.ty.iter().any(|ty| ty.encoded_len() > 0)) {
        return Ok(info);
    }
    // A trace may fix a size that is really open. Two traces with different sizes disagree about such a size.
    let part = Model::new(file.clone(), Some(&[name.into()]))?;
    let (element, first, second) = match (traced_type(&part, 2, 64)?, traced_type(&part, 3, 96)?) {
        (Some((element, first)), Some((_, second))) if first.len() == second.len() => (element, first, second),
        _ => return Ok(ValueInfo::new(name, None)),
    };
    let axes: Vec<_> = part.inputs().iter().flat_map(|port| port.ty.dimensions()).flatten().collect();
    let dimension = |(size, other): (&Size, &Size)| {
        let text = Some(size.to_string()).filter(|text| *text == other.to_string());
        let dim_value = size.constant().filter(|_| text.is_some());
        let dim_param = text.filter(|text| dim_value.is_none() && axes.contains(&&Dimension::Named(text.clone())));
        DimensionProto { dim_value, dim_param, denotation: None }
    };
    let dim = first.iter().zip(second.iter()).map(dimension).collect();
    Ok(ValueInfo::tensor(name, element.code(), Some(ShapeProto { dim })))
}

/// Traces a model with one output. An open size is `batch` on an input's first axis, and `len` on the others.
fn traced_type(model: &Model, batch: usize, len: usize) -> Result<Option<(Element, Shape)>> {
    let mut lens = HashMap::new();
    let example = |port: &Port| -> Option<Example> {
        let axis = |(axis, dimension): (usize, &Dimension)| {
            let name = match dimension {
                Dimension::Fixed(len) => return (*len as usize, None),
                Dimension::Named(name) => name.clone(),
                Dimension::Unknown => format!("{}[{axis}]", port.name),
            };
            (*lens.entry(name.clone()).or_insert(if axis == 0 { batch } else { len }), Some(name))
        };
        Some(port.ty.dimensions().filter(|_| !port.has_default)?.iter().enumerate().map(axis).collect())
    };
    let output = model.survey(&model.inputs().iter().map(example).collect::<Vec<_>>())?.pop().flatten();
    Ok(output.and_then(|value| Some((value.element().ok()?, value.shape().ok()?.clone()))))
}
