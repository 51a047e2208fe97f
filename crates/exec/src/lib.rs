//! Runs graphs: their branches, loops, lists and measured sizes, on one device or on several.
//!
//! A graph becomes a [`Schedule`] once, gets a [`Binding`] for each set of sizes, and is then [`run`] any number of
//! times. All work other than control flow is left to a [`Backend`]. The CPU is one backend, and [`placement`] is the
//! other.

#![forbid(unsafe_code)]

pub mod order;
pub mod placement;

mod binding;
mod frame;
mod interpreter;
mod list;
mod schedule;

use pelton_device::Host;
use pelton_ir::{Result, TensorType};

pub use self::binding::{Binding, Sizes};
pub use self::frame::{Frame, Item};
pub use self::interpreter::run;
pub use self::schedule::{Definition, Draft, Instruction, Schedule, Use, Variable, Work};

/// What the interpreter needs in order to compute. A value of the type holds the state of one run.
pub trait Backend: Sized {
    /// A tensor while a program runs. Its clones share their elements.
    type Tensor: Clone;
    /// Where an instruction runs, and where its operands and results are.
    type Place;
    /// Work without control flow, such as one operation, or a program that a device has compiled.
    type Kernel;
    /// What a kernel keeps for one set of sizes. A kernel that needs no binding gets the default.
    type Bound: Default;

    /// Prepares a kernel for these sizes, and refuses them if they do not suit it.
    fn bind(kernel: &Self::Kernel, step: &Instruction<Self>, sizes: &Sizes) -> Result<Self::Bound>;

    /// The same as `bind`, if what was bound before still serves. The step's operands and results have not changed.
    fn carry_over(_kernel: &Self::Kernel, _earlier: &Self::Bound, _sizes: &Sizes) -> Option<Self::Bound> {
        None
    }

    /// A kernel's rough duration, or `usize::MAX` if that is unknown.
    fn nanoseconds(_: &Self::Kernel, _: &Self::Bound, _: &Instruction<Self>, _types: &[TensorType]) -> usize {
        usize::MAX
    }

    /// Runs a kernel. It takes or releases the instruction's operands from the frame, and puts the results there.
    fn launch(
        &mut self,
        kernel: &Self::Kernel,
        bound: &Self::Bound,
        step: &Instruction<Self>,
        sizes: &Sizes,
        frame: &mut Frame<Self::Tensor>,
        host: &dyn Host,
    ) -> Result<()>;

    /// Refuses a tensor of another type.
    fn check_type(tensor: &Self::Tensor, ty: &TensorType) -> Result<()>;

    /// The value of a scalar that is a bool or an int64.
    fn read_scalar(place: &Self::Place, scalar: &Self::Tensor) -> Result<i64>;

    /// A tensor with these row-major elements.
    fn upload(place: &Self::Place, ty: &TensorType, bytes: &[u8]) -> Result<Self::Tensor>;

    /// The tensor of type `ty` whose rows are these, of which there is at least one.
    fn stack(place: &Self::Place, rows: &[Self::Tensor], ty: &TensorType) -> Result<Self::Tensor>;
}
