//! Routes each operation to the code that plans its kernels.

mod attention;
mod checks;
mod conv;
mod cross_entropy;
mod gemm;
mod in_place;
mod index;
mod loops;
mod max_pool;
mod movement;
mod norm;
mod optimizer;
mod product;
mod quantized;
mod reduce;
mod rows;
mod sort;

use std::collections::HashMap;

use pelton_compiler::is_product;
use pelton_ir::{
    Composite, DType, Error, Graph, NodeKind, Norm, Op, Result, Scalar, Shape, Size, TensorType, bail, error, lookup,
};

use self::in_place::Lives;
use crate::expr::Expr;
use crate::kernel::{Kernel, Map, Store};
use crate::plan::Wording;
use crate::{Access, Command, Input, Layout, Plan, StorageId, Target, View, Work, storage_bytes};

/// Whether the composite is planned as it is. The others are decomposed first, so that their parts can be fused.
pub(crate) fn has_kernels(composite: &Composite) -> bool {
    !matches!(composite, Composite::SparseProduct { .. } | Composite::SampledProduct { .. })
}

pub(crate) fn lower<'a>(graph: &Graph, inputs: &[Input], target: &'a Target) -> Result<Planner<'a>> {
    let plan = Plan { storage_bytes: vec![0; inputs.len()], steps: Vec::new(), outputs: Vec::new(), checks: None };
    let (unverified, culprit, numbers, known) = Default::default();
    let mut planner = Planner { plan, target, unverified, culprit, numbers, known };
    let mut lives = Lives::new(graph, inputs)?;
    for (time, node) in graph.nodes().iter().enumerate() {
        let (mut operands, first_step) = (lives.views(&node.inputs), planner.plan.steps.len());
        let types = node.outputs.iter().map(|&output| graph.type_of(output).tensor()).collect::<Result<Vec<_>>>()?;
        let mut results = match &node.kind {
            NodeKind::Op(op) => {
                if matches!(op, Op::SliceUpdate { .. } | Op::Scatter { .. }) {
                    operands[0] = planner.writable(&operands, &lives, time)?;
                }
                planner.culprit = (graph.nodes().len() > 1).then(|| op.name());
                planner.operation(op, &operands, &types)?
            }
            NodeKind::Callback { function, .. } => planner.callback(*function, &operands, &types)?,
            _ => bail!(Unsupported, "the GPU runs only straight-line graphs"),
        };
        for (&output, result) in node.outputs.iter().zip(&mut results) {
            if lives.is_output(output) {
                planner.move_into_input(result, first_step, &lives, time);
            }
            lives.define(output, result);
        }
    }
    for output in lives.views(graph.outputs()) {
        let is_shared = inputs.get(output.storage).is_some_and(|input| input.access == Access::Shared);
        let output = if is_shared { planner.copy(&output)? } else { output };
        planner.plan.outputs.push(output);
    }
    planner.plan.checks = planner.take_checks();
    Ok(planner)
}

pub(crate) struct Planner<'a> {
    pub plan: Plan,
    target: &'a Target,
    /// The checks since the last `Verify`, and the storage of their record.
    unverified: Option<(StorageId, Vec<Wording>)>,
    /// The operation being planned, if a failure should name it. The only one of a graph needs no naming.
    culprit: Option<&'static str>,
    /// The storages that hold one known number, which kernels get as a parameter.
    numbers: HashMap<StorageId, Scalar>,
    /// What has been made of a view for some purpose, as for each layer of a decoder.
    known: HashMap<(View, String), Vec<View>>,
}

