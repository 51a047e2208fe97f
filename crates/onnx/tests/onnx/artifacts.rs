//! The models of ONNX Runtime's training interface, and the dialects in which they are imported.

use std::sync::Arc;

use pelton_onnx::artifacts::{Loss, Recipe, forward_model, inference_model};
use pelton_onnx::{Dialect, Dimension, File, Port};
use pelton_tensor::Tensor;

use crate::models::*;

fn standard(graph: &[Fields]) -> Arc<File> {
    import(&model(18, graph), Dialect::Standard).unwrap()
}

fn strings(names: &[&str]) -> Vec<String> {
    names.iter().map(|&name| name.into()).collect()
}

fn names(ports: &[Port]) -> Vec<&str> {
    ports.iter().map(|port| &*port.name).collect()
}

fn recipe(parameters: &[&str], loss: Option<Loss>) -> Recipe {
    let parameters = strings(parameters).into_iter().collect();
    Recipe { parameters, loss, operands: strings(&["y"]), additional_outputs: Vec::new() }
}

#[test]
fn each_loss_has_the_value_of_its_formula() {
    let file = standard(&[
        node("y = Mul x w", &[]),
        floats("w", &[0.0; 2]),
        input("x", FLOAT, "n 2"),
        output("y", FLOAT, "n 2"),
    ]);
    let (x, w, target) = (tensor(&[1.0, 1.0], [1, 2]), tensor(&[2.0, -1.0], [2]), tensor(&[0.0, 1.0], [1, 2]));
    let softplus = |x: f64| x.exp().ln_1p();
    for (loss, target, expected) in [
        (Loss::Squared, target.clone(), 4.0),
        (Loss::Absolute, target.clone(), 2.0),
        (Loss::BinaryCrossEntropy, target, (softplus(2.0) + softplus(1.0)) / 2.0),
        (Loss::CrossEntropy, Tensor::from_slice(&[1i64], [1usize]).unwrap(), softplus(3.0)),
    ] {
        for made in recipe(&["w"], Some(loss)).models(&file).unwrap() {
            let found = run(import(&saved(&made), Dialect::Standard).unwrap(), &[x.clone(), target.clone(), w.clone()]);
            assert!((f64::from(found[0]) - expected).abs() < 1e-6, "{found:?} is not {expected}");
        }
    }
}

#[test]
fn the_loss_takes_a_free_name_and_only_the_training_model_is_marked() {
    let nodes = [node("onnx::loss::0 = Neg x", &[]), node("y = Abs onnx::loss::0", &[])].concat();
    let file = standard(&[nodes, input("x", FLOAT, "2"), output("y", FLOAT, "2")]);
    let [training, evaluation] = recipe(&[], Some(Loss::Absolute)).models(&file).unwrap();
    assert_eq!(training.metadata().custom, [("pelton.training_model".into(), "1".into())]);
    assert_eq!(evaluation.metadata().custom, []);
    assert_eq!(names(checked(training).unwrap().outputs()), ["onnx::loss_"]);
}

/// Importing gives a batch normalization its own copy of a shared variance. Artifacts must not inherit that copy.
#[test]
fn a_statistic_that_shares_a_parameter_stays_tied_to_it() {
    let nodes = [node("v = Identity w", &[]), node("y = BatchNormalization x w b m v", &[])].concat();
    let stored = [floats("w", &[1.0]), floats("b", &[0.0]), floats("m", &[0.0])].concat();
    let file = standard(&[nodes, stored, input("x", FLOAT, "n 1"), output("y", FLOAT, "n 1")]);
    assert_eq!((file.initializer_names().count(), file.stored_initializers().count()), (4, 3));
    let [training, evaluation] = recipe(&["w", "m"], None).models(&file).unwrap();
    let found = run(evaluation, &[tensor(&[3.0], [1, 1]), tensor(&[4.0], [1]), tensor(&[1.0], [1])]);
    assert!((found[0] - 4.0 * (3.0 - 1.0) / 4.00001f32.sqrt()).abs() < 1e-6, "{found:?}");

    let (_, statistics) = forward_model(&training, &strings(&["x"]), &strings(&["y"])).unwrap();
    let found: Vec<_> = statistics.iter().map(|(_, input, updates_input)| (&**input, *updates_input)).collect();
    assert_eq!(found, [("m", true), ("w", false)]);
}

