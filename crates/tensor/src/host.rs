//! Moving values between the host's memory and tensors.

use std::sync::Arc;

use bytemuck::Pod;
use pelton_device::{Array, Value, transfer};
use pelton_ir::{DType, Result, Shape, Span, TensorType, ensure};
use pelton_runtime::file::MappedFile;
use pelton_runtime::memory::SMALLEST_LISTED;
use pelton_runtime::site;

use crate::{Tensor, anywhere, host, trace};

/// A tensor is read in pieces of at most this size, which stay in cache on their way to a file.
const PIECE_BYTES: usize = 1 << 20;

/// A Rust number that is the element of a dtype.
pub trait Element: Pod {
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty: $dtype:ident),+) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(i8: I8, i16: I16, i32: I32, i64: I64, u8: U8, u16: U16, u32: U32, u64: U64, f32: F32, f64: F64);

impl Tensor {
    /// Copies row-major elements in the machine's byte order. A bool is a byte that holds 0 or 1.
    pub fn from_bytes(ty: TensorType, bytes: &[u8]) -> Result<Self> {
        ty.check_bytes(bytes)?;
        let (device, _span) = (anywhere()?, (ty.rank() > 0).then(|| transfer::span("from the host", &ty)));
        let _site = (bytes.len() >= SMALLEST_LISTED).then(site::current).flatten().map(site::enter);
        let buffer = device.upload(&ty, bytes)?;
        Ok(Array::ready(ty, device.clone(), buffer).into())
    }

    /// As [`Tensor::from_bytes`] of a file's bytes from `offset` on, but they are read only when they are needed, and
    /// are held in memory once. With `packs_at_once`, the first product that reads them packs them for good.
    pub fn from_mapped(ty: TensorType, file: &Arc<MappedFile>, offset: usize, packs_at_once: bool) -> Result<Self> {
        Self::from_value(Value { buffer: pelton_cpu::map_file(file, offset, &ty, packs_at_once)?, ty })
    }

    /// The inverse of [`Tensor::to_value`]. The tensor has no device of its own.
    pub fn from_value(Value { ty, buffer }: Value) -> Result<Self> {
        Ok(Array::ready(ty, anywhere()?.clone(), buffer).into())
    }

    pub fn from_slice<T: Element>(values: &[T], shape: impl Into<Shape>) -> Result<Self> {
        Self::from_bytes(TensorType::new(T::DTYPE, shape), bytemuck::cast_slice(values))
    }

    /// Returns once the value is there, or with the failure that it depends on.
    pub fn wait(&self) -> Result<()> {
        self.array()?.wait().map(drop)
    }

    /// The value in the host's memory, off the tape. A trace does not see the copy.
    pub fn on_host(&self) -> Result<Self> {
        if self.array()?.device().is_host() { Ok(self.detach()) } else { self.detach().to_device(host()?) }
    }

    /// The buffer in the host's memory. It waits.
    pub fn to_value(&self) -> Result<Value> {
        Ok(Value { ty: self.ty().clone(), buffer: self.on_host()?.array()?.wait()?.clone() })
    }

    /// The inverse of [`Tensor::from_bytes`]. It waits.
    pub fn read_into(&self, bytes: &mut [u8]) -> Result<()> {
        self.ty().check_bytes(bytes)?;
        let here = self.on_host()?;
        let (buffer, _span) = (here.array()?.wait()?, transfer::span("to the host", self.ty()));
        host()?.download(&**buffer, bytes)
    }

    /// Gives `sink` the bytes of [`Tensor::read_into`] in small pieces, so that no copy of the whole is made.
    pub fn read_in_pieces(&self, sink: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        self.wait()?;
        trace::outside(|| self.on_host()?.read_along(0, &mut Vec::new(), sink))
    }

    /// The axes before `axis` have size 1, unless the tensor is small enough for one piece.
    fn read_along(&self, axis: usize, piece: &mut Vec<u8>, sink: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let bytes = self.ty().known_bytes();
        if bytes <= PIECE_BYTES {
            piece.resize(bytes, 0);
            return self.read_into(piece).and_then(|()| sink(piece));
        }
        let len = self.shape()[axis].known()?;
        let step = (PIECE_BYTES / (bytes / len)).max(1);
        (0..len).step_by(step).try_for_each(|start| {
            self.narrow(axis, Span::new(start, step.min(len - start)))?.read_along(axis + 1, piece, sink)
        })
    }

    /// The elements in row-major order, converted to `T`. It waits.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.wait()?;
        let converted = trace::outside(|| self.on_host()?.astype(T::DTYPE))?;
        converted.wait()?;
        // A broadcast may have far more elements than the machine has memory.
        let (mut values, len) = (Vec::new(), self.ty().known_elements());
        ensure!(values.try_reserve_exact(len).is_ok(), Memory, "cannot allocate a copy of {}", converted.ty());
        values.resize(len, T::zeroed());
        converted.read_into(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// The only element, converted to `T`. It waits.
    pub fn item<T: Element>(&self) -> Result<T> {
        let shape = &self.array()?.ty().shape;
        ensure!(self.ty().known_elements() == 1, Value, "only one element converts to a number, not shape {shape}");
        Ok(self.to_vec()?[0])
    }
}
