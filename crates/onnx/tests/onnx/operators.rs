//! Edge cases of operators whose formulas ONNX shares with the other front ends.

use pelton_onnx::Dialect;

use crate::models::*;

#[test]
fn a_query_whose_scores_are_all_minus_infinity_has_zero_weights_without_a_mask() {
    let attention = node("y keys values weights = Attention q k k", &[int_attribute("qk_matmul_output_mode", 3)]);
    let graph = [input("q", FLOAT, "1 1 2 1"), input("k", FLOAT, "1 1 2 1"), attention, untyped_output("weights")];
    let inputs = [[f32::NEG_INFINITY, 0.0], [1.0, 2.0]].map(|values| tensor(&values, [1, 1, 2, 1]));
    assert_eq!(run(import(&model(23, &graph), Dialect::Standard).unwrap(), &inputs), [0.0, 0.0, 0.5, 0.5]);
}

#[test]
fn a_large_decimal_scale_gives_the_length_that_its_author_meant() {
    let resize = node("y = Upsample x scales", &[]);
    let graph = [input("x", FLOAT, "10"), floats("scales", &[200.7]), resize, untyped_output("y")];
    assert_eq!(run(import(&model(9, &graph), Dialect::Standard).unwrap(), &[tensor(&[1.0; 10], [10])]).len(), 2007);
}
