//! The `Tensor` class: what must be fast, or touches the handle. Its other methods are written in Python.

use std::ffi::c_int;

use pelton_ir::{BinaryOp, CompareOp, Kind, Shape, UnaryOp};
use pelton_runtime::memory::SmallCache;
use pelton_tensor::{Handle, Operand, Tensor, ops, trace};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyString, PyTuple, PyType};
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit, ffi};
use smallvec::SmallVec;

use crate::arguments::{self, Flag, Int, Object, TensorArg, key, operand, try_operand};
use crate::autograd::PyHook;
use crate::device::PyDevice;
use crate::dtype::PyDType;
use crate::error::{Result, raise};
use crate::{exchange, identity, picks, symbolic};

/// An array of numbers on a device. Operations on it return at once, and reading it waits for them.
#[pyclass(frozen, subclass, weakref, name = "Tensor", module = "pelton")]
pub struct PyTensor(pub Handle);

/// The result of an operation, for Python.
#[inline]
pub fn wrap(result: pelton_ir::Result<Tensor>) -> Result<PyTensor> {
    crate::exit::protect_thread();
    SmallCache::open();
    Ok(PyTensor(Handle::new(result?.distinct()?)))
}

/// Does the same as [`wrap`] for a view, which has its handle already.
#[inline]
pub fn wrap_view(view: pelton_ir::Result<Handle>) -> Result<PyTensor> {
    SmallCache::open();
    Ok(PyTensor(view?))
}

/// A tensor's own handle, or a new one for any other array.
pub fn handle_of(object: &Object<'_>) -> Result<Handle> {
    Ok(match object.cast::<PyTensor>() {
        Ok(tensor) => tensor.get().0.clone(),
        Err(_) => Handle::new(object.extract::<TensorArg>()?.0),
    })
}

/// The shape of a call that may be written `f(2, 3)`, `f((2, 3))`, or with a keyword.
fn shape_of(sizes: &Bound<'_, PyTuple>, named: Option<Object<'_>>) -> Result<Shape> {
    match (sizes.len(), named) {
        (0, Some(shape)) => arguments::shape(&shape),
        (_, Some(_)) => raise!(DType, "give the shape once"),
        (1, None) => arguments::shape(&sizes.get_item(0)?),
        (_, None) => arguments::shape(sizes),
    }
}

impl PyTensor {
    /// Applies an operator, unless `other` is no operand.
    #[inline]
    fn operator<'py>(
        &self,
        other: &Object<'py>,
        apply: impl FnOnce(Operand<'_>, Operand<'_>) -> pelton_ir::Result<Tensor>,
    ) -> Result<Object<'py>> {
        let (py, own) = (other.py(), self.0.get());
        match try_operand(other, Some(own.dtype()))? {
            Some(other) => Ok(wrap(apply((&own).into(), other))?.into_bound_py_any(py)?),
            None => Ok(py.NotImplemented().into_bound(py)),
        }
    }

    fn left<'py>(&self, op: BinaryOp, other: &Object<'py>) -> Result<Object<'py>> {
        self.operator(other, |own, other| crate::default_float::binary(op, own, other))
    }

    fn right<'py>(&self, op: BinaryOp, other: &Object<'py>) -> Result<Object<'py>> {
        self.operator(other, |own, other| crate::default_float::binary(op, other, own))
    }

    /// `other` as an operand of a change of this tensor.
    pub fn source(&self, other: &Object<'_>) -> Result<Operand<'static>> {
        match other.cast::<Self>() {
            Ok(other) => Ok(other.get().0.to_write_into(&self.0)?.into()),
            Err(_) => operand(other, Some(self.0.peek(Tensor::dtype))),
        }
    }

    /// The same for an assignment, which refuses a listed number that the dtype cannot hold.
    fn assigned(&self, other: &Object<'_>) -> Result<Operand<'static>> {
        match other.is_instance_of::<PyList>() || other.is_instance_of::<PyTuple>() {
            true => Ok(arguments::as_array(other, Some(self.0.peek(Tensor::dtype)))?.into()),
            false => self.source(other),
        }
    }
}

fn refuse_modulo(modulo: &Object<'_>) -> Result<()> {
    if modulo.is_none() { Ok(()) } else { raise!(Unsupported, "pow() of a tensor takes no modulus") }
}

/// Adds the binary operators and their reflections to a class's methods, all of which PyO3 needs in one block.
macro_rules! with_operators {
    (#[pymethods] impl $class:ident { $($methods:tt)* }) => {
        with_operators! {
            $class { $($methods)* }
            Add: __add__ __radd__, Sub: __sub__ __rsub__, Mul: __mul__ __rmul__,
            Div: __truediv__ __rtruediv__, FloorDiv: __floordiv__ __rfloordiv__, Rem: __mod__ __rmod__,
            And: __and__ __rand__, Or: __or__ __ror__, Xor: __xor__ __rxor__,
            Shl: __lshift__ __rlshift__, Shr: __rshift__ __rrshift__,
        }
    };
    ($class:ident { $($methods:tt)* } $($op:ident: $left:ident $right:ident,)+) => {
        #[pymethods]
        impl $class {
            $($methods)*

            $(fn $left<'py>(&self, other: &Object<'py>) -> Result<Object<'py>> {
                self.left(BinaryOp::$op, other)
            }

            fn $right<'py>(&self, other: &Object<'py>) -> Result<Object<'py>> {
                self.right(BinaryOp::$op, other)
            })+
        }
    };
}

