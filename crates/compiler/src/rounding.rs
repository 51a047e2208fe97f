//! Rounding to bfloat16: where a float32 graph gains from it, and where in a graph it costs least.

use pelton_ir::{
    Composite, DType, Few, Graph, GraphTerm, Node, NodeKind, Op, Outputs, Result, Size, Term, UnaryOp, ValueId, lookup,
};

use crate::{Rewriter, Uses, is_product, remove_dead_code};

const ROUND: Op = Op::Cast(DType::BF16);
/// Shorter sums gain nothing, and often compute coordinates or angles, which need all their bits.
const FEWEST_TERMS: i64 = 8;
/// A product with fewer columns is a few dot products, which take as long as rounding its left factor does.
const FEWEST_COLUMNS: i64 = 5;
/// So many rows repay a pass that rounds what they are multiplied by.
const MANY_ROWS: i64 = 32;

/// Lets the float32 products, convolutions and attention of a graph round their operands to bfloat16, where that is
/// faster. Unlike other passes it changes results, so it runs only on request, and only for the CPU.
///
/// `is_fixed` tells which inputs are weights that never change. A product's weight stays float32, and is rounded as it
/// is packed. An input that holds a convolution's filters becomes bfloat16, and the caller must convert it.
pub fn round_products(graph: &Graph, is_fixed: &[bool]) -> Result<Graph> {
    let graph = remove_dead_code(graph)?;
    let (uses, is_quantized) = (Uses::of(&graph), quantized_values(&graph, is_fixed));
    let holds_filters = |(&input, &is_fixed): (&ValueId, &bool)| {
        let reads_as_filters = |&reader: &usize| {
            let node = &graph.nodes()[reader];
            suits_convolution(&graph, node) && node.inputs[0] != input && !is_quantized[node.inputs[0].index()]
        };
        let readers = uses.readers(input);
        is_fixed && !uses.is_output(input) && !readers.is_empty() && readers.iter().all(reads_as_filters)
    };
    let filters: Vec<_> = graph.inputs().iter().zip(is_fixed).map(holds_filters).collect();
    let rewriter = Rewriter::retyping_inputs(&graph, |position| filters[position].then_some(DType::BF16));
    round_nodes(&graph, is_fixed, rewriter)
}

fn round_nodes(graph: &Graph, is_fixed: &[bool], mut rewriter: Rewriter<'_>) -> Result<Graph> {
    let (is_fresh, mut is_weight) = (fresh_values(graph), vec![false; graph.value_count()]);
    graph.inputs().iter().zip(is_fixed).for_each(|(input, &is_fixed)| is_weight[input.index()] = is_fixed);
    let is_quantized = quantized_values(graph, is_fixed);
    for node in graph.nodes() {
        let NodeKind::Op(op) = &node.kind else {
            rewriter.copy_as(node, with_rounded_regions(node, &is_weight)?)?;
            continue;
        };
        is_weight[node.outputs[0].index()] =
            matches!(op, Op::Constant(_)) || (matches!(op, Op::Permute(_)) && is_weight[node.inputs[0].index()]);
        let mut inputs = rewriter.values(&node.inputs);
        let is_rounded = |at: usize| rewriter.tensor(inputs[at]).dtype == DType::BF16;
        let has_rounded_filters = || is_rounded(1) || graph.term(node.inputs[1]).op().is_some_and(is_constant);
        let count = match suits_convolution(graph, node) {
            _ if node.inputs.iter().take(2).any(|input| is_quantized[input.index()]) => 0,
            true => 2 * usize::from(has_rounded_filters()),
            false => rounded_operands(graph, node, &is_weight, &is_fresh).unwrap_or(0),
        };
        if count == 0 {
            rewriter.copy(node)?;
            continue;
        }
        for input in &mut inputs[..count] {
            *input = cast(&mut rewriter, *input, DType::BF16)?;
        }
        let outputs = rewriter.push(node.kind.clone(), &inputs)?;
        let outputs = outputs.into_iter().map(|output| cast(&mut rewriter, output, DType::F32));
        let outputs = outputs.collect::<Result<Outputs<_>>>()?;
        rewriter.replace(&node.outputs, &outputs)?;
    }
    Ok(rewriter.finish())
}

fn is_constant(op: &Op) -> bool {
    matches!(op, Op::Constant(_))
}

