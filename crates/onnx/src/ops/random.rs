//! Random numbers. A node with a seed has a stream of its own; the others follow `manual_seed`.

use pelton_device::DeviceHandle;
use pelton_ir::Distribution;
use pelton_tensor::{Handle, anywhere, random};

use super::prelude::*;
use super::sizes::decided;

pub const OPERATORS: &[Operator] = &[
    op("Bernoulli", 1..=1, bernoulli),
    op("Dropout", 1..=3, dropout).giving(2),
    op("Multinomial", 1..=1, multinomial),
    op("RandomNormal", 0..=0, normal),
    op("RandomNormalLike", 1..=1, normal),
    op("RandomUniform", 0..=0, uniform),
    op("RandomUniformLike", 1..=1, uniform),
];

struct Stream(Option<Handle>);

impl Stream {
    fn seeded(a: &Attributes<'_>, seed: Option<u64>) -> Self {
        Self(seed.and_then(|seed| a.checked("seed", random::own_stream(seed))))
    }

    fn read(a: &Attributes<'_>) -> Self {
        Self::seeded(a, a.float("seed").map(f64::to_bits))
    }

    /// Draws uniform numbers with the type of `x`, on its device.
    fn draw_like(&self, x: &Tensor) -> Result<Tensor> {
        self.draw(x.device(), Distribution::Uniform, x.ty().clone())
    }

    fn draw(&self, device: &DeviceHandle, distribution: Distribution, ty: TensorType) -> Result<Tensor> {
        random::draw_from(self.0.as_ref().unwrap_or(random::stream()?), distribution, ty, device)
    }
}

fn normal(a: &Attributes<'_>) -> Lowering {
    stretched(a, Distribution::Normal, a.float_or("scale", 1.0), a.float_or("mean", 0.0))
}

fn uniform(a: &Attributes<'_>) -> Lowering {
    let low = a.float_or("low", 0.0);
    stretched(a, Distribution::Uniform, a.float_or("high", 1.0) - low, low)
}

fn stretched(a: &Attributes<'_>, distribution: Distribution, scale: f64, shift: f64) -> Lowering {
    let shape = (a.input_count() == 0).then(|| a.required("shape", Attributes::ints).into_iter().collect::<Shape>());
    let (stream, dtype) = (Stream::read(a), a.dtype("dtype"));
    one(move |c| {
        let (shape, dtype) = match &shape {
            Some(shape) => (shape, dtype.unwrap_or(DType::F32)),
            None => (c.value(0)?.shape()?, dtype.map_or_else(|| c.value(0)?.element()?.dtype(), Ok)?),
        };
        let draws = stream.draw(anywhere()?, distribution, TensorType::new(dtype, shape.clone()))?;
        draws.widened()?.mul(scale)?.add(shift)?.astype(dtype)
    })
}

fn bernoulli(a: &Attributes<'_>) -> Lowering {
    let (stream, dtype) = (Stream::read(a), a.dtype("dtype"));
    one(move |c| {
        let p = c.tensor(0)?;
        stream.draw_like(&p)?.lt(&p)?.astype(dtype.unwrap_or(p.dtype()))
    })
}

fn multinomial(a: &Attributes<'_>) -> Lowering {
    let (stream, dtype, samples) =
        (Stream::read(a), a.dtype("dtype").unwrap_or(DType::I32), a.count("sample_size").unwrap_or(1));
    one(move |c| {
        let logits = c.tensor(0)?.detach();
        let [batch, classes] = logits.sizes("the input")?;
        // The probabilities of row `r` divide the interval from `r` to `r + 1`, so that one search serves all rows.
        let rows = arange(&batch)?.unsqueeze(1)?;
        let totals = logits.astype(DType::F64)?.softmax(1, false)?.scan(Reduction::Sum, 1)?;
        let shares = totals.div(totals.part(1, &classes - 1, Size::ONE)?)?;
        let bounds = shares.unless(&shares.ne(&shares)?, 1)?.add(&rows)?.flat()?;
        let ty = TensorType::new(DType::F64, [batch, samples.into()]);
        let draws = stream.draw(anywhere()?, Distribution::Uniform, ty)?.add(&rows)?;
        bounds.search_sorted(draws.into(), true)?.sub(rows.mul(classes.clone())?)?.minimum(classes - 1)?.astype(dtype)
    })
}

fn dropout(a: &Attributes<'_>) -> Lowering {
    a.support(a.opset >= 7, "Dropout before opset 7");
    let (stream, fixed, has_bool_mask) =
        (Stream::seeded(a, a.int("seed").map(|seed| seed as u64)), a.float_or("ratio", 0.5), a.opset >= 10);
    several(move |c| {
        let x = c.tensor(0)?;
        let mask_dtype = if has_bool_mask { DType::Bool } else { x.dtype() };
        let by_input = || c.get(2).map_or(Ok(Some(false)), decided);
        let trains = c.context.training().map_or_else(by_input, |trains| Ok(Some(trains)))?;
        if trains == Some(false) {
            let mask = c.context.wants(1).then(|| Tensor::full(TensorType::new(mask_dtype, x.shape().clone()), 1));
            return [Ok(x)].into_iter().chain(mask).collect();
        }
        let ratio = c.optional(1)?.map_or_else(
            || Tensor::full(TensorType::scalar(x.dtype()), fixed),
            |ratio| ratio.detach().scalar()?.astype(x.dtype()),
        )?;
        let ratio = if trains.is_none() { c.tensor(2)?.scalar()?.choose(ratio, 0)? } else { ratio };
        let kept = ratio
            .require(&ratio.ge(0)?.and(ratio.lt(1)?)?, "the ratio must be at least 0 and under 1")?
            .subtracted_from(1)?;
        let is_kept = stream.draw_like(&x)?.lt(&kept)?;
        Ok(vec![pelton_ops::dropout::masked(&x, &is_kept, kept)?, is_kept.astype(mask_dtype)?])
    })
}
