//! One graph with symbolic sizes must give, at every size, what eager operations give.

use pelton_ir::{Activation, Axes, CompareOp, DType, ErrorKind, Norm, Result, Shape, Size, TensorType};
use pelton_jit::{Call, Executable};
use pelton_ops::padding::{PadMode, pad};
use pelton_tensor::autograd::{Options, gradients};
use pelton_tensor::ops::{Attention, Index, concat};
use pelton_tensor::trace::{self, Output};
use pelton_tensor::{Handle, Tensor, random};

/// Each example comes with the names of its first dimensions.
fn traced(examples: &[(Tensor, &[&str])], function: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>) -> Executable {
    let argument = |(example, names): &(Tensor, &[&str])| {
        let names: Vec<_> = names.iter().map(|&name| Some(name.into())).collect();
        trace::argument(&Handle::new(example.clone()), &names).unwrap().0.get()
    };
    let run =
        || Ok(function(&examples.iter().map(argument).collect::<Vec<_>>())?.into_iter().map(Output::from).collect());
    Executable::new(trace::trace(run).unwrap().0).unwrap()
}

fn run(executable: &Executable, inputs: &[Tensor]) -> Result<Vec<Tensor>, String> {
    let handles: Vec<_> = inputs.iter().cloned().map(Handle::new).collect();
    let call = Call::new(&handles);
    let (results, token) =
        executable.call(call).map_err(|error| error.to_string())?.map_err(|refusal| refusal.reason)?;
    token.wait().map(|()| results).map_err(|error| error.to_string())
}

fn normal(shape: impl Into<Shape>) -> Tensor {
    random::draw(pelton_ir::Distribution::Normal, TensorType::new(DType::F32, shape), pelton_tensor::host().unwrap())
        .unwrap()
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
        let mixed =
            Attention { causal: true, ..Attention::default() }.apply([&heads; 3])?.activation(Activation::Gelu)?;
        let later = Index::Range { start: Some(Size::ONE), stop: None, step: 2 };
        let joined = concat(
            &[mixed.index(&[Index::Ellipsis, later, Index::At((-1i64).into())])?, mixed.mean(Axes::one(3), false)?],
            2,
        )?;
        let widths = [(0i64, 0i64), (0, 0), (1, 2)].map(|(before, after)| (before.into(), after.into()));
        let loss = pad(&joined, &widths, PadMode::Reflect, 0.into())?.mean(Axes::all(3), false)?;
        let grads = gradients(&[(loss.clone(), None)], &[x, weight], Options::default())?;
        Ok([loss].into_iter().chain(grads.into_iter().flatten()).collect())
    };
    let traced = traced(&[(normal([4usize, 6, 8]), &["batch", "length"])], step);
    for (batch, length) in [(2usize, 5usize), (3, 16), (7, 2)] {
        let inputs = [normal([batch, length, 8])];
        assert_same(&run(&traced, &inputs).unwrap(), &step(&inputs).unwrap());
    }
}

#[test]
fn a_size_can_depend_on_data() {
    let positives = |inputs: &[Tensor]| {
        let chosen = inputs[0].index(&[Index::Tensor(inputs[0].compare(CompareOp::Gt, 0)?)])?;
        Ok(vec![chosen.mean(Axes::one(0), false)?, chosen])
    };
    let traced = traced(&[(normal([5usize]), &["n"])], positives);
    let results = run(&traced, &[Tensor::from_slice(&[3.0f32, -1.0, 5.0], [3usize]).unwrap()]).unwrap();
    assert_eq!((results[0].item::<f32>().unwrap(), results[1].to_vec::<f32>().unwrap()), (4.0, vec![3.0, 5.0]));
}

#[test]
fn what_was_assumed_of_sizes_is_checked_when_they_are_bound() {
    let examples = [&["a", "a"][..], &["b", "b"]].map(|names| (normal([4usize, 4]), names));
    let traced = traced(&examples, |inputs| Ok(vec![inputs[0].matmul(&inputs[1])?]));
    let failure = |a: [usize; 2], b: [usize; 2]| run(&traced, &[normal(a), normal(b)]).unwrap_err();
    assert!(failure([2, 2], [3, 3]).contains("shapes (2, 2) and (3, 3) do not fit"));
    assert_eq!(failure([2, 3], [3, 3]), "has shape (2, 3), but was traced with (a, a), here (2, 2)");
}

#[test]
fn a_traced_value_is_useless_outside_its_trace() {
    let mut escaped = None;
    let keep = |inputs: &[Tensor]| Ok(vec![escaped.insert(inputs[0].clone()).clone()]);
    traced(&[(normal([2usize]), &[])], keep);
    assert_eq!(escaped.unwrap().neg().unwrap_err().kind(), ErrorKind::Runtime);
}
