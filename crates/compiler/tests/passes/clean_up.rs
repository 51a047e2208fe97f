//! The passes that remove work: simplification, merging of equal nodes, dead code, and tiled updates.

use pelton_compiler::{concatenate_updates, merge_common_nodes, remove_dead_code, simplify};
use pelton_ir::DType::{F16, F32, F64};
use pelton_ir::{Combine, NodeKind, Op, Span, TensorType, UnaryOp, Window};

use crate::{ADD, MUL, after, graph, reshape, shape, transpose};

const EXP: Op = Op::Unary(UnaryOp::Exp);
const NEG: Op = Op::Unary(UnaryOp::Neg);

fn simplified(ops: &[Op]) -> String {
    after(simplify, &graph(&[&[2, 6]], |s, x| vec![s.chain(x[0], ops.to_vec())]))
}

#[test]
fn views_and_exact_casts_merge_or_cancel() {
    assert_eq!(simplified(&[reshape(&[12]), reshape(&[3, 4])]), "reshape");
    assert_eq!(simplified(&[transpose(), transpose(), EXP]), "exp");
    assert_eq!(simplified(&[NEG, NEG, EXP]), "exp");
    assert_eq!(simplified(&[Op::Cast(F64), Op::Cast(F32), EXP]), "exp");
    assert_eq!(simplified(&[Op::Cast(F16), Op::Cast(F32), EXP]), "astype astype exp");
}

#[test]
fn a_computed_output_does_not_become_an_input() {
    assert_eq!(simplified(&[NEG, NEG]), "negative negative");
    assert_eq!(simplified(&[Op::Cast(F64), Op::Cast(F32)]), "astype astype");
}

#[test]
fn a_broadcast_is_dropped_only_if_the_result_keeps_its_shape() {
    for (other, expected) in [(&[2, 3][..], "add"), (&[3], "broadcast_to add")] {
        let graph = graph(&[&[3], other], |s, x| {
            let wide = s.op(Op::Broadcast(shape(&[2, 3])), &x[..1]);
            vec![s.op(ADD, &[wide, x[1]])]
        });
        assert_eq!(after(simplify, &graph), expected);
    }
}

#[test]
fn copies_and_zeros_of_different_signs_are_not_merged() {
    let twice = |op: Op| graph(&[&[3]], |s, x| vec![s.op(op.clone(), x), s.op(op, x)]);
    assert_eq!(after(merge_common_nodes, &twice(EXP)), "exp");
    assert_eq!(after(merge_common_nodes, &twice(Op::Copy)), "copy copy");
    assert_eq!(
        after(merge_common_nodes, &graph(&[], |s, _| [0.0, -0.0, 0.0].map(|it| s.number(it)).into())),
        "full full"
    );
}

#[test]
fn what_a_callback_reads_is_not_dead() {
    let graph = graph(&[&[3]], |s, x| {
        let shown = s.op(EXP, x);
        s.op(MUL, &[shown, shown]);
        s.0.push(NodeKind::Callback { function: 0, results: Vec::new() }, &[shown]).unwrap();
        Vec::new()
    });
    assert_eq!(after(remove_dead_code, &graph), "exp host_callback");
}

#[test]
fn updates_become_a_concatenation_only_if_they_tile_zeros() {
    let updated = |fill: f64, starts: [usize; 2]| {
        let graph = graph(&[&[2]], |s, x| {
            let base = s.op(Op::Full { value: fill.into(), ty: TensorType::new(F32, [4usize]) }, &[]);
            vec![starts.into_iter().fold(base, |whole, start| {
                let window = Window::along(&shape(&[4]), 0, Span::new(start, 2usize));
                s.op(Op::SliceUpdate { window, combine: Combine::Replace }, &[whole, x[0]])
            })]
        });
        after(concatenate_updates, &graph)
    };
    assert_eq!(updated(0.0, [2, 0]), "concat");
    assert_eq!([updated(0.0, [0, 1]), updated(1.0, [0, 2])], ["full assign assign"; 2]);
}
