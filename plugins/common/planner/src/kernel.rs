//! The kinds of launch from which every operation is built, in no particular language.
//!
//! None has an empty grid, and each bounds the steps of one thread: drivers cut long loops short, or reset the GPU.

use pelton_ir::{Combine, DType, Reduction, Scalar};

use crate::expr::{Expr, Substitution, Term};
use crate::{Layout, View, count};

/// Of a workgroup, in all kernels but those that work in tiles.
pub const THREADS: usize = 256;
/// The elements that one thread folds in turn. Trees do the rest, which keeps the rounding of long sums small.
pub const RUN: usize = 16;
/// A thread's part of a tile is made of squares with this side.
pub const PATCH: usize = 4;

pub enum Kernel {
    Map(Map),
    Reduce(Reduce),
    Rows(Rows),
    Scan(Scan),
    Scatter(Scatter),
    Product(Product),
    Attention(Attention),
}

/// Stores for each point of a grid.
#[derive(Clone)]
pub struct Map {
    pub dims: Vec<usize>,
    pub stores: Vec<Store>,
}

#[derive(Clone)]
pub struct Store {
    pub target: View,
    /// In the target's storage, and among its elements.
    pub position: Expr,
    pub value: Expr,
}

impl Store {
    /// Gives each point its own element of the target, rounded or wrapped to its dtype.
    pub fn new(target: &View, value: &Expr) -> Self {
        let position = Expr::position(target.layout.clone());
        Self { target: target.clone(), position, value: value.cast(target.dtype) }
    }

    pub fn roots(&self) -> [&Expr; 2] {
        [&self.value, &self.position]
    }
}

/// A map that also folds values along some of its axes, in chunks of `lanes * run` points.
pub struct Reduce {
    pub map: Map,
    pub kept: Vec<usize>,
    pub folded: Vec<usize>,
    /// The threads that share a chunk: a power of two.
    pub lanes: usize,
    pub run: usize,
    /// Whether neighbouring threads share a chunk. Otherwise they have neighbouring results.
    pub lanes_are_adjacent: bool,
    pub totals: Vec<Total>,
    /// What becomes of the totals, on the grid `(chunks, kept...)`.
    pub results: Map,
}

/// A value, which is folded in its own dtype.
pub type Total = (Reduction, Expr);

/// A map whose values depend on totals along the last axis of its grid.
pub struct Rows {
    pub map: Map,
    /// Each may use those before it.
    pub totals: Vec<Total>,
    /// Made once for each row.
    pub row_stores: Vec<Store>,
    /// The threads that share a row: a power of two.
    pub lanes: usize,
}

/// The running reduction along the last axis, with a thread for each `RUN` elements.
pub struct Scan {
    pub reduction: Reduction,
    pub source: View,
    /// `(runs, other axes...)`: the reduction up to the end of each run, if there are several.
    pub carries: Option<View>,
    pub target: View,
}

/// Applies updates along the last axis. The first thread of those with one index applies all of theirs, in order.
pub struct Scatter {
    pub combine: Combine,
    /// Ascending, and within the target's last axis.
    pub indices: View,
    /// For each index, the place of its update.
    pub places: View,
    pub updates: View,
    pub target: View,
}

/// How a workgroup divides its tile of sums among its threads.
#[derive(Clone, Copy)]
pub struct Tiling {
    /// The threads down and across.
    pub sides: [usize; 2],
    /// The patches that each of them has down and across.
    pub patches: [usize; 2],
    /// The terms that are in shared memory at a time.
    pub slab: usize,
}

impl Tiling {
    pub fn threads(&self) -> usize {
        self.sides[0] * self.sides[1]
    }

    /// The tile's rows, for axis 0, or its columns.
    pub fn len(&self, axis: usize) -> usize {
        self.sides[axis] * self.patches[axis] * PATCH
    }
}

/// Sums of products, tile by tile: matrix products and convolutions. The lists name axes of the grid.
pub struct Product {
    /// The axes of the sums, and then those of `depth`.
    pub dims: Vec<usize>,
    /// They have the dtype of the sums. The left does not vary along `columns`, nor the right along `rows`.
    pub operands: [Expr; 2],
    pub batch: Vec<usize>,
    pub rows: Vec<usize>,
    pub columns: Vec<usize>,
    pub depth: Vec<usize>,
    pub tiling: Tiling,
    /// What becomes of the sums. Its grid has one more axis in front, which divides the depth into equal parts.
    pub results: Map,
}

/// Weighted sums of values, whose weights come from products and are never in memory all at once: attention, and each of
/// its gradients. All that it computes is float32.
///
/// The grid is `(batch, heads, group, rows, columns)`. An operand has one more axis, and varies along the rows and the
/// group or else along the columns.
pub struct Attention {
    pub dims: [usize; 5],
    /// Each with the length of its last axis. The sums along that are the totals of `weight`.
    pub scores: Vec<([Expr; 2], usize)>,
    pub weight: Expr,
    /// The uint32 first column that has a weight in a row, and the one after its last.
    pub range: [Expr; 2],
    /// Whether values that are in no row's range may be anything.
    pub has_gaps: bool,
    /// Whether a row's weights go through a softmax. They are then multiplied by `factor`, if there is one.
    pub normalizes: bool,
    pub factor: Option<Expr>,
    pub values: Expr,
    /// Of the weighted sums. That of the scores is the same, with one patch across.
    pub tiling: Tiling,
    /// On the grid `(parts, batch, heads, group, rows, width)`, whose first axis divides the columns. The totals are the
    /// weighted sum and, after a softmax, the log-sum-exp.
    pub results: Map,
}

