//! One graph with symbolic sizes must give, at every size, what eager operations give.

use pelton_ir::{Activation, Axes, CompareOp, DType, ErrorKind, Norm, Result, Shape, Size, Symbol, TensorType};
use pelton_tensor::autograd::{Options, gradients};
use pelton_tensor::ops::{Index, PadMode, attention, concat};
use pelton_tensor::trace::trace;
use pelton_tensor::{Tensor, random};

fn symbol(name: &str) -> Size {
    Symbol::new(name).into()
}

fn normal(shape: impl Into<Shape>) -> Tensor {
    random::draw(pelton_ir::Distribution::Normal, TensorType::new(DType::F32, shape)).unwrap()
}

fn assert_same(found: &[Tensor], expected: &[Tensor]) {
    let contents = |tensors: &[Tensor]| -> Vec<_> {
        tensors.iter().map(|tensor| (tensor.ty().clone(), tensor.to_vec::<f64>().unwrap())).collect()
    };
    assert_eq!(contents(found), contents(expected));
}

#[test]
fn a_loss_and_its_gradients_follow_batch_and_length() {
    let weight = normal([8usize, 8]);
    let step = |inputs: &[Tensor]| -> Result<Vec<Tensor>> {
        let (x, weight) = (inputs[0].variable()?, weight.variable()?);
        let hidden = x.layer_norm(Norm::Layer, 1, None, None, 1e-5)?.linear(&weight, None)?;
        let heads =
            hidden.reshape_inferring([&x.shape()[0], &(-1i64).into(), &2usize.into(), &4usize.into()].into())?;
        let heads = heads.swap_axes(1, 2)?;
        let mixed = attention([&heads, &heads, &heads], None, None, true)?.activation(Activation::Gelu)?;
        let later = Index::Range { start: Some(Size::ONE), stop: None, step: 2 };
        let joined = concat(
            &[mixed.index(&[Index::Ellipsis, later, Index::At((-1i64).into())])?, mixed.mean(Axes::one(3), false)?],
            2,
        )?;
        let loss = joined.pad(&[(0, 0), (0, 0), (1, 2)], &PadMode::Reflect)?.mean(Axes::all(3), false)?;
        let grads = gradients(&[(loss.clone(), None)], &[x, weight], Options::default())?;
        Ok([loss].into_iter().chain(grads.into_iter().flatten()).collect())
    };
    let input = TensorType::new(DType::F32, [symbol("batch"), symbol("length"), 8usize.into()]);
    let traced = trace(&[input], step).unwrap();
    for (batch, length) in [(2usize, 5usize), (3, 16), (7, 2)] {
        let inputs = [normal([batch, length, 8])];
        assert_same(&traced.run(&inputs).unwrap(), &step(&inputs).unwrap());
    }
}

#[test]
fn a_size_can_depend_on_data() {
    let positives = |inputs: &[Tensor]| {
        let chosen = inputs[0].index(&[Index::Tensor(inputs[0].compare(CompareOp::Gt, 0)?)])?;
        Ok(vec![chosen.mean(Axes::one(0), false)?, chosen])
    };
    let traced = trace(&[TensorType::new(DType::F32, [symbol("n")])], positives).unwrap();
    let results = traced.run(&[Tensor::from_slice(&[3.0f32, -1.0, 5.0], [3usize]).unwrap()]).unwrap();
    assert_eq!((results[0].item::<f32>().unwrap(), results[1].to_vec::<f32>().unwrap()), (4.0, vec![3.0, 5.0]));
}

#[test]
fn what_was_assumed_of_sizes_is_checked_when_they_are_bound() {
    let types = ["a", "b"].map(|name| TensorType::new(DType::F32, [symbol(name), symbol(name)]));
    let traced = trace(&types, |inputs| Ok(vec![inputs[0].matmul(&inputs[1])?])).unwrap();
    let failure = |a: [usize; 2], b: [usize; 2]| traced.run(&[normal(a), normal(b)]).unwrap_err().to_string();
    assert!(failure([2, 2], [3, 3]).contains("shapes (2, 2) and (3, 3) do not fit"));
    assert_eq!(failure([2, 3], [3, 3]), "input 0 must be float32(2, 2), not float32(2, 3)");
}

#[test]
fn a_traced_value_is_useless_outside_its_trace() {
    let mut escaped = None;
    let keep = |inputs: &[Tensor]| Ok(vec![escaped.insert(inputs[0].clone()).clone()]);
    trace(&[TensorType::scalar(DType::F32)], keep).unwrap();
    assert_eq!(escaped.unwrap().neg().unwrap_err().kind(), ErrorKind::Runtime);
}
