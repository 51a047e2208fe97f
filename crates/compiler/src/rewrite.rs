//! Rebuilds a graph node by node, so that what a pass makes is checked like any other graph.

use std::sync::Arc;

use pelton_ir::{
    DType, Graph, GraphBuilder, GraphTerm, Node, NodeKind, Op, Outputs, Result, TensorType, Term, Type, ValueId, ensure,
};
use smallvec::SmallVec;

/// Holds a new graph, and what stands in it for each value of the old one. Values are new unless called `old`.
pub struct Rewriter<'a> {
    old: &'a Graph,
    builder: GraphBuilder,
    replacements: Vec<Option<ValueId>>,
}

impl<'a> Rewriter<'a> {
    /// Starts with the inputs of the old graph, and no nodes.
    pub fn new(old: &'a Graph) -> Self {
        Self::retyping_inputs(old, |_| None)
    }

    /// The same, but the input at each position for which `dtype` gives one has that dtype.
    pub fn retyping_inputs(old: &'a Graph, dtype: impl Fn(usize) -> Option<DType>) -> Self {
        let (mut builder, mut replacements) = (GraphBuilder::default(), vec![None; old.value_count()]);
        for (position, &input) in old.inputs().iter().enumerate() {
            let retyped =
                dtype(position).map(|dtype| Type::Tensor(TensorType::new(dtype, old.term(input).shape().clone())));
            replacements[input.index()] = Some(builder.input(retyped.unwrap_or_else(|| old.type_of(input).clone())));
        }
        Self { old, builder, replacements }
    }

    /// What stands for an old value, whose node must have been copied or replaced.
    pub fn value(&self, old: ValueId) -> ValueId {
        self.replacements[old.index()].expect("a pass keeps each value defined before its uses")
    }

    pub fn values(&self, old: &[ValueId]) -> SmallVec<[ValueId; 4]> {
        old.iter().map(|&old| self.value(old)).collect()
    }

    /// The type of an operand or a result of an [`Op`].
    pub fn tensor(&self, value: ValueId) -> &TensorType {
        self.builder.type_of(value).tensor().expect("operations take and give tensors")
    }

    /// A value of the new graph, for the pattern matcher.
    pub fn term(&self, value: ValueId) -> GraphTerm<'_> {
        self.builder.term(value)
    }

    pub fn push(&mut self, kind: NodeKind, inputs: &[ValueId]) -> Result<Outputs<ValueId>> {
        self.builder.push(kind, inputs)
    }

    /// Pushes an operation, and gives its first result.
    pub fn apply(&mut self, op: Op, inputs: &[ValueId]) -> Result<ValueId> {
        Ok(self.push(NodeKind::Op(op), inputs)?[0])
    }

    /// Gives the nodes just pushed the site of this old one, which is the line that errors and profiles name.
    pub fn credit(&mut self, old: &Node) {
        self.builder.credit(old.site.as_ref());
    }

    /// From now on, these values stand for the old ones. Nodes without credit get the site of the first.
    pub fn replace(&mut self, old: &[ValueId], values: &[ValueId]) -> Result<()> {
        assert_eq!(old.len(), values.len());
        self.builder.credit(old.first().and_then(|&first| self.old.term(first).node()?.site.as_ref()));
        for (&old, &value) in old.iter().zip(values) {
            let (before, after) = (self.old.type_of(old), self.builder.type_of(value));
            ensure!(before == after, Runtime, "a pass turned a {before} into a {after}; this is a bug in Pelton");
            self.replacements[old.index()] = Some(value);
        }
        Ok(())
    }

    /// Takes over an old node as it is.
    pub fn copy(&mut self, old: &Node) -> Result<()> {
        self.copy_as(old, old.kind.clone())
    }

    /// Takes over an old node's operands and results for another kind of node.
    pub fn copy_as(&mut self, old: &Node, kind: NodeKind) -> Result<()> {
        let outputs = self.push(kind, &self.values(&old.inputs))?;
        self.credit(old);
        self.replace(&old.outputs, &outputs)
    }

    pub fn finish(self) -> Graph {
        let outputs = self.values(self.old.outputs());
        self.builder.finish(&outputs)
    }
}

/// The frame of most passes. `rule` sees the result of each operation that has one result, as a term of the old graph.
/// It gives the new value that replaces the term, or `None` to keep the node. Nodes that lose their readers stay.
pub fn rewrite<'a>(
    graph: &'a Graph,
    mut rule: impl FnMut(&mut Rewriter<'a>, GraphTerm<'a>) -> Result<Option<ValueId>>,
) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph);
    for node in graph.nodes() {
        if let (NodeKind::Op(_), &[result]) = (&node.kind, &node.outputs[..])
            && let Some(value) = rule(&mut rewriter, graph.term(result))?
        {
            rewriter.replace(&[result], &[value])?;
        } else {
            rewriter.copy(node)?;
        }
    }
    Ok(rewriter.finish())
}

/// Runs a pass on each region, innermost first, and then on the graph itself.
pub fn everywhere(graph: &Graph, pass: &dyn Fn(&Graph) -> Result<Graph>) -> Result<Graph> {
    if graph.nodes().iter().all(|node| node.kind.regions().next().is_none()) {
        return pass(graph);
    }
    let region = |region: &Graph| everywhere(region, pass).map(Arc::new);
    let mut rewriter = Rewriter::new(graph);
    for node in graph.nodes() {
        let kind = match &node.kind {
            NodeKind::Cond { if_true, if_false } => {
                NodeKind::Cond { if_true: region(if_true)?, if_false: region(if_false)? }
            }
            NodeKind::Loop { condition, body } => NodeKind::Loop { condition: region(condition)?, body: region(body)? },
            kind => kind.clone(),
        };
        rewriter.copy_as(node, kind)?;
    }
    pass(&rewriter.finish())
}
