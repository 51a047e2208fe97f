//! Operations. Everything that Pelton computes is composed of the primitives in [`Op`].
//!
//! `table.rs` has a row for each operation. A row calls on the file of its family, such as `convolution.rs`, for the
//! shape rule, the cost and the decomposition. A shape rule gives the types of the results, or says why the operands do
//! not suit.

mod activation;
mod attention;
mod attribute;
mod checks;
mod convolution;
mod creation;
mod elementwise;
mod fused;
mod indexing;
mod macros;
mod movement;
mod norm;
mod optimizer;
mod product;
mod quantization;
mod reduction;
mod rotary;
mod sketch;
mod softmax;
mod sparse;
mod table;

pub use self::attention::{AttentionOptions, Dropout, Mask, sharers};
pub use self::attribute::{Attribute, Attributes, Given, UNKNOWN_SIZE, Variants};
pub use self::convolution::{Convolution, Pooling, Sliding};
pub use self::fused::{Fused, FusedStep};
pub use self::movement::{Span, Window};
pub use self::quantization::Scheme;
use self::sketch::Sketch;
pub use self::table::*;
use crate::{Bindings, DType, Error, Graph, Outputs, Result, Size, TensorType, bail};

/// How the results of an operation depend on its operands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// The result looks at the memory of the first operand in another way.
    View,
    /// Elements are copied with no arithmetic, so their format does not matter.
    Movement,
    /// Each element of the result comes from those at its own position in the broadcast operands.
    Elementwise,
    /// Nothing is promised.
    General,
}

/// Whether the values of the operands, and not only their types, can make an operation fail.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fails {
    Never,
    /// It can fail only if its result has an integer dtype.
    OnIntegers,
    OnValues,
}

/// What an operation is for, besides the values of its results. A pass must keep that.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// It has no other purpose, so equal nodes may be merged, and one with known operands may be folded.
    Pure,
    /// It draws random numbers.
    Draws,
    /// It makes its readers wait for other values.
    Orders,
    /// It gives its result memory that nothing else shares.
    Allocates,
}

impl Op {
    /// The primitive or composite with this stored name and these attributes, which are named as in its row.
    pub fn from_attributes(name: &str, mut given: Given) -> Result<Self> {
        let op = match Composite::STORED_NAMES.contains(&name) {
            true => Composite::from_fields(name, &mut given).map(Self::from),
            false => Self::from_fields(name, &mut given),
        };
        match (op.map_err(|error| error.within(name))?, given.first()) {
            (_, Some((unused, _))) => bail!(Value, "{name}: has no attribute {unused}"),
            (op, None) => Ok(op),
        }
    }

    /// The types of the results, or why the operands do not suit. A provider runs only what has passed this.
    #[inline]
    pub fn infer(&self, inputs: &[&TensorType]) -> Result<Outputs<TensorType>> {
        let mut outputs = Outputs::new();
        self.infer_into(inputs, &mut outputs).map(|()| outputs)
    }

    /// Does [`Op::infer`] into an empty list, which saves moving the list.
    #[inline]
    pub fn infer_into(&self, inputs: &[&TensorType], outputs: &mut Outputs<TensorType>) -> Result<()> {
        // The error of a fused operation already names the step that failed.
        let within = |error: Error| if matches!(self, Self::Fused(_)) { error } else { error.within(self.name()) };
        self.push_types(inputs, outputs).map_err(within)?;
        outputs.iter().try_for_each(TensorType::check).map_err(within)
    }

    /// Whether the values of the operands can make it fail, if its result has this dtype.
    #[inline]
    pub fn can_fail_on_values(&self, result: DType) -> bool {
        match self.fails() {
            Fails::Never => false,
            Fails::OnIntegers => result.is_integer(),
            Fails::OnValues => true,
        }
    }

    #[inline]
    pub fn is_view(&self) -> bool {
        self.class() == Class::View
    }

    #[inline]
    pub fn only_moves_elements(&self) -> bool {
        matches!(self.class(), Class::View | Class::Movement)
    }

    pub fn is_elementwise(&self) -> bool {
        self.class() == Class::Elementwise
    }

    /// The convolution that it computes, if any, and whether it computes the transpose of that.
    pub fn as_convolution(&self) -> Option<(&Convolution, bool)> {
        crate::lookup!(self, {
            Self::Conv(conv) | Self::Composite(Composite::BiasedConv(conv) | Composite::IntegerConv(conv)) => (conv, false),
            Self::ConvTranspose { conv, .. } | Self::Composite(Composite::BiasedConvTranspose { conv, .. }) => (conv, true),
        })
    }

    /// The same operation with bound symbols replaced in its attributes.
    #[must_use]
    pub fn bind(&self, bindings: &Bindings) -> Self {
        let mut op = self.clone();
        op.map_sizes_of_fields(&mut |size| *size = size.bind(bindings));
        op
    }

    /// Visits the sizes among its attributes.
    pub fn for_each_size(&self, visit: &mut dyn FnMut(&Size)) {
        self.clone().map_sizes_of_fields(&mut |size| visit(size));
    }

    /// The first size among its attributes that is not a number.
    pub fn symbolic_size(&self) -> Option<Size> {
        let mut first = None;
        self.for_each_size(&mut |size| {
            if size.constant().is_none() {
                first.get_or_insert_with(|| size.clone());
            }
        });
        first
    }
}

impl Composite {
    /// A graph with the same results. Half-precision operands are widened once, and results are rounded once.
    pub fn decompose(&self, inputs: &[&TensorType]) -> Result<Graph> {
        let types = Op::Composite(self.clone()).infer(inputs)?;
        let sketch = Sketch::default();
        let operands: Vec<_> = inputs.iter().map(|ty| sketch.input(ty).cast(ty.dtype.widened())).collect();
        let results = self.formula(&operands).into_iter().zip(&types);
        sketch.finish(&results.map(|(result, ty)| result.cast(ty.dtype)).collect::<Vec<_>>())
    }

    fn result_types(&self, inputs: &[&TensorType]) -> Result<Outputs<TensorType>> {
        let mut outputs = Outputs::new();
        self.push_types(inputs, &mut outputs).map(|()| outputs)
    }
}

impl From<Composite> for Op {
    fn from(composite: Composite) -> Self {
        Self::Composite(composite)
    }
}
