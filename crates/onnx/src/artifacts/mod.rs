//! The models of ONNX Runtime's training interface, which it calls artifacts.
//!
//! The training model and the eval model compute a loss, and take the parameters as inputs, whose values come from a
//! checkpoint. The optimizer model has one node, which says how to update the parameters.

mod declaration;
mod generate;

use std::collections::HashMap;
use std::sync::Arc;

use pelton_ir::{Result, Shape, TensorType};
use pelton_tensor::Tensor;

use self::declaration::declarations;
pub use self::generate::{Loss, Recipe, TRAINING_MODEL_MARK, optimizer_model};
use crate::file::proto::{GraphProto, TensorProto};
use crate::file::{Dialect, File, tensor};
use crate::value::{Element, Value};

/// A running statistic that the checkpoint holds. A model can update only its own initializers, so the forward model
/// gets one for each such statistic, and the caller copies the value in before a step and out after it.
///
/// The fields are the name of the initializer, the name of the input, and whether to copy the value out. That is false
/// if the node reads the input through an Identity, since the new value then does not belong to the input.
pub type Statistic = (String, String, bool);

/// Gives the part of a training model that computes `outputs`, without any gradient nodes, since Pelton differentiates
/// by itself. The `inputs` stay even if nothing reads them, so that their values are still checked.
pub fn forward_model(file: &File, inputs: &[String], outputs: &[String]) -> Result<(File, Vec<Statistic>)> {
    let mut statistics = Vec::new();
    let forward = file.edited(Dialect::Training, |graph, initializers| {
        graph.output.retain(|output| outputs.iter().any(|name| name == output.name()));
        graph.prune(&|name| inputs.iter().any(|input| input == name))?;
        statistics = detach_statistics(graph);
        for (initializer, input, _) in &statistics {
            let declared = graph.input.iter().find(|info| info.name() == input).map(|info| info.tensor_type());
            let declared = declared.unwrap_or_default();
            let shape: Shape = declared.shape.iter().flat_map(|shape| &shape.dim).map(|dim| dim.dim_value()).collect();
            let ty = TensorType::new(Element::from_code(declared.elem_type().into())?.dtype()?, shape);
            add_initializer(graph, initializers, initializer, Tensor::full(ty, 0)?);
        }
        Ok(())
    })?;
    Ok((forward, statistics))
}

/// Makes each batch normalization read a new name in place of each running statistic that comes from an input.
fn detach_statistics(graph: &mut GraphProto) -> Vec<Statistic> {
    // This maps each input, and each copy that an Identity makes of one, to the input.
    let mut origins: HashMap<_, _> = graph.input.iter().map(|input| (input.name().to_owned(), input.name())).collect();
    let mut statistics = Vec::new();
    for node in &mut graph.node {
        let Some(result) = node.output.first() else { continue };
        if let ("Identity", Some(&origin)) = (node.op_type(), node.input.first().and_then(|name| origins.get(name))) {
            origins.insert(result.clone(), origin);
        } else if matches!(node.op_type(), "BatchNormalization" | "BatchNormInternal") {
            for (position, name) in node.input.iter_mut().enumerate().skip(3) {
                let Some(&origin) = origins.get(name) else { continue };
                let initializer = format!("{result}::statistic::{position}");
                let updates_input = std::mem::replace(name, initializer.clone()) == origin;
                statistics.push((initializer, origin.into(), updates_input));
            }
        }
    }
    statistics
}

/// Gives the part of an eval model that computes `outputs`, with the `parameters` that it needs as initializers.
pub fn inference_model(file: &Arc<File>, outputs: &[String], parameters: &HashMap<String, Tensor>) -> Result<File> {
    file.edited(Dialect::Standard, |graph, initializers| {
        graph.set_outputs(declarations(file, outputs)?);
        graph.prune(&|_| false)?;
        for input in std::mem::take(&mut graph.input) {
            match parameters.get(input.name()) {
                Some(value) => add_initializer(graph, initializers, input.name(), value.clone()),
                None => graph.input.push(input),
            }
        }
        Ok(())
    })
}

/// The message gets only the type. The value is supplied to the importer beside it, so that it is not copied.
fn add_initializer(graph: &mut GraphProto, initializers: &mut HashMap<String, Value>, name: &str, value: Tensor) {
    let mut message = TensorProto { name: Some(name.into()), ..Default::default() };
    tensor::declare(value.ty(), &mut message);
    graph.initializer.retain(|other| other.name() != name);
    graph.initializer.push(message);
    initializers.insert(name.into(), value.into());
}
