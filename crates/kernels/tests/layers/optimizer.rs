use pelton_kernels::optimizer::{Adam, Sgd, State};

use crate::{assert_close, noise, outputs, wide};

const LENS: [usize; 5] = [0, 1, 16, 37, 40_003];
const ADAM: Adam =
    Adam { lr: 0.1, beta1: 0.9, beta2: 0.99, eps: 1e-3, weight_decay: 0.2, decoupled_decay: false, step: 3.0 };
const SGD: Sgd = Sgd { lr: 0.1, momentum: 0.9, dampening: 0.3, weight_decay: 0.2, nesterov: false };

/// Runs an update both into new buffers and in place, and compares each element with `exact`.
fn check<const N: usize>(len: usize, update: impl Fn([State; N], &[f32]), exact: impl Fn([f64; N], f64) -> [f64; N]) {
    let mut states: [Vec<f32>; N] = std::array::from_fn(|state| noise(state as u64, len));
    states.iter_mut().skip(2).flatten().for_each(|square| *square = square.abs());
    let grad = noise(9, len);
    let moved = outputs([len; N], |new| {
        let mut old = states.iter();
        update(new.map(|new| State::moving(old.next().unwrap(), new)), &grad);
    });
    let old = states.each_ref().map(|state| wide(state));
    let expected: Vec<_> = (0..len).map(|i| exact(old.each_ref().map(|state| state[i]), grad[i].into())).collect();
    for (state, got) in moved.iter().enumerate() {
        assert_close(got, &expected.iter().map(|states| states[state]).collect::<Vec<_>>(), 3e-7, (len, state));
    }
    update(states.each_mut().map(|state| State::in_place(state)), &grad);
    assert_eq!(states, moved);
}

fn exact_adam(adam: Adam, [weight, mean, square, most]: [f64; 4], grad: f64) -> [f64; 4] {
    let Adam { lr, beta1, beta2, eps, weight_decay, decoupled_decay, step } = adam;
    let decay = weight_decay * weight;
    let (weight, grad) = if decoupled_decay { (weight - lr * decay, grad) } else { (weight, grad + decay) };
    let (mean, square) = (beta1 * mean + (1.0 - beta1) * grad, beta2 * square + (1.0 - beta2) * grad * grad);
    let most = most.max(square);
    let direction = mean / (1.0 - beta1.powf(step)) / ((most / (1.0 - beta2.powf(step))).sqrt() + eps);
    [weight - lr * direction, mean, square, most]
}

#[test]
fn adam_matches_its_formula() {
    for adam in [ADAM, Adam { decoupled_decay: true, ..ADAM }, Adam { weight_decay: 0.0, step: 1.0, ..ADAM }] {
        for len in LENS {
            check(
                len,
                |[w, m, v, most], grad| adam.update(w, m, v, Some(most), grad),
                |old, grad| exact_adam(adam, old, grad),
            );
            let plain = |[w, m, v]: [f64; 3], grad| *exact_adam(adam, [w, m, v, 0.0], grad).first_chunk().unwrap();
            check(len, |[w, m, v], grad| adam.update(w, m, v, None, grad), plain);
        }
    }
}

#[test]
fn sgd_matches_its_formula() {
    for sgd in [SGD, Sgd { nesterov: true, dampening: 0.0, ..SGD }, Sgd { weight_decay: 0.0, ..SGD }] {
        let with_momentum = |[weight, velocity]: [f64; 2], grad: f64| {
            let grad = grad + sgd.weight_decay * weight;
            let velocity = sgd.momentum * velocity + (1.0 - sgd.dampening) * grad;
            [weight - sgd.lr * if sgd.nesterov { grad + sgd.momentum * velocity } else { velocity }, velocity]
        };
        for len in LENS {
            check(len, |[w], grad| sgd.update(w, None, grad), |[w], grad| [w - sgd.lr * (grad + sgd.weight_decay * w)]);
            check(len, |[w, velocity], grad| sgd.update(w, Some(velocity), grad), with_momentum);
        }
    }
}

#[test]
fn decayed_moments_end_at_zero() {
    let mut states = [[1.0], [-1.3e-38], [1.18e-38], [1.3e-38]];
    let [weight, mean, square, _] = states.each_mut().map(|state| State::in_place(state));
    Adam { weight_decay: 0.0, ..ADAM }.update(weight, mean, square, None, &[0.0]);
    let [weight, _, _, velocity] = states.each_mut().map(|state| State::in_place(state));
    Sgd { weight_decay: 0.0, ..SGD }.update(weight, Some(velocity), &[0.0]);
    assert_eq!(states, [[1.0], [0.0], [0.0], [0.0]]);
}
