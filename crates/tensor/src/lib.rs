//! Tensors. Every front end calls these operations, and every derivative is written in them.
//!
//! ```
//! use pelton_tensor::{Handle, Tensor, autograd};
//!
//! let x = Handle::new(Tensor::from_slice(&[1.0f32, 2.0, 3.0], [3usize])?);
//! x.set_requires_grad(true)?;
//! let loss = x.get().mul(x.get())?.sum_all()?;
//! autograd::backward(&[(loss, None)], autograd::Options::default())?;
//! assert_eq!(x.grad().unwrap().get().to_vec::<f32>()?, [2.0, 4.0, 6.0]);
//! # Ok::<(), pelton_ir::Error>(())
//! ```

#![forbid(unsafe_code)]

pub mod autograd;
pub mod boundary;
pub mod collective;
pub mod control;
mod lend;
pub mod mode;
pub mod observe;
pub mod ops;
pub mod placement;
pub mod random;
pub mod side_thread;
pub mod trace;

mod dispatch;
mod handle;
mod host;
mod recognize;
mod slot;
mod tensor;
mod view;
mod watch;

pub use handle::Handle;
pub use host::Element;
pub use lend::{Lent, interop};
pub use ops::Operand;
pub use pelton_cpu::{anywhere, gains_from_bfloat16, host};
pub use pelton_runtime::file::MappedFile;
pub use tensor::Tensor;
