//! Parsing a file, refusing a bad one, and saving one again.

use pelton_onnx::{Dialect, File, Supplied, pack, unpack};

use crate::models::*;

/// Computes `y = -(x * w)`, with its nodes out of order.
fn scaling(w: Fields) -> Vec<u8> {
    model(18, &[node("y = Neg p", &[]), node("p = Mul x w", &[]), w, input("x", FLOAT, "2"), output("y", FLOAT, "2")])
}

fn result(bytes: &[u8]) -> Vec<f32> {
    run(import(bytes, Dialect::Standard).unwrap(), &[tensor(&[1.0, 10.0], [2])])
}

#[test]
fn raw_data_and_a_list_of_floats_mean_the_same() {
    for field in [9, 4] {
        assert_eq!(result(&scaling(initializer("w", FLOAT, &[2], sized(field, raw(&[2.0, 3.0]))))), [-2.0, -30.0]);
    }
}

#[test]
fn every_cut_is_refused() {
    let whole = scaling(floats("w", &[2.0, 3.0]));
    assert_says(&refusal(&[]), "it is empty");
    (1..whole.len()).for_each(|len| assert_says(&refusal(&whole[..len]), "cut short"));
}

#[test]
fn no_flipped_bit_panics() {
    let whole = scaling(floats("w", &[2.0, 3.0]));
    let is_refused = |bit: &usize| {
        let mut bytes = whole.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        import(&bytes, Dialect::Standard).and_then(checked).is_err()
    };
    let bits = 8 * whole.len();
    assert!((0..bits).filter(is_refused).count() > bits / 2);
}

#[test]
fn a_tensor_must_have_the_bytes_that_its_shape_needs() {
    assert_says(&refusal(&scaling(initializer("w", FLOAT, &[2], sized(9, [0; 7])))), "takes 8 bytes, but it has 7");
    for dims in [[-1, -2], [1 << 62, 4]] {
        assert_says(&refusal(&scaling(initializer("w", FLOAT, &dims, Vec::new()))), "the tensor \"w\"");
    }
}

#[test]
fn a_type_that_pelton_lacks_is_refused_only_where_it_is_used() {
    let complex = |name| initializer(name, 14, &[2], sized(9, [0; 16]));
    assert_says(&refusal(&scaling(complex("w"))), "complex numbers are not supported");
    let unused = import(&scaling([floats("w", &[2.0, 3.0]), complex("spare")].concat()), Dialect::Standard).unwrap();
    let values: Vec<_> = unused.stored_initializers().map(|(name, value)| (name, value.is_ok())).collect();
    assert_eq!(values, [("w", true), ("spare", false)]);
}

#[test]
fn a_graph_must_define_each_value_once_and_without_a_cycle() {
    for (nodes, cause) in [
        (["y = Neg p", "p = Neg y"], "the graph has a cycle"),
        (["y = Neg x", "y = Abs x"], "\"y\" is computed twice"),
        (["y = Neg x", "x = Neg q"], "\"q\" is no input, initializer or result"),
    ] {
        let nodes = nodes.map(|text| node(text, &[])).concat();
        assert_says(&refusal(&model(18, &[nodes, input("x", FLOAT, "2"), output("y", FLOAT, "2")])), cause);
    }
}

#[test]
fn deep_nesting_is_refused_before_it_is_parsed() {
    let nested = (0..40).fold(Vec::new(), |inner, _| node("y = If x", &[graph_attribute("then_branch", &[inner])]));
    assert_says(&refusal(&model(18, &[nested])), "nested more than 96 deep");
}

#[test]
fn saving_keeps_the_parts_that_pelton_never_reads() {
    let training_info = sized(20, "an opaque message");
    let bytes = saved(
        &import(&[scaling(floats("w", &[2.0, 3.0])), training_info.clone()].concat(), Dialect::Standard).unwrap(),
    );
    assert!(bytes.ends_with(&training_info));
    assert_eq!(result(&bytes), [-2.0, -30.0]);
}

#[test]
fn a_supplied_initializer_outlasts_another_import_and_is_saved() {
    let supplying = |value| Supplied { initializers: [("w".into(), value)].into(), ..Default::default() };
    let bytes = scaling(floats("w", &[2.0, 3.0]));
    let file = File::from_bytes(&bytes, None, supplying(tensor(&[5.0, 7.0], [2]).into())).unwrap();
    assert_eq!(result(&saved(&file.reimported(Supplied::default()).unwrap())), [-5.0, -70.0]);
    let misfit = file.reimported(supplying(tensor(&[5.0], [1]).into()));
    assert_says(&misfit.err().unwrap().to_string(), "cannot be replaced by");
}

#[test]
fn narrow_codes_are_packed_from_the_lowest_bit() {
    for (bits, codes, bytes) in
        [(4, [1, 2, 15], &[0x21, 0x0F][..]), (2, [1, 2, 3], &[0b11_10_01]), (6, [63, 1, 32], &[0x7F, 0, 2])]
    {
        assert_eq!(pack(&codes, bits), bytes);
        assert_eq!(unpack(bytes, bits, 3), codes);
    }
}
