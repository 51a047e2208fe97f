//! Runs a fused operation as one loop: elementwise steps, and after them any reductions and concatenations.

use pelton_ir::{Axes, DType, Fused, FusedStep, Op, Outputs, Reduction, Result, TensorType};
use pelton_kernels::fused::{Loop, MOST_OPERANDS, Target, is_worth_folding};
use pelton_kernels::reduce::{Max, Min, Sum, TileFold};
use pelton_kernels::strided::Strided;
use smallvec::{SmallVec, smallvec};

use super::lower::Lowering;
use crate::layout::{Dims, Layout, dims_of};
use crate::map::{SMALL, Strides, leading_order, signed};
use crate::ops::reduce::reduced_output;
use crate::view::{Operand, Output, View, out_of_memory};

type PerOperand<T> = SmallVec<[T; MOST_OPERANDS]>;

/// How a result comes from the loop's values.
#[derive(Clone, Copy)]
enum Ending {
    Store,
    Concat {
        axis: usize,
        parts: usize,
    },
    Fold(TileFold, Axes),
    /// The values, of this dtype, are stored, and then reduced by the step at this position.
    StoreAndReduce(DType, usize),
}

pub(crate) struct Launch {
    /// The operands' dims and strides, for which all else holds.
    layouts: Vec<Layout>,
    /// Their strides over `dims`.
    spread: Vec<Strides>,
    formula: Loop,
    dims: Dims,
    order: Dims,
    endings: SmallVec<[Ending; 8]>,
    /// The axes of all folds.
    reduced: Option<Axes>,
}

