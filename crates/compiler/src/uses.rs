//! Which nodes read each value of a graph.

use pelton_ir::{Graph, GraphTerm, ValueId};
use smallvec::SmallVec;

/// Nodes are named by their positions in the graph.
pub struct Uses {
    readers: Vec<SmallVec<[usize; 2]>>,
    is_output: Vec<bool>,
}

impl Uses {
    pub fn of(graph: &Graph) -> Self {
        let mut readers = vec![SmallVec::new(); graph.value_count()];
        let mut is_output = vec![false; graph.value_count()];
        for (position, node) in graph.nodes().iter().enumerate() {
            node.inputs.iter().for_each(|input| readers[input.index()].push(position));
        }
        graph.outputs().iter().for_each(|output| is_output[output.index()] = true);
        Self { readers, is_output }
    }

    /// The nodes that read the value, in order. A node appears once for each operand that is this value.
    pub fn readers(&self, value: ValueId) -> &[usize] {
        &self.readers[value.index()]
    }

    pub fn is_output(&self, value: ValueId) -> bool {
        self.is_output[value.index()]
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
