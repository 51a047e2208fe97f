//! Routes each operation to the code that plans its kernels.

mod checks;
mod conv;
mod cross_entropy;
mod index;
mod loops;
mod max_pool;
mod movement;
mod optimizer;
mod product;
mod reduce;
mod rows;
mod sort;

use pelton_ir::{
    Composite, DType, Error, Graph, Node, NodeKind, Op, Result, Shape, Size, TensorType, ValueId, bail, error, lookup,
};

use crate::expr::Expr;
use crate::kernel::{Kernel, Map, Store};
use crate::{Check, Command, KernelPlan, Layout, StorageId, View, storage_bytes};

/// Whether the composite is planned as it is, and not as its decomposition.
pub(crate) fn has_kernels(composite: &Composite, first_operand: &TensorType) -> bool {
    Op::from(composite.clone()).is_elementwise()
        || rows::suits(composite, first_operand)
        || matches!(
            composite,
            Composite::IntegerConv(_) | Composite::CrossEntropy { .. } | Composite::Adam { .. } | Composite::Sgd { .. }
        )
}

pub(crate) fn lower(graph: &Graph, inputs: &[Layout]) -> Result<KernelPlan> {
    let mut planner = Planner { storage_bytes: vec![0; inputs.len()], ..Planner::default() };
    let mut values = Values { views: vec![None; graph.value_count()], last_uses: graph.last_uses() };
    for (storage, (&input, layout)) in graph.inputs().iter().zip(inputs).enumerate() {
        let dtype = graph.type_of(input).tensor()?.dtype;
        values.views[input.index()] = Some(View { storage, dtype, layout: layout.clone() });
    }
    for (time, node) in graph.nodes().iter().enumerate() {
        let mut operands = values.of(&node.inputs);
        let types = node.outputs.iter().map(|&output| graph.type_of(output).tensor()).collect::<Result<Vec<_>>>()?;
        let results = match &node.kind {
            NodeKind::Op(op) => {
                if matches!(op, Op::SliceUpdate { .. } | Op::Scatter { .. })
                    && !(operands[0].storage >= inputs.len() && values.is_last_user(node, time))
                {
                    operands[0] = planner.copy(&operands[0])?;
                }
                planner.culprit = (graph.nodes().len() > 1).then(|| op.name());
                planner.operation(op, &operands, &types)?
            }
            NodeKind::Callback { function, .. } => planner.callback(*function, &operands, &types)?,
            _ => bail!(Unsupported, "the GPU runs only straight-line graphs"),
        };
        node.outputs.iter().zip(results).for_each(|(output, view)| values.views[output.index()] = Some(view));
    }
    planner.verify();
    Ok(KernelPlan { storage_bytes: planner.storage_bytes, steps: planner.steps, outputs: values.of(graph.outputs()) })
}

/// Where the graph's values lie.
struct Values {
    views: Vec<Option<View>>,
    last_uses: Vec<Option<usize>>,
}

impl Values {
    fn of(&self, values: &[ValueId]) -> Vec<View> {
        values.iter().map(|value| self.views[value.index()].clone().expect("values precede their uses")).collect()
    }

    /// Whether the node can write over its first operand, as it is dense and nothing else will look at its storage.
    fn is_last_user(&self, node: &Node, time: usize) -> bool {
        let operands = self.of(&node.inputs);
        let mut awaited = self.views.iter().zip(&self.last_uses).filter(|&(_, &last)| last > Some(time));
        let shares = |view: &View| view.storage == operands[0].storage;
        operands[0].layout.is_row_major()
            && !operands[1..].iter().any(shares)
            && !awaited.any(|(view, _)| view.as_ref().is_some_and(shares))
    }
}

#[derive(Default)]
struct Planner {
    storage_bytes: Vec<usize>,
    steps: Vec<Command>,
    /// The checks since the last `Verify`, and the storage of their record.
    unverified: Option<(StorageId, Vec<Check>)>,
    /// The operation being planned, if a failure should name it. The only one of a graph needs no naming.
    culprit: Option<&'static str>,
}