fn cast(rewriter: &mut Rewriter<'_>, value: ValueId, dtype: DType) -> Result<ValueId> {
    if rewriter.tensor(value).dtype == dtype { Ok(value) } else { rewriter.apply(Op::Cast(dtype), &[value]) }
}

/// The same branch or loop, with the products in its regions rounded.
fn with_rounded_regions(node: &Node, is_weight: &[bool]) -> Result<NodeKind> {
    let is_fixed: Vec<_> = node.inputs.iter().map(|input| is_weight[input.index()]).collect();
    let round =
        |region: &Graph, is_fixed: &[bool]| round_nodes(region, is_fixed, Rewriter::new(region)).map(Into::into);
    Ok(match &node.kind {
        NodeKind::Cond { if_true, if_false } => {
            NodeKind::Cond { if_true: round(if_true, &is_fixed[1..])?, if_false: round(if_false, &is_fixed[1..])? }
        }
        NodeKind::Loop { condition, body } => {
            // The first operands are the loop's state, which changes.
            let is_fixed: Vec<_> = (0..is_fixed.len()).map(|at| is_fixed[at] && at >= node.outputs.len()).collect();
            NodeKind::Loop { condition: condition.clone(), body: round(body, &is_fixed)? }
        }
        kind => kind.clone(),
    })
}

/// For each value, whether it is integers that were only converted, scaled and moved. Quantized operators multiply
/// such values in float32, and their sums must stay exact.
fn quantized_values(graph: &Graph, is_fixed: &[bool]) -> Vec<bool> {
    let (mut is_quantized, mut is_constant) = (vec![false; graph.value_count()], vec![false; graph.value_count()]);
    graph.inputs().iter().zip(is_fixed).for_each(|(input, &is_fixed)| is_constant[input.index()] = is_fixed);
    for node in graph.nodes() {
        let (NodeKind::Op(op), &[result]) = (&node.kind, &node.outputs[..]) else { continue };
        let operands = node.inputs.iter().map(|&input| graph.term(input));
        let is_scale = |term: &GraphTerm<'_>| term.shape().element_count() == Size::ONE;
        let mut varying =
            operands.filter(|term| term.ty().dtype.is_float() && !is_constant[term.value.index()] && !is_scale(term));
        let is_converted = matches!(op, Op::Cast(_)) && !graph.term(node.inputs[0]).ty().dtype.is_float();
        let passes_on = (op.is_elementwise() || op.only_moves_elements()) && varying.clone().next().is_some();
        is_quantized[result.index()] = is_converted
            || *op == Op::Unary(UnaryOp::Round)
            || (passes_on && varying.all(|term| is_quantized[term.value.index()]));
        is_constant[result.index()] =
            !is_quantized[result.index()] && node.inputs.iter().all(|input| is_constant[input.index()]);
    }
    is_quantized
}

/// Whether the node is a float32 convolution that sums over enough channels.
fn suits_convolution(graph: &Graph, node: &Node) -> bool {
    let NodeKind::Op(Op::Conv(conv) | Op::ConvTranspose { conv, .. }) = &node.kind else { return false };
    let source = graph.term(node.inputs[0]).ty();
    source.dtype == DType::F32 && source.shape[1].constant().is_some_and(|all| all / conv.groups as i64 >= FEWEST_TERMS)
}

