//! Attributes: the fields of an operation, in the few plain forms in which they cross to plugins and from Python.

use std::ffi::CString;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Composite, Fused};
use crate::{Axes, DType, Literal, MOST_DIMENSIONS, Result, Scalar, Shape, Size, TensorType, error};

/// Stands among an attribute's integers for a size that is still symbolic.
pub const UNKNOWN_SIZE: i64 = -i64::MAX;

#[derive(Debug, Clone, PartialEq)]
pub enum Attribute {
    /// A single integer is a list of one, and a flag is 0 or 1.
    Integers(Vec<i64>),
    Real(f64),
    Text(CString),
    Data(Literal),
}

impl Attribute {
    pub(super) fn integers(values: impl IntoIterator<Item: TryInto<i64>>) -> Self {
        Self::Integers(values.into_iter().map(|value| value.try_into().unwrap_or(i64::MAX)).collect())
    }

    pub(super) fn sizes<'a>(sizes: impl IntoIterator<Item = &'a Size>) -> Self {
        Self::integers(sizes.into_iter().map(|size| size.constant().unwrap_or(UNKNOWN_SIZE)))
    }

    pub fn text(text: &str) -> Self {
        Self::Text(CString::new(text.replace('\0', " ")).unwrap_or_default())
    }

    fn integer<T: TryFrom<i64>>(&self) -> Option<T> {
        let Self::Integers(values) = self else { return None };
        <[i64; 1]>::try_from(&values[..]).ok()?[0].try_into().ok()
    }
}

pub type Attributes = Vec<(&'static str, Attribute)>;

/// The named values from which a caller asks for an operation.
pub type Given = Vec<(String, Attribute)>;

/// A type that the attributes of an operation can have.
pub(super) trait Field: Sized {
    /// Appends the value under this name. A value of several parts appends each under a name of its own.
    fn describe(&self, name: &'static str, out: &mut Attributes);

    /// Passes each size in the value to `f`. A type that holds a [`Size`] must override it, or that is never bound.
    fn map_sizes(&mut self, _f: &mut dyn FnMut(&mut Size)) {}

    /// The value that a caller means, if the attribute suits this type.
    fn parse(_attribute: &Attribute) -> Option<Self> {
        None
    }
}

/// An enum of the table, whose variants have names and [`Field`]s.
pub trait Variants: Sized {
    const STORED_NAMES: &[&str];

    fn stored_name(&self) -> &'static str;

    fn describe_fields(&self, out: &mut Attributes);

    fn map_sizes_of_fields(&mut self, f: &mut dyn FnMut(&mut Size));

    /// Makes the variant of this name, and removes its fields from `given`.
    fn from_fields(stored_name: &str, given: &mut Given) -> Result<Self>;
}

pub(super) fn take<T: Field>(given: &mut Given, name: &str) -> Result<T> {
    let position = given.iter().position(|(key, _)| key == name);
    let (_, value) = given.swap_remove(position.ok_or_else(|| error!(Value, "needs the attribute {name}"))?);
    T::parse(&value).ok_or_else(|| error!(Value, "the attribute {name} cannot be {value:?}"))
}

/// Marks the enums of the table that are an attribute of operations. Each is described by the name of its variant.
pub(super) trait Choice: Variants {}

impl<T: Choice> Field for T {
    fn describe(&self, name: &'static str, out: &mut Attributes) {
        out.push((name, Attribute::text(self.stored_name())));
        self.describe_fields(out);
    }

    fn map_sizes(&mut self, f: &mut dyn FnMut(&mut Size)) {
        self.map_sizes_of_fields(f);
    }

    fn parse(attribute: &Attribute) -> Option<Self> {
        let Attribute::Text(name) = attribute else { return None };
        Self::from_fields(name.to_str().ok()?, &mut Given::new()).ok()
    }
}

/// Each row gives a type, its attribute, and then how to reach its sizes and how to parse it, if it has those.
macro_rules! fields {
    ($($ty:ty: |$value:ident| $attribute:expr
        $(, sizes: |$f:ident| $map:expr)? $(, parse: |$given:ident| $parse:expr)?;)+) => {$(
        impl Field for $ty {
            fn describe(&self, name: &'static str, out: &mut Attributes) {
                let $value = self;
                out.push((name, $attribute));
            }

            $(fn map_sizes(&mut self, $f: &mut dyn FnMut(&mut Size)) {
                let $value = self;
                $map
            })?

            $(fn parse($given: &Attribute) -> Option<Self> {
                $parse
            })?
        }
    )+};
}

fields! {
    Attribute: |attribute| attribute.clone();
    bool: |flag| Attribute::integers([*flag]),
        parse: |given| given.integer().filter(|&flag: &u8| flag < 2).map(|flag| flag == 1);
    i64: |number| Attribute::integers([*number]), parse: |given| given.integer();
    usize: |number| Attribute::integers([*number]), parse: |given| given.integer();
    f64: |number| Attribute::Real(*number),
        parse: |given| if let Attribute::Real(x) = given { Some(*x) } else { given.integer().map(|n: i64| n as f64) };
    Arc<str>: |text| Attribute::text(text);
    DType: |dtype| Attribute::text(dtype.name());
    Literal: |literal| Attribute::Data(literal.clone());
    SmallVec<[usize; 4]>: |numbers| Attribute::integers(numbers.iter().copied());
    Axes: |axes| Attribute::integers(axes.iter()), parse: |given| {
        let Attribute::Integers(axes) = given else { return None };
        axes.iter().map(|&axis| usize::try_from(axis).ok().filter(|&axis| axis < MOST_DIMENSIONS)).collect()
    };
    Size: |size| Attribute::sizes([size]), sizes: |f| f(size);
    Shape: |shape| Attribute::sizes(shape.iter()), sizes: |f| shape.iter_mut().for_each(f);
    TensorType: |ty| Attribute::sizes(ty.shape.iter()), sizes: |f| ty.shape.map_sizes(f);
    Scalar: |value| super::creation::fill_value(value, value.kind().default_dtype()), sizes: |f| {
        if let Scalar::Size(size) = value {
            f(size);
            *value = size.clone().into();
        }
    };
}

impl Field for Composite {
    fn describe(&self, _: &'static str, out: &mut Attributes) {
        out.extend(self.attributes());
    }

    fn map_sizes(&mut self, f: &mut dyn FnMut(&mut Size)) {
        self.map_sizes_of_fields(f);
    }
}

/// The steps of a fused operation name no symbol, and graph text shows them on lines of their own.
impl Field for Arc<Fused> {
    fn describe(&self, _: &'static str, _: &mut Attributes) {}
}
