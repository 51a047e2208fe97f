//! Puts numbers in place of a graph's symbols.

use pelton_ir::{Bindings, Graph, GraphBuilder, NodeKind, Result, Size, TensorType, bail, ensure};

/// The graph may have only operations and callbacks. What its shape rules assumed of the sizes is checked again.
pub fn specialize(graph: &Graph, bindings: &Bindings) -> Result<Graph> {
    let fixed = |ty: &TensorType| {
        let ty = ty.bind(bindings);
        ty.check()?;
        ty.shape.iter().map(Size::known).try_for_each(|size| size.map(drop)).map(|()| ty)
    };
    let mut builder = GraphBuilder::default();
    let declare = |&input| Ok(builder.input(fixed(graph.type_of(input).tensor()?)?));
    let inputs = graph.inputs().iter().map(declare).collect::<Result<Vec<_>>>()?;
    let outputs = graph.interpret(inputs, |node, inputs| {
        let name = node.kind.name();
        let kind = match &node.kind {
            NodeKind::Op(op) => {
                let op = op.bind(bindings);
                op.symbolic_size().map_or(Ok(0), |size| size.known()).map_err(|error| error.within(name))?;
                NodeKind::Op(op)
            }
            NodeKind::Callback { function, results } => {
                NodeKind::Callback { function: *function, results: results.iter().map(fixed).collect::<Result<_>>()? }
            }
            _ => bail!(Unsupported, "{name} has no form with fixed sizes"),
        };
        let results = builder.push(kind, inputs)?;
        for (&old, &new) in node.outputs.iter().zip(&results) {
            let (found, declared) = (builder.type_of(new).tensor()?, graph.type_of(old).tensor()?.bind(bindings));
            ensure!(*found == declared, Value, "{name}: with these sizes the result is {found}, not {declared}");
        }
        builder.credit(node.site.as_ref());
        Ok(results)
    })?;
    Ok(builder.finish(&outputs))
}