/// How many of its first operands a product or attention should have rounded, if any.
fn rounded_operands(graph: &Graph, node: &Node, is_weight: &[bool], is_fresh: &[bool]) -> Option<usize> {
    let (op, operands) = graph.term(node.outputs[0]).origin().filter(|(_, operands)| operands.len() >= 2)?;
    let (left, right) = (operands[0], operands[1]);
    let from_end = |term: GraphTerm<'_>, back: usize| term.shape().iter().nth_back(back).cloned();
    let may_reach = |size: Option<Size>, least| size.is_some_and(|size| size.constant().is_none_or(|len| len >= least));
    let has_long_sums = may_reach(from_end(left, 0), FEWEST_TERMS);
    if !has_long_sums || (left.ty().dtype, right.ty().dtype) != (DType::F32, DType::F32) {
        return None;
    }
    // A cache of keys, say, would be rounded whole for each new token.
    let repays = |operand: GraphTerm<'_>| {
        let rows = from_end(left, 1);
        is_fresh[operand.value.index()] || rows.and_then(|rows| rows.constant()).is_some_and(|rows| rows >= MANY_ROWS)
    };
    let is_wide = may_reach(from_end(graph.term(node.outputs[0]), 0), FEWEST_COLUMNS);
    let has_weight = is_weight[right.value.index()] && right.ty().rank() == 2;
    // Any other weight, such as a batch of matrices or one in float16, would be rounded in each run.
    let mut sources = std::iter::successors(Some(right), |term| {
        term.source().filter(|(op, _)| op.is_view() || matches!(op, Op::Cast(_))).map(|(_, from)| from)
    });
    let is_derived = sources.any(|term| is_weight[term.value.index()]);
    let has_even_widths = || operands[..3].iter().all(|x| x.shape()[3].constant().is_some_and(|len| len % 2 == 0));
    // The kernel for bands and shared heads has no bfloat16 form.
    let is_plain = || left.shape()[1] == right.shape()[1] && operands.iter().all(|x| x.ty().dtype != DType::I64);
    lookup!(op, {
        Op::MatMul | Op::Composite(Composite::Linear) if is_wide && has_weight => 1,
        Op::MatMul if is_wide && !is_derived && repays(right) => 2,
        Op::Composite(Composite::Attention { .. }) if is_plain() && repays(right) && repays(operands[2]) && has_even_widths() => 3,
    })
}

/// The operands whose elements the operation only moves, if it is such an operation.
fn moved_operands<'a>(op: &Op, node: &'a Node) -> Option<&'a [ValueId]> {
    lookup!(op, {
        Op::Reshape(_) | Op::Permute(_) | Op::Broadcast(_) | Op::Slice(_) | Op::Concat { .. } => &node.inputs[..],
    })
}

/// For each value, whether it is float32 whose elements come from loops that could round them on the way.
fn fresh_values(graph: &Graph) -> Vec<bool> {
    let mut is_fresh = vec![false; graph.value_count()];
    for node in graph.nodes() {
        let (NodeKind::Op(op), &[result]) = (&node.kind, &node.outputs[..]) else { continue };
        is_fresh[result.index()] = graph.term(result).ty().dtype == DType::F32
            && match moved_operands(op, node) {
                Some(operands) => operands.iter().all(|operand| is_fresh[operand.index()]),
                None => op.is_elementwise() || is_product(op),
            };
    }
    is_fresh
}

/// Moves each rounding to bfloat16 ahead of the views and concatenations before it, and next to the operation that
/// computes the numbers. It then joins that operation's loop, and what follows moves half as many bytes.
pub fn round_early(graph: &Graph) -> Result<Graph> {
    let (is_fresh, uses) = (fresh_values(graph), Uses::of(graph));
    let is_moved = |node: &Node| {
        matches!(node.kind, NodeKind::Op(ROUND)) && is_fresh[node.inputs[0].index()] && !uses.is_output(node.outputs[0])
    };
    let mut is_wanted = vec![false; graph.value_count()];
    for node in graph.nodes().iter().rev() {
        let NodeKind::Op(op) = &node.kind else { continue };
        let passed_on = moved_operands(op, node).filter(|_| is_wanted[node.outputs[0].index()]);
        let operands = if is_moved(node) { &node.inputs[..] } else { passed_on.unwrap_or_default() };
        operands.iter().for_each(|operand| is_wanted[operand.index()] = true);
    }
    let (mut rewriter, mut rounded) = (Rewriter::new(graph), vec![None; graph.value_count()]);
    for node in graph.nodes() {
        let twin = |value: &ValueId| rounded[value.index()].expect("a fresh value is rounded where it is made");
        if is_moved(node) {
            rewriter.replace(&node.outputs, &[twin(&node.inputs[0])])?;
            continue;
        }
        rewriter.copy(node)?;
        if let (NodeKind::Op(op), &[result]) = (&node.kind, &node.outputs[..])
            && is_wanted[result.index()]
        {
            let narrow = graph.term(result).operands(Op::Cast(DType::F32)).filter(|[x]| x.ty().dtype == DType::BF16);
            let value = match (moved_operands(op, node), narrow) {
                (Some(operands), _) => rewriter.apply(op.clone(), &operands.iter().map(twin).collect::<Few<_>>())?,
                (None, Some([narrow])) => rewriter.value(narrow.value),
                (None, None) => rewriter.apply(ROUND, &[rewriter.value(result)])?,
            };
            rewriter.credit(node);
            rounded[result.index()] = Some(value);
        }
    }
    Ok(rewriter.finish())
}
