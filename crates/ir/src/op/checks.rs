//! What the shape rules and costs of several families share.

use crate::{DType, Outputs, Result, Size, TensorType, bail, ensure};

/// What a shape rule gives: the type of one result, or those of several.
pub(super) trait ResultTypes {
    fn push_to(self, out: &mut Outputs<TensorType>);
}

impl ResultTypes for TensorType {
    #[inline(always)]
    fn push_to(self, out: &mut Outputs<TensorType>) {
        out.push(self);
    }
}

impl ResultTypes for Outputs<TensorType> {
    #[inline(always)]
    fn push_to(self, out: &mut Outputs<TensorType>) {
        *out = self;
    }
}

pub(super) fn copies(types: &[&TensorType]) -> Outputs<TensorType> {
    types.iter().map(|&ty| ty.clone()).collect()
}

/// The count of multiply-adds if each element of `ty` takes the product of `sizes`. A symbolic size counts as 1.
#[inline]
pub(super) fn per_element(ty: &TensorType, sizes: &[Size]) -> usize {
    sizes.iter().filter_map(Size::constant).fold(ty.known_elements(), |count, size| count.saturating_mul(size as usize))
}

#[inline]
pub(super) fn same_dtype(inputs: &[&TensorType]) -> Result<DType> {
    let dtype = inputs[0].dtype;
    match inputs.iter().find(|input| input.dtype != dtype) {
        Some(other) => bail!(DType, "got both {dtype} and {}; convert one with astype", other.dtype),
        None => Ok(dtype),
    }
}

pub(super) fn same_float(inputs: &[&TensorType]) -> Result<DType> {
    let dtype = same_dtype(inputs)?;
    ensure!(dtype.is_float(), DType, "needs floating-point tensors, not {dtype}; convert with astype");
    Ok(dtype)
}

/// The one float type that all of `inputs` have.
pub(super) fn alike(inputs: &[&TensorType]) -> Result<TensorType> {
    same_float(inputs)?;
    match inputs.iter().find(|input| !input.shape.may_equal(&inputs[0].shape)) {
        Some(other) => bail!(Value, "shapes {} and {} must be equal", inputs[0].shape, other.shape),
        None => Ok(inputs[0].clone()),
    }
}

/// Checks the results of a forward operation, which its gradient is given as operands.
pub(super) fn match_results(expected: &[TensorType], given: [&TensorType; 2]) -> Result<()> {
    expected.iter().zip(given).try_for_each(|(expected, given)| alike(&[expected, given]).map(drop))
}

pub(super) fn has_dtype(role: &str, input: &TensorType, dtype: DType) -> Result<()> {
    ensure!(input.dtype == dtype, DType, "{role} must be {dtype}, not {}", input.dtype);
    Ok(())
}

pub(super) fn has_axis(x: &TensorType, axis: usize) -> Result<()> {
    ensure!(axis < x.rank(), Axis, "shape {} has no axis {axis}", x.shape);
    Ok(())
}

#[inline]
pub(super) fn is_defined_for(dtype: DType, is_defined: bool) -> Result<()> {
    ensure!(is_defined, DType, "is not defined for {dtype}; convert with astype");
    Ok(())
}
