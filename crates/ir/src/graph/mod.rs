//! A computation as data: nodes in the order in which they can run, each value defined once.

mod builder;
mod bytes;
mod symbols;
mod text;

use std::sync::Arc;

pub use self::builder::GraphBuilder;
pub(crate) use self::text::write_attributes;
use crate::{Few, Op, Outputs, Result, Site, Size, Symbol, TensorType, bail};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct ValueId(usize);

impl ValueId {
    /// Below [`Graph::value_count`].
    pub fn index(self) -> usize {
        self.0
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Type {
    Tensor(TensorType),
    /// Any number of tensors of one type: what a loop collects.
    List(TensorType),
}

impl Type {
    pub fn tensor(&self) -> Result<&TensorType> {
        match self {
            Self::Tensor(ty) => Ok(ty),
            Self::List(_) => bail!(DType, "needs a tensor, not a {self}"),
        }
    }
}

impl From<TensorType> for Type {
    fn from(ty: TensorType) -> Self {
        Self::Tensor(ty)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum ListOp {
    /// `()`
    Empty(TensorType),
    /// `(list, tensor)`
    Push,
    /// `(list, position: int64 ())`
    Get,
    /// `(list)` gives an int64.
    Len,
    /// `(list)`: its items, of which there must be this many, along a new first axis.
    Stack(Size),
}

/// A region sees no value of its parent but its own inputs. It does see the parent's symbols.
#[derive(Debug, Clone, PartialEq)]
pub enum NodeKind {
    Op(Op),
    /// `(condition: bool (), captures...)`: the results of one region on the captures.
    Cond {
        if_true: Arc<Graph>,
        if_false: Arc<Graph>,
    },
    /// `(state..., captures...)`: both regions take all of these. While `condition` gives true, `body` gives the next
    /// state. The results are the last state.
    Loop {
        condition: Arc<Graph>,
        body: Arc<Graph>,
    },
    List(ListOp),
    /// `(count: int64 ())`: binds the symbol for the nodes that follow. This is how a size comes to depend on data.
    Measure(Symbol),
    /// `(arguments...)`: calls the host's function with this number.
    Callback {
        function: usize,
        results: Vec<TensorType>,
    },
}

impl NodeKind {
    /// The bit that marks the number of a callback which starts or finishes a collective.
    pub const COLLECTIVE: usize = 1 << 62;

    pub fn is_collective(&self) -> bool {
        matches!(self, Self::Callback { function, .. } if function & Self::COLLECTIVE != 0)
    }

    pub fn regions(&self) -> impl Iterator<Item = &Arc<Graph>> {
        match self {
            Self::Cond { if_true: first, if_false: second } | Self::Loop { condition: first, body: second } => {
                Some([first, second])
            }
            _ => None,
        }
        .into_iter()
        .flatten()
    }

    /// Nodes with effects are never removed, merged or moved past each other.
    pub fn has_effects(&self) -> bool {
        matches!(self, Self::Callback { .. }) || self.regions().any(|region| region.has_effects())
    }
}

#[derive(Debug, Clone)]
pub struct Node {
    pub kind: NodeKind,
    pub inputs: Vec<ValueId>,
    pub outputs: Outputs<ValueId>,
    /// Only for people. It is neither compared nor stored.
    pub site: Option<Site>,
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        (&self.kind, &self.inputs, &self.outputs) == (&other.kind, &other.inputs, &other.outputs)
    }
}

/// Only [`GraphBuilder`] makes one, so every graph is well typed.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Graph {
    types: Vec<Type>,
    producers: Vec<Option<usize>>,
    inputs: Vec<ValueId>,
    nodes: Vec<Node>,
    outputs: Vec<ValueId>,
}

impl Graph {
    pub fn inputs(&self) -> &[ValueId] {
        &self.inputs
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn outputs(&self) -> &[ValueId] {
        &self.outputs
    }

    pub fn value_count(&self) -> usize {
        self.types.len()
    }

    pub fn type_of(&self, value: ValueId) -> &Type {
        &self.types[value.0]
    }

    /// The position of the node that makes a value. An input has none.
    pub fn producer(&self, value: ValueId) -> Option<usize> {
        self.producers[value.0]
    }

    pub fn has_effects(&self) -> bool {
        self.nodes.iter().any(|node| node.kind.has_effects())
    }

    /// For each value, the position of the last node that reads it; the number of nodes for an output.
    pub fn last_uses(&self) -> Vec<Option<usize>> {
        let mut last = vec![None; self.types.len()];
        let readers = self.nodes.iter().map(|node| &node.inputs).chain([&self.outputs]);
        for (position, values) in readers.enumerate() {
            values.iter().for_each(|value| last[value.0] = Some(position));
        }
        last
    }

    /// Visits the nodes in order, with a `V` in place of each value, and gives the `V`s of the outputs. `step` gets a
    /// node and its operands, and gives its results. It must enter regions itself.
    pub fn interpret<V: Clone>(
        &self,
        inputs: impl IntoIterator<Item = V>,
        mut step: impl FnMut(&Node, &[V]) -> Result<Outputs<V>>,
    ) -> Result<Outputs<V>> {
        let mut values = vec![None; self.value_count()];
        self.inputs.iter().zip(inputs).for_each(|(id, input)| values[id.0] = Some(input));
        for node in &self.nodes {
            let operands: Few<_> = node.inputs.iter().filter_map(|id| values[id.0].clone()).collect();
            node.outputs.iter().zip(step(node, &operands)?).for_each(|(id, result)| values[id.0] = Some(result));
        }
        Ok(self.outputs.iter().filter_map(|id| values[id.0].clone()).collect())
    }

    fn types_of(&self, values: &[ValueId]) -> Vec<&Type> {
        values.iter().map(|&value| self.type_of(value)).collect()
    }
}
