//! Folds that the lanes of a workgroup share: each folds its own values, and then they combine theirs in a tree.

use pelton_ir::{BinaryOp, DType, Op, Reduction};
use pelton_planner::kernel::{THREADS, identity_of};

use crate::dialect::Dialect;
use crate::writer::Writer;

/// The text for one variable `total<number>`.
pub struct Fold {
    pub total: String,
    /// The array in which each thread has a place.
    pub shared: String,
    /// Declares the variable.
    pub start: String,
    /// Takes in one value.
    pub step: String,
    /// Takes in another lane's total.
    merge: String,
}

impl Fold {
    /// `value` names the variable that `step` takes in.
    pub fn new<D: Dialect>(
        writer: &mut Writer<D>,
        number: usize,
        reduction: Reduction,
        value: &str,
        dtype: DType,
    ) -> Self {
        let (total, other) = (format!("total{number}"), format!("other{number}"));
        let shared = writer.shared("totals", D::type_name(dtype), THREADS);
        let [step, merge] = [value, &other].map(|operand| fold_into::<D>(&total, reduction, operand, dtype));
        let merge = format!("let {other} = {shared}[thread + gap * lane_step];\n{merge}");
        let start = format!("var {total} = {};\n", writer.constant(&identity_of(reduction, dtype), dtype));
        Self { total, shared, start, step, merge }
    }
}

/// The statement that folds the variable `value` into the variable `total`.
pub fn fold_into<D: Dialect>(total: &str, reduction: Reduction, value: &str, dtype: DType) -> String {
    let op = match reduction {
        Reduction::Sum => BinaryOp::Add,
        Reduction::Prod => BinaryOp::Mul,
        Reduction::Max => BinaryOp::Max,
        Reduction::Min => BinaryOp::Min,
    };
    format!("{total} = {};\n", D::apply(&Op::Binary(op), &[(total, dtype), (value, dtype)]))
}

/// A loop in which a lane takes each `index` of its own from `first` to before `end`. It needs `lane` and `lanes`.
pub fn lane_loop<D: Dialect>(first: &str, end: &str, text: &str) -> String {
    format!(
        "let turns = ({end} - {first} + lanes - 1u - lane) >> countTrailingZeros(lanes);
        {}
        for (var turn = 0u; turn < turns; turn++) {{
            let index = {first} + lane + turn * lanes;
            {text}
        }}",
        D::unrolled(4)
    )
}

/// Leaves the totals of all lanes with lane 0. It also needs the `lane_step` between their threads.
/// No place is written twice, so one barrier for each level is enough.
pub fn combine(folds: &[Fold]) -> String {
    let share: String = folds.iter().map(|fold| format!("{}[thread] = {};\n", fold.shared, fold.total)).collect();
    let merge: String = folds.iter().map(|fold| &*fold.merge).collect();
    format!(
        "for (var gap = lanes >> 1u; gap > 0u; gap >>= 1u) {{
            if (lane >= gap && lane < 2u * gap) {{
                {share}
            }}
            workgroupBarrier();
            if (lane < gap) {{
                {merge}
            }}
        }}"
    )
}
