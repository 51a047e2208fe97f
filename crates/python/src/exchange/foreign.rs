//! Elements in another library's memory, however it described them.

use pelton_cpu::Access;
use pelton_device::{Owner, Value};
use pelton_ir::{DType, Result, TensorType, ensure};
use pelton_tensor::Tensor;

/// At least one element.
pub struct Elements {
    pub start: *mut u8,
    pub ty: TensorType,
    /// In bytes.
    pub strides: Vec<isize>,
}

impl Elements {
    fn axes(&self) -> Result<Vec<(usize, isize)>> {
        self.ty.shape.iter().zip(&self.strides).map(|(size, &stride)| Ok((size.known()?, stride))).collect()
    }

    /// A tensor over the same memory. Kernels take no reversed or unaligned one: the owner then comes back.
    ///
    /// # Safety
    /// Every element must be readable while `owner` lives.
    pub unsafe fn share(&self, access: Access, owner: Owner) -> Result<Result<Tensor, Owner>> {
        let width = self.ty.dtype.bytes();
        let stride = |(len, bytes): (usize, isize)| match len {
            1 => Some(0),
            _ => usize::try_from(bytes).ok().filter(|bytes| bytes % width == 0).map(|bytes| bytes / width),
        };
        let strides: Option<Vec<_>> = self.axes()?.into_iter().map(stride).collect();
        let Some(strides) = strides.filter(|_| self.start.addr().is_multiple_of(width)) else { return Ok(Err(owner)) };
        // SAFETY: the strides and the start are aligned, and the caller vouches for the rest.
        let buffer = unsafe { pelton_cpu::share(self.start, &self.ty, &strides, access, owner) };
        Tensor::from_value(Value { ty: self.ty.clone(), buffer }).map(Ok)
    }

    /// A copy, whatever the strides, made element by element.
    ///
    /// # Safety
    /// Every element must be readable.
    pub unsafe fn gather(&self) -> Result<Tensor> {
        unsafe fn visit(at: *const u8, axes: &[(usize, isize)], width: usize, bytes: &mut Vec<u8>) {
            // SAFETY: `at` is the first element of what `axes` spans.
            unsafe {
                match axes {
                    [] => bytes.extend_from_slice(std::slice::from_raw_parts(at, width)),
                    [(len, stride), inner @ ..] => {
                        (0..*len as isize).for_each(|index| visit(at.offset(index * stride), inner, width, bytes));
                    }
                }
            }
        }
        let mut bytes = Vec::new();
        ensure!(
            bytes.try_reserve_exact(self.ty.known_bytes()).is_ok(),
            Memory,
            "cannot allocate a copy of {}",
            self.ty
        );
        // SAFETY: as the caller promises.
        unsafe { visit(self.start, &self.axes()?, self.ty.dtype.bytes(), &mut bytes) };
        from_any_bytes(self.ty.clone(), &bytes)
    }
}

/// As [`Tensor::from_bytes`], but a bool may hold any byte, as NumPy lets it.
pub fn from_any_bytes(ty: TensorType, bytes: &[u8]) -> Result<Tensor> {
    Tensor::from_bytes(TensorType { dtype: carrier(ty.dtype), ..ty.clone() }, bytes)?.astype(ty.dtype)
}

/// The dtype in which foreign elements are copied.
pub fn carrier(dtype: DType) -> DType {
    if dtype == DType::Bool { DType::U8 } else { dtype }
}
