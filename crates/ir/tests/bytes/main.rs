//! Graphs as bytes: old files stay readable, and no bytes make the reader panic.

mod everything;

use std::sync::Arc;

use pelton_ir::encoding::{from_bytes, to_bytes};
use pelton_ir::*;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};

use self::everything::{Draft, everything, region, symbol};

const VERSION_1: &[u8] = include_bytes!("version-1.bin");

fn refusal(bytes: &[u8]) -> String {
    Graph::from_bytes(bytes).unwrap_err().to_string()
}

fn edited(old: &[u8], new: &[u8]) -> Vec<u8> {
    let at = VERSION_1.windows(old.len()).position(|window| window == old).unwrap();
    [&VERSION_1[..at], new, &VERSION_1[at + old.len()..]].concat()
}

#[test]
fn the_first_version_is_still_read_and_written() {
    assert_eq!(Graph::from_bytes(VERSION_1).unwrap(), everything());
    assert_eq!(everything().to_bytes(), VERSION_1);
}

#[test]
fn the_bytes_follow_the_documented_rules() {
    let pieces: [&[u8]; 4] = [b"\x02", b"\x02\x00\x0ctensor\x08bool\x00", b"\x02\x04op\x08copy\x02\x00", b"\x02\x02"];
    assert_eq!(region(Op::Copy).to_bytes(), pieces.concat());
    assert_eq!(to_bytes(&[symbol("n") * 64 - 1][..]), b"\x02\x02\x04\x01\x00\x80\x01\x02\x0csymbol\x02n");
}

#[test]
fn a_refusal_names_its_cause() {
    let cases: [(&[u8], &[u8], &str); 12] = [
        (b"\x02", b"\x04", "version 2"),
        (b"\x08copy", b"\x08cozy", "no operation named \"cozy\""),
        (b"\x08copy", b"\x08co\xffy", "not UTF-8"),
        (b"\x08copy", b"\xfe\xff\xff\xff\xff\x7fcopy", "bytes left"),
        (b"\x08copy", &[0xff; 40], "more than 128 bits"),
        (b"\x08copy\x02\x00", b"\x08copy\x02\xfe\x7f", "%8191 is used before it is defined"),
        (b"\x08copy\x02\x00", b"\x08copy\x00", "copy: cannot take the operands"),
        (b"search_sorted\x02", b"search_sorted\x04", "a flag is 2"),
        (b"\x04\x00\x04\x01\x00", b"\x04\x00\x04\x01\x02", "other than 0 or 1"),
        (b"sum\x04\x00\x04", b"sum\x04\x00\x80\x01", "no tensor has an axis 64"),
        (b"iota\x02\x02\x02\x0csymbol\x02b", b"iota\x02\x01\x00", "negative size"),
        (b"iota\x02\x02\x02\x0csymbol\x02b", b"iota\x02\x02\x02\x12floor_div\x00\x00", "divides by zero"),
    ];
    for (old, new, cause) in cases {
        let message = refusal(&edited(old, new));
        assert!(message.contains(cause), "{message}");
    }
    assert!(refusal(&[VERSION_1, b"\x00"].concat()).contains("1 bytes follow its end"));
    assert!((0..VERSION_1.len()).step_by(7).all(|len| Graph::from_bytes(&VERSION_1[..len]).is_err()));
}

#[test]
fn deep_nesting_is_refused() {
    let regions = [b"\x02".to_vec(), b"\x00\x02\x08cond".repeat(100_000)].concat();
    assert!(refusal(&regions).contains("nested more than"));
    let sizes = [b"\x02\x02".to_vec(), b"\x02\x02\x02\x06min".repeat(100_000)].concat();
    assert!(from_bytes::<Vec<Size>>(&sizes, "sizes").unwrap_err().to_string().contains("nested more than"));
}

