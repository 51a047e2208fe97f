//! The CPU as a backend of the interpreter: what its kernels are, and how each is bound and launched.

use std::sync::{Arc, OnceLock};

use pelton_device::{Host, Load, Value, spans};
use pelton_exec::{Backend, Definition, Frame, Instruction, Item, Sizes, Use};
use pelton_ir::{DType, Op, Outputs, Result, Site, Size, Span, TensorType, Window, ensure};
use pelton_runtime::memory::unplanned;
use pelton_runtime::profile::{self, Category};
use smallvec::SmallVec;

use crate::ops::fused::FusedPlan;
use crate::view::{MemoryId, Operand, Output, View, Viewing};
use crate::{map, ops};

/// The state of one call of a program.
pub(super) struct CpuRun {
    /// The memory of the inputs that nobody but the caller holds, sorted.
    donated: Vec<MemoryId>,
    /// Whether the run has passed its commit, after which that memory may be overwritten.
    has_committed: bool,
}

pub(super) enum Kernel {
    Op(Operation),
    Constant(View),
    /// Checks that indices lie within `len`, ahead of the operation called `name`.
    CheckIndices {
        name: &'static str,
        len: Size,
    },
    Commit,
    Callback(usize),
}

pub(super) struct Operation {
    pub op: Op,
    /// Whether the attributes of `op` have symbols, so that each binding needs its own copy.
    pub has_symbols: bool,
    pub is_view: bool,
    /// How a fused operation runs. It is worked out at the first run.
    pub plan: OnceLock<FusedPlan>,
    pub site: Option<Site>,
}

/// What an operation keeps for one set of sizes. Both parts lie elsewhere, since most operations have neither.
#[derive(Default, Clone)]
pub(super) struct BoundOp {
    /// The operation with numbers in place of its symbols.
    op: Option<Arc<Op>>,
    /// For a view, what it did to its operand's layout at the first run. Layouts are not known before that.
    viewing: OnceLock<Option<Arc<Viewing>>>,
}

impl Backend for CpuRun {
    type Tensor = View;
    type Place = ();
    type Kernel = Kernel;
    type Bound = BoundOp;

    /// What was assumed of symbolic sizes when the graph was built must hold now, so the shape rule runs again.
    fn bind(kernel: &Kernel, step: &Instruction<Self>, sizes: &Sizes) -> Result<BoundOp> {
        let Kernel::Op(Operation { op, has_symbols, .. }) = kernel else {
            return sizes.check_results(&step.results).map(|()| BoundOp::default());
        };
        let (name, bound) = (op.name(), has_symbols.then(|| Arc::new(op.bind(&sizes.symbols))));
        let [operands, declared] = step.types(&sizes.types);
        for (found, declared) in bound.as_deref().unwrap_or(op).infer(&operands)?.iter().zip(declared) {
            ensure!(found == declared, Value, "{name}: with these sizes the result is {found}, not {declared}");
        }
        if let Some(size) = bound.as_deref().and_then(Op::symbolic_size) {
            size.known().map_err(|error| error.within(name))?;
        }
        Ok(BoundOp { op: bound, viewing: OnceLock::new() })
    }

    fn carry_over(kernel: &Kernel, earlier: &BoundOp, sizes: &Sizes) -> Option<BoundOp> {
        let Kernel::Op(Operation { op, .. }) = kernel else { return None };
        earlier.op.as_deref().is_none_or(|bound| *bound == op.bind(&sizes.symbols)).then(|| earlier.clone())
    }

    fn nanoseconds(kernel: &Kernel, bound: &BoundOp, step: &Instruction<Self>, types: &[TensorType]) -> usize {
        match kernel {
            Kernel::Op(Operation { op, .. }) => {
                let [operands, results] = step.types(types);
                Load::of(bound.op.as_deref().unwrap_or(op), &operands, results).nanoseconds
            }
            Kernel::Callback(_) => usize::MAX,
            Kernel::Constant(_) | Kernel::CheckIndices { .. } | Kernel::Commit => 0,
        }
    }

