//! Puts numbers in place of a graph's symbols.

use pelton_ir::{Bindings, Graph, GraphBuilder, NodeKind, Result, Size, TensorType, bail, ensure};

/// Takes operations and callbacks. What was assumed of the sizes when the graph was built must hold now.
pub fn specialize(graph: &Graph, bindings: &Bindings) -> Result<Graph> {
    let fixed = |ty: &TensorType| {
        let ty = ty.bind(bindings);
        ty.check()?;
        ty.shape.iter().map(Size::known).try_for_each(|size| size.map(drop)).map(|()| ty)
    };
    let (mut builder, mut values) = (GraphBuilder::default(), vec![None; graph.value_count()]);
    for &input in graph.inputs() {
        values[input.index()] = Some(builder.input(fixed(graph.type_of(input).tensor()?)?));
    }
    for node in graph.nodes() {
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
        let inputs: Vec<_> = node.inputs.iter().filter_map(|input| values[input.index()]).collect();
        for (&old, new) in node.outputs.iter().zip(builder.push(kind, &inputs)?) {
            let (found, declared) = (builder.type_of(new).tensor()?, graph.type_of(old).tensor()?.bind(bindings));
            ensure!(*found == declared, Value, "{name}: with these sizes the result is {found}, not {declared}");
            values[old.index()] = Some(new);
        }
        builder.credit(node.site.as_ref());
    }
    Ok(builder.finish(&graph.outputs().iter().filter_map(|output| values[output.index()]).collect::<Vec<_>>()))
}
