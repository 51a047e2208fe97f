//! The size algebra against plain integer arithmetic.

use pelton_ir::encoding::{from_bytes, to_bytes};
use pelton_ir::{Bindings, DType, Size, Symbol, TensorType};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const NAMES: [&str; 3] = ["a", "b", "c"];

fn symbol(name: &str) -> Size {
    Symbol::new(name).into()
}

#[derive(Debug, Clone)]
enum Formula {
    Number(i64),
    Name(usize),
    Apply(u8, Box<Formula>, Box<Formula>),
}

impl Formula {
    fn size(&self) -> Size {
        match self {
            Self::Number(value) => (*value).into(),
            Self::Name(at) => symbol(NAMES[*at]),
            Self::Apply(op, a, b) => {
                let (a, b) = (a.size(), b.size());
                match op {
                    0 => a + b,
                    1 => a - b,
                    2 => a * b,
                    3 => a.floor_div(&b),
                    4 => a.minimum(&b),
                    _ => a.maximum(&b),
                }
            }
        }
    }

    /// None where it divides by zero.
    fn value(&self, names: [i64; 3]) -> Option<i64> {
        Some(match self {
            Self::Number(value) => *value,
            Self::Name(at) => names[*at],
            Self::Apply(op, a, b) => {
                let (a, b) = (a.value(names)?, b.value(names)?);
                match op {
                    0 => a + b,
                    1 => a - b,
                    2 => a * b,
                    3 => (b != 0).then(|| (a as f64 / b as f64).floor() as i64)?,
                    4 => a.min(b),
                    _ => a.max(b),
                }
            }
        })
    }
}

fn formulas() -> impl Strategy<Value = Formula> {
    let leaf = prop_oneof![(-4i64..9).prop_map(Formula::Number), (0usize..3).prop_map(Formula::Name)];
    leaf.prop_recursive(3, 8, 2, |inner| {
        (0u8..6, inner.clone(), inner).prop_map(|(op, a, b)| Formula::Apply(op, a.into(), b.into()))
    })
}

fn bindings(values: [i64; 3]) -> Bindings {
    NAMES.into_iter().map(Symbol::new).zip(values).collect()
}

proptest! {
    #![proptest_config(Config { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn binding_gives_what_arithmetic_gives(formula in formulas(), values in [0i64..12, 0..12, 0..12]) {
        if let Some(expected) = formula.value(values) {
            prop_assert_eq!(formula.size().bind(&bindings(values)).constant(), Some(expected));
        }
    }

    #[test]
    fn sure_comparisons_hold_for_any_binding(a in formulas(), b in formulas(), values in [0i64..12, 0..12, 0..12]) {
        if let (Some(x), Some(y)) = (a.value(values), b.value(values)) {
            prop_assert!(!a.size().surely_less(&b.size()) || x < y);
            prop_assert!(!a.size().surely_at_most(&b.size()) || x <= y);
            prop_assert!(a.size().may_equal(&b.size()) || x != y);
        }
    }

    #[test]
    fn bytes_keep_the_canonical_form(a in formulas(), b in formulas()) {
        let sizes = [a.size(), b.size()];
        let read = from_bytes::<Vec<Size>>(&to_bytes(&sizes[..]), "sizes").ok();
        prop_assert_eq!(read, sizes.iter().all(Size::is_valid).then(|| sizes.to_vec()));
    }

    #[test]
    fn equal_polynomials_have_one_form(a in formulas(), b in formulas(), c in formulas()) {
        let (a, b, c) = (a.size(), b.size(), c.size());
        let (factored, expanded) = (&a * (&b + &c), &c * &a + &b * &a);
        prop_assert!(factored == expanded || !factored.is_valid() || !expanded.is_valid());
    }
}

#[test]
fn exact_division_cancels() {
    let (batch, length) = (symbol("batch"), symbol("length"));
    assert_eq!((&batch * &length * 12).floor_div(&(&batch * 4)), &length * 3);
    assert_eq!((&length * 2 + 1).floor_div(&2i64.into()), length);
    let positions = (&batch + 1) * (&length - 2);
    assert_eq!((&positions * &positions * &batch * 6).floor_div(&(&positions * 2)), &positions * &batch * 3);
    assert_eq!((length.floor_div(&2i64.into()) + 1).floor_div(&3i64.into()), (&length + 2).floor_div(&6i64.into()));
    assert_eq!((&batch * &length - &length * 2 + 1).to_string(), "-2*length + batch*length + 1");
}

#[test]
fn broadcasting_again_changes_nothing() {
    let (a, b) = (symbol("a"), symbol("b"));
    let both = a.broadcast(&b).unwrap();
    for part in [&a, &b, &a.minimum(&Size::ONE)] {
        assert_eq!(part.broadcast(&both).as_ref(), Some(&both));
    }
}

#[test]
fn overflow_and_runaway_expressions_are_refused() {
    let runaway = (0..1000).fold(symbol("a"), |size, step| (&size * &size + step).maximum(&symbol("b")));
    for size in [Size::from(i64::MAX) + 1, runaway] {
        assert!(TensorType::new(DType::F32, [size]).check().is_err());
    }
}
