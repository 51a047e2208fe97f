//! The operators' type constraints, as ONNX's specification gives them. They are checked while a model loads.

use pelton_onnx::Dialect;

use crate::models::*;

/// Gives the problems of a graph that has an input of each type, named by its first letter, and the output `y`.
fn problems(opset: i64, nodes: &[Fields], result: i64) -> Vec<String> {
    let inputs =
        [("f", FLOAT), ("d", DOUBLE), ("i", INT64), ("b", BOOL)].map(|(name, element)| input(name, element, "1"));
    let bytes = model(opset, &[nodes.concat(), inputs.concat(), output("y", result, "1")]);
    let model = pelton_onnx::Model::new(import(&bytes, Dialect::Standard).unwrap(), None).unwrap();
    model.problems().iter().map(|problem| problem.reason.clone()).collect()
}

#[test]
fn each_output_has_the_type_that_its_operator_gives() {
    for (text, attributes, element, name) in [
        ("y = Add d d", vec![], DOUBLE, "float64"),
        ("y = Less f f", vec![], BOOL, "bool"),
        ("y = Shape b", vec![], INT64, "int64"),
        ("y = Where b i i", vec![], INT64, "int64"),
        ("y = Gather d i", vec![], DOUBLE, "float64"),
        ("y = CastLike f d", vec![], DOUBLE, "float64"),
        ("y = Cast f", vec![int_attribute("to", INT64)], INT64, "int64"),
        ("z y = Dropout f", vec![], BOOL, "bool"),
    ] {
        let nodes = [node(text, &attributes)];
        assert_eq!(problems(18, &nodes, element), [""; 0], "{text}");
        assert_eq!(problems(18, &nodes, FLOAT), [format!("the output \"y\" is declared as float32, but is {name}")]);
    }
}

#[test]
fn a_constraint_follows_the_opset() {
    let nodes = [node("y = Pow f i", &[])];
    assert_eq!(problems(12, &nodes, FLOAT), [""; 0]);
    assert_eq!(problems(11, &nodes, FLOAT), ["float32 and int64 are mixed where Pow needs one type; add a Cast"]);
}

#[test]
fn one_mistake_is_reported_once() {
    let nodes = [node("p = Add f d", &[]), node("q = Mul p i", &[]), node("y = Neg q", &[])];
    assert_eq!(problems(18, &nodes, INT64), ["float32 and float64 are mixed where Add needs one type; add a Cast"]);
}

#[test]
fn the_branches_of_an_if_must_agree() {
    let branch = |name, text| graph_attribute(name, &[node(text, &[]), untyped_output("r")]);
    let choice = |other| [node("y = If b", &[branch("then_branch", "r = Neg f"), branch("else_branch", other)])];
    assert_eq!(problems(18, &choice("r = Abs f"), FLOAT), [""; 0]);
    let mixed = "float32 and float64 are mixed where If needs one type; add a Cast";
    assert_eq!(problems(18, &choice("r = Abs d"), FLOAT), [mixed]);
}
