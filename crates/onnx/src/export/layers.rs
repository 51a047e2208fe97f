//! Composites in the forms that other exporters write, which runtimes know how to fuse.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use pelton_ir::{
    Activation, AttentionOptions, Axes, Composite, DType, Decoding, Mask, Norm, Reduction, Scheme, Shape, Size,
    TensorType, lookup, sharers,
};

use super::builder::Attribute;
use super::wire::Wire;

/// The first result, if there is a better form of it than the decomposition.
pub(super) fn natural<'a>(composite: &Composite, operands: &[Wire<'a>]) -> Option<Wire<'a>> {
    let x = operands[0];
    let result = lookup!((composite, &operands[1..]), {
        (&Composite::Activation(activation), _) => activate(activation, x.computable()),
        (&Composite::Softmax { log }, _) => x.computable().then(if log { "LogSoftmax" } else { "Softmax" }),
        (Composite::Linear, [weight, bias @ ..]) => linear(x, *weight, bias),
        (&Composite::QuantizedLinear { scheme, transposed: false, rounds }, operands) => {
            quantized_linear(x, scheme, operands, rounds)?
        }
        // LayerNormalization keeps its statistics in float32.
        (&Composite::Norm { norm: Norm::Layer, eps }, parameters) if x.dtype() != DType::F64 => {
            let parameters: Vec<_> = parameters.iter().map(|parameter| parameter.widened()).collect();
            x.widened().apply("LayerNormalization", &parameters, vec![Attribute::float("epsilon", eps)], x.shape())
        }
        (&Composite::Norm { norm: Norm::Rms, eps }, [weight]) => {
            let (x, last) = (x.widened(), Axes::one(x.rank() - 1));
            x / (x.pair("Pow", 2).reduce_by("ReduceMean", last, true) + eps).then("Sqrt") * weight.widened()
        }
        (&Composite::Attention { scale, causal }, [key, value, options @ ..]) => {
            let options = AttentionOptions::parse(options.iter().copied(), Wire::dtype);
            if options.dropout.is_some() || options.band.is_some() || sharers(&x.shape(), &key.shape()).is_some() {
                return None;
            }
            attention([x, *key, *value].map(Wire::widened), &options.masks, scale, causal)
        }
    });
    Some(result?.cast(x.dtype()))
}

fn activate(activation: Activation, x: Wire<'_>) -> Wire<'_> {
    match activation {
        Activation::Relu => x.then("Relu"),
        Activation::Sigmoid => x.then("Sigmoid"),
        Activation::Silu => x * x.then("Sigmoid"),
        Activation::Gelu => x * ((x / SQRT_2).then("Erf") + 1) * 0.5,
        Activation::GeluTanh => {
            let inner = (x + x.pair("Pow", 3) * 0.044715) * (FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
            x * 0.5 * (inner.then("Tanh") + 1)
        }
    }
}

pub(super) fn matmul<'a>(a: Wire<'a>, b: Wire<'a>, shape: Shape) -> Wire<'a> {
    a.computable().apply("MatMul", &[b.computable()], Vec::new(), shape).cast(a.dtype())
}

/// Signed bytes are shifted to unsigned ones, since ONNX Runtime's products of the two kinds saturate without VNNI.
pub(super) fn unsigned(x: Wire<'_>) -> Wire<'_> {
    if x.dtype() == DType::I8 { (x.cast(DType::I32) + 128).cast(DType::U8) } else { x }
}

/// The zero point of what [`unsigned`] gives.
pub(super) fn unsigned_zero(x: Wire<'_>) -> Wire<'_> {
    x.builder.number(if x.dtype() == DType::I8 { 128 } else { 0 }, DType::U8)
}

pub(super) fn integer_matmul<'a>(a: Wire<'a>, b: Wire<'a>, shape: Shape) -> Wire<'a> {
    let [(a, a_zero), (b, b_zero)] = [a, b].map(|x| (unsigned(x), unsigned_zero(x)));
    a.builder.node("MatMulInteger", &[a, b, a_zero, b_zero], Vec::new(), TensorType::new(DType::I32, shape))
}

fn linear<'a>(x: Wire<'a>, weight: Wire<'a>, bias: &[Wire<'a>]) -> Wire<'a> {
    let (x, shape) = (x.computable(), x.shape().with(x.rank() - 1, weight.shape()[0].clone()));
    let parameters: Vec<_> = [&weight].into_iter().chain(bias).map(|parameter| parameter.computable()).collect();
    if x.rank() == 2 {
        return x.apply("Gemm", &parameters, vec![Attribute::int("transB", 1)], shape);
    }
    parameters[1..].iter().fold(matmul(x, parameters[0].swap_axes(0, 1), shape), |sum, &bias| sum + bias)
}

/// The one operator outside the standard that is written, since no standard one keeps a product's weight in its bits.
fn quantized_linear<'a>(x: Wire<'a>, scheme: Scheme, operands: &[Wire<'a>], rounds: bool) -> Option<Wire<'a>> {
    let (Scheme { bits, block, inputs, decoding }, (parts, bias)) = (scheme, operands.split_at(scheme.parts()));
    let has_integers = matches!(decoding, Decoding::Centered | Decoding::ZeroPoints);
    let outputs =
        parts[0].shape()[0].known().ok().filter(|_| has_integers && matches!(block, 16 | 32 | 64 | 128 | 256))?;
    let counts = [
        ("K", inputs),
        ("N", outputs),
        ("bits", bits),
        ("block_size", block),
        ("accuracy_level", 4 * usize::from(rounds)),
    ];
    let attributes = counts.map(|(name, count)| Attribute::int(name, count as i64)).into();
    let parts: Vec<_> = parts.iter().map(|part| part.widened()).collect();
    let y = x.widened().apply(
        "com.microsoft.MatMulNBits",
        &parts,
        attributes,
        x.shape().with(x.rank() - 1, outputs.into()),
    );
    Some(bias.iter().fold(y, |sum, bias| sum + bias.widened()))
}

fn attention<'a>([query, key, value]: [Wire<'a>; 3], masks: &[Mask<Wire<'a>>], scale: f64, causal: bool) -> Wire<'a> {
    let (builder, shape, keys) = (query.builder, query.shape(), key.shape()[2].clone());
    let past = causal.then(|| Mask::Selecting {
        visible: builder.iota(&shape[2]).along(0, 2).ge(builder.iota(&keys)),
        fill: query.number(f64::NEG_INFINITY),
    });
    // Where `is_spared` holds, the masks leave the scores as they are.
    let masked = |scores: Wire<'a>, is_spared: Option<Wire<'a>>| {
        masks.iter().chain(&past).fold(scores, |scores, mask| match *mask {
            Mask::Added(addend) => scores + is_spared.map_or(addend.widened(), |rows| addend.widened().unless(rows, 0)),
            Mask::Selecting { visible, fill } => {
                fill.unless(is_spared.map_or(visible, |rows| visible.pair("Or", rows)), scores)
            }
        })
    };
    // A query that sees no key would give NaN, in the gradients too. So it sees all, and its result is zeroed.
    let is_blind = (!masks.is_empty()).then(|| {
        let is_hidden = masked(query.number(0).reshape([Size::ONE]), None).eq(f64::NEG_INFINITY);
        is_hidden.reduce(Reduction::Prod, Axes::one(is_hidden.rank() - 1), true)
    });
    let scores = masked(matmul(query * scale, key.swap_axes(2, 3), shape.with(3, keys.clone())), is_blind);
    let result = matmul(scores.then("Softmax"), value, shape.with(3, value.shape()[3].clone()));
    is_blind.map_or(result, |blind| result.unless(blind, 0))
}
