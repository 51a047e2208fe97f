//! Recognises the rounding of floats to bytes, and the way back, so that each is one step of a fused loop and not five.
//!
//! A quantized model does this to nearly every value, where it would cost more than the products. No bit changes.

use pelton_ir::{BinaryOp, Composite, DType, Graph, GraphTerm, Op, Result, TensorType, Term, UnaryOp, destructure};

use crate::{remove_dead_code, rewrite};

/// The composite, its first operand, and its scale and its zero point, unless those are 1 and 0.
type Found<'a> = (Composite, GraphTerm<'a>, [Option<GraphTerm<'a>>; 2]);

pub fn form_quantizers(graph: &Graph) -> Result<Graph> {
    remove_dead_code(&rewrite(graph, |rewriter, term| {
        let Some((composite, x, parameters)) = quantizer(term).or_else(|| dequantizer(term)) else { return Ok(None) };
        let mut operands = vec![rewriter.value(x.value)];
        for (parameter, neutral) in parameters.into_iter().zip([1.0, 0.0]) {
            operands.push(match parameter {
                Some(parameter) => rewriter.value(parameter.value),
                None => rewriter.apply(Op::Full { value: neutral.into(), ty: TensorType::scalar(DType::F32) }, &[])?,
            });
        }
        rewriter.apply(composite.into(), &operands).map(Some)
    })?)
}

fn is_byte(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::I8)
}

/// Splits `x op parameter`. Any other term is `x` alone.
fn split(term: GraphTerm<'_>, op: BinaryOp) -> (GraphTerm<'_>, Option<GraphTerm<'_>>) {
    term.binary(op).map_or((term, None), |[x, parameter]| (x, Some(parameter)))
}

/// Matches `clamp(round(x / scale) + zero)` as bytes.
fn quantizer(term: GraphTerm<'_>) -> Option<Found<'_>> {
    destructure!(term => Cast(dtype)[levels @ Binary(BinaryOp::Min)[Binary(BinaryOp::Max)[shifted, low], high]]);
    let range = (is_byte(*dtype) && levels.ty().dtype == DType::F32).then(|| dtype.integer_range())?;
    let is_whole_range = [low.number()?, high.number()?] == [*range.start() as f64, *range.end() as f64];
    let (rounded, zero) = split(shifted, BinaryOp::Add);
    let (x, scale) = split(rounded.unary(UnaryOp::Round)?, BinaryOp::Div);
    let found = (Composite::QuantizeBytes { dtype: *dtype }, x, [scale, zero]);
    (is_whole_range && shifted.shape() == term.shape()).then_some(found)
}

/// Matches `(bytes - zero) * scale` as floats.
fn dequantizer(term: GraphTerm<'_>) -> Option<Found<'_>> {
    let [centered, scale] = term.binary(BinaryOp::Mul)?;
    let (levels, zero) = split(centered, BinaryOp::Sub);
    let [bytes] = levels.operands(Op::Cast(DType::F32))?;
    let dtype = bytes.ty().dtype;
    is_byte(dtype).then_some((Composite::DequantizeBytes { dtype }, bytes, [Some(scale), zero]))
}
