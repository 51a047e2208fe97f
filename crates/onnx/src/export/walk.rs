//! Lowers a graph's nodes one by one.

use pelton_compiler::Uses;
use pelton_ir::{Composite, Graph, Node, NodeKind, Op, TensorType, Type, ValueId, error, lookup};

use super::builder::Builder;
use super::wire::Wire;
use super::{control, elementwise, layers, windows};

/// The outputs of a graph that is written into the present scope.
pub(super) fn graph<'a>(builder: &'a Builder, graph: &Graph, inputs: &[Wire<'a>]) -> Vec<Wire<'a>> {
    let walk = Walk::through(builder, graph, inputs);
    graph.outputs().iter().map(|&output| walk.wire(output)).collect()
}

pub(super) struct Walk<'a, 'graph> {
    builder: &'a Builder,
    pub graph: &'graph Graph,
    pub uses: Uses,
    wires: Vec<Option<Wire<'a>>>,
}

impl<'a, 'graph> Walk<'a, 'graph> {
    pub fn through(builder: &'a Builder, graph: &'graph Graph, inputs: &[Wire<'a>]) -> Self {
        let mut walk = Self { builder, graph, uses: Uses::of(graph), wires: vec![None; graph.value_count()] };
        walk.define(graph.inputs(), inputs);
        for node in graph.nodes() {
            let results = walk.lower(node);
            walk.define(&node.outputs, &results);
        }
        walk
    }

    pub fn wire(&self, value: ValueId) -> Wire<'a> {
        self.wires[value.index()].expect("nodes are in order")
    }

    /// A lowering may arrive at another form of a size than the graph has.
    fn define(&mut self, values: &[ValueId], wires: &[Wire<'a>]) {
        for (&value, &wire) in values.iter().zip(wires) {
            self.wires[value.index()] = Some(match self.graph.type_of(value) {
                Type::Tensor(ty) if ty.shape != wire.shape() => wire.known_as(ty.shape.clone()),
                _ => wire,
            });
        }
    }

    fn lower(&self, node: &Node) -> Vec<Wire<'a>> {
        let (builder, operands) = (self.builder, node.inputs.iter().map(|&input| self.wire(input)).collect::<Vec<_>>());
        let types: Vec<_> =
            node.outputs.iter().filter_map(|&output| self.graph.type_of(output).tensor().ok()).collect();
        match &node.kind {
            NodeKind::Op(op) => self.operation(op, node.outputs[0], &operands, &types),
            NodeKind::Cond { if_true, if_false } => control::cond(builder, [if_true, if_false], &operands),
            NodeKind::Loop { condition, body } => control::repeat(builder, condition, body, &operands),
            NodeKind::List(op) => vec![control::list(builder, op, &operands)],
            NodeKind::Measure(symbol) => {
                builder.measure(symbol, operands[0]);
                Vec::new()
            }
            NodeKind::Callback { .. } => unreachable!("a graph with effects has been refused"),
        }
    }

    /// An operation that the exporter does not know fails the export, with its name.
    fn operation(&self, op: &Op, first: ValueId, operands: &[Wire<'a>], types: &[&TensorType]) -> Vec<Wire<'a>> {
        if let Op::Composite(composite) = op {
            return self.composite(composite, operands, types);
        }
        if let Op::MaxPool(pooling) = op {
            return windows::max_pool(operands[0], pooling, &types[0].shape);
        }
        if let Some(result) = self.pattern(first).or_else(|| self.primitive(op, operands, types[0])) {
            return vec![result];
        }
        let error = error!(Unsupported, "ONNX has no operator for {}", op.name());
        types.iter().map(|&ty| self.builder.refuse(error.clone(), ty.clone())).collect()
    }

    fn composite(&self, composite: &Composite, operands: &[Wire<'a>], types: &[&TensorType]) -> Vec<Wire<'a>> {
        if let (Composite::IntegerConv(conv), Ok(operands)) = (composite, operands.try_into()) {
            return vec![windows::integer_conv(operands, conv, types[0])];
        }
        let natural = layers::natural(composite, operands);
        if let (Some(only), [_]) = (natural, types) {
            return vec![only];
        }
        let given: Vec<_> = operands.iter().map(|operand| operand.ty()).collect();
        let mut results = match composite.decompose(&given.iter().collect::<Vec<_>>()) {
            Ok(decomposition) => graph(self.builder, &decomposition, operands),
            Err(error) => types.iter().map(|&ty| self.builder.refuse(error.clone(), ty.clone())).collect(),
        };
        results[0] = natural.unwrap_or(results[0]);
        results
    }

    fn primitive(&self, op: &Op, operands: &[Wire<'a>], ty: &TensorType) -> Option<Wire<'a>> {
        let (builder, shape) = (self.builder, &ty.shape);
        lookup!((op, operands), {
            (Op::Full { value, .. }, _) => builder.full(value.clone(), ty),
            (Op::Constant(literal), _) => builder.literal(literal),
            (Op::Iota { len }, _) => builder.iota(len),
            (Op::Random { distribution, .. }, _) => elementwise::random(builder, *distribution, ty),

            (Op::Unary(op), &[x]) => elementwise::unary(*op, x)?,
            (Op::Binary(op), &[a, b]) => elementwise::binary(*op, a, b)?,
            (Op::Compare(op), &[a, b]) => elementwise::compare(*op, a, b),
            (Op::Select, &[condition, if_true, if_false]) => if_false.unless(condition, if_true),
            (Op::Cast(dtype), &[x]) => x.cast(*dtype),
            (Op::Copy | Op::After, &[x, ..]) => x,
            (Op::Require(message), &[x, condition]) => x.require(condition, message),

            (Op::Reshape(_), &[x]) => x.reshape(shape.clone()),
            (Op::Permute(order), &[x]) => x.permute(order),
            (Op::Broadcast(_), &[x]) => x.expand(shape),
            (Op::Slice(window), &[x]) => x.slice(window),
            (Op::SliceUpdate { window, combine }, &[x, update]) => x.update_slice(window, update, *combine),
            (Op::Concat { axis }, parts) => Wire::concat(parts, *axis),

            (Op::Reduce { reduction, axes, keep_dims }, &[x]) => x.reduce(*reduction, *axes, *keep_dims),
            (Op::ArgReduce { extreme, axis }, &[x]) => x.arg_reduce(*extreme, *axis),
            (Op::Scan { reduction, axis }, &[x]) => x.scan(*reduction, *axis),
            (Op::ArgSort { axis, descending }, &[x]) => x.first_in_order(*axis, *descending, &shape[*axis]),
            (Op::SearchSorted { after_equals }, &[sorted, values]) => sorted.search_sorted(values, *after_equals),
            (Op::Nonzero { count }, &[mask]) => mask.nonzero(count),

            (Op::CheckIndex { len, from_end_if_negative }, &[x]) => x.check_indices(len, *from_end_if_negative),
            (Op::Gather { axis }, &[x, indices]) => x.gather(*axis, indices),
            (Op::Scatter { axis, combine }, &[x, indices, updates]) => x.scatter(*axis, indices, updates, *combine),

            (Op::MatMul, &[a, b]) => layers::matmul(a, b, shape.clone()),
            (Op::IntegerMatMul, &[a, b]) => layers::integer_matmul(a, b, shape.clone()),
            (Op::Conv(conv), _) => windows::conv(operands, conv, shape),
            (Op::ConvTranspose { conv, .. }, _) => windows::conv_transpose(operands, conv, shape),
            (Op::ConvWeightGrad { conv, .. }, &[x, y]) => windows::conv_weight_grad(x, y, conv, shape),
        })
    }
}
