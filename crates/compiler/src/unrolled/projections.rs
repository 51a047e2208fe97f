//! Turns the products of one weight with many parts of one tensor into one product: `a₁ b, a₂ b, …` are the rows of
//! `(a₁; a₂; …) b`. This is the input's share of a recurrent cell, which waits for no earlier step.

use std::collections::HashMap;

use pelton_ir::{Composite, Graph, Node, NodeKind, Op, Result, Size, Span, TensorType, Term, ValueId, Window};
use smallvec::SmallVec;

use super::{FEWEST_MERGED, likely_rows};
use crate::Rewriter;

/// A taller product gains nothing.
const MOST_ROWS: i64 = 64;
/// All results of a batch live at once, so it has no more elements than this.
const MOST_ELEMENTS: i64 = 1 << 20;
const MOST_VIEWS: usize = 4;

pub fn merge_projections(graph: &Graph) -> Result<Graph> {
    let (nodes, batches) = (graph.nodes(), batches(graph));
    // For each product, its batch and its place in that.
    let mut places = vec![None; nodes.len()];
    for (batch, members) in batches.iter().enumerate().filter(|(_, members)| members.len() >= FEWEST_MERGED) {
        members.iter().enumerate().for_each(|(place, member)| places[member.position] = Some((batch, place)));
    }
    let (mut rewriter, mut is_copied) = (Rewriter::new(graph), vec![false; nodes.len()]);
    let mut merged = vec![None; batches.len()];
    for (position, node) in nodes.iter().enumerate() {
        let mut copy = |at: usize, rewriter: &mut Rewriter<'_>| match std::mem::replace(&mut is_copied[at], true) {
            true => Ok(()),
            false => rewriter.copy(&nodes[at]),
        };
        let Some((batch, place)) = places[position] else {
            copy(position, &mut rewriter)?;
            continue;
        };
        if place == 0 {
            let members = &batches[batch];
            members.iter().flat_map(|member| member.views.iter().rev()).try_for_each(|&at| copy(at, &mut rewriter))?;
            let parts: Vec<_> = members.iter().map(|member| rewriter.value(nodes[member.position].inputs[0])).collect();
            let mut operands = rewriter.values(&node.inputs);
            operands[0] = rewriter.apply(Op::Concat { axis: 0 }, &parts)?;
            merged[batch] = Some(rewriter.push(node.kind.clone(), &operands)?[0]);
        }
        let (all, rows) =
            (merged[batch].expect("made at the first"), &graph.type_of(node.outputs[0]).tensor()?.shape[0]);
        let window = Window::along(&rewriter.tensor(all).shape, 0, Span::new(rows * Size::from(place), rows));
        let own = rewriter.apply(Op::Slice(window), &[all])?;
        rewriter.replace(&node.outputs, &[own])?;
    }
    Ok(rewriter.finish())
}

struct Member {
    position: usize,
    /// The nodes that lead back from its left factor to the tensor that this is part of.
    views: SmallVec<[usize; MOST_VIEWS]>,
}

/// What the members of a batch have in common.
#[derive(PartialEq, Eq, Hash)]
struct Kinship<'a> {
    source: ValueId,
    part: &'a TensorType,
    name: &'static str,
    parameters: &'a [ValueId],
}

fn batches(graph: &Graph) -> Vec<Vec<Member>> {
    let (mut batches, mut open) = (Vec::<Vec<Member>>::new(), HashMap::new());
    for (position, node) in graph.nodes().iter().enumerate() {
        if matches!(node.kind, NodeKind::Measure(_)) {
            // The views that follow may need its size, so they cannot move before it.
            open = HashMap::new();
        }
        let Some((part, most_members)) = thin_product(graph, node) else { continue };
        let (mut source, mut views) = (node.inputs[0], SmallVec::new());
        while let Some((Op::Slice(_) | Op::Reshape(_) | Op::Permute(_), viewed)) = graph.term(source).source()
            && views.len() < MOST_VIEWS
        {
            views.extend(graph.producer(source));
            source = viewed.value;
        }
        let kinship = Kinship { source, part, name: node.kind.name(), parameters: &node.inputs[1..] };
        let batch = open.entry(kinship).or_insert(batches.len());
        if batches.get(*batch).is_none_or(|members| members.len() >= most_members) {
            *batch = batches.len();
            batches.push(Vec::new());
        }
        batches[*batch].push(Member { position, views });
    }
    batches
}

/// The type of the left factor, and how many such products a batch may have.
fn thin_product<'a>(graph: &'a Graph, node: &Node) -> Option<(&'a TensorType, usize)> {
    let NodeKind::Op(Op::MatMul | Op::Composite(Composite::Linear)) = node.kind else { return None };
    let [part, weight, sums] = [node.inputs[0], node.inputs[1], node.outputs[0]].map(|value| graph.term(value).ty());
    let ([rows, terms], [_, _], [_, cols]) = (&part.shape[..], &weight.shape[..], &sums.shape[..]) else { return None };
    let rows = likely_rows(rows).filter(|rows| (1..=MOST_ROWS).contains(rows))?;
    let width = terms.constant()?.saturating_add(cols.constant()?).max(1);
    Some((part, (MOST_ELEMENTS / rows / width) as usize))
}
