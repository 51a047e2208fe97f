//! The primitives' shape and dtype rules.

use super::{Convolution, Distribution, Op, Reduction};
use crate::{Axes, DType, Error, Outputs, Result, Shape, Size, TensorType, bail, ensure, error};

impl Op {
    /// The types of the results, or why the operands do not suit. A provider runs only what has passed this.
    #[inline]
    pub fn infer(&self, inputs: &[&TensorType]) -> Result<Outputs<TensorType>> {
        let mut outputs = Outputs::new();
        self.infer_into(inputs, &mut outputs).map(|()| outputs)
    }

    /// [`Op::infer`] into an empty list, which saves moving it.
    #[inline]
    pub fn infer_into(&self, inputs: &[&TensorType], outputs: &mut Outputs<TensorType>) -> Result<()> {
        let within = |error: Error| error.within(self.name());
        match (self, inputs) {
            (Self::Composite(composite), _) => *outputs = composite.infer(inputs).map_err(within)?,
            (Self::Fused(fused), _) => return fused.infer(inputs).map(|types| *outputs = types),
            (Self::MaxPool(pooling), [x]) => {
                let shape = pooling.output(&x.shape).map_err(within)?;
                outputs.extend([x.dtype, DType::I64].map(|dtype| TensorType::new(dtype, shape.clone())));
            }
            _ => match self.infer_single(inputs) {
                Ok(output) => outputs.push(output),
                Err(error) => return Err(within(error)),
            },
        }
        outputs.iter().try_for_each(TensorType::check).map_err(within)
    }