impl Launch {
    /// There is none unless all results come from values that fill the space to which the operands broadcast.
    pub fn new(fused: &Fused, operands: &[Operand<'_>]) -> Option<Self> {
        let is_ending = |step: &FusedStep| matches!(step.op, Op::Reduce { .. } | Op::Concat { .. });
        let (steps, last_steps) =
            fused.steps().split_at(fused.steps().iter().take_while(|step| !is_ending(step)).count());
        let mut lowering = Lowering::new(operands.iter().map(|operand| operand.dtype));
        steps.iter().try_for_each(|step| lowering.push(step))?;
        let dims = common_dims(operands)?;
        let order = leading_order(operands, &dims);
        let (mut values, mut endings, mut reduced) = (PerOperand::new(), SmallVec::new(), None);
        let count = operands.len() + steps.len();
        for &result in fused.results() {
            let Some(FusedStep { op, inputs }) = result.checked_sub(count).map(|at| &last_steps[at]) else {
                values.push(result);
                endings.push(Ending::Store);
                continue;
            };
            let dtype = inputs.iter().all(|&input| input < count).then(|| inputs.first())??;
            let dtype = lowering.dtype(*dtype);
            values.extend_from_slice(inputs);
            endings.push(pelton_ir::lookup!(*op, {
                Op::Concat { axis } => Ending::Concat { axis, parts: inputs.len() },
                Op::Reduce { reduction, axes, .. } => {
                    let suits = reduced.is_none_or(|others| others == axes)
                        && operands.iter().all(|operand| follows(operand, &dims, &order))
                        && is_worth_folding(&dims, &order, &|axis| axes.contains(axis));
                    match fold(reduction, dtype).filter(|_| suits) {
                        Some(fold) => Ending::Fold(fold, *reduced.insert(axes)),
                        None => Ending::StoreAndReduce(dtype, result - operands.len()),
                    }
                }
            })?);
        }
        let suits = operands.len() + values.len() <= MOST_OPERANDS && all_fill(&dims, operands, steps, &values);
        let formula = suits.then(|| lowering.finish(&values))??;
        let layouts = operands.iter().map(|operand| Layout::clone(operand)).collect();
        let spread = operands.iter().map(|operand| operand.strides_over(&dims)).collect();
        Some(Self { layouts, spread, formula, dims, order, endings, reduced })
    }

    pub fn suits(&self, operands: &[Operand<'_>]) -> bool {
        self.layouts.iter().zip(operands).all(|(known, operand)| known.axes().eq(operand.axes()))
    }

    /// The operands must suit it.
    pub fn run(&self, fused: &Fused, operands: &[Operand<'_>], results: &[&TensorType]) -> Result<Outputs<View>> {
        let Self { dims, order, spread, .. } = self;
        let mut views = self.allocate(operands, results)?;
        let strides: SmallVec<[Strides; 6]> = views.iter().map(|view| signed(&view.strides)).collect();
        let inputs: PerOperand<_> =
            operands.iter().zip(spread).map(|(operand, strides)| operand.strided(strides)).collect();
        let mut targets = PerOperand::new();
        for ((&ending, view), strides) in self.endings.iter().zip(&views).zip(&strides) {
            let whole = view.strided(strides);
            match ending {
                Ending::Store | Ending::StoreAndReduce(..) => targets.push(Target::Store(whole)),
                Ending::Fold(fold, _) => targets.push(Target::Fold(fold, whole.start.cast())),
                Ending::Concat { axis, parts } => {
                    let distance = dims[axis] * view.strides[axis] * whole.element_bytes;
                    let part = |part| Strided { start: whole.start.wrapping_add(part * distance), ..whole };
                    targets.extend((0..parts).map(part).map(Target::Store));
                }
            }
        }
        let is_reduced = |axis| self.reduced.is_some_and(|axes| axes.contains(axis));
        // SAFETY: the operands broadcast to the dims, which every stored value fills. Each result is new, or an operand
        // that was donated and has the same layout.
        unsafe { self.formula.run(dims, order, &is_reduced, &inputs, &targets) }.map_err(out_of_memory)?;
        for ((&ending, view), &result) in self.endings.iter().zip(&mut views).zip(results) {
            if let Ending::StoreAndReduce(_, step) = ending {
                *view = crate::ops::run(&fused.steps()[step].op, &[Operand::lent(view)], &[result])?.remove(0);
            }
        }
        Ok(views)
    }

    /// Where the loop writes for each result.
    fn allocate(&self, operands: &[Operand<'_>], results: &[&TensorType]) -> Result<Outputs<View>> {
        let Self { dims, order, .. } = self;
        // What runs after the loop can fail, and then the operands must be as they were.
        let can_fail_later = self.endings.iter().any(|ending| matches!(ending, Ending::StoreAndReduce(..)));
        let may_reuse = dims.iter().product::<usize>() > SMALL && !can_fail_later;
        let mut unclaimed: PerOperand<_> = (0..operands.len()).filter(|_| may_reuse).collect();
        let (mut views, mut value) = (Outputs::with_capacity(results.len()), 0);
        for (&ending, result) in self.endings.iter().zip(results) {
            let dense = |dtype, dims| Output::dense(dtype, dims, order.iter().copied());
            let output = match ending {
                Ending::Store => {
                    unclaimed.sort_by_key(|&input| !self.formula.is_done_with(input, value));
                    let donated = |(at, &input): (usize, &usize)| {
                        Some((at, operands[input].reuse_as(result.dtype, dims, order)?))
                    };
                    match unclaimed.iter().enumerate().find_map(donated) {
                        Some((at, output)) => {
                            unclaimed.remove(at);
                            output
                        }
                        None => dense(result.dtype, dims.clone())?,
                    }
                }
                Ending::Concat { .. } => dense(result.dtype, dims_of(&result.shape))?,
                Ending::Fold(_, axes) => reduced_output(result, order, axes)?,
                Ending::StoreAndReduce(dtype, _) => dense(dtype, dims.clone())?,
            };
            value += if let Ending::Concat { parts, .. } = ending { parts } else { 1 };
            views.push(output.finish());
        }
        Ok(views)
    }
}

pub(super) fn fold(reduction: Reduction, dtype: DType) -> Option<TileFold> {
    match (reduction, dtype) {
        (Reduction::Sum, DType::F32) => Some(TileFold::of::<Sum>()),
        (Reduction::Max, DType::F32) => Some(TileFold::of::<Max>()),
        (Reduction::Min, DType::F32) => Some(TileFold::of::<Min>()),
        _ => None,
    }
}

/// The dims to which all operands broadcast, if there are such and they are not empty.
fn common_dims(operands: &[Operand<'_>]) -> Option<Dims> {
    let mut dims: Dims = smallvec![1; operands.iter().map(|operand| operand.rank()).max().unwrap_or(0)];
    for operand in operands {
        for (common, &len) in dims.iter_mut().rev().zip(operand.dims.iter().rev()).filter(|&(_, &len)| len != 1) {
            *common = (len > 0 && (*common == 1 || *common == len)).then_some(len)?;
        }
    }
    Some(dims)
}

/// Whether each of the values has just these dims.
fn all_fill(dims: &[usize], operands: &[Operand<'_>], steps: &[FusedStep], values: &[usize]) -> bool {
    // Shapes that broadcast together are told apart by their rank and by which axes, from the right, are not 1.
    let outline = |dims: &[usize]| (dims.len(), dims.iter().fold(0u64, |axes, &len| axes << 1 | u64::from(len != 1)));
    let mut outlines: SmallVec<[_; 32]> = operands.iter().map(|operand| outline(&operand.dims)).collect();
    for step in steps {
        let inputs = step.inputs.iter().map(|&input| outlines[input]);
        outlines.push(inputs.fold((0, 0), |all, one| (all.0.max(one.0), all.1 | one.1)));
    }
    values.iter().all(|&value| outlines[value] == outline(dims))
}

/// Whether visiting the axes in this order moves through the operand's memory in its own order.
fn follows(operand: &View, dims: &[usize], order: &[usize]) -> bool {
    let strides = operand.broadcast_to(dims).strides;
    order.iter().rev().map(|&axis| strides[axis]).filter(|&stride| stride > 0).is_sorted()
}
