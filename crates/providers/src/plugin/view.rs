//! Graphs and types as the structs that a plugin walks.

use std::ffi::CString;
use std::ptr::null;

use pelton_abi::*;
use pelton_ir::{Attribute, DType, Graph, Node, NodeKind, Op, Result, TensorType, UNKNOWN_SIZE, ValueId, bail, ensure};

use super::status::{Listed, c_text};

// Attributes go to a plugin as they are, so both sides must mark an unknown size alike.
const _: () = assert!(UNKNOWN_SIZE == PELTON_UNKNOWN);

pub(super) fn with_type<R>(ty: &TensorType, call: impl FnOnce(&PeltonType) -> R) -> R {
    call(&lower_type(ty, &dims(ty)))
}

pub(super) fn with_graph<R>(graph: &Graph, call: impl FnOnce(&PeltonGraph) -> Result<R>) -> Result<R> {
    let mut values: Vec<_> = graph.inputs().iter().chain(graph.nodes().iter().flat_map(|node| &node.outputs)).collect();
    values.sort_unstable_by_key(|value| value.index());
    let types = values.into_iter().map(|&value| graph.type_of(value).tensor()).collect::<Result<Vec<_>>>()?;
    let dims: Vec<_> = types.iter().map(|ty| dims(ty)).collect();
    let types = Listed::new(types.iter().zip(&dims).map(|(ty, dims)| lower_type(ty, dims)).collect());

    let parts = graph.nodes().iter().map(|node| NodeParts::of(graph, node)).collect::<Result<Vec<_>>>()?;
    let attributes: Vec<_> = parts.iter().map(NodeParts::attributes).collect();
    let nodes = Listed::new(parts.iter().zip(&attributes).map(|(parts, listed)| parts.lower(listed)).collect());

    let (inputs, outputs, encoded) = (positions(graph.inputs()), positions(graph.outputs()), graph.to_bytes());
    call(&PeltonGraph {
        size: size_of::<PeltonGraph>(),
        value_count: dims.len(),
        values: types.as_ptr(),
        input_count: inputs.len(),
        inputs: inputs.as_ptr(),
        node_count: parts.len(),
        nodes: nodes.as_ptr(),
        output_count: outputs.len(),
        outputs: outputs.as_ptr(),
        encoded_bytes: encoded.len(),
        encoded: encoded.as_ptr(),
    })
}

fn positions(values: &[ValueId]) -> Vec<usize> {
    values.iter().map(|value| value.index()).collect()
}

fn dims(ty: &TensorType) -> Vec<i64> {
    ty.shape.iter().map(|size| size.constant().unwrap_or(PELTON_UNKNOWN)).collect()
}

fn lower_type(ty: &TensorType, dims: &[i64]) -> PeltonType {
    let dtype = match ty.dtype {
        DType::Bool => PELTON_BOOL,
        DType::I8 => PELTON_INT8,
        DType::I16 => PELTON_INT16,
        DType::I32 => PELTON_INT32,
        DType::I64 => PELTON_INT64,
        DType::U8 => PELTON_UINT8,
        DType::U16 => PELTON_UINT16,
        DType::U32 => PELTON_UINT32,
        DType::U64 => PELTON_UINT64,
        DType::F16 => PELTON_FLOAT16,
        DType::BF16 => PELTON_BFLOAT16,
        DType::F32 => PELTON_FLOAT32,
        DType::F64 => PELTON_FLOAT64,
    };
    let bytes = if dims.contains(&PELTON_UNKNOWN) { 0 } else { ty.known_bytes() };
    PeltonType { size: size_of::<PeltonType>(), dtype, rank: dims.len(), dims: dims.as_ptr(), bytes }
}

/// What a node's struct points to.
struct NodeParts {
    op: CString,
    inputs: Vec<usize>,
    outputs: Vec<usize>,
    settings: Vec<(CString, Attribute)>,
}

impl NodeParts {
    fn of(graph: &Graph, node: &Node) -> Result<Self> {
        let (op, settings) = if let NodeKind::Op(op) = &node.kind {
            ensure!(!matches!(op, Op::Fused(_)), Unsupported, "a plugin cannot be given a fused operation");
            let operands = node.inputs.iter().map(|&input| graph.type_of(input).tensor());
            (op.plugin_name(&operands.collect::<Result<Vec<_>>>()?), op.attributes())
        } else if let NodeKind::Callback { function, .. } = node.kind {
            (node.kind.name(), vec![("function", Attribute::Integers(vec![function.try_into().unwrap_or(i64::MAX)]))])
        } else {
            bail!(Unsupported, "a plugin cannot be given {}", node.kind.name())
        };
        let settings =
            settings.into_iter().map(|(name, setting)| Ok((c_text(name)?, setting))).collect::<Result<_>>()?;
        Ok(Self { op: c_text(op)?, inputs: positions(&node.inputs), outputs: positions(&node.outputs), settings })
    }

    fn attributes(&self) -> Listed<PeltonAttribute> {
        let lower = |(name, setting): &(CString, Attribute)| {
            let (size, name) = (size_of::<PeltonAttribute>(), name.as_ptr());
            let empty =
                PeltonAttribute { size, name, count: 0, integers: null(), reals: null(), text: null(), data: null() };
            match setting {
                Attribute::Integers(all) => PeltonAttribute { count: all.len(), integers: all.as_ptr(), ..empty },
                Attribute::Real(real) => PeltonAttribute { count: 1, reals: real, ..empty },
                Attribute::Text(text) => PeltonAttribute { count: text.count_bytes(), text: text.as_ptr(), ..empty },
                Attribute::Data(literal) => {
                    PeltonAttribute { count: literal.bytes().len(), data: literal.bytes().as_ptr(), ..empty }
                }
            }
        };
        Listed::new(self.settings.iter().map(lower).collect())
    }

    fn lower(&self, attributes: &Listed<PeltonAttribute>) -> PeltonNode {
        PeltonNode {
            size: size_of::<PeltonNode>(),
            op: self.op.as_ptr(),
            input_count: self.inputs.len(),
            inputs: self.inputs.as_ptr(),
            output_count: self.outputs.len(),
            outputs: self.outputs.as_ptr(),
            attribute_count: self.settings.len(),
            attributes: attributes.as_ptr(),
        }
    }
}