    #[inline]
    fn launch(
        &mut self,
        kernel: &Kernel,
        bound: &BoundOp,
        step: &Instruction<Self>,
        sizes: &Sizes,
        frame: &mut Frame<View>,
        host: &dyn Host,
    ) -> Result<()> {
        match kernel {
            Kernel::Op(operation) => {
                let op = bound.op.as_deref().unwrap_or(&operation.op);
                let _span = profile::span(Category::Kernel, || {
                    let [operands, results] = step.types(&sizes.types);
                    spans::of_kernel(op, &operands, &results, operation.site.as_ref())
                });
                match (operation.is_view, &step.operands[..], step.results[0]) {
                    (true, &[operand], result @ Definition { slot: Some(slot), .. }) => {
                        view(op, frame.forward(operand, slot), sizes.type_of(result), &bound.viewing)
                    }
                    _ => self.compute(op, &operation.plan, step, sizes, frame),
                }
                .map_err(|error| error.within(op.name()))?;
            }
            Kernel::Constant(view) => frame.put(step.results[0], Item::Tensor(view.clone())),
            Kernel::CheckIndices { name, len } => {
                let (indices, len) = (frame.tensor(step.operands[0]), len.bind(&sizes.symbols).known()?);
                ops::index::check(indices, len, true).map_err(|error| error.within(name))?;
            }
            Kernel::Commit => self.has_committed = true,
            Kernel::Callback(function) => call_back(host, *function, step, sizes, frame)?,
        }
        Ok(())
    }

    fn check_type(view: &View, ty: &TensorType) -> Result<()> {
        view.check_type(ty)
    }

    fn read_scalar(_: &(), scalar: &View) -> Result<i64> {
        Ok(if scalar.dtype == DType::Bool { scalar.data::<u8>()[0].into() } else { scalar.data()[0] })
    }

    fn upload(_: &(), ty: &TensorType, bytes: &[u8]) -> Result<View> {
        ops::creation::from_bytes(ty, bytes)
    }

    fn stack(_: &(), rows: &[View], ty: &TensorType) -> Result<View> {
        let (mut output, mut window) = (Output::of(ty)?, Window::whole(&ty.shape));
        for (position, row) in rows.iter().enumerate() {
            window[0] = Span::new(position, Size::ONE);
            map::copy(row, &output.place().within(&window));
        }
        Ok(output.finish())
    }
}

impl CpuRun {
    pub fn new(mut donated: Vec<MemoryId>) -> Self {
        donated.sort_unstable();
        Self { donated, has_committed: false }
    }

    fn compute(
        &self,
        op: &Op,
        plan: &OnceLock<FusedPlan>,
        step: &Instruction<Self>,
        sizes: &Sizes,
        frame: &mut Frame<View>,
    ) -> Result<()> {
        let donated = if self.has_committed { &self.donated[..] } else { &[] };
        let mut views = {
            let (mut operands, mut results) = (SmallVec::<[_; 8]>::new(), SmallVec::<[_; 8]>::new());
            for &value in &step.operands {
                let view = frame.tensor(value);
                operands.push(if value.is_donated { Operand::last_use(view, donated) } else { Operand::lent(view) });
            }
            step.results.iter().for_each(|&result| results.push(sizes.type_of(result)));
            if let Op::Fused(fused) = op {
                plan.get_or_init(|| FusedPlan::new(fused, &operands)).run(fused, &operands, &results)?
            } else {
                ops::run(op, &operands, &results)?
            }
        };
        frame.release(&step.operands);
        for &result in step.results.iter().rev() {
            frame.put(result, Item::Tensor(views.pop().expect("the shape rule has counted the results")));
        }
        Ok(())
    }
}

/// Replaces `x` by the view that `op` takes of it.
#[inline]
fn view(op: &Op, x: &mut View, result: &TensorType, known: &OnceLock<Option<Arc<Viewing>>>) -> Result<()> {
    if !matches!(known.get(), Some(Some(viewing)) if viewing.apply(x)) {
        let viewed = ops::run(op, &[Operand::lent(x)], &[result])?.remove(0);
        known.get_or_init(|| Viewing::between(x, &viewed).map(Arc::new));
        *x = viewed;
    }
    Ok(())
}

fn call_back(
    host: &dyn Host,
    function: usize,
    step: &Instruction<CpuRun>,
    sizes: &Sizes,
    frame: &mut Frame<View>,
) -> Result<()> {
    let argument = |&operand: &Use| frame.take(operand).into_tensor().map(to_value);
    let arguments = step.operands.iter().map(argument).collect::<Result<_>>()?;
    let declared: Outputs<_> = step.results.iter().map(|&result| sizes.type_of(result).clone()).collect();
    let answers = unplanned(|| host.call(function, arguments, &declared))?;
    let (found, count) = (answers.len(), declared.len());
    ensure!(found == count, Value, "host_callback: gave {found} results, not {count}");
    for ((answer, ty), &result) in answers.iter().zip(&declared).zip(&step.results) {
        let view = View::of(&*answer.buffer);
        view.check_type(ty).map_err(|error| error.within("host_callback"))?;
        // The answer is copied if the host shares its memory, since the host may write there in the next callback.
        frame.put(result, Item::Tensor(view.clone().detached()?));
    }
    Ok(())
}

pub(super) fn to_value(view: View) -> Value {
    Value { ty: ops::type_of(&view, view.dtype), buffer: Arc::new(view) }
}
