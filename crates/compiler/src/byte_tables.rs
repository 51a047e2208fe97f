//! Replaces a function from bytes to bytes, such as an activation in a quantized model, by a table of its 256 results.
//!
//! The table comes from the same operations, so no bit changes.

use pelton_ir::{Composite, DType, Few, Graph, Node, NodeKind, Op, Result, Term, ValueId};

use crate::{Rewriter, remove_dead_code};

/// A fused loop does this many steps as fast as a table is read, and can be part of a product's epilogue too.
const MOST_FREE_STEPS: usize = 3;
/// Fewer elements do not repay making the table.
const FEWEST_ELEMENTS: usize = 1024;

/// A value that is an elementwise function of some bytes, and of scalars.
#[derive(Clone, Copy)]
struct Function {
    bytes: ValueId,
    /// In the new graph, its result for each of the 256 bytes.
    table: ValueId,
    /// What it costs, counting an activation as several steps.
    steps: usize,
}

pub fn form_byte_tables(graph: &Graph) -> Result<Graph> {
    let (mut rewriter, mut functions) = (Rewriter::new(graph), vec![None; graph.value_count()]);
    for node in graph.nodes() {
        let Some(function) = function_of(graph, node, &functions, &mut rewriter)? else {
            rewriter.copy(node)?;
            continue;
        };
        functions[node.outputs[0].index()] = Some(function);
        let gives_bytes = matches!(node.kind, NodeKind::Op(Op::Composite(Composite::QuantizeBytes { .. })));
        if gives_bytes && function.steps > MOST_FREE_STEPS {
            let result = rewriter.apply(Composite::LookUp.into(), &[rewriter.value(function.bytes), function.table])?;
            rewriter.replace(&node.outputs, &[result])?;
        } else {
            rewriter.copy(node)?;
        }
    }
    remove_dead_code(&rewriter.finish())
}

/// If the node gives such a function, adds what computes its table. That is dead code unless something looks it up.
fn function_of(
    graph: &Graph,
    node: &Node,
    functions: &[Option<Function>],
    rewriter: &mut Rewriter<'_>,
) -> Result<Option<Function>> {
    let NodeKind::Op(op) = &node.kind else { return Ok(None) };
    if !op.is_elementwise() || op.can_fail_on_values(graph.term(node.outputs[0]).ty().dtype) {
        return Ok(None);
    }
    let is_scalar = |value: &&ValueId| graph.term(**value).ty().rank() == 0;
    let tensors: Few<_> = node.inputs.iter().filter(|value| !is_scalar(value)).collect();
    let given = if let Some(given) = tensors.iter().map(|value| functions[value.index()]).collect::<Option<Few<_>>>() {
        given
    } else if let &Op::Composite(Composite::DequantizeBytes { dtype: dtype @ (DType::U8 | DType::I8) }) = op
        && tensors[..] == [&node.inputs[0]]
        && !graph.term(node.inputs[0]).shape().element_count().surely_less(&FEWEST_ELEMENTS.into())
    {
        Few::from_iter([identity(node.inputs[0], dtype, rewriter)?])
    } else {
        return Ok(None);
    };
    let Some(bytes) = given.first().map(|first| first.bytes).filter(|&bytes| given.iter().all(|it| it.bytes == bytes))
    else {
        return Ok(None);
    };
    let mut tables = given.iter().map(|function| function.table);
    let operand = |value| if is_scalar(&value) { Some(rewriter.value(*value)) } else { tables.next() };
    let operands: Few<_> = node.inputs.iter().filter_map(operand).collect();
    let is_costly = matches!(op, Op::Unary(_) | Op::Composite(Composite::Activation(_)))
        && *op != Composite::Activation(pelton_ir::Activation::Relu).into();
    let steps = given.iter().fold(if is_costly { MOST_FREE_STEPS } else { 1 }, |sum, it| sum.saturating_add(it.steps));
    Ok(Some(Function { bytes, table: rewriter.apply(op.clone(), &operands)?, steps }))
}

fn identity(bytes: ValueId, dtype: DType, rewriter: &mut Rewriter<'_>) -> Result<Function> {
    let all = rewriter.apply(Op::Iota { len: 256usize.into() }, &[])?;
    Ok(Function { bytes, table: rewriter.apply(Op::Cast(dtype), &[all])?, steps: 0 })
}