impl Planner<'_> {
    /// `SliceUpdate` and `Scatter` get a row-major first operand that they may write over.
    fn operation(&mut self, op: &Op, operands: &[View], types: &[&TensorType]) -> Result<Vec<View>> {
        let (dtype, dims) = (types[0].dtype, dims_of(&types[0].shape)?);
        let result = lookup!((op, operands), {
            (Op::Fused(fused), _) => return self.fused(fused, operands),
            (Op::MaxPool(pooling), [x]) => return self.max_pool(x, pooling, &dims),
            _ if op.is_elementwise() => self.elementwise(op, operands, &dims)?,
            _ if is_product(op) || matches!(op, Op::ConvWeightGrad { .. }) => {
                let result = self.allocate(dtype, &dims)?;
                self.product(op, operands, dtype, &Map::new(&dims, vec![Store::new(&result, &Expr::total(0, dtype))]))?;
                result
            }
            (Op::Composite(composite), _) => return self.composite(composite, operands),

            (Op::Full { value, .. }, []) => self.full(value, dtype, &dims)?,
            (Op::Iota { .. }, []) => self.compute(&dims, &Expr::position(Layout::row_major(&dims)).cast(dtype))?,
            (&Op::Random { distribution, .. }, [state]) => {
                self.compute(&dims, &loops::random(distribution, state, dtype, Layout::row_major(&dims)))?
            }
            (Op::Copy, [x]) => self.copy(x)?,
            (Op::After, [x, ..]) => x.clone(),
            (Op::Require(message), [x, condition]) => self.require(condition, message).map(|()| x.clone())?,

            (Op::Reshape(_), [x]) => self.reshape(x, &dims)?,
            (Op::Permute(order), [x]) => x.select(order.iter().copied()),
            (Op::Broadcast(_), [x]) => x.broadcast(&dims),
            (Op::Slice(window), [x]) => movement::slice(x, window)?,
            (Op::SliceUpdate { window, combine }, [x, update]) => self.slice_update(x, update, window, *combine)?,
            (&Op::Concat { axis }, _) => self.concat(operands, axis, &dims)?,

            (&Op::Reduce { reduction, axes, .. }, [x]) => {
                let totals = self.reduction(x.dims(), axes, reduction, &Expr::load(x))?;
                self.reshape(&totals, &dims)?
            }
            (&Op::ArgReduce { extreme, axis }, [x]) => self.arg_reduce(x, extreme, axis)?,
            (&Op::Scan { reduction, axis }, [x]) => self.scan(x, reduction, axis)?,
            (&Op::ArgSort { axis, descending }, [x]) => self.sort(x, axis, descending)?.places,
            (&Op::SearchSorted { after_equals }, [sorted, values]) => {
                self.compute(&dims, &sort::place_in(sorted, &Expr::load(values), after_equals))?
            }
            (Op::Nonzero { .. }, [mask]) => self.nonzero(mask, dims[0])?,

            (Op::CheckIndex { len, from_end_if_negative }, [indices]) => {
                let indices = self.checked_indices(indices, len.known()?, *from_end_if_negative)?;
                self.compute(&dims, &indices)?
            }
            (&Op::Gather { axis }, [x, indices]) => self.gather(x, indices, axis, &dims)?,
            (&Op::Scatter { axis, combine }, [x, indices, updates]) => {
                self.scatter(x, indices, updates, axis, combine)?
            }
        });
        Ok(vec![result.ok_or_else(|| no_kernel(op))?])
    }

    fn composite(&mut self, composite: &Composite, operands: &[View]) -> Result<Vec<View>> {
        let planned = lookup!((composite, operands), {
            (&Composite::CrossEntropy { ignore_index }, [logits, targets]) => {
                self.cross_entropy(logits, targets, ignore_index)?
            }
            (&Composite::CrossEntropyGrad { ignore_index }, [grad, logits, targets, log_sum_exp]) => {
                vec![self.cross_entropy_grad([grad, logits, targets, log_sum_exp], ignore_index)?]
            }
            (&Composite::Adam { decoupled_decay }, [state @ .., step, grad, settings]) => {
                self.adam(state, [step, grad, settings], decoupled_decay)?
            }
            (&Composite::Sgd { nesterov }, [state @ .., grad, settings]) => self.sgd(state, [grad, settings], nesterov)?,
            (&Composite::Norm { norm: Norm::Batch, eps }, [x, weight, bias @ ..]) => {
                self.batch_norm(x, weight, bias.first(), eps)?
            }
            (&Composite::NormGrad { norm, eps }, [grad, x, weight, first, second]) => {
                self.norm_grad(norm, eps, [grad, x, weight], [first, second])?
            }
            (Composite::Softmax { .. } | Composite::SoftmaxGrad { .. } | Composite::Norm { .. }, _) => {
                self.as_rows(composite, operands)?
            }
            (&Composite::Attention { scale, causal }, _) if attention::suits(&operands[..3]) => {
                self.attention(operands, scale, causal, 0.0)?
            }
            (&Composite::CappedAttention { scale, causal, softcap }, _) if attention::suits(&operands[..3]) => {
                self.attention(operands, scale, causal, softcap)?
            }
            (&Composite::AttentionGrad { scale, causal }, _) if attention::suits(&operands[1..4]) => {
                self.attention_grad(operands, scale, causal)?
            }
            (&Composite::Rotary { interleaved }, [x, cos, sin]) => vec![self.rotary(x, [cos, sin], interleaved)?],
            (&Composite::Dequantize { scheme }, parts) => vec![self.dequantize(scheme, parts, parts[1].dtype)?],
        });
        planned.map_or_else(|| self.written_out(composite, operands), Ok)
    }

    /// Plans a composite's decomposition, node by node.
    fn written_out(&mut self, composite: &Composite, operands: &[View]) -> Result<Vec<View>> {
        let formula = decomposition(composite, operands)?;
        let results = formula.interpret(operands.iter().cloned(), |node, operands| {
            let NodeKind::Op(op) = &node.kind else { unreachable!("a decomposition has only operations") };
            let types = node.outputs.iter().map(|&it| formula.type_of(it).tensor()).collect::<Result<Vec<_>>>()?;
            Ok(self.operation(op, operands, &types)?.into())
        });
        Ok(results?.into_vec())
    }

    fn callback(&mut self, function: usize, arguments: &[View], types: &[&TensorType]) -> Result<Vec<View>> {
        let arguments = arguments.iter().map(|argument| self.row_major(argument)).collect::<Result<_>>()?;
        let results = types.iter().map(|ty| self.allocate_as(ty)).collect::<Result<Vec<_>>>()?;
        // The host must not see what kernels made of a failure.
        let checks = self.take_checks();
        self.plan.steps.extend(checks.map(Command::Verify));
        self.plan.steps.push(Command::Callback { function, arguments, results: results.clone() });
        Ok(results)
    }

    /// Gives what `make` has made of the view for the same purpose before, if it has.
    fn once(
        &mut self,
        view: &View,
        purpose: String,
        make: impl FnOnce(&mut Self) -> Result<Vec<View>>,
    ) -> Result<Vec<View>> {
        let key = (view.clone(), purpose);
        if let Some(known) = self.known.get(&key) {
            return Ok(known.clone());
        }
        make(self).inspect(|made| _ = self.known.insert(key, made.clone()))
    }

    fn allocate(&mut self, dtype: DType, dims: &[usize]) -> Result<View> {
        self.plan.storage_bytes.push(storage_bytes(dtype, dims)?);
        Ok(View { storage: self.plan.storage_bytes.len() - 1, dtype, layout: Layout::row_major(dims) })
    }

    fn allocate_as(&mut self, ty: &TensorType) -> Result<View> {
        self.allocate(ty.dtype, &dims_of(&ty.shape)?)
    }

    /// Each point's element of the view, without reading it if it is a known number.
    fn load(&self, view: &View) -> Expr {
        self.numbers.get(&view.storage).map_or_else(|| Expr::load(view), |it| Expr::number(it.clone(), view.dtype))
    }

    fn launch(&mut self, kernel: Kernel) {
        self.plan.steps.push(Command::Launch(Work::Kernel { kernel, guard: None }));
    }

    fn map(&mut self, map: Map) {
        if !map.dims.contains(&0) && !map.stores.is_empty() {
            self.launch(Kernel::Map(map));
        }
    }

    fn write(&mut self, target: &View, value: &Expr) {
        self.map(Map::new(target.dims(), vec![Store::new(target, value)]));
    }

    /// New row-major tensors with these values, from one launch.
    fn compute_all(&mut self, dims: &[usize], values: &[Expr]) -> Result<Vec<View>> {
        let targets = values.iter().map(|value| self.allocate(value.dtype, dims)).collect::<Result<Vec<_>>>()?;
        self.map(Map::new(dims, targets.iter().zip(values).map(|(target, value)| Store::new(target, value)).collect()));
        Ok(targets)
    }

    fn compute(&mut self, dims: &[usize], value: &Expr) -> Result<View> {
        Ok(self.compute_all(dims, std::slice::from_ref(value))?.remove(0))
    }
}

fn no_kernel(op: &Op) -> Error {
    error!(Unsupported, "the GPU has no kernel for {}", op.name())
}

fn dims_of(shape: &[Size]) -> Result<Vec<usize>> {
    shape.iter().map(Size::known).collect()
}

fn type_of(view: &View) -> TensorType {
    TensorType::new(view.dtype, view.dims().iter().copied().collect::<Shape>())
}

fn decomposition(composite: &Composite, operands: &[View]) -> Result<Graph> {
    composite.decompose(&operands.iter().map(type_of).collect::<Vec<_>>().iter().collect::<Vec<_>>())
}

/// `dims` with another length for one axis.
fn resized(dims: &[usize], axis: usize, len: usize) -> Vec<usize> {
    [&dims[..axis], &[len], &dims[axis + 1..]].concat()
}
