//! The six kinds of launch from which every operation is built, in no particular language.
//!
//! None has an empty grid, and each bounds the steps of one thread: drivers cut long loops short, or reset the GPU.

use pelton_ir::{Combine, DType, Reduction, Scalar};

use crate::View;
use crate::expr::{Expr, Term};

/// Of a workgroup, in all kernels but [`Product`].
pub const THREADS: usize = 128;
/// The elements that one thread folds in turn. Trees do the rest, which keeps the rounding of long sums small.
pub const RUN: usize = 16;

pub enum Kernel {
    Map(Map),
    Reduce(Reduce),
    Rows(Rows),
    Scan(Scan),
    Scatter(Scatter),
    Product(Product),
}

/// One thread for each point.
pub struct Map {
    pub dims: Vec<usize>,
    pub stores: Vec<Store>,
}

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

/// A map that also folds values along some of its axes, in chunks of `lanes * RUN` points.
pub struct Reduce {
    pub map: Map,
    pub kept: Vec<usize>,
    pub folded: Vec<usize>,
    /// The threads that share a chunk: a power of two.
    pub lanes: usize,
    /// Whether neighbouring threads share a chunk. Otherwise they have neighbouring results.
    pub lanes_are_adjacent: bool,
    /// Their targets are `(chunks, kept...)`.
    pub totals: Vec<Total>,
}

pub struct Total {
    pub reduction: Reduction,
    /// Folded in its own dtype.
    pub value: Expr,
    pub target: View,
}

/// A map whose values depend on totals along the last axis of its grid.
pub struct Rows {
    pub map: Map,
    /// Each may use those before it.
    pub totals: Vec<(Reduction, Expr)>,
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

/// Sums of products, tile by tile: matrix products and convolutions. The lists name axes of the operands.
pub struct Product {
    /// Both have the target's axes but the first, and then those of `depth`. The left does not vary along `columns`,
    /// nor the right along `rows`.
    pub operands: [View; 2],
    pub batch: Vec<usize>,
    pub rows: Vec<usize>,
    pub columns: Vec<usize>,
    pub depth: Vec<usize>,
    /// A workgroup is a square of threads with this side. Each has `PATCH` rows and columns of the tile.
    pub side: usize,
    pub accumulator: DType,
    /// Its first axis divides the depth into equal parts.
    pub target: View,
}

impl Product {
    pub const PATCH: usize = 4;

    pub fn count(&self, axes: &[usize]) -> usize {
        self.operands[0].layout.select(axes.iter().copied()).count()
    }

    pub fn tiles(&self, axes: &[usize]) -> usize {
        self.count(axes).div_ceil(self.side * Self::PATCH)
    }
}

impl Kernel {
    pub fn reads(&self) -> Vec<&View> {
        match self {
            Self::Map(map) => sources(map.roots()),
            Self::Reduce(reduce) => sources(reduce.roots()),
            Self::Rows(Rows { map, totals, row_stores, .. }) => {
                let totals = totals.iter().map(|(_, value)| value);
                sources(totals.chain(map.roots()).chain(row_stores.iter().flat_map(Store::roots)))
            }
            Self::Scan(scan) => [&scan.source].into_iter().chain(&scan.carries).collect(),
            Self::Scatter(scatter) => vec![&scatter.indices, &scatter.places, &scatter.updates, &scatter.target],
            Self::Product(product) => product.operands.iter().collect(),
        }
    }

    pub fn writes(&self) -> Vec<&View> {
        match self {
            Self::Map(map) => map.targets().collect(),
            Self::Reduce(Reduce { map, totals, .. }) => {
                map.targets().chain(totals.iter().map(|total| &total.target)).collect()
            }
            Self::Rows(Rows { map, row_stores, .. }) => {
                map.targets().chain(row_stores.iter().map(|store| &store.target)).collect()
            }
            Self::Scan(Scan { target, .. })
            | Self::Scatter(Scatter { target, .. })
            | Self::Product(Product { target, .. }) => vec![target],
        }
    }
}

impl Map {
    pub fn roots(&self) -> impl Iterator<Item = &Expr> {
        self.stores.iter().flat_map(Store::roots)
    }

    fn targets(&self) -> impl Iterator<Item = &View> {
        self.stores.iter().map(|store| &store.target)
    }
}

impl Reduce {
    pub fn roots(&self) -> impl Iterator<Item = &Expr> {
        self.map.roots().chain(self.totals.iter().map(|total| &total.value))
    }
}

fn sources<'a>(roots: impl Iterator<Item = &'a Expr>) -> Vec<&'a View> {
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
