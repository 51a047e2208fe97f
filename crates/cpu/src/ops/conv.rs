//! Convolution and its two adjoints. As a rule, activations go in and come out channels-last.

use bytemuck::{Pod, cast_slice_mut};
use half::bf16;
use pelton_gemm::{Epilogue, Extras, Patch, Term};
use pelton_ir::{Convolution, DType, Result, Shape, Sliding, TensorType};
use pelton_kernels::conv::winograd::{self, Winograd};
use pelton_kernels::conv::{self, Source, Target, integer};
use pelton_runtime::memory::unplanned;
use pelton_simd::vectorized;

use super::cast;
use super::filters::{Filters, Method, geometry};
use crate::layout::{Layout, dims_of};
use crate::view::{Operand, Output, View, out_of_memory};

/// One call of a convolution, or of its transpose. The sums of half-precision operands are float32.
pub(super) struct Call<'a> {
    pub conv: &'a Convolution,
    pub is_backward: bool,
    /// The source and the weight, then the zero point of a source of bytes, and then perhaps a bias.
    pub inputs: &'a [Operand<'a>],
    pub sums: &'a TensorType,
}

impl Call<'_> {
    pub fn stored(&self, epilogue: Option<Epilogue>) -> Result<View> {
        if let ([source, weight], false, None) = (self.inputs, self.is_backward, epilogue)
            && is_narrowing_of_planes(self.conv, source, weight, self.sums)
        {
            return by_planes(self.conv.groups, source, weight, self.sums);
        }
        let mut target = new_activation(self.sums)?;
        self.run(epilogue, Target::Sums(target.bytes_mut()))?;
        Ok(target.finish())
    }

    /// Stored sums are given as their bytes.
    pub fn run(&self, epilogue: Option<Epilogue>, target: Target<u8>) -> Result<()> {
        let (source, weight) = (&self.inputs[0], &self.inputs[1]);
        let filters = Filters::new(self.conv, self.is_backward, weight, &source.dims, &dims_of(&self.sums.shape));
        let method = filters.method();
        let bias = self.inputs[2 + usize::from(method == Method::Bytes)..].first();
        let bias = bias.map(|bias| cast::converted(bias, self.sums.dtype)?.row_major()).transpose()?;
        let (geometry, bias) = (&filters.geometry, bias.as_ref());
        // Bytes and bfloat16 are converted a window at a time.
        let source = match (method, source.dtype) {
            (Method::Winograd(_), _) | (_, DType::F16) => channels_last(&cast::converted(source, DType::F32)?),
            _ => channels_last(source),
        }?;
        let summation = Summation { filters: &filters, bias, epilogue };
        match method {
            Method::Bytes => summation.sum_bytes(&source, &self.inputs[2], target),
            Method::Pairs => {
                summation.sum(Source::narrow(geometry, source.data(), bf16::ZERO), &filters.pairs()?, target)
            }
            Method::Floats if source.dtype == DType::BF16 => {
                summation.sum::<f32>(Source::narrow(geometry, source.data(), bf16::ZERO), &filters.floats()?, target)
            }
            Method::Floats => with_real!(source.dtype, T => {
                summation.sum::<T>(Source::plain(source.data()), &filters.floats()?, target)
            }),
            Method::Winograd(method) => match target {
                Target::Sums(sums) => summation.sum_by_points(method, &source, cast_slice_mut(sums)),
                _ => summation.sum_by_points(method, &source, new_activation(self.sums)?.data_mut()),
            },
        }
    }
}

/// What all kernels take besides their source and their target.
struct Summation<'a> {
    filters: &'a Filters<'a>,
    bias: Option<&'a View>,
    epilogue: Option<Epilogue<'a>>,
}

impl Summation<'_> {
    fn sum<T: Term>(&self, source: Source<T::Lhs>, packed: &[T], target: Target<u8>) -> Result<()> {
        let Filters { geometry, is_backward, .. } = self.filters;
        let extras = Extras { bias: self.bias.map(View::data), packed: None, epilogue: self.epilogue };
        conv::convolve(geometry, *is_backward, source, packed, extras, typed(target)).map_err(out_of_memory)
    }

    fn sum_bytes(&self, source: &View, zero: &View, target: Target<u8>) -> Result<()> {
        let (geometry, packed, target) = (&self.filters.geometry, self.filters.bytes()?, typed(target));
        let bias = self.bias.expect("the shape rule requires a bias").data();
        with_byte!(source.dtype, S => {
            integer::convolve::<S>(geometry, (source.data(), zero.data()[0]), &packed, bias, self.epilogue, target)
        })
        .map_err(out_of_memory)
    }

    fn sum_by_points(&self, method: Winograd, source: &View, target: &mut [f32]) -> Result<()> {
        let Filters { geometry, is_backward, .. } = self.filters;
        let biased = self.bias.map(|bias| {
            move |patch: Patch| {
                add_bias(&patch, bias.data());
                self.epilogue.into_iter().for_each(|epilogue| epilogue(patch.clone()));
            }
        });
        let epilogue = biased.as_ref().map(|biased| biased as _).or(self.epilogue);
        let factors = [source.data(), &self.filters.points(method)?];
        let remainder = method.convolve((geometry, *is_backward), factors, epilogue, target);
        match remainder.map_err(out_of_memory)? {
            remainder if remainder.is_empty() => Ok(()),
            // The remainder's scratch space depends on the data, and would spoil a program's plan of memory.
            remainder => unplanned(|| {
                let factors = [source.data(), &self.filters.floats()?];
                remainder.sum(factors, epilogue, target).map_err(out_of_memory)
            }),
        }
    }
}

