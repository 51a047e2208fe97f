//! Runs a product or a convolution, and the elementwise steps after it on each block of sums while that is in cache.

use std::borrow::Cow;

use pelton_gemm::{Patch, Requantizer};
use pelton_ir::{Composite, DType, Fused, FusedStep, Op, Outputs, Result, TensorType};
use pelton_kernels::fused::{Loop, MOST_OPERANDS, Target};
use pelton_kernels::strided::Strided;
use pelton_runtime::memory::Scratch;
use smallvec::SmallVec;

use super::lower::Lowering;
use crate::layout::{Dims, Layout, dims_of};
use crate::map::{SMALL, Strides, signed};
use crate::ops::{creation, product};
use crate::view::{Operand, Output, View, out_of_memory};

type PerOperand<T> = SmallVec<[T; 8]>;

/// What [`pelton_compiler::fuse_epilogues`] makes: a product with float32 or int32 sums, and a loop whose results all
/// have its shape. It depends on nothing but the operands' dtypes.
pub(crate) struct Recipe {
    /// The dtype of the sums.
    dtype: DType,
    formula: Loop,
    /// Whether the sums are a result too, after those of the loop.
    keeps_sums: bool,
    /// If the loop only requantizes the sums, which has a faster kernel, its factor and its zero point.
    requantizes: Option<[Parameter; 2]>,
}

/// A float32 operand of a step.
#[derive(Clone, Copy)]
enum Parameter {
    /// Its place among the operands of the loop.
    Operand(usize),
    Number(f32),
}

/// The parameters of the loop's one result, if that is the requantized sums. The sums are the value `operands`.
fn requantization(fused: &Fused, [factors, operands]: [usize; 2]) -> Option<[Parameter; 2]> {
    let [result] = *fused.results() else { return None };
    let FusedStep { op: Op::Composite(Composite::Requantize { .. }), inputs } = &fused.steps()[result - operands]
    else {
        return None;
    };
    let parameter = |value: usize| {
        let Some(step) = value.checked_sub(operands) else { return value.checked_sub(factors).map(Parameter::Operand) };
        let Op::Full { value, .. } = &fused.steps()[step].op else { return None };
        Some(Parameter::Number(bytemuck::pod_read_unaligned(&creation::element(value, DType::F32).ok()?[..4])))
    };
    (inputs[0] == operands).then_some([parameter(inputs[1])?, parameter(inputs[2])?])
}

impl Recipe {
    pub fn new(fused: &Fused, operands: &[Operand<'_>]) -> Option<Self> {
        let (first, steps) = fused.steps().split_first().filter(|(first, _)| pelton_compiler::is_product(&first.op))?;
        let (factors, others) = operands.split_at(first.inputs.len());
        let in_loop = |value: &usize| value.checked_sub(factors.len());
        let dtype = if pelton_compiler::is_integer_product(&first.op) { DType::I32 } else { DType::F32 };
        let mut lowering = Lowering::new(others.iter().map(|other| other.dtype).chain([dtype]));
        let is_rounded = factors[0].dtype.is_half() && factors[1].dtype != DType::F32;
        if is_rounded {
            lowering.convert(others.len(), factors[0].dtype);
        }
        for FusedStep { op, inputs } in steps {
            lowering.push(&FusedStep { op: op.clone(), inputs: inputs.iter().map(in_loop).collect::<Option<_>>()? })?;
        }
        let mut results = fused.results().iter().map(in_loop).collect::<Option<PerOperand<_>>>()?;
        let keeps_sums = results.last() == Some(&others.len()) && !is_rounded;
        results.truncate(results.len() - usize::from(keeps_sums));
        let formula = lowering.finish(&results).filter(|_| others.len() + results.len() < MOST_OPERANDS)?;
        Some(Self { dtype, formula, keeps_sums, requantizes: requantization(fused, [factors.len(), operands.len()]) })
    }

    pub fn run(&self, fused: &Fused, operands: &[Operand<'_>], results: &[&TensorType]) -> Result<Outputs<View>> {
        let FusedStep { op, inputs } = &fused.steps()[0];
        let (factors, others) = operands.split_at(inputs.len());
        Product { recipe: self, op, factors, others }.run(results)
    }
}

/// A recipe with its operands.
struct Product<'a> {
    recipe: &'a Recipe,
    op: &'a Op,
    factors: &'a [Operand<'a>],
    /// The operands of the loop, except for the sums, which are its last operand.
    others: &'a [Operand<'a>],
}