impl Planner {
    /// `SliceUpdate` and `Scatter` get a row-major first operand that they may write over.
    fn operation(&mut self, op: &Op, operands: &[View], types: &[&TensorType]) -> Result<Vec<View>> {
        let (dtype, dims) = (types[0].dtype, dims_of(&types[0].shape)?);
        let result = lookup!((op, operands), {
            (Op::Fused(fused), _) => return self.fused(fused, operands),
            (Op::MaxPool(pooling), [x]) => return self.max_pool(x, pooling, &dims),
            (&Op::Composite(Composite::CrossEntropy { ignore_index }), [logits, targets]) => {
                return self.cross_entropy(logits, targets, ignore_index);
            }
            (&Op::Composite(Composite::Adam { decoupled_decay }), [state @ .., step, grad, settings]) => {
                return self.adam(state, [step, grad, settings], decoupled_decay);
            }
            (&Op::Composite(Composite::Sgd { nesterov }), [state @ .., grad, settings]) => {
                return self.sgd(state, [grad, settings], nesterov);
            }
            (Op::Composite(Composite::IntegerConv(conv)), [x, weight, zero, bias]) => {
                self.integer_conv(conv, [x, weight, zero, bias], types[0])?
            }
            (Op::Composite(composite), _) if !op.is_elementwise() => return self.along_rows(composite, operands),

            (Op::Full { value, .. }, []) => self.full(value, dtype, &dims)?,
            (Op::Iota { .. }, []) => self.compute(&dims, &Expr::position(Layout::row_major(&dims)).cast(dtype))?,
            (&Op::Random { distribution, .. }, [state]) => self.random(distribution, state, dtype, &dims)?,
            _ if op.is_elementwise() => self.elementwise(op, operands, &dims)?,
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

            (Op::MatMul | Op::IntegerMatMul, [a, b]) => self.sums_of_products(op, [a, b], types[0])?,
            (Op::Conv(_) | Op::ConvTranspose { .. } | Op::ConvWeightGrad { .. }, [a, b]) => {
                self.sums_of_products(op, [a, b], types[0])?
            }
        });
        Ok(vec![result.ok_or_else(|| no_kernel(op))?])
    }

    fn callback(&mut self, function: usize, arguments: &[View], types: &[&TensorType]) -> Result<Vec<View>> {
        let arguments = arguments.iter().map(|argument| self.row_major(argument)).collect::<Result<_>>()?;
        let results = types.iter().map(|ty| self.allocate_as(ty)).collect::<Result<Vec<_>>>()?;
        // The host must not see what kernels made of a failure.
        self.verify();
        self.steps.push(Command::Callback { function, arguments, results: results.clone() });
        Ok(results)
    }

    fn allocate(&mut self, dtype: DType, dims: &[usize]) -> Result<View> {
        self.storage_bytes.push(storage_bytes(dtype, dims)?);
        Ok(View { storage: self.storage_bytes.len() - 1, dtype, layout: Layout::row_major(dims) })
    }

    fn allocate_as(&mut self, ty: &TensorType) -> Result<View> {
        self.allocate(ty.dtype, &dims_of(&ty.shape)?)
    }

    fn launch(&mut self, kernel: Kernel) {
        self.steps.push(Command::Launch(kernel));
    }

    fn map(&mut self, dims: &[usize], stores: Vec<Store>) {
        if !dims.contains(&0) && !stores.is_empty() {
            self.launch(Kernel::Map(Map { dims: dims.to_vec(), stores }));
        }
    }

    fn write(&mut self, target: &View, value: &Expr) {
        self.map(target.dims(), vec![Store::new(target, value)]);
    }

    /// New row-major tensors with these values, from one launch.
    fn compute_all(&mut self, dims: &[usize], values: &[Expr]) -> Result<Vec<View>> {
        let targets = values.iter().map(|value| self.allocate(value.dtype, dims)).collect::<Result<Vec<_>>>()?;
        self.map(dims, targets.iter().zip(values).map(|(target, value)| Store::new(target, value)).collect());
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

/// `dims` with another length for one axis.
fn resized(dims: &[usize], axis: usize, len: usize) -> Vec<usize> {
    [&dims[..axis], &[len], &dims[axis + 1..]].concat()
}
