//! Recognises the rounding of floats to bytes, and the way back, so that each is one step of a fused loop and not five.
//!
//! A quantized model does this to nearly every value, where it would cost more than the products. No bit changes.

use pelton_ir::{
    BinaryOp, Composite, DType, Graph, GraphTerm, Op, Result, Size, TensorType, Term, UnaryOp, destructure,
};

use crate::{Uses, remove_dead_code, rewrite};

/// The composite, its first operand, and its scale and its zero point, unless those are 1 and 0.
type Found<'a> = (Composite, GraphTerm<'a>, [Option<GraphTerm<'a>>; 2]);

pub fn form_quantizers(graph: &Graph) -> Result<Graph> {
    let uses = Uses::of(graph);
    remove_dead_code(&rewrite(graph, |rewriter, term| {
        if let Some((factors, bias)) = biased_product(term, &uses) {
            let bias = rewriter
                .apply(Op::Reshape(term.shape()[term.ty().rank() - 1..].into()), &[rewriter.value(bias.value)])?;
            let [a, b] = factors.map(|factor| rewriter.value(factor.value));
            return rewriter.apply(Op::IntegerMatMul, &[a, b, bias]).map(Some);
        }
        let Some((composite, x, parameters)) = quantizer(term).or_else(|| dequantizer(term)) else { return Ok(None) };
        let mut operands = vec![rewriter.value(x.value)];
        for (parameter, neutral) in parameters.into_iter().zip([1.0, 0.0]) {
            operands.push(match parameter {
                Some(parameter) => rewriter.value(parameter.value),
                None => rewriter.apply(Op::Full { value: neutral.into(), ty: TensorType::scalar(DType::F32) }, &[])?,
            });
        }
        let is_uniform = parameters.iter().flatten().all(|parameter| parameter.ty().rank() == 0);
        // Each part of a concatenation is rounded where it is made, so that only bytes are copied.
        if let (Some((join @ Op::Concat { .. }, parts)), Composite::QuantizeBytes { .. }) = (x.origin(), &composite)
            && is_uniform
            && uses.private(x).is_some()
        {
            let rounded = |part: &GraphTerm<'_>| {
                rewriter.apply(composite.clone().into(), &[rewriter.value(part.value), operands[1], operands[2]])
            };
            let parts = parts.iter().map(rounded).collect::<Result<Vec<_>>>()?;
            return rewriter.apply(join.clone(), &parts).map(Some);
        }
        rewriter.apply(composite.into(), &operands).map(Some)
    })?)
}

/// Matches an integer product plus the same numbers in each row, from which the kernel can start its sums.
fn biased_product<'a>(term: GraphTerm<'a>, uses: &Uses) -> Option<([GraphTerm<'a>; 2], GraphTerm<'a>)> {
    let [sums, bias] = term.binary(BinaryOp::Add)?;
    let (factors, (cols, rows)) = (uses.private(sums)?.operands(Op::IntegerMatMul)?, bias.shape().split_last()?);
    let is_row = rows.iter().all(|len| *len == Size::ONE) && Some(cols) == sums.shape().last();
    (is_row && sums.shape() == term.shape()).then_some((factors, bias))
}

fn is_byte(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::I8)
}

/// Splits `x op parameter`. Any other term is `x` alone.
fn split(term: GraphTerm<'_>, op: BinaryOp) -> (GraphTerm<'_>, Option<GraphTerm<'_>>) {
    term.binary(op).map_or((term, None), |[x, parameter]| (x, Some(parameter)))
}

/// Matches `clamp(round(x / scale) + zero)` as bytes, or the same with scaled sums in place of the quotient.
fn quantizer(term: GraphTerm<'_>) -> Option<Found<'_>> {
    destructure!(term => Cast(dtype)[levels @ Binary(BinaryOp::Min)[Binary(BinaryOp::Max)[shifted, low], high]]);
    let range = (is_byte(*dtype) && levels.ty().dtype == DType::F32).then(|| dtype.integer_range())?;
    let is_whole_range = [low.number()?, high.number()?] == [*range.start() as f64, *range.end() as f64];
    let (rounded, zero) = split(shifted, BinaryOp::Add);
    let scaled = rounded.unary(UnaryOp::Round)?;
    let found = if let Some((sums, factor)) = scaled_sums(scaled) {
        (Composite::Requantize { dtype: *dtype }, sums, [Some(factor), zero])
    } else {
        let (x, scale) = split(scaled, BinaryOp::Div);
        (Composite::QuantizeBytes { dtype: *dtype }, x, [scale, zero])
    };
    (is_whole_range && shifted.shape() == term.shape()).then_some(found)
}

/// Matches `sums * factor` for int32 sums.
fn scaled_sums(term: GraphTerm<'_>) -> Option<(GraphTerm<'_>, GraphTerm<'_>)> {
    let [numbers, factor] = term.binary(BinaryOp::Mul)?;
    let [sums] = numbers.operands(Op::Cast(DType::F32))?;
    (sums.ty().dtype == DType::I32).then_some((sums, factor))
}

/// Matches `(bytes - zero) * scale` as floats, or the same for int32 sums.
fn dequantizer(term: GraphTerm<'_>) -> Option<Found<'_>> {
    let [centered, scale] = term.binary(BinaryOp::Mul)?;
    let (levels, zero) = split(centered, BinaryOp::Sub);
    let [bytes] = levels.operands(Op::Cast(DType::F32))?;
    let dtype = bytes.ty().dtype;
    (is_byte(dtype) || dtype == DType::I32).then_some((
        Composite::DequantizeBytes { dtype },
        bytes,
        [Some(scale), zero],
    ))
}
