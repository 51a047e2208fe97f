//! Stored tensors as values, and back.

use std::borrow::Cow;

use bytemuck::cast_slice;
use pelton_formats::source::Sources;
use pelton_ir::{Combine, CompareOp, DType, Result, Shape, Size, TensorType, bail, ensure, error};
use pelton_ops::positions::ravel;
use pelton_tensor::Tensor;

use super::proto::{SparseTensorProto, TensorProto};
use crate::value::{Element, Table, Value};

/// The bytes that a file's sparse tensors may take once they are dense.
pub const MOST_SPARSE_BYTES: usize = 1 << 31;

fn shape_of(dims: &[i64]) -> Result<(Shape, usize)> {
    let ty = TensorType::new(DType::U8, dims.iter().copied().collect::<Shape>());
    ty.check()?;
    Ok((ty.shape.clone(), ty.known_elements()))
}

/// The length that the tensor's raw data must have.
pub fn byte_count(tensor: &TensorProto) -> Result<usize> {
    let (count, bits) = (shape_of(&tensor.dims)?.1, Element::from_code(tensor.data_type().into())?.bits());
    Ok(count / 8 * bits + (count % 8 * bits).div_ceil(8))
}

pub fn decode(tensor: &TensorProto, sources: &Sources) -> Result<Value> {
    ensure!(tensor.segment.is_none(), Unsupported, "it is stored in segments");
    let ((shape, count), element) = (shape_of(&tensor.dims)?, Element::from_code(tensor.data_type().into())?);
    if element == Element::String {
        let text = |bytes: &[u8]| String::from_utf8(bytes.into()).map_err(|_| error!(Value, "a string is not UTF-8"));
        let items = tensor.string_data.iter().map(|bytes| text(bytes)).collect::<Result<_>>()?;
        return Table::new(shape, items).map(Value::Strings);
    }
    let (bytes, needed) = (raw_bytes(tensor, element), byte_count(tensor)?);
    ensure!(
        bytes.len() == needed,
        Value,
        "{element} of shape {shape} takes {needed} bytes, but it has {}",
        bytes.len()
    );
    Ok(match element {
        Element::Plain(DType::Bool) => {
            Tensor::from_bytes(TensorType::new(DType::U8, shape), &bytes)?.astype(DType::Bool)?.into()
        }
        Element::Plain(dtype) => sources.tensor(TensorType::new(dtype, shape), &bytes)?.into(),
        Element::Narrow(narrow) => {
            let codes = if narrow.bits() == 8 { bytes } else { unpack(&bytes, narrow.bits(), count).into() };
            Value::Codes(sources.tensor(TensorType::new(DType::U8, shape), &codes)?, narrow)
        }
        Element::String => unreachable!("strings have returned"),
    })
}

/// The data as `raw_data` would hold it.
fn raw_bytes(tensor: &TensorProto, element: Element) -> Cow<'_, [u8]> {
    use {DType::*, Element::Plain};
    let narrowed = |words: &[u8], from: usize| -> Vec<u8> {
        words.chunks(from).flat_map(|word| &word[..element.bits().div_ceil(8)]).copied().collect()
    };
    match (&tensor.raw_data, element) {
        (Some(raw), _) if !raw.is_empty() => Cow::Borrowed(raw),
        (_, Plain(F32)) => Cow::Borrowed(cast_slice(&tensor.float_data)),
        (_, Plain(F64)) => Cow::Borrowed(cast_slice(&tensor.double_data)),
        (_, Plain(I64)) => Cow::Borrowed(cast_slice(&tensor.int64_data)),
        (_, Plain(U32 | U64)) => narrowed(cast_slice(&tensor.uint64_data), 8).into(),
        // Only these are stored one to an entry, though they are under a byte.
        _ if element.bits() == 6 => pack(&narrowed(cast_slice(&tensor.int32_data), 4), 6).into(),
        _ => narrowed(cast_slice(&tensor.int32_data), 4).into(),
    }
}

/// Codes of under a byte lie end to end, from the lowest bit up. This gives each a byte of its own.
pub fn unpack(bytes: &[u8], bits: usize, count: usize) -> Vec<u8> {
    let pair = |at: usize| u16::from_le_bytes([bytes[at], bytes.get(at + 1).copied().unwrap_or(0)]);
    (0..count).map(|code| (pair(code * bits / 8) >> (code * bits % 8) & ((1 << bits) - 1)) as u8).collect()
}

/// The inverse of [`unpack`].
pub fn pack(codes: &[u8], bits: usize) -> Vec<u8> {
    let len = (codes.len() * bits).div_ceil(8);
    let mut bytes = vec![0; len + 1];
    for (&code, bit) in codes.iter().zip((0..).step_by(bits)) {
        let [low, high] = ((u16::from(code) & ((1 << bits) - 1)) << (bit % 8)).to_le_bytes();
        bytes[bit / 8] |= low;
        bytes[bit / 8 + 1] |= high;
    }
    bytes.truncate(len);
    bytes
}

