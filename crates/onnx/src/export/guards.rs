//! What a trace relied on about its sizes. A model cannot trace again, so it fails where a guard does not hold.

use pelton_ir::{Bindings, DType, Formula, Result, Size, Symbol, bail};
use pelton_tensor::trace::{Guard, Relation};

use super::wire::Wire;

fn only_symbol(size: &Size) -> Option<Symbol> {
    let mut symbols = Vec::new();
    size.for_each_symbol(&mut |symbol| symbols.push(symbol.clone()));
    symbols.pop().filter(|last| symbols.iter().all(|symbol| symbol == last))
}

fn value_at(size: &Size, symbol: &Symbol, value: i64) -> Option<i64> {
    size.bind(&Bindings::from([(symbol.clone(), value)])).constant()
}

/// Refuses a guard that leaves a dynamic size only one value.
pub(super) fn refuse_if_pinned(guard: &Guard) -> Result<()> {
    let pinned = || {
        let symbol = only_symbol(&guard.size).filter(|_| guard.relation == Relation::Zero)?;
        let offset = value_at(&guard.size, &symbol, 0)?;
        let slope = value_at(&guard.size, &symbol, 1)?.checked_sub(offset)?;
        let value = offset.checked_neg()?.checked_div(slope)?;
        (guard.size == Size::from(symbol.clone()) * slope + offset).then_some((symbol, value))
    };
    let Some((symbol, value)) = pinned() else { return Ok(()) };
    bail!(
        Unsupported,
        "the size {symbol} is dynamic, but the trace holds only where it is {value}, because Python read it as a number \
         or compared it; use x.shape[i] in place of len(x) or int(), or give an example of another size"
    )
}

/// Whether it rules out sizes among those that it allows, where most guards only set a least or a greatest one.
pub(super) fn leaves_gaps(guard: &Guard) -> bool {
    const MOST_TRIED: i64 = 4096;
    let is_zero_at = |value: i64| {
        let mut bindings = Bindings::new();
        guard.size.for_each_symbol(&mut |symbol| _ = bindings.insert(symbol.clone(), value));
        guard.size.bind(&bindings) == Size::ZERO
    };
    match guard.relation {
        Relation::Zero => true,
        Relation::NotZero => (1..=MOST_TRIED).any(|value| is_zero_at(value) && !is_zero_at(value - 1)),
        Relation::NotNegative => false,
    }
}

/// The size where each symbol is greater by one.
fn shifted(size: &Size) -> Option<Size> {
    Some(match size.formula()? {
        Formula::Number(_) => size.clone(),
        Formula::Symbol(_) => size + 1,
        Formula::Sum(a, b) => shifted(&a)? + shifted(&b)?,
        Formula::Product(a, b) => shifted(&a)? * shifted(&b)?,
        Formula::FloorDiv(a, b) => shifted(&a)?.floor_div(&shifted(&b)?),
        Formula::Min(a, b) => shifted(&a)?.minimum(&shifted(&b)?),
        Formula::Max(a, b) => shifted(&a)?.maximum(&shifted(&b)?),
        Formula::Broadcast(a, b) => shifted(&a)?.broadcast(&shifted(&b)?)?,
    })
}

/// Most guards can fail only where their one symbol is zero. Those become one guard that says so, or none.
fn simplified(guard: &Guard) -> Option<Guard> {
    let at_zero = || {
        let least = Size::from(i64::from(guard.relation == Relation::NotZero));
        let symbol = only_symbol(&guard.size).filter(|_| guard.relation != Relation::Zero)?;
        least.surely_at_most(&shifted(&guard.size)?).then_some(())?;
        Some((value_at(&guard.size, &symbol, 0)?, symbol))
    };
    let Some((value, symbol)) = at_zero() else { return Some(guard.clone()) };
    let fails = if guard.relation == Relation::NotZero { value == 0 } else { value < 0 };
    fails.then(|| Guard { size: symbol.into(), relation: Relation::NotZero })
}

/// The same result, from nodes that fail unless the guards hold. Those of `given` are kept as they are.
pub(super) fn enforce<'a>(result: Wire<'a>, traced: &[Guard], given: &[Guard]) -> Wire<'a> {
    let mut guards = given.to_vec();
    for guard in traced.iter().filter_map(simplified) {
        if !guards.contains(&guard) {
            guards.push(guard);
        }
    }
    let check = |passed: Wire<'a>, guard: &Guard| {
        let size = result.builder.size(&guard.size);
        let holds = match guard.relation {
            Relation::Zero => size.eq(0),
            Relation::NotZero => !size.eq(0),
            Relation::NotNegative => size.ge(0),
        };
        passed.require(holds, &format!("the model needs {guard}"))
    };
    // The checks hand on a flag, so that the result is copied only once.
    let passed = guards.iter().fold(result.builder.number(true, DType::Bool), check);
    if guards.is_empty() { result } else { result.require(passed, "checked") }
}