#[test]
fn attributes_that_overflow_are_refused() {
    let sliding = Sliding { stride: 1, dilation: 1, pad_before: 1 << 30, pad_after: 1 << 30 };
    let (x, weight) = (TensorType::new(DType::F32, [1usize; 3]), TensorType::new(DType::F32, [0usize, 1 << 40, 1]));
    for (groups, weight) in [(usize::MAX, &x), (1 << 30, &weight)] {
        assert!(Op::Conv(Convolution { axes: [sliding].into_iter().collect(), groups }).infer(&[&x, weight]).is_err());
    }
    let pooling = Pooling { axes: vec![sliding; 3].into(), kernel: vec![1 << 31; 3].into() };
    assert!(Op::MaxPool(pooling).infer(&[&TensorType::new(DType::F32, [1usize; 5])]).is_err());
}

#[test]
fn a_measure_binds_its_symbol_from_there_to_the_end_of_its_region() {
    let names = |graph: &Graph| graph.free_symbols().iter().map(Symbol::to_string).collect::<Vec<_>>();
    assert_eq!(names(&everything()), ["a", "b", "classes", "start"]);

    // Each step measures n, uses it, or has a region of further steps.
    fn graph_of(steps: &[&str]) -> Graph {
        let mut draft = Draft::default();
        let (flag, count) = (draft.input(DType::Bool, []), draft.input(DType::I64, []));
        for step in steps {
            match *step {
                "measure" => draft.node(NodeKind::Measure(Symbol::new("n")), &[count]),
                "use" => draft.node(NodeKind::Op(Op::Iota { len: symbol("n") }), &[]),
                inner => {
                    let branch = Arc::new(graph_of(&inner.trim_matches(['(', ')']).split(' ').collect::<Vec<_>>()));
                    draft.node(NodeKind::Cond { if_true: branch.clone(), if_false: branch }, &[flag, flag, count])
                }
            };
        }
        draft.0.finish(&[])
    }
    for (steps, free, sound) in [
        (["measure", "(use)"], false, true),
        (["(measure use)", "(measure use)"], false, true),
        (["use", "(use)"], true, true),
        (["(measure)", "use"], true, false),
        (["use", "measure"], true, false),
        (["measure", "(measure)"], false, false),
    ] {
        let graph = graph_of(&steps);
        assert_eq!(names(&graph) == ["n"], free, "{steps:?}");
        assert_eq!(Graph::from_bytes(&graph.to_bytes()).is_ok(), sound, "{steps:?}");
    }
}

/// Small numbers, and those at the limits of an axis, an i32, a tensor's size, an i64 and a u64.
fn numbers() -> impl Strategy<Value = Vec<u8>> {
    let limit = prop::sample::select(vec![0, 1, 2, 6, 31, 60, 63, 64]);
    (limit, -1..=1i128, any::<bool>()).prop_map(|(power, offset, negative)| {
        let zigzag = (2 * ((1i128 << power) + offset) - i128::from(negative)).unsigned_abs();
        let digits = (zigzag.max(1).ilog2() / 7) + 1;
        (0..digits).map(|at| (zigzag >> (7 * at)) as u8 & 0x7f | u8::from(at + 1 < digits) << 7).collect()
    })
}

/// Which byte is replaced, and by what.
fn edits() -> impl Strategy<Value = (Index, Vec<u8>)> {
    (any::<Index>(), prop_oneof![4 => numbers(), 1 => prop::collection::vec(any::<u8>(), 0..3)])
}

proptest! {
    #![proptest_config(Config {
        cases: 10_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn mutated_bytes_give_an_error_or_a_sound_graph(edits in prop::collection::vec(edits(), 1..3)) {
        let mut bytes = VERSION_1.to_vec();
        for (index, replacement) in edits {
            // A damaged name is refused at once, so the edits spare letters.
            let places: Vec<_> = (0..bytes.len()).filter(|&at| !bytes[at].is_ascii_lowercase()).collect();
            let at = *index.get(&places);
            bytes.splice(at..=at, replacement);
        }
        if let Ok(graph) = Graph::from_bytes(&bytes) {
            let again = Graph::from_bytes(&graph.to_bytes()).unwrap();
            prop_assert_eq!(again.to_string(), graph.to_string());
        }
    }
}