    #[inline]
    fn infer_single(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        let refuse = |dtype: DType| error!(DType, "is not defined for {dtype}; convert with astype");
        Ok(match (self, inputs) {
            (Self::Binary(op), [a, b]) => {
                if !op.accepts(a.dtype.kind()) {
                    return Err(refuse(a.dtype));
                }
                TensorType::new(same_dtype(inputs)?, a.shape.broadcast(&b.shape)?)
            }
            (Self::Unary(op), [x]) if op.accepts(x.dtype.kind()) => (*x).clone(),
            (Self::Unary(_), [x]) => return Err(refuse(x.dtype)),
            (Self::Compare(_), [a, b]) => {
                same_dtype(inputs)?;
                TensorType::new(DType::Bool, a.shape.broadcast(&b.shape)?)
            }
            (Self::Select, [condition, a, b]) => {
                has_dtype("the condition", condition, DType::Bool)?;
                TensorType::new(same_dtype(&[a, b])?, condition.shape.broadcast(&a.shape)?.broadcast(&b.shape)?)
            }
            (Self::Cast(dtype), [x]) => TensorType::new(*dtype, x.shape.clone()),
            (Self::Copy, [x]) | (Self::After, [x, ..]) => (*x).clone(),
            (Self::Require(_), [x, ok]) => has_dtype("the condition", ok, DType::Bool).map(|()| (*x).clone())?,

            (Self::Full { value, ty }, []) => value.check_fits(ty.dtype).map(|()| ty.clone())?,
            (Self::Constant(literal), []) => literal.ty().clone(),
            (Self::Iota { len }, []) => TensorType::new(DType::I64, [len]),
            (Self::Random { distribution, ty }, [state]) => random(*distribution, ty, state)?,

            (Self::Reshape(shape), [x]) => {
                let (from, to) = (x.shape.element_count(), shape.element_count());
                ensure!(from.may_equal(&to), Value, "shape {} has {from} elements, but {shape} has {to}", x.shape);
                TensorType::new(x.dtype, shape.clone())
            }
            (Self::Permute(order), [x]) => {
                ensure!(
                    order.len() == x.rank() && (0..x.rank()).all(|axis| order.contains(&axis)),
                    Value,
                    "{order:?} must name each axis of shape {} once",
                    x.shape
                );
                TensorType::new(x.dtype, order.iter().map(|&axis| &x.shape[axis]).collect::<Shape>())
            }
            (Self::Broadcast(shape), [x]) => {
                x.shape.check_broadcasts_to(shape)?;
                TensorType::new(x.dtype, shape.clone())
            }
            (Self::Slice(window), [x]) => {
                window.check_within(&x.shape)?;
                TensorType::new(x.dtype, window.shape())
            }
            (Self::SliceUpdate { window, .. }, [x, update]) => {
                window.check_within(&x.shape)?;
                TensorType::new(same_dtype(inputs)?, window.shape()).check()?;
                update.shape.check_broadcasts_to(&window.shape())?;
                (*x).clone()
            }
            (Self::Concat { axis }, [_, ..]) => concat(*axis, inputs)?,

            (Self::Reduce { reduction, axes, keep_dims }, [x]) => {
                check_reducible(x, *axes, matches!(reduction, Reduction::Sum | Reduction::Prod))?;
                TensorType::new(x.dtype, x.shape.reduced(*axes, *keep_dims))
            }
            (Self::ArgReduce { axis, .. }, [x]) => {
                has_axis(x, *axis)?;
                check_reducible(x, Axes::one(*axis), false)?;
                TensorType::new(DType::I64, x.shape.with(*axis, Size::ONE))
            }
            (Self::Scan { axis, .. }, [x]) => has_axis(x, *axis).map(|()| (*x).clone())?,
            (Self::ArgSort { axis, .. }, [x]) => {
                has_axis(x, *axis)?;
                TensorType::new(DType::I64, x.shape.clone())
            }
            (Self::SearchSorted { .. }, [sorted, values]) => {
                same_dtype(inputs)?;
                ensure!(sorted.rank() == 1, Value, "the sorted tensor must have one dimension, not {}", sorted.shape);
                TensorType::new(DType::I64, values.shape.clone())
            }
            (Self::Nonzero { count }, [mask]) => {
                has_dtype("the mask", mask, DType::Bool)?;
                TensorType::new(DType::I64, [count])
            }

            (Self::CheckIndex { len, .. }, [indices]) => {
                TensorType::new(DType::I64, [len]).check()?;
                has_dtype("the indices", indices, DType::I64).map(|()| (*indices).clone())?
            }
            (Self::Gather { axis }, [x, indices]) => TensorType::new(x.dtype, gathered(x, indices, *axis)?),
            (Self::Scatter { axis, .. }, [x, indices, updates]) => {
                same_dtype(&[x, updates])?;
                gathered(x, indices, *axis)?;
                let indexed = Self::indexed_axes(*axis, x.rank(), indices.rank());
                let targets = x.shape.spliced(indexed, &indices.shape[*axis..=*axis]);
                indices.shape.check_broadcasts_to(&targets)?;
                updates.shape.check_broadcasts_to(&targets)?;
                (*x).clone()
            }

            (Self::MatMul, [a, _]) if a.dtype == DType::Bool => return Err(refuse(a.dtype)),
            (Self::MatMul, [a, b]) => TensorType::new(product_dtype(inputs, same_dtype)?, matmul(&a.shape, &b.shape)?),
            (Self::IntegerMatMul, [a, b]) => {
                let are_bytes = inputs.iter().all(|input| matches!(input.dtype, DType::U8 | DType::I8));
                ensure!(are_bytes, DType, "needs uint8 or int8 tensors, not {} and {}", a.dtype, b.dtype);
                TensorType::new(DType::I32, matmul(&a.shape, &b.shape)?)
            }
            (Self::Conv(conv), [x, weight]) => {
                TensorType::new(same_float(inputs)?, conv.output(&x.shape, &weight.shape)?)
            }
            (Self::ConvTranspose { conv, space }, [y, weight]) if y.rank().min(weight.rank()) >= 2 => {
                let leading = [y.shape[0].clone(), &weight.shape[1] * Size::from(conv.groups)];
                let x: Shape = leading.iter().chain(space.iter()).collect();
                check_convolves_to(conv, &x, &weight.shape, &y.shape)?;
                TensorType::new(same_float(inputs)?, x)
            }
            (Self::ConvWeightGrad { conv, kernel }, [x, y]) if x.rank().min(y.rank()) >= 2 => {
                let leading = [y.shape[1].clone(), x.shape[1].floor_div(&conv.groups.into())];
                let weight: Shape = leading.iter().chain(kernel.iter()).collect();
                check_convolves_to(conv, &x.shape, &weight, &y.shape)?;
                TensorType::new(same_float(inputs)?, weight)
            }
            _ => bail!(Value, "cannot take the operands {inputs:?}"),
        })
    }
}

#[inline]
pub(super) fn same_dtype(inputs: &[&TensorType]) -> Result<DType> {
    let dtype = inputs[0].dtype;
    match inputs.iter().find(|input| input.dtype != dtype) {
        Some(other) => bail!(DType, "got both {dtype} and {}; convert one with astype", other.dtype),
        None => Ok(dtype),
    }
}

