//! What a provider implements. It sees graphs and primitives, and has no method per operator.

use std::any::Any;
use std::sync::Arc;

use pelton_ir::{Bindings, Few, Graph, Op, Outputs, Result, TensorType, bail};

pub trait Provider: Send + Sync {
    /// The part of a device's name before the colon.
    fn name(&self) -> &str;

    fn devices(&self) -> Vec<Arc<dyn Device>>;
}

/// Its methods block until they are done: a [`Stream`](crate::Stream) makes them asynchronous.
pub trait Device: Send + Sync {
    /// `bytes` holds the elements in row-major order.
    fn upload(&self, ty: &TensorType, bytes: &[u8]) -> Result<Arc<dyn Buffer>>;

    /// The inverse of `upload`.
    fn download(&self, buffer: &dyn Buffer, bytes: &mut [u8]) -> Result<()>;

    /// Whether this device can run the operation, by a kernel or by its decomposition.
    fn supports(&self, op: &Op, inputs: &[&TensorType]) -> bool;

    fn compile(&self, graph: Arc<Graph>) -> Result<Arc<dyn Program>>;

    /// Runs one operation, which has passed its shape rule with `results`: a one-node graph, without the graph.
    ///
    /// The memory of a gift may be reused for a result. If the call fails, every operand must be as it was.
    fn execute(&self, op: &Op, operands: &[Input<'_>], results: &[&TensorType]) -> Result<Outputs<Arc<dyn Buffer>>>;
}

/// An operand of [`Device::execute`].
pub struct Input<'a> {
    buffer: &'a Arc<dyn Buffer>,
    is_gift: bool,
}

impl<'a> Input<'a> {
    #[inline]
    pub fn lent(buffer: &'a Arc<dyn Buffer>) -> Self {
        Self { buffer, is_gift: false }
    }

    /// Each buffer that nobody else holds becomes a gift.
    #[inline]
    pub fn offered(buffers: &'a mut [Arc<dyn Buffer>]) -> Few<Self> {
        let offer = |buffer: &'a mut Arc<dyn Buffer>| {
            let is_gift = Arc::strong_count(buffer) == 1 && Arc::get_mut(buffer).is_some();
            Self { buffer, is_gift }
        };
        buffers.iter_mut().map(offer).collect()
    }

    #[inline]
    pub fn buffer(&self) -> &'a Arc<dyn Buffer> {
        self.buffer
    }

    #[inline]
    pub fn is_gift(&self) -> bool {
        self.is_gift
    }
}

/// Immutable elements on a device, in whatever layout it likes.
pub trait Buffer: Any + Send + Sync {
    /// Whether another library can write this memory. If so, it must be read before a call returns.
    fn is_shared(&self) -> bool {
        false
    }

    /// Whether reshaping it surely moves no element.
    fn is_row_major(&self) -> bool {
        true
    }
}

/// A buffer with its type, in which no size is symbolic.
#[derive(Clone)]
pub struct Value {
    pub ty: TensorType,
    pub buffer: Arc<dyn Buffer>,
}

/// A compiled graph. Its passes have run once, for all sizes.
pub trait Program: Send + Sync {
    /// The graph after the passes, for people.
    fn text(&self) -> String;

    /// Fixes the symbols, but for those that the graph measures. Sizes that do not fit are refused here.
    fn bind(&self, bindings: &Bindings) -> Result<Arc<dyn BoundProgram>>;
}

/// Any number of threads may run it at once.
pub trait BoundProgram: Send + Sync {
    /// A rough duration, or `usize::MAX` if it has loops or callbacks.
    fn nanoseconds(&self) -> usize;

    /// The inputs have the graph's types. As for [`Device::execute`], one that nobody else holds is a gift, but no gift
    /// is overwritten until the last node that can fail on values, or call the host, has run.
    fn run(&self, inputs: &mut [Arc<dyn Buffer>], host: &dyn Host) -> Result<Vec<Value>>;
}

/// Answers a graph's callbacks, with results of the declared types.
pub trait Host: Sync {
    fn call(&self, function: usize, arguments: Vec<Value>, results: &[TensorType]) -> Result<Vec<Value>>;

    /// Asked between the steps of a run. An error ends it, even where it has overwritten gifts.
    fn may_go_on(&self) -> Result<()> {
        Ok(())
    }

    /// How many of the host's threads the run may use.
    fn most_threads(&self) -> usize {
        usize::MAX
    }
}

/// The host of a graph that has no callbacks.
impl Host for () {
    fn call(&self, function: usize, _: Vec<Value>, _: &[TensorType]) -> Result<Vec<Value>> {
        bail!(Runtime, "there is no host function {function}")
    }
}
