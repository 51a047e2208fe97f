//! Which nodes read each value of a graph.

use pelton_ir::{Graph, GraphTerm, ValueId};
use smallvec::SmallVec;

/// Nodes are named by their positions in the graph.
pub struct Uses {
    values: Vec<Value>,
}

#[derive(Clone, Default)]
struct Value {
    readers: SmallVec<[usize; 2]>,
    is_output: bool,
}

impl Uses {
    pub fn of(graph: &Graph) -> Self {
        let mut values = vec![Value::default(); graph.value_count()];
        for (position, node) in graph.nodes().iter().enumerate() {
            node.inputs.iter().for_each(|input| values[input.index()].readers.push(position));
        }
        graph.outputs().iter().for_each(|output| values[output.index()].is_output = true);
        Self { values }
    }

    /// In order, and once for each operand.
    pub fn readers(&self, value: ValueId) -> &[usize] {
        &self.values[value.index()].readers
    }

    pub fn is_output(&self, value: ValueId) -> bool {
        self.values[value.index()].is_output
    }

    /// How often the value is read. Being returned counts once.
    pub fn count(&self, value: ValueId) -> usize {
        self.readers(value).len() + usize::from(self.is_output(value))
    }

    /// The term, if it is read only once. A rule that replaces its reader then makes it dead, and repeats no work.
    pub fn private<'a>(&self, term: GraphTerm<'a>) -> Option<GraphTerm<'a>> {
        (self.count(term.value) == 1).then_some(term)
    }

    /// The node that makes the value's only use.
    pub fn sole_reader(&self, value: ValueId) -> Option<usize> {
        self.readers(value).first().copied().filter(|_| self.count(value) == 1)
    }
}
