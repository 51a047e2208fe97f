//! What a provider implements. It sees graphs and primitives, and has no method per operator.

use std::any::Any;
use std::sync::Arc;

use pelton_ir::{Bindings, Error, Few, Graph, Op, Outputs, Result, TensorType, bail, ensure, error};

use crate::{Interop, Stream, Verdict, transfer};

/// Its methods may block: a [`Stream`] makes them asynchronous.
pub trait Device: Any + Send + Sync {
    /// Whether it is the processor that Pelton runs on. Such devices read each other's buffers, last as long as the
    /// process, and do short work on the caller's thread.
    fn is_host(&self) -> bool {
        false
    }

    /// Devices of several providers that are one piece of hardware share their stream, and their buffers.
    fn stream(&self) -> Arc<Stream> {
        Arc::default()
    }

    /// Says why the device cannot be used any more, if so.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// `bytes` holds the elements in row-major order.
    fn upload(&self, ty: &TensorType, bytes: &[u8]) -> Result<Arc<dyn Buffer>>;

    /// The inverse of `upload`.
    fn download(&self, buffer: &dyn Buffer, bytes: &mut [u8]) -> Result<()>;

    /// A buffer that `fill` writes the row-major elements of.
    fn filled(&self, ty: &TensorType, fill: &dyn Fn(&mut [u8]) -> Result<()>) -> Result<Arc<dyn Buffer>> {
        let mut bytes = transfer::zeroed(ty.known_bytes())?;
        fill(&mut bytes).and_then(|()| self.upload(ty, &bytes))
    }

    /// A copy of another device's buffer, if this one can make it without the host's memory.
    fn fetch(&self, _from: &dyn Device, _value: &Value) -> Result<Option<Arc<dyn Buffer>>> {
        Ok(None)
    }

    /// Its memory, as other libraries and processes reach it. The host's has its own means.
    fn interop(&self) -> Option<&dyn Interop> {
        None
    }

    /// Whether it can compile the only node of this graph.
    fn supports(&self, node: &Graph) -> Result<bool>;

    /// The graph holds only supported nodes.
    fn compile(&self, graph: Arc<Graph>) -> Result<Arc<dyn Program>>;

    /// Runs one operation, which has passed its shape rule with `results`: a one-node graph, without the graph. Any
    /// device but the host is asked only for [`Op::After`], whose later operands may be on other devices.
    ///
    /// An operand is donated if nobody else holds it, and its memory may then be reused for a result. If the call fails,
    /// every operand must be as it was.
    fn execute(&self, op: &Op, operands: &[Input<'_>], _results: &[&TensorType]) -> Result<Outputs<Arc<dyn Buffer>>> {
        ensure!(matches!(op, Op::After), Unsupported, "this device runs only programs");
        Ok(Outputs::from_buf([operands[0].buffer().clone()]))
    }

    /// Waits for the work that went on after its run had returned.
    fn finish(&self) -> Result<()> {
        Ok(())
    }

    /// Gives back the memory that the device keeps for reuse.
    fn empty_cache(&self) {}
}

/// An operand of [`Device::execute`].
pub struct Input<'a> {
    buffer: &'a Arc<dyn Buffer>,
    is_donated: bool,
}

impl<'a> Input<'a> {
    #[inline]
    pub fn lent(buffer: &'a Arc<dyn Buffer>) -> Self {
        Self { buffer, is_donated: false }
    }

    /// Each buffer that nobody else holds is donated.
    #[inline]
    pub fn offered(buffers: &'a mut [Arc<dyn Buffer>]) -> Few<Self> {
        let offer = |buffer: &'a mut Arc<dyn Buffer>| {
            let is_donated = Arc::strong_count(buffer) == 1 && Arc::get_mut(buffer).is_some();
            Self { buffer, is_donated }
        };
        buffers.iter_mut().map(offer).collect()
    }

    #[inline]
    pub fn buffer(&self) -> &'a Arc<dyn Buffer> {
        self.buffer
    }

    #[inline]
    pub fn is_donated(&self) -> bool {
        self.is_donated
    }
}

/// Immutable elements on a device, in whatever layout it likes.
pub trait Buffer: Any + Send + Sync {
    /// Whether another library can write this memory. If so, it must be read before a call returns.
    fn is_shared(&self) -> bool {
        false
    }

    /// If the library that shares it has given it to one run of a program: the same memory, which nobody else holds.
    fn donation(&self) -> Option<Arc<dyn Buffer>> {
        None
    }

    /// Its elements, if they lie in row-major order in the host's memory.
    fn bytes(&self) -> Option<&[u8]> {
        None
    }

    /// Whether the device has written all of it. Later work on the device need not ask.
    fn is_complete(&self) -> bool {
        true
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

    /// Lets the program prepare the weights that all its runs will get. `weights` has an entry for each input, which is
    /// present for a weight, and `bindings` are those of one call. This is only advice: a run may get other inputs.
    fn pack_weights(&self, _weights: &[Option<Arc<dyn Buffer>>], _bindings: &Bindings) {}
}

/// Any number of threads may run it at once.
pub trait BoundProgram: Send + Sync {
    /// A rough duration, or `usize::MAX` if it has loops or callbacks.
    fn nanoseconds(&self) -> usize;

    /// Does the slow part of compiling now, which the first run would otherwise do.
    fn prepare(&self) -> Result<()> {
        Ok(())
    }

    /// Waits as [`Device::finish`] does, for the devices that it runs on.
    fn finish(&self) -> Result<()> {
        Ok(())
    }

    /// The inputs have the graph's types. As for [`Device::execute`], one that nobody else holds is donated. No input
    /// is overwritten until the last node that can fail on values, or call the host, has run.
    fn run(&self, inputs: &mut [Arc<dyn Buffer>], host: &dyn Host) -> Result<Vec<Value>>;
}

/// Answers a graph's callbacks, with results of the declared types. All these values are in the host's memory.
pub trait Host: Sync {
    fn call(&self, function: usize, arguments: Vec<Value>, results: &[TensorType]) -> Result<Vec<Value>>;

    /// Answers a collective's callback, whose tensor stays on the device.
    fn collective(&self, function: usize, device: &dyn Device, argument: Value, result: &TensorType) -> Result<Value> {
        let inner = self.inner().ok_or_else(|| error!(Runtime, "a collective needs a group"))?;
        inner.collective(function, device, argument, result)
    }

    /// Takes the checks of a run that is still under way. An error fails the run.
    fn hear(&self, verdict: Box<dyn Verdict>) -> Result<()> {
        verdict.wait()
    }

    /// The host that this one wraps, if any. By default, it decides whether a run goes on, and on how many threads.
    fn inner(&self) -> Option<&dyn Host> {
        None
    }

    /// Asked between the steps of a run. An error ends it, even where it has overwritten donated inputs.
    fn may_go_on(&self) -> Result<()> {
        self.inner().map_or(Ok(()), Host::may_go_on)
    }

    /// Asked before each step of a loop, where a run can fail without harm to its inputs.
    fn may_repeat(&self) -> Result<()> {
        self.inner().map_or(Ok(()), Host::may_repeat)
    }

    /// Hears how a run has ended, also one that could not begin.
    fn ended(&self, _failure: Option<&Error>) {}

    /// How many of the host's threads the run may use.
    fn most_threads(&self) -> usize {
        self.inner().map_or(usize::MAX, Host::most_threads)
    }
}

/// The host of a graph that has no callbacks.
impl Host for () {
    fn call(&self, function: usize, _: Vec<Value>, _: &[TensorType]) -> Result<Vec<Value>> {
        bail!(Runtime, "there is no host function {function}")
    }
}
