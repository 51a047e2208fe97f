use smallvec::smallvec;

use super::{Graph, ListOp, Node, NodeKind, Type, ValueId};
use crate::{DType, Outputs, Result, Shape, Site, TensorType, bail, ensure};

/// Makes a graph node by node, checking each.
#[derive(Default)]
pub struct GraphBuilder {
    graph: Graph,
    /// The nodes before this one have their sites.
    credited: usize,
}

/// A builder reads as the graph so far, which has no outputs yet.
impl std::ops::Deref for GraphBuilder {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

impl GraphBuilder {
    /// May be called at any time, as a trace finds what it captures.
    pub fn input(&mut self, ty: impl Into<Type>) -> ValueId {
        let value = self.define(ty.into(), None);
        self.graph.inputs.push(value);
        value
    }

    pub fn push(&mut self, kind: NodeKind, inputs: &[ValueId]) -> Result<Outputs<ValueId>> {
        let types = infer(&kind, &self.graph.types_of(inputs))?;
        let outputs: Outputs<_> = types.into_iter().map(|ty| self.define(ty, Some(self.graph.nodes.len()))).collect();
        self.graph.nodes.push(Node { kind, inputs: inputs.to_vec(), outputs: outputs.clone(), site: None });
        Ok(outputs)
    }

    /// Gives the site to the nodes that have been pushed since the last call.
    pub fn credit(&mut self, site: Option<&Site>) {
        self.graph.nodes[self.credited..].iter_mut().for_each(|node| node.site = site.cloned());
        self.credited = self.graph.nodes.len();
    }

    pub fn finish(self, outputs: &[ValueId]) -> Graph {
        Graph { outputs: outputs.to_vec(), ..self.graph }
    }

    fn define(&mut self, ty: Type, producer: Option<usize>) -> ValueId {
        self.graph.producers.push(producer);
        self.graph.types.push(ty);
        ValueId(self.graph.types.len() - 1)
    }
}

fn infer(kind: &NodeKind, inputs: &[&Type]) -> Result<Outputs<Type>> {
    let [flag, number] = [DType::Bool, DType::I64].map(|dtype| Type::Tensor(TensorType::scalar(dtype)));
    Ok(match (kind, inputs) {
        (NodeKind::Op(op), _) => {
            let tensors = inputs.iter().map(|ty| ty.tensor()).collect::<Result<Vec<_>>>()?;
            op.infer(&tensors)?.into_iter().map(Type::Tensor).collect()
        }
        (NodeKind::Cond { if_true, if_false }, [condition, captures @ ..]) => {
            agree("cond: the condition", &[condition], &[&flag])?;
            for branch in [if_true, if_false] {
                agree("cond: a branch's inputs", &branch.types_of(&branch.inputs), captures)?;
            }
            let results = if_true.types_of(&if_true.outputs);
            agree("cond: the second branch's results", &if_false.types_of(&if_false.outputs), &results)?;
            results.into_iter().cloned().collect()
        }
        (NodeKind::Loop { condition, body }, _) => {
            for region in [condition, body] {
                agree("loop: a region's inputs", &region.types_of(&region.inputs), inputs)?;
            }
            agree("loop: the condition", &condition.types_of(&condition.outputs), &[&flag])?;
            let state = &inputs[..body.outputs.len().min(inputs.len())];
            agree("loop: the next state", &body.types_of(&body.outputs), state)?;
            state.iter().copied().cloned().collect()
        }
        (NodeKind::List(ListOp::Empty(item)), []) => smallvec![Type::List(item.clone())],
        (NodeKind::List(ListOp::Push), [Type::List(item), Type::Tensor(new)]) if item == new => {
            smallvec![inputs[0].clone()]
        }
        (NodeKind::List(ListOp::Get), [Type::List(item), at]) if **at == number => smallvec![item.clone().into()],
        (NodeKind::List(ListOp::Len), [Type::List(_)]) => smallvec![number],
        (NodeKind::List(ListOp::Stack(len)), [Type::List(item)]) => {
            let stacked = TensorType::new(item.dtype, [len].into_iter().chain(item.shape.iter()).collect::<Shape>());
            stacked.check()?;
            smallvec![stacked.into()]
        }
        (NodeKind::Callback { results, .. }, _) => {
            inputs.iter().try_for_each(|input| input.tensor().map(drop))?;
            results.iter().map(|ty| ty.check().map(|()| ty.clone().into())).collect::<Result<_>>()?
        }
        (NodeKind::Measure(_), [count]) if **count == number => smallvec![],
        _ => bail!(Value, "{} cannot take the operands ({})", kind.name(), listed(inputs)),
    })
}

fn agree(what: &str, found: &[&Type], expected: &[&Type]) -> Result<()> {
    ensure!(found == expected, Value, "{what} must be ({}), not ({})", listed(expected), listed(found));
    Ok(())
}

fn listed(types: &[&Type]) -> String {
    types.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}
