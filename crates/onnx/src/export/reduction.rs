//! Reductions, running totals and sorting.

use pelton_ir::{Axes, Combine, DType, Extreme, Reduction, Scalar, Size, Span, TensorType};
use pelton_ops::reduction::limits;

use super::builder::Attribute;
use super::wire::Wire;

impl<'a> Wire<'a> {
    pub fn reduce_by(self, op: &str, axes: Axes, keep_dims: bool) -> Self {
        if axes.is_empty() {
            return self;
        }
        let (listed, shape) = (axes.iter().map(|axis| axis as i64), self.shape().reduced(axes, keep_dims));
        self.apply(op, &[self.builder.integers(listed)], vec![Attribute::int("keepdims", keep_dims.into())], shape)
    }

    pub fn reduce(self, reduction: Reduction, axes: Axes, keep_dims: bool) -> Self {
        let (dtype, by) = (self.dtype(), |x: Self, op| x.reduce_by(op, axes, keep_dims));
        match reduction {
            Reduction::Sum | Reduction::Max if dtype == DType::Bool => {
                by(self.cast(DType::I64), "ReduceSum").cast(dtype)
            }
            Reduction::Prod | Reduction::Min if dtype == DType::Bool => {
                !(!self).reduce(Reduction::Sum, axes, keep_dims)
            }
            Reduction::Sum => by(self.computable(), "ReduceSum").cast(dtype),
            Reduction::Prod => by(self.computable(), "ReduceProd").cast(dtype),
            Reduction::Max => by(self.ordered(), "ReduceMax").unordered(dtype),
            Reduction::Min => by(self.ordered(), "ReduceMin").unordered(dtype),
        }
    }

    pub fn arg_reduce(self, extreme: Extreme, axis: usize) -> Self {
        let x = self.ordered();
        // ONNX Runtime long had no ArgMax for int64.
        if x.dtype() == DType::I64 {
            return x.first_in_order(axis, extreme == Extreme::Max, &Size::ONE);
        }
        let op = if extreme == Extreme::Max { "ArgMax" } else { "ArgMin" };
        let ty = TensorType::new(DType::I64, x.shape().with(axis, Size::ONE));
        self.builder.node(op, &[x], vec![Attribute::int("axis", axis as i64)], ty)
    }

    /// The positions of the first `count` elements in a stable sort.
    pub fn first_in_order(self, axis: usize, descending: bool, count: &Size) -> Self {
        let (x, builder) = (self.ordered().widened(), self.builder);
        let shape = x.shape().with(axis, count.clone());
        let outputs = [x.dtype(), DType::I64].map(|dtype| builder.fresh("TopK", TensorType::new(dtype, shape.clone())));
        let attributes = vec![Attribute::int("axis", axis as i64), Attribute::int("largest", descending.into())];
        builder.push("TopK", &[x, builder.size(count)], attributes, &outputs);
        outputs[1]
    }

    pub fn scan(self, reduction: Reduction, axis: usize) -> Self {
        let (dtype, x) = (self.dtype(), self.computable().widened());
        let [lowest, highest] = limits(x.dtype());
        match reduction {
            Reduction::Sum => x.apply("CumSum", &[self.builder.number(axis as i64, DType::I64)], Vec::new(), x.shape()),
            Reduction::Prod => x.accumulate("Mul", 1.into(), axis),
            Reduction::Max => return self.ordered().accumulate("Max", lowest, axis).unordered(dtype),
            Reduction::Min => return self.ordered().accumulate("Min", highest, axis).unordered(dtype),
        }
        .cast(dtype)
    }

    /// The start is also put in front, since a Scan of no steps cannot tell its shape.
    fn accumulate(self, op: &str, start: Scalar, axis: usize) -> Self {
        let (builder, shape) = (self.builder, self.shape());
        let item = TensorType::new(self.dtype(), shape.reduced(Axes::one(axis), false));
        let (start, arguments) =
            (builder.full(start, &item), ["total", "item"].map(|it| builder.fresh(it, item.clone())));
        let items = Self::concat(&[start.reshape(shape.with(axis, Size::ONE)), self], axis);
        let attributes = vec![
            Attribute::graph("body", builder.subgraph(&arguments, || vec![arguments[0].pair(op, arguments[1]); 2])),
            Attribute::int("num_scan_inputs", 1),
            Attribute::counts("scan_input_axes", [axis]),
            Attribute::counts("scan_output_axes", [axis]),
        ];
        let outputs = [item, items.ty()].map(|ty| builder.fresh("Scan", ty));
        builder.push("Scan", &[start, items], attributes, &outputs);
        outputs[1].narrow(axis, Span::new(Size::ONE, &shape[axis]))
    }

    /// Sorts the values in among the sorted elements, and counts how many of those come before each.
    pub fn search_sorted(self, values: Self, after_equals: bool) -> Self {
        let (known, count) = (self.shape().element_count(), values.shape().element_count());
        let (parts, first_value) =
            if after_equals { ([self, values.flat()], known.clone()) } else { ([values.flat(), self], Size::ZERO) };
        let order = Self::concat(&parts, 0).first_in_order(0, false, &(&known + &count));
        let is_known = if after_equals { order.lt(known) } else { order.ge(count.clone()) };
        let places = is_known.cast(DType::I64).scan(Reduction::Sum, 0);
        places
            .scatter(0, order, places, Combine::Replace)
            .narrow(0, Span::new(first_value, count))
            .reshape(values.shape())
    }
}
