//! Rotary position embedding: its shape rule and decomposition.

use super::Op;
use super::checks::same_float;
use super::sketch::Expr;
use crate::{Result, Shape, Size, Span, TensorType, Window, ensure};

pub(super) fn result_type(x: &TensorType, cos: &TensorType, sin: &TensorType) -> Result<TensorType> {
    same_float(&[x, cos, sin])?;
    let (shape, angles) = (&x.shape, &cos.shape);
    ensure!(
        x.rank() == 4 && cos.rank() == 3 && angles.may_equal(&sin.shape) && !shape[3].surely_less(&(&angles[2] * 2)),
        Value,
        "x {shape} must be (batch, heads, length, width), and the tables {angles} and {} (batch, length, pairs)",
        sin.shape
    );
    let positions = Shape::from([&shape[0], &shape[2], &angles[2]]);
    angles.check_broadcasts_to(&positions).map(|()| x.clone())
}

pub(super) fn rotated<'a>(x: Expr<'a>, tables: [Expr<'a>; 2], is_interleaved: bool) -> Expr<'a> {
    let (shape, pairs) = (x.shape(), tables[0].shape()[2].clone());
    let [cos, sin] = tables.map(|table| table.reshape(table.shape().spliced(1..1, &[Size::ONE])));
    let features = |span| x.then(Op::Slice(Window::along(&shape, 3, span)));
    let (step, second) = if is_interleaved { (2, Size::ONE) } else { (1, pairs.clone()) };
    let [a, b] = [Size::ZERO, second].map(|start| features(Span { start, step, len: pairs.clone() }));
    let (halves, len) = ([a * cos - b * sin, a * sin + b * cos], &pairs * 2);
    let turned = match is_interleaved {
        true => x.beside(Op::Concat { axis: 4 }, &halves.map(Expr::unsqueeze_last)).reshape(shape.with(3, len.clone())),
        false => x.beside(Op::Concat { axis: 3 }, &halves),
    };
    if len == shape[3] {
        return turned;
    }
    x.beside(Op::Concat { axis: 3 }, &[turned, features(Span::new(&len, &shape[3] - &len))])
}