/// `budget` is what is left of [`MOST_SPARSE_BYTES`].
pub fn decode_sparse(sparse: &SparseTensorProto, sources: &Sources, budget: &mut usize) -> Result<Value> {
    let Some(values) = &sparse.values else { bail!(Value, "it is sparse, but has no values") };
    let ((shape, count), values) = (shape_of(&sparse.dims)?, decode(values, sources)?.tensor()?);
    *budget = budget.checked_sub(count * values.dtype().bytes()).ok_or_else(|| {
        error!(Value, "with shape {shape}, the model's sparse tensors would take over {MOST_SPARSE_BYTES} bytes")
    })?;
    let zeros = Tensor::full(TensorType::new(values.dtype(), [count]), 0)?;
    let Some(indices) = &sparse.indices else {
        ensure!(values.ty().known_elements() == 0, Value, "it is sparse, but has no indices");
        return Ok(zeros.reshape(shape)?.into());
    };
    let indices = decode(indices, sources)?.tensor()?;
    let positions = match indices.shape().as_slice() {
        [_] => indices.check_indices(count.into(), false)?,
        [_, rank] if *rank == Size::from(shape.len()) => ravel(&indices, 1, &shape, false)?,
        _ => bail!(Value, "sparse indices of shape {} do not suit shape {shape}", indices.shape()),
    };
    ensure!(
        positions.shape() == values.shape(),
        Value,
        "it has {} values for {} indices",
        values.shape(),
        indices.shape()
    );
    let dense = zeros.put_along_axis(&positions, values.into(), 0, Combine::Replace)?.reshape(shape)?;
    dense.wait().map(|()| dense.into())
}

/// Gives the message this type and no data, and keeps the name and the notes.
pub fn declare(ty: &TensorType, tensor: &mut TensorProto) {
    let dims = ty.shape.iter().filter_map(Size::constant).collect();
    *tensor = TensorProto { dims, data_type: Some(Element::Plain(ty.dtype).code()), ..without_data(tensor) };
}

fn without_data(tensor: &mut TensorProto) -> TensorProto {
    let TensorProto { dims, data_type, name, doc_string, metadata_props, .. } = std::mem::take(tensor);
    TensorProto { dims, data_type, name, doc_string, metadata_props, ..Default::default() }
}

/// Copies out the bytes of a tensor's elements, in row-major order.
pub fn bytes_of(value: &Tensor) -> Result<Vec<u8>> {
    let mut bytes = vec![0; value.ty().known_bytes()];
    value.read_into(&mut bytes).map(|()| bytes)
}

/// Replaces the message's type and data.
fn encode(value: &Tensor, tensor: &mut TensorProto) -> Result<()> {
    declare(value.ty(), tensor);
    tensor.raw_data = Some(bytes_of(value)?.into());
    Ok(())
}

/// A new initializer.
pub fn named(name: &str, value: &Tensor) -> Result<TensorProto> {
    let mut tensor = TensorProto { name: Some(name.into()), ..Default::default() };
    encode(value, &mut tensor).map(|()| tensor)
}

/// Turns long lists of numbers into raw data, which a copy of the message shares. The tensor has been decoded.
pub fn compact(tensor: &mut TensorProto) -> Result<()> {
    const LEAST_BYTES: usize = 64 << 10;
    let element = Element::from_code(tensor.data_type().into())?;
    if element != Element::String && tensor.raw_data().is_empty() && byte_count(tensor)? >= LEAST_BYTES {
        let raw_data = Some(raw_bytes(tensor, element).into_owned().into());
        *tensor = TensorProto { raw_data, ..without_data(tensor) };
    }
    Ok(())
}

/// Drops the data of an initializer for a value of the same type. A tensor of plain numbers is not copied into the
/// message, but given back.
pub fn replace(value: &Value, tensor: &mut TensorProto) -> Result<Option<Tensor>> {
    let (name, (shape, _)) = (tensor.name(), shape_of(&tensor.dims)?);
    let element = Element::from_code(tensor.data_type().into())?;
    ensure!(
        element == value.element()? && shape == *value.shape()?,
        Value,
        "the initializer {name:?} is {element}{shape}, and cannot be replaced by {}",
        value.describe()
    );
    *tensor = without_data(tensor);
    match value {
        Value::Codes(codes, narrow) => tensor.raw_data = Some(pack(&codes.to_vec()?, narrow.bits()).into()),
        Value::Strings(table) => tensor.string_data = table.items().iter().map(|text| text.clone().into()).collect(),
        _ => return value.tensor().map(Some),
    }
    Ok(None)
}

pub fn encode_sparse(value: &Tensor, sparse: &mut SparseTensorProto) -> Result<()> {
    let positions = value.compare(CompareOp::Ne, 0)?.flat_nonzero()?;
    encode(&value.merge_axes(0..value.rank())?.take(&positions, 0)?, sparse.values.get_or_insert_default())?;
    encode(&positions, sparse.indices.get_or_insert_default())
}
