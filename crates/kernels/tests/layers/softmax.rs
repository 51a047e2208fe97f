use pelton_kernels::cross_entropy::{BadTarget, CrossEntropy};
use pelton_kernels::softmax;

use crate::{WIDTHS, assert_close, dot, log_softmax, noise, outputs, wide};

const IGNORED: i64 = -100;

fn check_softmax(x: &[f32], width: usize) {
    let grad = noise(2, x.len());
    for log in [false, true] {
        let [y] = outputs([x.len()], |[y]| softmax::forward(x, width, log, y));
        let [x_grad] = outputs([x.len()], |[x_grad]| softmax::backward(&grad, &y, width, log, x_grad));
        for first in (0..x.len()).step_by(width) {
            let row = first..first + width;
            let (grad, (logs, _)) = (wide(&grad[row.clone()]), log_softmax(&wide(&x[row.clone()])));
            let shares: Vec<_> = logs.iter().map(|log| log.exp()).collect();
            let (total, expected) = (grad.iter().sum::<f64>(), dot(&grad, &shares));
            let slope =
                |(grad, share): (&f64, &f64)| if log { grad - share * total } else { share * (grad - expected) };
            assert_close(&y[row.clone()], if log { &logs } else { &shares }, 3e-7, (width, log));
            assert_close(&x_grad[row], &grad.iter().zip(&shares).map(slope).collect::<Vec<_>>(), 2e-6, (width, log));
        }
    }
}

fn check_cross_entropy(logits: &[f32], targets: &[i64], grad: &[f32]) {
    let (rows, classes) = (targets.len(), logits.len() / targets.len());
    let kernel = CrossEntropy { logits, classes, targets, ignore_index: IGNORED };
    let [loss, saved] = outputs([rows; 2], |[loss, saved]| kernel.forward(loss, saved).unwrap());
    let [logits_grad] = outputs([logits.len()], |[out]| kernel.backward(grad, &saved, out));
    for (row, (logits, logits_grad)) in logits.chunks(classes).zip(logits_grad.chunks(classes)).enumerate() {
        let (logs, log_sum_exp) = log_softmax(&wide(logits));
        assert_close(&[saved[row]], &[log_sum_exp], 3e-7, classes);
        if targets[row] == IGNORED {
            assert!(loss[row] == 0.0 && logits_grad.iter().all(|&grad| grad == 0.0));
            continue;
        }
        let mut errors: Vec<_> = logs.iter().map(|log| log.exp() * f64::from(grad[row])).collect();
        errors[targets[row] as usize] -= f64::from(grad[row]);
        assert_close(&[loss[row]], &[-logs[targets[row] as usize]], 3e-7, classes);
        assert_close(logits_grad, &errors, 1e-6, classes);
    }
}

fn logits(len: usize) -> Vec<f32> {
    noise(1, len).iter().map(|x| 6.0 * x).collect()
}

#[test]
fn softmax_matches_at_every_width() {
    for width in WIDTHS.into_iter().chain([300_000]) {
        check_softmax(&logits(40_000usize.next_multiple_of(width)), width);
    }
    softmax::forward(&[], 0, false, &mut []);
}

#[test]
fn softmax_takes_extreme_rows() {
    let (inf, nan) = (f32::INFINITY, f32::NAN);
    let rows =
        [[-inf; 3], [0.0, -inf, 1.0], [inf, 0.0, 1.0], [0.0, nan, 1.0], [1e30, 1e30, -1e30], [-1e4, -1e4, -10_001.0]];
    check_softmax(rows.as_flattened(), 3);
    let [y] = outputs([2], |[y]| softmax::forward(&[0.0, -100.0], 2, false, y));
    assert_eq!(y, [1.0, (-100f64).exp() as f32]);
}

#[test]
fn cross_entropy_matches_at_every_width() {
    for classes in WIDTHS {
        let rows = 40_000 / classes;
        let targets: Vec<_> =
            (0..rows).map(|row| if row % 5 == 3 { IGNORED } else { (row * 7 % classes) as i64 }).collect();
        check_cross_entropy(&logits(rows * classes), &targets, &noise(3, rows));
    }
}

#[test]
fn cross_entropy_takes_extreme_rows() {
    let rows = [[0.0, f32::NEG_INFINITY, 1.0], [-1e9; 3], [5e4, 50_001.0, 5e4], [1.0, 2.0, 3.0], [1.0, 2.0, 3.0]];
    check_cross_entropy(rows.as_flattened(), &[1, 0, 2, IGNORED, IGNORED], &[1.0, 1.0, 1.0, f32::INFINITY, f32::NAN]);
}

#[test]
fn the_first_target_out_of_range_is_reported() {
    for target in [-1, 2, i64::MIN] {
        let kernel =
            CrossEntropy { logits: &[0.0; 6], classes: 2, targets: &[IGNORED, target, 9], ignore_index: IGNORED };
        assert_eq!(kernel.forward(&mut [0.0; 3], &mut [0.0; 3]), Err(BadTarget(target)));
    }
}
