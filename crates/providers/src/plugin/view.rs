//! Graphs and types as the structs that a plugin walks.

use std::ptr::null;

use pelton_abi::*;
use pelton_ir::{Attribute, DType, Graph, Node, NodeKind, Op, Result, TensorType, UNKNOWN_SIZE, ValueId, bail, ensure};

use super::arena::Arena;

// Attributes go to a plugin as they are, so both sides must mark an unknown size alike.
const _: () = assert!(UNKNOWN_SIZE == PELTON_UNKNOWN);

pub(super) fn with_type<R>(ty: &TensorType, call: impl FnOnce(&PeltonType) -> R) -> R {
    let mut arena = Arena::default();
    call(&lower_type(ty, &mut arena))
}

pub(super) fn with_graph<R>(graph: &Graph, call: impl FnOnce(&PeltonGraph) -> Result<R>) -> Result<R> {
    let mut values: Vec<_> = graph.inputs().iter().chain(graph.nodes().iter().flat_map(|node| &node.outputs)).collect();
    values.sort_unstable_by_key(|value| value.index());
    let mut arena = Arena::default();
    let types = values.iter().map(|&&value| Ok(lower_type(graph.type_of(value).tensor()?, &mut arena)));
    let types = types.collect::<Result<_>>()?;
    let nodes = graph.nodes().iter().map(|node| lower_node(graph, node, &mut arena)).collect::<Result<_>>()?;
    let encoded = graph.to_bytes();
    call(&PeltonGraph {
        size: size_of::<PeltonGraph>(),
        value_count: values.len(),
        values: arena.list(types),
        input_count: graph.inputs().len(),
        inputs: arena.array(positions(graph.inputs())),
        node_count: graph.nodes().len(),
        nodes: arena.list(nodes),
        output_count: graph.outputs().len(),
        outputs: arena.array(positions(graph.outputs())),
        encoded_bytes: encoded.len(),
        encoded: encoded.as_ptr(),
        symbol_count: graph.free_symbols().len(),
    })
}

fn positions(values: &[ValueId]) -> Vec<usize> {
    values.iter().map(|value| value.index()).collect()
}

fn lower_type(ty: &TensorType, arena: &mut Arena) -> PeltonType {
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
    let dims: Vec<_> = ty.shape.iter().map(|size| size.constant().unwrap_or(PELTON_UNKNOWN)).collect();
    let bytes = if dims.contains(&PELTON_UNKNOWN) { 0 } else { ty.known_bytes() };
    PeltonType { size: size_of::<PeltonType>(), dtype, rank: dims.len(), dims: arena.array(dims), bytes }
}

fn lower_node(graph: &Graph, node: &Node, arena: &mut Arena) -> Result<PeltonNode> {
    let (op, settings) = if let NodeKind::Op(op) = &node.kind {
        ensure!(!matches!(op, Op::Fused(_)), Unsupported, "a plugin cannot be given a fused operation");
        let operands = node.inputs.iter().map(|&input| graph.type_of(input).tensor());
        (op.plugin_name(&operands.collect::<Result<Vec<_>>>()?), op.attributes())
    } else if let NodeKind::Callback { function, .. } = node.kind {
        (node.kind.name(), vec![("function", Attribute::Integers(vec![function.try_into().unwrap_or(i64::MAX)]))])
    } else {
        bail!(Unsupported, "a plugin cannot be given {}", node.kind.name())
    };
    let attributes = settings.into_iter().map(|(name, setting)| lower_attribute(name, setting, arena));
    let attributes = attributes.collect::<Result<Vec<_>>>()?;
    Ok(PeltonNode {
        size: size_of::<PeltonNode>(),
        op: arena.text(op)?,
        input_count: node.inputs.len(),
        inputs: arena.array(positions(&node.inputs)),
        output_count: node.outputs.len(),
        outputs: arena.array(positions(&node.outputs)),
        attribute_count: attributes.len(),
        attributes: arena.list(attributes),
    })
}

fn lower_attribute(name: &str, setting: Attribute, arena: &mut Arena) -> Result<PeltonAttribute> {
    let (size, name) = (size_of::<PeltonAttribute>(), arena.text(name)?);
    let mut out = PeltonAttribute { size, name, count: 0, integers: null(), reals: null(), text: null(), data: null() };
    match setting {
        Attribute::Integers(all) => (out.count, out.integers) = (all.len(), arena.array(all)),
        Attribute::Real(real) => (out.count, out.reals) = (1, arena.array(vec![real])),
        Attribute::Text(text) => {
            (out.count, out.text) = (text.count_bytes(), arena.array(text.into_bytes_with_nul()).cast())
        }
        Attribute::Data(literal) => {
            (out.count, out.data) = (literal.bytes().len(), literal.bytes().as_ptr());
            // Keeping the literal keeps its bytes where they are, so a large constant is not copied.
            arena.array(vec![literal]);
        }
    }
    Ok(out)
}