fn typed<S: Pod>(target: Target<u8>) -> Target<S> {
    match target {
        Target::Sums([]) => Target::Sums(&mut []),
        Target::Sums(bytes) => Target::Sums(cast_slice_mut(bytes)),
        Target::Transient => Target::Transient,
        Target::Bytes(requantizer, bytes) => Target::Bytes(requantizer, bytes),
    }
}

fn add_bias(patch: &Patch, bias: &[f32]) {
    let (bias, row_bytes) = (&bias[patch.cols.clone()], patch.stride * size_of::<f32>());
    vectorized(
        #[inline(always)]
        || {
            for row in 0..patch.rows.len() {
                // SAFETY: a kernel lends the patch's float32 sums to its epilogue alone.
                let sums =
                    unsafe { std::slice::from_raw_parts_mut(patch.start.add(row * row_bytes), size_of_val(bias)) };
                cast_slice_mut::<_, f32>(sums).iter_mut().zip(bias).for_each(|(sum, bias)| *sum += bias);
            }
        },
    );
}

/// Whether the convolution is pointwise, and making its channels-first input channels-last would cost more than doing
/// that to its result later.
fn is_narrowing_of_planes(conv: &Convolution, x: &View, weight: &View, result: &TensorType) -> bool {
    let is_plain = |axis: &Sliding| (axis.stride, axis.pad_before, axis.pad_after) == (1, 0, 0);
    let is_pointwise = weight.dims[2..].iter().all(|&len| len == 1) && conv.axes.iter().all(is_plain);
    let is_channels_first = x.is_row_major() && !x.is_dense_in(Layout::channels_last(x.rank()));
    is_pointwise && is_channels_first && result.known_elements() < x.len()
}

/// Computes a pointwise convolution as one matrix product for each image and group. The result is channels-first.
fn by_planes(groups: usize, x: &View, weight: &View, result: &TensorType) -> Result<View> {
    let (batch, plane, outputs, inputs) =
        (x.dims[0], x.dims[2..].iter().product(), weight.dims[0] / groups, weight.dims[1]);
    let (left, right) = (weight.reshape(&[groups, outputs, inputs])?, x.reshape(&[batch, groups, inputs, plane])?);
    let ty = TensorType::new(result.dtype, [batch, groups, outputs, plane].into_iter().collect::<Shape>());
    let mut out = Output::of(&ty)?;
    super::matmul::matmul([&left, &right], None, ty.dtype, None, Some(&mut out))?;
    out.finish().reshape(&dims_of(&result.shape))
}

/// The result of half-precision operands is float32.
pub(super) fn weight_grad(conv: &Convolution, x: &View, y: &View, result: &TensorType) -> Result<View> {
    let mut weight = Output::of(result)?;
    let geometry = geometry(conv, &x.dims, &weight.dims, &y.dims);
    // Pairs are made of images, and an odd one out takes as long as two.
    let suits_pairs = geometry.batch > 3 || geometry.batch == 2;
    let in_pairs = x.dtype == DType::BF16 && suits_pairs && Method::of(&geometry, false, x.dtype) == Method::Pairs;
    let [x, y] =
        [x, y].map(|view| channels_last(&cast::converted(view, if in_pairs { DType::BF16 } else { result.dtype })?));
    let (x, y) = (x?, y?);
    match x.dtype {
        DType::BF16 => conv::weight_gradient_in_pairs(&geometry, x.data(), y.data(), weight.data_mut()),
        DType::F32 => winograd::weight_gradient(&geometry, x.data(), y.data(), weight.data_mut()),
        _ => conv::weight_gradient::<f64>(&geometry, x.data(), y.data(), weight.data_mut()),
    }
    .map_err(out_of_memory)?;
    Ok(weight.finish())
}

fn channels_last(view: &View) -> Result<View> {
    view.dense_in(Layout::channels_last(view.rank()))
}

fn new_activation(ty: &TensorType) -> Result<Output> {
    Output::dense(ty.dtype, dims_of(&ty.shape), Layout::channels_last(ty.rank()))
}
