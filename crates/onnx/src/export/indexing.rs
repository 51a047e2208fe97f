//! Gathers, scatters, and the checks that make a run fail.

use pelton_ir::{Axes, Combine, DType, Op, Reduction, Shape, Size, TensorType};

use super::builder::Attribute;
use super::wire::{Wire, broadcast};

impl<'a> Wire<'a> {
    /// The axes of `indices` take the place of `axis`.
    pub fn take(self, indices: Self, axis: usize) -> Self {
        let shape = self.shape().spliced(axis..axis + 1, &indices.shape());
        self.apply("Gather", &[indices], vec![Attribute::int("axis", axis as i64)], shape)
    }

    /// With the axes that the indices run over as one.
    fn lined_up_with(self, indices: Self, axis: usize) -> Self {
        self.reshape(self.shape().merged(Op::indexed_axes(axis, self.rank(), indices.rank())))
    }

    pub fn gather(self, axis: usize, indices: Self) -> Self {
        let (x, positions) = (self.lined_up_with(indices, axis), indices.shape());
        let shape = broadcast(&[x.known_as(x.shape().with(axis, Size::ONE)), indices]);
        if positions.iter().enumerate().all(|(other, len)| other == axis || *len == Size::ONE) {
            return x.take(indices.unreshaped(), axis).reshape(shape);
        }
        let x = x.expand(&shape.with(axis, x.shape()[axis].clone()));
        x.apply("GatherElements", &[indices.expand(&shape)], vec![Attribute::int("axis", axis as i64)], shape)
    }

    pub fn scatter(self, axis: usize, indices: Self, updates: Self, combine: Combine) -> Self {
        let (mut x, mut attributes) = (self.lined_up_with(indices, axis), vec![Attribute::int("axis", axis as i64)]);
        if combine == Combine::Add {
            x = x.widened();
            attributes.push(Attribute::text("reduction", "add"));
        }
        let targets = x.shape().with(axis, indices.shape()[axis].clone());
        let operands = [indices.expand(&targets), updates.cast(x.dtype()).expand(&targets)];
        x.apply("ScatterElements", &operands, attributes, x.shape()).cast(self.dtype()).reshape(self.shape())
    }

    /// ONNX has no assertion, so this is a Gather that goes out of range. Runtimes report its name, which is the message.
    pub fn require(self, condition: Self, message: &str) -> Self {
        let failures = (!condition).cast(DType::I64).reduce(Reduction::Sum, Axes::all(condition.rank()), false);
        let only = self.reshape(self.shape().merged(0..0));
        let checked = self.builder.fresh(message, self.ty());
        self.builder.push("Gather", &[only, failures], Vec::new(), &[checked]);
        checked
    }

    pub fn check_indices(self, len: &Size, from_end_if_negative: bool) -> Self {
        let indices = if from_end_if_negative { self.unless(self.lt(0), self + len.clone()) } else { self };
        indices.require(indices.ge(0) & indices.lt(len.clone()), &format!("the model needs indices in range({len})"))
    }

    pub fn nonzero(self, count: &Size) -> Self {
        let ty = TensorType::new(DType::I64, Shape::from([&Size::ONE, count]));
        self.builder.node("NonZero", &[self.flat()], Vec::new(), ty).reshape([count])
    }
}