#[test]
fn the_forward_model_has_standard_operators_and_no_gradient_nodes() {
    let concat = node("y lengths = com.microsoft.ConcatTraining x w", &[int_attribute("axis", 0)]);
    let gradient = node("w_grad = com.microsoft.SplitTraining seed lengths", &[]);
    let inputs = ["x", "unread", "w", "seed"].map(|name| input(name, FLOAT, "1")).concat();
    let file = standard(&[concat, gradient, inputs, output("y", FLOAT, "2"), untyped_output("w_grad")]);
    let forward = Arc::new(forward_model(&file, &strings(&["x", "unread"]), &strings(&["y"])).unwrap().0);
    assert_eq!(names(checked(forward.clone()).unwrap().inputs()), ["x", "unread", "w"]);
    assert_eq!(run(forward, &[1.0, 2.0, 3.0].map(|value| tensor(&[value], [1]))), [1.0, 3.0]);
}

#[test]
fn evaluation_turns_dropout_off_inside_subgraphs_too() {
    let branch = |name| graph_attribute(name, &[node("r = Dropout x ratio on", &[]), untyped_output("r")]);
    let stored = [initializer("on", BOOL, &[], sized(9, [1])), initializer("ratio", FLOAT, &[], sized(9, raw(&[0.5])))];
    let choice = node("y = If on", &[branch("then_branch"), branch("else_branch")]);
    let bytes = model(18, &[choice, stored.concat(), input("x", FLOAT, "1"), output("y", FLOAT, "1")]);
    let [plain, evaluated] = [Dialect::Standard, Dialect::Evaluation]
        .map(|dialect| run(import(&bytes, dialect).unwrap(), &[tensor(&[3.0], [1])])[0]);
    assert!(plain == 0.0 || plain == 6.0, "{plain}");
    assert_eq!(evaluated, 3.0);
}

#[test]
fn cross_entropy_ignores_the_label_minus_one_unless_the_file_names_another() {
    for (attributes, ignored) in [(vec![], -1), (vec![int_attribute("ignore_index", 7)], 7)] {
        let ports = [input("x", FLOAT, "2 2"), input("labels", INT64, "2"), output("y", FLOAT, "")].concat();
        let bytes = model(18, &[node("y = SoftmaxCrossEntropyLoss x labels", &attributes), ports]);
        let feed = [tensor(&[0.0, 0.0, 9.0, 0.0], [2, 2]), Tensor::from_slice(&[0i64, ignored], [2usize]).unwrap()];
        for dialect in [Dialect::Training, Dialect::Evaluation] {
            assert!((run(import(&bytes, dialect).unwrap(), &feed)[0] - std::f32::consts::LN_2).abs() < 1e-6);
        }
    }
}

#[test]
fn an_inference_model_declares_an_inner_value_and_holds_only_what_that_needs() {
    let nodes = [node("p = Mul x w", &[]), node("q = Transpose p", &[]), node("y = Mul q v", &[])].concat();
    let inputs = [input("x", FLOAT, "n 2"), input("w", FLOAT, "2"), input("v", FLOAT, "1")].concat();
    let file = standard(&[nodes, inputs, output("y", FLOAT, "2 n")]);
    let parameters = [("w".into(), tensor(&[2.0, 3.0], [2])), ("v".into(), tensor(&[0.0], [1]))].into();
    let bytes = saved(&inference_model(&file, &strings(&["q", "q"]), &parameters).unwrap());
    let inference = import(&bytes, Dialect::Standard).unwrap();
    assert_eq!(inference.initializer_names().collect::<Vec<_>>(), ["w"]);
    let model = checked(inference.clone()).unwrap();
    assert_eq!((names(model.inputs()), names(model.outputs())), (vec!["x"], vec!["q"]));
    assert_eq!(model.outputs()[0].ty.dimensions().unwrap(), [Dimension::Fixed(2), Dimension::Named("n".into())]);
    assert_eq!(run(inference, &[tensor(&[1.0, 10.0], [1, 2])]), [2.0, 30.0]);

    let unknown = inference_model(&file, &strings(&["z"]), &parameters).err().unwrap();
    assert_eq!(unknown.to_string(), "the model has no value 'z'; its outputs are ['y']");
}
