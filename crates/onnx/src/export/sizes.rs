//! Symbolic sizes as arithmetic on shapes. Each is an int64 of shape (1,), so that a shape is a concatenation of them.

use pelton_ir::{DType, Formula, Size, Symbol, TensorType, error};

use super::builder::{Attribute, Builder};
use super::elementwise::floor_divide;
use super::wire::Wire;

fn one_size() -> TensorType {
    TensorType::new(DType::I64, [1usize])
}

impl Builder {
    fn known_size(&self, size: &Size) -> Option<Wire<'_>> {
        let state = self.0.borrow();
        state.outer.iter().chain([&state.scope]).find_map(|scope| scope.sizes.get(size)).map(|&id| self.wire(id))
    }

    fn remember<'a>(&self, size: Size, wire: Wire<'a>) -> Wire<'a> {
        self.0.borrow_mut().scope.sizes.insert(size, wire.id);
        wire
    }

    /// Binds the symbol to the one number in `count`, unless it is bound.
    pub fn measure(&self, symbol: &Symbol, count: Wire<'_>) {
        let size = symbol.clone().into();
        if self.known_size(&size).is_none() {
            self.remember(size, count.reshape([1usize]));
        }
    }

    /// Binds the symbols in the value's shape.
    pub fn read_sizes(&self, value: Wire<'_>) {
        for (axis, size) in value.shape().iter().enumerate() {
            if let Some(symbol) = size.as_symbol() {
                let range = vec![Attribute::int("start", axis as i64), Attribute::int("end", (axis + 1) as i64)];
                self.measure(symbol, self.node("Shape", &[value], range, one_size()));
            }
        }
    }

    /// A symbol that no graph has.
    pub fn unknown_size(&self) -> Size {
        Symbol::new(&self.claim("#length")).into()
    }

    pub fn size(&self, size: &Size) -> Wire<'_> {
        if let Some(known) = self.known_size(size) {
            return known;
        }
        let is_natural = |size: &Size| Size::ZERO.surely_at_most(size);
        let wire = match size.formula() {
            Some(Formula::Number(value)) => return self.integers([value]),
            Some(Formula::Sum(a, b)) => self.size(&a) + self.size(&b),
            Some(Formula::Product(a, b)) => self.size(&a) * self.size(&b),
            Some(Formula::Min(a, b)) => self.size(&a).pair("Min", self.size(&b)),
            Some(Formula::Max(a, b)) => self.size(&a).pair("Max", self.size(&b)),
            Some(Formula::Broadcast(a, b)) => self.size(&a).unless(self.size(&a).eq(1), self.size(&b)),
            // A division by zero ends the process of some runtimes.
            Some(Formula::FloorDiv(a, b)) if is_natural(&b) => {
                let (dividend, divisor) = (self.size(&a), self.size(&b.maximum(&Size::ONE)));
                if is_natural(&a) { dividend / divisor } else { (dividend - dividend.pair("Mod", divisor)) / divisor }
            }
            Some(Formula::FloorDiv(a, b)) => floor_divide(self.size(&a), self.size(&b)),
            Some(Formula::Symbol(_)) | None => {
                self.refuse(error!(Unsupported, "the size {size} does not follow from the inputs"), one_size())
            }
        };
        self.remember(size.clone(), wire)
    }

    pub fn sizes(&self, sizes: &[Size]) -> Wire<'_> {
        let runs = sizes.chunk_by(|a, b| a.constant().and(b.constant()).is_some());
        let part = |run: &[Size]| match run[0].constant() {
            Some(_) => self.integers(run.iter().filter_map(Size::constant)),
            None => self.size(&run[0]),
        };
        if sizes.is_empty() { self.integers([]) } else { Wire::concat(&runs.map(part).collect::<Vec<_>>(), 0) }
    }

    /// The int64 numbers `0..len`.
    pub fn iota(&self, len: &Size) -> Wire<'_> {
        let [start, limit, step] = [&Size::ZERO, len, &Size::ONE].map(|size| self.number(size.clone(), DType::I64));
        start.apply("Range", &[limit, step], Vec::new(), [len].into())
    }
}