impl Product<'_> {
    fn run(&self, results: &[&TensorType]) -> Result<Outputs<View>> {
        let (ty, dims) = (TensorType::new(self.recipe.dtype, results[0].shape.clone()), dims_of(&results[0].shape));
        let is_convolution = self.op.as_convolution().is_some();
        let order: Dims =
            if is_convolution { Layout::channels_last(dims.len()).collect() } else { (0..dims.len()).collect() };
        let stored = &results[..results.len() - usize::from(self.recipe.keeps_sums)];
        let (len, cols) = (dims.iter().product::<usize>(), dims[order[order.len() - 1]]);
        let matrices = if len > SMALL { self.as_matrices(&dims, &order) } else { None };
        if let Some(strides) = &matrices
            && let Some((factors, zero)) = self.column_factors(cols, strides)?
            && let levels = results[0].dtype.integer_range()
            && let Some(requantizer) = Requantizer::new(&factors, zero, [*levels.start() as f32, *levels.end() as f32])
        {
            let mut bytes = Output::dense(results[0].dtype, dims, order.iter().copied())?;
            product::requantized(self.op, self.factors, &ty, requantizer, bytes.data_mut())?;
            return Ok(Outputs::from_buf([bytes.finish()]));
        }
        let stores = self.allocate(stored, &dims, &order)?;
        let sums = if let Some(strides) = matrices {
            let epilogue = |patch| self.finish_patch(patch, cols, &strides, &stores);
            if !self.recipe.keeps_sums && stores.iter().all(Option::is_some) {
                product::transient_sums(self.op, self.factors, &ty, &epilogue)?;
                return Ok(stores.into_iter().flatten().collect());
            }
            product::sums(self.op, self.factors, &ty, Some(&epilogue))?
        } else {
            let sums = product::sums(self.op, self.factors, &ty, None)?;
            if len > 0 {
                self.finish_whole(&sums, &order, &stores)?;
            }
            sums
        };
        let kept = self.recipe.keeps_sums.then_some(None);
        let view = |(store, ty): (Option<View>, &&TensorType)| store.unwrap_or_else(|| sums.clone().retyped(ty.dtype));
        Ok(stores.into_iter().chain(kept).zip(results).map(view).collect())
    }

    /// Where each result goes: over state that the program updates, or else over the sums (none), or else to new memory.
    fn allocate(&self, results: &[&TensorType], dims: &Dims, order: &[usize]) -> Result<PerOperand<Option<View>>> {
        // The other kernels may run out of memory after their first patches.
        let may_overwrite = matches!(self.op, Op::MatMul | Op::Composite(_)) && self.op.as_convolution().is_none();
        let mut state: PerOperand<_> =
            self.others.iter().filter(|other| may_overwrite && other.is_donated_by_caller()).collect();
        let mut are_sums_taken = self.recipe.keeps_sums;
        let place = |&&TensorType { dtype, .. }: &&TensorType| {
            let claim = |(at, old): (usize, &&Operand<'_>)| Some((at, old.reuse_as(dtype, dims, order)?));
            if let Some((at, output)) = state.iter().enumerate().find_map(claim) {
                state.remove(at);
                return Ok(Some(output.finish()));
            }
            if dtype.bytes() == self.recipe.dtype.bytes() && !std::mem::replace(&mut are_sums_taken, true) {
                return Ok(None);
            }
            Ok(Some(Output::dense(dtype, dims.clone(), order.iter().copied())?.finish()))
        };
        results.iter().map(place).collect()
    }

    /// The strides of the other operands over the matrix that the kernel writes, if they all have such.
    fn as_matrices(&self, dims: &[usize], order: &[usize]) -> Option<PerOperand<Strides>> {
        let cols = dims[order[order.len() - 1]];
        let shape = [dims.iter().product::<usize>() / cols, cols];
        let strides = |other: &Operand<'_>| {
            Some(signed(&other.broadcast_to(dims).permuted(order.iter().copied()).reshaped(&shape)?.strides))
        };
        self.others.iter().map(strides).collect()
    }

    /// The factor of each column and the zero point, if the loop requantizes all rows alike.
    fn column_factors(&self, cols: usize, strides: &[Strides]) -> Result<Option<(Scratch<f32>, f32)>> {
        let along_row = |parameter: &'_ Parameter| match *parameter {
            Parameter::Operand(at) => {
                (strides[at][0] == 0).then(|| (Cow::Borrowed(self.others[at].data()), strides[at][1] as usize))
            }
            Parameter::Number(number) => Some((Cow::Owned(vec![number]), 0)),
        };
        let Some([Some((factor, step)), Some((zero, 0))]) =
            self.recipe.requantizes.map(|both| both.each_ref().map(along_row))
        else {
            return Ok(None);
        };
        let mut factors = Scratch::new(cols).map_err(out_of_memory)?;
        factors.iter_mut().enumerate().for_each(|(col, own)| *own = factor[col * step]);
        Ok(Some((factors, zero[0])))
    }

    fn finish_patch(&self, patch: Patch, cols: usize, strides: &[Strides], stores: &[Option<View>]) {
        let dense = [cols as isize, 1];
        let strided = |view: &View, strides| {
            let whole = view.strided(strides);
            let offset = patch.rows.start as isize * strides[0] + patch.cols.start as isize * strides[1];
            Strided { start: whole.start.wrapping_offset(offset * whole.element_bytes as isize), ..whole }
        };
        let own = [patch.stride as isize, 1];
        let sums = Strided { start: patch.start, element_bytes: self.recipe.dtype.bytes(), strides: &own };
        let others = self.others.iter().zip(strides).map(|(other, strides)| strided(other, strides));
        let inputs: PerOperand<_> = others.chain([sums]).collect();
        let target = |store: &Option<View>| Target::Store(store.as_ref().map_or(sums, |store| strided(store, &dense)));
        let targets: PerOperand<_> = stores.iter().map(target).collect();
        // SAFETY: every operand covers the matrix in which the patch lies. Each store is new, or donated and in the same
        // layout. No two patches overlap, and the kernel lends the patch's sums to us alone.
        unsafe { self.recipe.formula.run_here([patch.rows.len(), patch.cols.len()], &inputs, &targets) };
    }

    fn finish_whole(&self, sums: &View, order: &[usize], stores: &[Option<View>]) -> Result<()> {
        let spread: PerOperand<_> = self.others.iter().map(|other| other.strides_over(&sums.dims)).collect();
        let dense = signed(&sums.strides);
        let others = self.others.iter().zip(&spread).map(|(other, strides)| other.strided(strides));
        let inputs: PerOperand<_> = others.chain([sums.strided(&dense)]).collect();
        let stores = stores.iter().map(|store| store.as_ref().unwrap_or(sums));
        let own: PerOperand<_> = stores.clone().map(|store| signed(&store.strides)).collect();
        let targets: PerOperand<_> =
            stores.zip(&own).map(|(store, strides)| Target::Store(store.strided(strides))).collect();
        // SAFETY: the operands broadcast to the sums, which are not empty. Those and the stores are ours, and dense.
        unsafe { self.recipe.formula.run(&sums.dims, order, &|_| false, &inputs, &targets) }.map_err(out_of_memory)
    }
}
