//! Finds composites that were written out, while they are traced and before they are differentiated.
//!
//! When an operation completes a pattern, the composite is applied to the pattern's leaves and stands in for the
//! result. The tape keeps both forms, and a backward pass takes the written one if it has business inside it
//! ([`Edge::either`]). What nothing uses of either form is dead code.
//!
//! As a rule only float32 is recognised: half precision rounds at each written step, and float64 has no kernels to
//! gain. Attention under bfloat16 autocast is the exception, since there the roundings are not the formula's own.

mod activation;
mod attention;
mod norm;
mod softmax;
mod term;

use pelton_ir::BinaryOp::{Add, Div, Mul, Sub};
use pelton_ir::{Composite, DType, Op, Result, lookup};

pub(crate) use self::term::Origins;
use self::term::TracedTerm;
use crate::autograd::Edge;
use crate::{Tensor, trace};

type Replacement = dyn FnOnce(&[Tensor]) -> Result<Tensor>;

struct Match {
    /// All that the formula has a gradient for.
    leaves: Vec<Tensor>,
    replacement: Box<Replacement>,
}

impl Match {
    fn new(leaves: &[TracedTerm<'_>], replacement: impl FnOnce(&[Tensor]) -> Result<Tensor> + 'static) -> Self {
        Self { leaves: leaves.iter().map(|leaf| leaf.leaf()).collect(), replacement: Box::new(replacement) }
    }

    fn composite(composite: Composite, x: TracedTerm<'_>) -> Self {
        Self::new(&[x], move |leaves| leaves[0].then(&composite.into()))
    }
}

fn find(op: &Op, root: TracedTerm<'_>) -> Option<Match> {
    lookup!(op, {
        Op::MatMul if trace::recognizes_attention() => attention::find(root),
        Op::Binary(Add | Sub | Mul | Div) => {
            softmax::find(root).or_else(|| norm::find(root)).or_else(|| activation::find(root))
        }
    })?
}

/// Is called for each traced operation, and replaces its first result if that completes a pattern.
#[cold]
pub(crate) fn observe(op: &Op, operands: &[&Tensor], written: &mut Tensor) {
    let found = trace::with_origins(|origins| {
        origins.note(op, operands, written);
        let is_autocast = *op == Op::MatMul && written.dtype() == DType::BF16 && attention::is_autocast();
        if written.dtype() == DType::F32 || is_autocast { find(op, origins.term(written)) } else { None }
    });
    let Some(Match { leaves, replacement }) = found else { return };
    // A composite may refuse what the steps allowed, such as symbolic sizes that only may be equal.
    let fits = |fused: &Tensor| fused.ty() == written.ty() && fused.device() == written.device();
    let Some(fused) = replacement(&leaves).ok().filter(fits) else { return };
    let edge = Edge::either(&fused, written, &leaves);
    if edge.is_some() == written.requires_grad() {
        *written = Tensor { edge, ..fused };
    }
}