pub(super) fn same_float(inputs: &[&TensorType]) -> Result<DType> {
    let dtype = same_dtype(inputs)?;
    ensure!(dtype.is_float(), DType, "needs floating-point tensors, not {dtype}; convert with astype");
    Ok(dtype)
}

/// As `check` has it, but the second of float32 factors may be a matrix in half precision. Only the CPU's own passes
/// make such a product, so no other provider sees one.
pub(super) fn product_dtype(inputs: &[&TensorType], check: fn(&[&TensorType]) -> Result<DType>) -> Result<DType> {
    match inputs {
        [x, weight, bias @ ..] if x.dtype == DType::F32 && weight.dtype.is_half() && weight.rank() == 2 => {
            check(&[&[*x], bias].concat())
        }
        _ => check(inputs),
    }
}

pub(super) fn has_dtype(role: &str, input: &TensorType, dtype: DType) -> Result<()> {
    ensure!(input.dtype == dtype, DType, "{role} must be {dtype}, not {}", input.dtype);
    Ok(())
}

fn has_axis(x: &TensorType, axis: usize) -> Result<()> {
    ensure!(axis < x.rank(), Axis, "shape {} has no axis {axis}", x.shape);
    Ok(())
}

fn check_reducible(x: &TensorType, axes: Axes, has_identity: bool) -> Result<()> {
    for axis in axes.iter() {
        has_axis(x, axis)?;
        ensure!(has_identity || x.shape[axis] != Size::ZERO, Value, "axis {axis} of shape {} is empty", x.shape);
    }
    Ok(())
}

fn random(distribution: Distribution, ty: &TensorType, state: &TensorType) -> Result<TensorType> {
    ensure!(*state == TensorType::new(DType::U64, [2usize]), Value, "the state must be two uint64, not {state}");
    match distribution {
        Distribution::Integer { low, high } => {
            ensure!(low < high, Value, "low ({low}) must be less than high ({high})");
            has_dtype("the result", ty, DType::I64)?;
        }
        Distribution::Bernoulli { probability, .. } if !(0.0..=1.0).contains(&probability) => {
            bail!(Value, "the probability {probability} must be between 0 and 1");
        }
        _ => _ = same_float(&[ty])?,
    }
    Ok(ty.clone())
}

fn concat(axis: usize, parts: &[&TensorType]) -> Result<TensorType> {
    let first = parts[0];
    has_axis(first, axis)?;
    let mut total = Size::ZERO;
    for part in parts {
        ensure!(
            part.rank() == first.rank() && first.shape.with(axis, part.shape[axis].clone()).may_equal(&part.shape),
            Value,
            "shapes {} and {} may differ only along axis {axis}",
            first.shape,
            part.shape
        );
        total = total + &part.shape[axis];
    }
    Ok(TensorType::new(same_dtype(parts)?, first.shape.with(axis, total)))
}

fn gathered(x: &TensorType, indices: &TensorType, axis: usize) -> Result<Shape> {
    has_axis(indices, axis)?;
    has_dtype("the indices", indices, DType::I64)?;
    let mismatch = || error!(Value, "indices {} must match shape {} on all axes but {axis}", indices.shape, x.shape);
    if indices.rank() > x.rank() + 1 {
        return Err(mismatch());
    }
    let indexed = Op::indexed_axes(axis, x.rank(), indices.rank());
    x.shape.spliced(indexed, &[Size::ONE]).broadcast(&indices.shape).map_err(|_| mismatch())
}

fn matmul(a: &Shape, b: &Shape) -> Result<Shape> {
    let ([a_batch @ .., rows, depth], [b_batch @ .., b_depth, columns]) = (a.as_slice(), b.as_slice()) else {
        bail!(Value, "shapes {a} and {b} must both have at least 2 dimensions");
    };
    ensure!(
        depth.may_equal(b_depth),
        Value,
        "shapes {a} and {b} do not fit: the first has {depth} columns, but the second has {b_depth} rows"
    );
    let batch = Shape::from(a_batch).broadcast(&b_batch.into());
    let mut shape = batch.map_err(|_| error!(Value, "the leading axes of shapes {a} and {b} do not broadcast"))?;
    shape.extend([rows.clone(), columns.clone()]);
    Ok(shape)
}

fn check_convolves_to(conv: &Convolution, x: &Shape, weight: &Shape, y: &Shape) -> Result<()> {
    let expected = conv.output(x, weight)?;
    ensure!(expected.may_equal(y), Value, "the weight {weight} needs an input of shape {expected}, not {y}");
    Ok(())
}