with_operators!(
    #[pymethods]
    impl PyTensor {
        /// Makes NumPy's operators give way to ours.
        #[classattr]
        fn __array_priority__() -> i64 {
            1000
        }

        fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
            crate::held::traverse(&self.0, &visit)
        }

        #[expect(unsafe_code, reason = "Python hands over a raw structure")]
        unsafe fn __getbuffer__(slf: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> Result<()> {
            // SAFETY: Python gives a view to fill, and releases it.
            unsafe { exchange::buffer::fill(slf, view, flags) }
        }

        #[expect(unsafe_code, reason = "as above")]
        unsafe fn __releasebuffer__(&self, view: *mut ffi::Py_buffer) {
            // SAFETY: Python releases each view once.
            unsafe { exchange::buffer::release(view) }
        }

        #[new]
        #[pyo3(signature = (data, requires_grad = false))]
        fn new(py: Python<'_>, data: TensorArg, requires_grad: bool) -> Result<Self> {
            static DEFAULT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
            let mut value = data.detach();
            if value.device().is_anywhere() {
                let default = DEFAULT.import(py, "pelton", "get_default_device")?.call0()?;
                value = value.to_device(&default.cast::<PyDevice>().map_err(PyErr::from)?.get().0)?;
            }
            let handle = Handle::new(value);
            handle.set_requires_grad(requires_grad)?;
            Ok(Self(handle))
        }

        /// The size along each axis.
        #[getter]
        fn shape<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyTuple>> {
            let shape = self.0.peek(|value| value.shape().clone());
            Ok(PyTuple::new(
                py,
                shape.iter().map(|size| symbolic::to_python(py, size)).collect::<Result<SmallVec<[_; 4]>>>()?,
            )?)
        }

        /// The number of axes.
        #[getter]
        fn ndim(&self) -> usize {
            self.0.peek(Tensor::rank)
        }

        /// The type of the elements.
        #[getter]
        fn dtype(&self, py: Python<'_>) -> PyResult<Py<PyDType>> {
            PyDType::of(py, self.0.peek(Tensor::dtype))
        }

        /// Where the elements are.
        #[getter]
        fn device(&self) -> Result<PyDevice> {
            self.0.peek(|value| PyDevice::of(value.device()))
        }

        /// Whether it is no result of a recorded operation.
        #[getter]
        fn is_leaf(&self) -> bool {
            self.0.is_leaf()
        }

        /// Whether `backward` computes a gradient for it, or through it.
        #[getter]
        fn get_requires_grad(&self) -> bool {
            self.0.get().requires_grad()
        }

        #[setter]
        fn set_requires_grad(&self, requires_grad: Flag) -> Result<()> {
            Ok(self.0.set_requires_grad(*requires_grad)?)
        }

        /// The sum of what backward passes have left here, or None.
        #[getter]
        fn get_grad<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
            self.0.grad().map(|grad| identity::object_for(py, grad)).transpose()
        }

        #[setter]
        fn set_grad(&self, grad: Option<Object<'_>>) -> Result<()> {
            self.0.set_grad(grad.as_ref().map(handle_of).transpose()?)?;
            Ok(grad.iter().filter_map(|grad| grad.cast().ok()).try_for_each(identity::remember)?)
        }

        /// The same as `detach()`. Assigning a tensor to it makes this one share that tensor's elements, not its own.
        #[getter]
        fn get_data(&self) -> Self {
            self.detach()
        }

        #[setter]
        fn set_data(&self, data: &Object<'_>) -> Result<()> {
            Ok(self.0.set_data(&handle_of(data)?)?)
        }

        /// Whether reading it would return without waiting.
        fn is_ready(&self) -> bool {
            self.0.get().is_ready()
        }

        /// Waits, and returns a copy. NumPy has no bfloat16, so that comes as float32.
        #[pyo3(signature = (*, force = false))]
        fn numpy<'py>(&self, py: Python<'py>, #[allow(unused_variables)] force: bool) -> Result<Object<'py>> {
            exchange::to_numpy(py, &self.0.get())
        }

        /// Waits, and returns the only element as a Python number.
        fn item<'py>(&self, py: Python<'py>) -> Result<Object<'py>> {
            let value = self.0.get();
            Ok(match value.dtype().kind() {
                Kind::Bool => (value.item::<u8>()? != 0).into_bound_py_any(py),
                Kind::Integer if value.dtype().is_unsigned() => value.item::<u64>()?.into_bound_py_any(py),
                Kind::Integer => value.item::<i64>()?.into_bound_py_any(py),
                Kind::Float => value.item::<f64>()?.into_bound_py_any(py),
            }?)
        }

        /// Not in Python, where a Ctrl-C could arrive: `np.array(losses)` would make a `ValueError` of it.
        fn __float__(&self, py: Python<'_>) -> Result<f64> {
            let count = self.0.peek(|value| value.shape().element_count());
            if count.constant().is_some_and(|count| count != 1) {
                raise!(DType, "only a tensor of one element converts to float, but the shape is {}", self.shape(py)?);
            }
            Ok(self.0.get().item()?)
        }

        /// A view of the same elements, off the tape. A change in place of either tensor reaches both.
        fn detach(&self) -> Self {
            Self(self.0.detach())
        }

        /// Takes this tensor off the tape.
        fn detach_(slf: Bound<'_, Self>) -> Bound<'_, Self> {
            slf.get().0.leave_tape();
            slf
        }

        /// Calls `hook` with each gradient of this tensor. If it returns a tensor, that takes the gradient's place.
        fn register_hook(&self, hook: Object<'_>) -> Result<PyHook> {
            PyHook::add(&self.0.get(), hook)
        }

        /// Makes `backward` fill `grad`, though this tensor is no leaf.
        fn retain_grad(&self) -> Result<()> {
            Ok(self.0.retain_grad()?)
        }

        /// Takes the values of `source`, broadcast and converted to this tensor's dtype.
        #[pyo3(signature = (source, non_blocking = false))]
        fn copy_<'py>(
            slf: Bound<'py, Self>,
            source: &Object<'py>,
            #[allow(unused_variables)] non_blocking: bool,
        ) -> Result<Bound<'py, Self>> {
            let own = slf.get();
            own.0.assign(&*own.assigned(source)?.into_dtype(own.0.peek(Tensor::dtype))?)?;
            Ok(slf)
        }

        /// The same elements in another shape, of which one size may be -1. It is a view wherever NumPy's would be.
        #[pyo3(signature = (*sizes, shape = None))]
        fn reshape(&self, sizes: &Bound<'_, PyTuple>, shape: Option<Object<'_>>) -> Result<Self> {
            wrap_view(self.0.reshape(shape_of(sizes, shape)?))
        }

        /// The same as `reshape`, but always a view.
        #[pyo3(signature = (*shape, size = None))]
        fn view(&self, shape: &Bound<'_, PyTuple>, size: Option<Object<'_>>) -> Result<Self> {
            let is_dtype = |first: Object<'_>| {
                first.is_instance_of::<PyDType>()
                    || first.is_instance_of::<PyType>()
                    || first.is_instance_of::<PyString>()
            };
            if shape.iter().next().is_some_and(is_dtype) {
                raise!(
                    DType,
                    "view: takes a shape; to reinterpret bits is a PyTorch feature that Pelton lacks, and astype converts values"
                );
            }
            wrap_view(self.0.view(shape_of(shape, size)?))
        }

        /// The tensor itself in row-major memory, or a copy if it is a view with gaps or in another order.
        #[pyo3(signature = (memory_format = None))]
        fn contiguous<'py>(
            slf: Bound<'py, Self>,
            #[allow(unused_variables)] memory_format: Option<Object<'py>>,
        ) -> Result<Bound<'py, Self>> {
            let own = &slf.get().0;
            if own.make_contiguous()? { Ok(slf) } else { Ok(Bound::new(slf.py(), wrap(own.get().copy())?)?) }
        }

        /// Whether it is no view with gaps or in another order. Pelton chooses layouts itself, so the format is not asked.
        #[pyo3(signature = (memory_format = None))]
        fn is_contiguous(&self, #[allow(unused_variables)] memory_format: Option<Object<'_>>) -> bool {
            self.0.is_contiguous()
        }

        /// A view with two axes exchanged.
        #[pyo3(signature = (axis1, axis2, /))]
        fn swapaxes(&self, axis1: Int, axis2: Int) -> Result<Self> {
            let (rank, a, b) = self.0.peek(|value| (value.rank(), value.axis(*axis1), value.axis(*axis2)));
            let mut order: SmallVec<[_; 4]> = (0..rank).collect();
            order.swap(a?, b?);
            wrap_view(self.0.permute(&order))
        }

        fn __getitem__<'py>(&self, index: &Object<'py>) -> Result<Bound<'py, Self>> {
            let (py, key) = (index.py(), key(index)?);
            if !picks::is_pick(&key) {
                return Ok(Bound::new(py, wrap_view(self.0.index(&key))?)?);
            }
            let picked = if trace::is_active() { self.0.index(&key)? } else { picks::view(&self.0, &key)? };
            let picked = Bound::new(py, wrap_view(Ok(picked))?)?;
            picks::note(&picked, false).map(|()| picked)
        }

        fn __setitem__(&self, index: &Object<'_>, value: &Object<'_>) -> Result<()> {
            let key = key(index)?;
            let Ok(source) = value.cast::<Self>() else { return Ok(self.0.set_item(&key, self.assigned(value)?)?) };
            self.0.set_item_from(&key, &source.get().0)?;
            if picks::is_pick(&key) { picks::note(value, true) } else { Ok(()) }
        }

        /// By identity, as in PyTorch, so that tensors can be keys.
        fn __hash__(slf: &Bound<'_, Self>) -> usize {
            slf.as_ptr().addr() >> 4
        }

        fn __richcmp__<'py>(&self, other: &Object<'py>, op: pyo3::basic::CompareOp) -> Result<Object<'py>> {
            use pyo3::basic::CompareOp as Python;
            let op = match op {
                Python::Eq => CompareOp::Eq,
                Python::Ne => CompareOp::Ne,
                Python::Lt => CompareOp::Lt,
                Python::Le => CompareOp::Le,
                Python::Gt => CompareOp::Gt,
                Python::Ge => CompareOp::Ge,
            };
            self.operator(other, |own, other| ops::compare(op, own, other))
        }

        fn __neg__(&self) -> Result<Self> {
            wrap(self.0.get().neg())
        }

        fn __pos__(&self) -> Result<Self> {
            wrap(self.0.get().copy())
        }

        fn __abs__(&self) -> Result<Self> {
            wrap(self.0.get().unary(UnaryOp::Abs))
        }

        fn __invert__(&self) -> Result<Self> {
            wrap(self.0.get().unary(UnaryOp::Not))
        }

        fn __matmul__<'py>(&self, other: &Object<'py>) -> Result<Object<'py>> {
            self.operator(other, |own, other| own.into_tensor()?.matmul(&other.into_tensor()?))
        }

        fn __rmatmul__<'py>(&self, other: &Object<'py>) -> Result<Object<'py>> {
            self.operator(other, |own, other| other.into_tensor()?.matmul(&own.into_tensor()?))
        }

        fn __pow__<'py>(&self, other: &Object<'py>, modulo: &Object<'py>) -> Result<Object<'py>> {
            refuse_modulo(modulo).and_then(|()| self.left(BinaryOp::Pow, other))
        }

        fn __rpow__<'py>(&self, other: &Object<'py>, modulo: &Object<'py>) -> Result<Object<'py>> {
            refuse_modulo(modulo).and_then(|()| self.right(BinaryOp::Pow, other))
        }
    }
);