/// A matrix product that a library computes. The views are `(batch, rows, depth)`, `(batch, depth, columns)` and a
/// row-major `(batch, rows, columns)`. In each, the rows or the columns are contiguous, and do not overlap.
pub struct Gemm {
    pub operands: [View; 2],
    /// Contiguous, with an element for each column.
    pub bias: Option<View>,
    pub target: View,
}

impl Kernel {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Map(_) => "map",
            Self::Reduce(_) => "reduce",
            Self::Rows(_) => "rows",
            Self::Scan(_) => "scan",
            Self::Scatter(_) => "scatter",
            Self::Product(_) => "product",
            Self::Attention(_) => "attention",
        }
    }

    pub fn reads(&self) -> Vec<&View> {
        let own: Vec<_> = match self {
            Self::Map(_) => Vec::new(),
            Self::Reduce(Reduce { totals, .. }) | Self::Rows(Rows { totals, .. }) => {
                totals.iter().map(|(_, value)| value).collect()
            }
            Self::Scan(scan) => return [&scan.source].into_iter().chain(&scan.carries).collect(),
            Self::Scatter(scatter) => {
                return vec![&scatter.indices, &scatter.places, &scatter.updates, &scatter.target];
            }
            Self::Product(product) => product.operands.iter().collect(),
            Self::Attention(Attention { scores, weight, range, factor, values, .. }) => {
                scores.iter().flat_map(|(pair, _)| pair).chain([weight, values]).chain(range).chain(factor).collect()
            }
        };
        sources(own.into_iter().chain(self.stores().flat_map(Store::roots)))
    }

    pub fn writes(&self) -> Vec<&View> {
        match self {
            Self::Scan(Scan { target, .. }) | Self::Scatter(Scatter { target, .. }) => vec![target],
            _ => self.stores().map(|store| &store.target).collect(),
        }
    }

    /// How many bytes it stores.
    pub fn written_bytes(&self) -> usize {
        match self {
            Self::Map(map) => map.stores.iter().map(|store| count(&map.dims) * store.target.dtype.bytes()).sum(),
            Self::Scatter(scatter) => scatter.indices.layout.count() * scatter.target.dtype.bytes(),
            _ => self.writes().iter().map(|view| view.layout.count() * view.dtype.bytes()).sum(),
        }
    }

    fn stores(&self) -> impl Iterator<Item = &Store> {
        let (first, second): (&[_], &[_]) = match self {
            Self::Map(map)
            | Self::Product(Product { results: map, .. })
            | Self::Attention(Attention { results: map, .. }) => (&map.stores, &[]),
            Self::Reduce(reduce) => (&reduce.map.stores, &reduce.results.stores),
            Self::Rows(rows) => (&rows.map.stores, &rows.row_stores),
            Self::Scan(_) | Self::Scatter(_) => (&[], &[]),
        };
        first.iter().chain(second)
    }
}

impl Map {
    pub fn new(dims: &[usize], stores: Vec<Store>) -> Self {
        Self { dims: dims.to_vec(), stores }
    }

    pub fn roots(&self) -> impl Iterator<Item = &Expr> {
        self.stores.iter().flat_map(Store::roots)
    }

    /// The same stores, with these values in place of the totals.
    pub fn given(&self, totals: &[Expr]) -> Self {
        self.substituted(&self.dims, giving(totals))
    }

    /// The stores of some of its points, on another grid. `arrange` takes a layout from this grid to that.
    pub fn arranged(&self, arrange: impl Fn(&Layout) -> Layout) -> Self {
        let leaf = |term: &Term| match term {
            Term::Position(layout) => Some(Expr::position(arrange(&layout.broadcast(&self.dims)))),
            _ => None,
        };
        self.substituted(&arrange(&Layout::row_major(&self.dims)).dims, Substitution::new(leaf))
    }

    fn substituted(&self, dims: &[usize], mut substitution: Substitution<impl Fn(&Term) -> Option<Expr>>) -> Self {
        let store = |Store { target, position, value }: &Store| Store {
            target: target.clone(),
            position: substitution.of(position),
            value: substitution.of(value),
        };
        Self::new(dims, self.stores.iter().map(store).collect())
    }
}

/// Puts these values in place of the first totals.
pub(crate) fn giving(totals: &[Expr]) -> Substitution<impl Fn(&Term) -> Option<Expr>> {
    Substitution::new(|term: &Term| if let Term::Total(number) = term { totals.get(*number).cloned() } else { None })
}

pub(crate) fn sources<'a>(roots: impl IntoIterator<Item = &'a Expr>) -> Vec<&'a View> {
    let source = |expr: &'a Expr| match &expr.term {
        Term::Element(view) | Term::Place(view) => Some(view),
        _ => None,
    };
    Expr::in_order(roots).into_iter().filter_map(source).collect()
}

/// The reduction of no elements.
pub fn identity_of(reduction: Reduction, dtype: DType) -> Scalar {
    match reduction {
        Reduction::Sum => Scalar::Int(0),
        Reduction::Prod => Scalar::Int(1),
        _ if dtype == DType::Bool => Scalar::Bool(reduction == Reduction::Min),
        Reduction::Max if dtype.is_float() => Scalar::Float(f64::NEG_INFINITY),
        Reduction::Min if dtype.is_float() => Scalar::Float(f64::INFINITY),
        Reduction::Max => Scalar::Int(*dtype.integer_range().start()),
        Reduction::Min => Scalar::Int(*dtype.integer_range().end()),
    }
}
