//! Averages gradients over a group in buckets, each of which starts as soon as the backward pass has filled it.

use std::sync::Arc;

use pelton_device::DeviceHandle;
use pelton_ir::{BinaryOp, Reduction, Result, Size, Span, TensorType};
use pelton_tensor::autograd::{self, Combination, Combiner};
use pelton_tensor::collective::{self, Collective, Started};
use pelton_tensor::{Tensor, ops, trace};

/// It holds what does not change from step to step, so that a pass through several calls of a model averages once.
pub struct Averaging {
    weights: Vec<(TensorType, DeviceHandle)>,
    bucket_bytes: usize,
}

impl Averaging {
    pub fn new(weights: &[Tensor], bucket_bytes: usize) -> Arc<Self> {
        let weights = weights.iter().map(|weight| (weight.ty().clone(), weight.device().clone())).collect();
        Arc::new(Self { weights, bucket_bytes })
    }

    pub fn suits(&self, weights: &[Tensor]) -> bool {
        self.weights
            .iter()
            .map(|(ty, device)| (ty, device))
            .eq(weights.iter().map(|weight| (weight.ty(), weight.device())))
    }

    /// A backward pass through `outputs` will give the weights the group's mean gradient.
    pub fn attach(self: &Arc<Self>, outputs: &mut [Tensor], weights: &[Tensor]) {
        autograd::combine_behind(outputs, weights, self.clone());
    }

    /// Passes that go through no earlier `outputs` stay local.
    pub fn pause(self: &Arc<Self>) {
        autograd::disarm(&(self.clone() as _));
    }

    /// The last weights come first, as their gradients do.
    fn buckets(&self, reached: &[bool]) -> Vec<Vec<usize>> {
        let (mut buckets, mut bytes) = (Vec::<Vec<usize>>::new(), 0);
        for (at, (ty, device)) in self.weights.iter().enumerate().rev().filter(|(at, _)| reached[*at]) {
            bytes += ty.known_bytes();
            let is_alike = |bucket: &[usize]| {
                let (first, first_device) = &self.weights[bucket[0]];
                first.dtype == ty.dtype && first_device == device
            };
            match buckets.last_mut().filter(|bucket| bytes <= self.bucket_bytes && is_alike(bucket)) {
                Some(bucket) => bucket.push(at),
                None => {
                    buckets.push(vec![at]);
                    bytes = ty.known_bytes();
                }
            }
        }
        buckets
    }
}

impl Combiner for Averaging {
    fn begin(&self, reached: &[bool]) -> Result<Box<dyn Combination>> {
        // Ranks may use different weights, unless they run one compiled program.
        let mut reached = reached.to_vec();
        if !trace::is_active() {
            let own: Vec<_> = reached.iter().map(|&is_reached| u8::from(is_reached)).collect();
            let anywhere = collective::all_reduce(&Tensor::from_slice(&own, [own.len()])?, Reduction::Max)?;
            reached = anywhere.to_vec::<u8>()?.into_iter().map(|flag| flag != 0).collect();
        }
        let (weights, buckets) = (self.weights.clone(), self.buckets(&reached));
        Ok(Box::new(Pass { arrived: vec![None; weights.len()], weights, buckets, started: Vec::new() }))
    }
}

struct Pass {
    weights: Vec<(TensorType, DeviceHandle)>,
    buckets: Vec<Vec<usize>>,
    arrived: Vec<Option<Option<Tensor>>>,
    /// Buckets start in one order on all ranks.
    started: Vec<Started>,
}

impl Combination for Pass {
    fn arrive(&mut self, weight: usize, grad: Option<Tensor>) -> Result<()> {
        self.arrived[weight] = Some(grad);
        while let Some(bucket) = self.buckets.get(self.started.len())
            && bucket.iter().all(|&weight| self.arrived[weight].is_some())
        {
            let flat = |&weight: &usize| {
                let (ty, device) = &self.weights[weight];
                let grad = self.arrived[weight].take().flatten().map_or_else(|| Tensor::full(ty.clone(), 0), Ok)?;
                grad.settled_on(device)?.reshape([ty.shape.element_count()])
            };
            let parts = bucket.iter().map(flat).collect::<Result<Vec<_>>>()?;
            // A half-precision gradient could underflow in the division. The collective would widen it anyway.
            let joined = ops::concat(&parts, 0)?;
            let share = joined.astype(joined.dtype().widened())?.binary(BinaryOp::Div, collective::size()?)?;
            self.started.push(Collective::AllReduce(Reduction::Sum).start(&share)?);
        }
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<Vec<Option<Tensor>>> {
        let mut grads = vec![None; self.weights.len()];
        for (bucket, started) in self.buckets.iter().zip(self.started) {
            let (mean, mut start) = (started.finish()?.astype(self.weights[bucket[0]].0.dtype)?, Size::ZERO);
            for &weight in bucket {
                let shape = &self.weights[weight].0.shape;
                let span = Span::new(start.clone(), shape.element_count());
                start = start + &span.len;
                grads[weight] = Some(mean.narrow(0, span)?.reshape(shape.clone())?);
            }
        }
        Ok(grads)
    }
}
