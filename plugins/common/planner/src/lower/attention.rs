//! Attention and its gradients, in tiles, and rotary embedding.

use pelton_ir::CompareOp::{Eq, Ge, Lt};
use pelton_ir::Reduction::{Max, Sum};
use pelton_ir::{AttentionOptions, Axes, BinaryOp, DType, Distribution, Dropout, Mask, Result, UnaryOp};

use super::Planner;
use super::checks::clamped;
use super::loops::random;
use super::product::THREADS_TO_FILL;
use crate::expr::Expr;
use crate::kernel::{Attention, Kernel, Map, Store, Tiling};
use crate::view::checked_count;
use crate::{Layout, View, count};

/// Wider heads, and more columns in a part, would make a thread's loops longer than some drivers allow.
const WIDEST: usize = 256;
const MOST_COLUMNS: usize = 2048;

const ROWS: usize = 3;
const COLUMNS: usize = 4;

/// Takes the query, the key and the value.
pub(super) fn suits(operands: &[View]) -> bool {
    operands.iter().all(|x| x.dtype != DType::F64 && !x.is_empty() && x.dims()[3] <= WIDEST)
}

/// The pairs of queries and keys, as the grid of a kernel. Either may be its rows.
struct Pairs<'a> {
    dims: [usize; 5],
    /// The axis of the queries, and that of the keys.
    axes: [usize; 2],
    options: AttentionOptions<&'a View>,
    scale: f64,
    causal: bool,
}

impl<'a> Pairs<'a> {
    fn new([query, key]: [&View; 2], options: &'a [View], scale: f64, causal: bool, axes: [usize; 2]) -> Self {
        let mut dims = [query.dims()[0], key.dims()[1], query.dims()[1] / key.dims()[1], 0, 0];
        (dims[axes[0]], dims[axes[1]]) = (query.dims()[2], key.dims()[2]);
        Self { dims, axes, options: AttentionOptions::parse(options, |option| option.dtype), scale, causal }
    }

    /// `(batch, heads, ...)` as `(batch, key heads, group, ...)`.
    fn grouped(&self, layout: &Layout) -> Layout {
        layout.split(1, &[self.dims[1], layout.dims[1] / self.dims[1]])
    }

    fn scores_dims(&self) -> [usize; 4] {
        [self.dims[0], self.dims[1] * self.dims[2], self.dims[self.axes[0]], self.dims[self.axes[1]]]
    }

    /// From a layout that broadcasts to `(batch, heads, queries, keys)`.
    fn arranged(&self, layout: &Layout) -> Layout {
        self.grouped(&layout.broadcast(&self.scores_dims())).spread(&self.dims, &[0, 1, 2, self.axes[0], self.axes[1]])
    }

    fn load(&self, view: &View) -> Expr {
        Expr::load(&view.with(self.arranged(&view.layout))).widened()
    }

    /// A `(batch, heads, length, width)` operand, whose length is that of the queries, for 0, or of the keys.
    fn operand(&self, x: &View, side: usize) -> Expr {
        let dims = [&self.dims[..], &x.dims()[3..]].concat();
        Expr::load(&x.with(self.grouped(&x.layout).spread(&dims, &[0, 1, 2, self.axes[side], 5]))).widened()
    }

    /// The products of each row of one operand, which has the queries' length, with each of the other.
    fn products(&self, of_queries: &View, of_keys: &View) -> ([Expr; 2], usize) {
        let mut pair = [self.operand(of_queries, 0), self.operand(of_keys, 1)];
        pair.rotate_left(self.axes[0] - ROWS);
        (pair, of_queries.dims()[3])
    }

    /// From the first total, and without the band or the causal mask.
    fn score(&self, softcap: f64) -> Expr {
        let scaled = Expr::total(0, DType::F32) * self.scale;
        let capped = if softcap > 0.0 { (scaled / softcap).unary(UnaryOp::Tanh) * softcap } else { scaled };
        self.options.masks.iter().fold(capped, |score, mask| match *mask {
            Mask::Added(addend) => score + self.load(addend),
            Mask::Selecting { visible, fill } => self.load(fill).unless(&self.load(visible), score),
        })
    }

    fn band(&self) -> Option<[Expr; 2]> {
        let keys = self.dims[self.axes[1]] as i64;
        self.options.band.map(|band| band.map(|bound| clamped(&self.load(bound), keys + 1).cast(DType::U32)))
    }

    /// The columns of each row. If the rows are keys, this leaves out the band.
    fn range(&self) -> [Expr; 2] {
        let (row, all) = (Expr::index_along(&self.dims, ROWS), [0, self.dims[COLUMNS] as i64].map(Expr::index));
        let [first, end] = self.band().filter(|_| self.axes[0] == ROWS).unwrap_or(all);
        match self.axes[0] {
            _ if !self.causal => [first, end],
            ROWS => [first, end.binary(BinaryOp::Min, row + 1)],
            _ => [row, end],
        }
    }

    /// What dropout multiplies each weight by.
    fn factor(&self) -> Result<Option<Expr>> {
        let Some(Dropout { state, kept }) = self.options.dropout else { return Ok(None) };
        checked_count(&self.scores_dims())?;
        let positions = self.arranged(&Layout::row_major(&self.scores_dims()));
        let (draw, kept) = (random(Distribution::Uniform, state, DType::F32, positions), self.load(kept));
        Ok(Some(Expr::number(0.0, DType::F32).unless(&draw.is(Lt, &kept), Expr::number(1.0, DType::F32) / &kept)))
    }

    /// A kernel without a softmax or results. `values` are this wide.
    fn kernel(&self, scores: Vec<([Expr; 2], usize)>, weight: Expr, values: Expr, width: usize) -> Attention {
        let (rows, columns) = (self.dims[2] * self.dims[ROWS], self.dims[COLUMNS]);
        let is_large = rows.min(columns) >= 64;
        let (side, slab) = if is_large { (16, 16) } else { (8, 32) };
        let tiling = Tiling { sides: [side; 2], patches: [1, width.div_ceil(4 * side).min(2)], slab };
        let (has_gaps, results) = (self.options.band.is_some() && self.axes[0] == ROWS, Map::new(&[], Vec::new()));
        let (dims, range) = (self.dims, self.range());
        Attention { dims, scores, weight, range, has_gaps, normalizes: false, factor: None, values, tiling, results }
    }
}

impl Planner<'_> {
    pub(super) fn attention(&mut self, operands: &[View], scale: f64, causal: bool, softcap: f64) -> Result<Vec<View>> {
        let ([query, key, value], options) = operands.split_first_chunk().expect("the shape rule has counted them");
        let (pairs, width) = (Pairs::new([query, key], options, scale, causal, [ROWS, COLUMNS]), value.dims()[3]);
        let y = self.allocate_heads(query.dtype, &[&query.dims()[..3], &[width]].concat())?;
        let kernel =
            pairs.kernel(vec![pairs.products(query, key)], pairs.score(softcap), pairs.operand(value, 1), width);
        let log_sum_exp = self.normalized(&pairs, Attention { factor: pairs.factor()?, ..kernel }, Some(&y))?;
        Ok(vec![y, log_sum_exp.select(0..3)])
    }

    pub(super) fn attention_grad(&mut self, operands: &[View], scale: f64, causal: bool) -> Result<Vec<View>> {
        let ([grad, query, key, value, y, log_sum_exp], options) =
            operands.split_first_chunk().expect("the shape rule has counted them");
        let pairs = |axes| Pairs::new([query, key], options, scale, causal, axes);
        let (by_query, by_key) = (pairs([ROWS, COLUMNS]), pairs([COLUMNS, ROWS]));
        let along_y = Expr::load(grad).widened() * Expr::load(y).widened();
        let expected = self.reduction(y.dims(), Axes::one(3), Sum, &along_y)?;
        let log_sum_exp = log_sum_exp.spread(expected.dims(), &[0, 1, 2]);
        let shifted = |pairs: &Pairs<'_>| pairs.score(0.0) - finite(&pairs.load(&log_sum_exp));
        // Beside a huge mask, the log-sum-exp has lost the digits that count the keys. This finds them again.
        let rest = (!by_query.options.masks.is_empty()).then(|| {
            let kernel = by_query.kernel(
                vec![by_query.products(query, key)],
                shifted(&by_query),
                Expr::number(0.0, DType::F32),
                1,
            );
            self.normalized(&by_query, kernel, None)
        });
        let rest = rest.transpose()?;

        let mut gradient = |pairs: &Pairs<'_>, of: &View, (values, side): (&View, usize), is_of_scores: bool| {
            let weight = rest.iter().fold(shifted(pairs), |score, rest| score - finite(&pairs.load(rest))).exp();
            let dropped =
                |x: Expr| Ok::<_, pelton_ir::Error>(pairs.factor()?.into_iter().fold(x, |x, factor| x * factor));
            let (mut scores, zero) = (vec![pairs.products(query, key)], Expr::number(0.0, DType::F32));
            let mut weight = if is_of_scores {
                scores.push(pairs.products(grad, value));
                let slope = weight * (dropped(Expr::total(1, DType::F32))? - pairs.load(&expected)) * scale;
                pairs.options.masks.iter().fold(slope, |slope, mask| match *mask {
                    Mask::Added(_) => slope,
                    Mask::Selecting { visible, .. } => zero.unless(&pairs.load(visible), slope),
                })
            } else {
                dropped(weight)?
            };
            if let Some([first, end]) = pairs.band().filter(|_| pairs.axes[0] == COLUMNS) {
                let own = Expr::index_along(&pairs.dims, ROWS);
                weight = weight.unless(&(own.is(Lt, first) | own.is(Ge, end)), zero);
            }
            let kernel = pairs.kernel(scores, weight, pairs.operand(values, side), of.dims()[3]);
            let (result, parts) = (self.allocate_heads(of.dtype, of.dims())?, self.fewest_parts(&kernel));
            let target = result.with(pairs.grouped(&result.layout));
            let results = Map::new(target.dims(), vec![Store::new(&target, &Expr::total(0, DType::F32))]);
            let kernel = |results| Kernel::Attention(Attention { results, ..kernel });
            self.in_parts(parts, &[(Sum, DType::F32)], results, kernel).map(|()| result)
        };
        let of_query = gradient(&by_query, query, (key, 1), true)?;
        Ok(vec![of_query, gradient(&by_key, key, (query, 0), true)?, gradient(&by_key, value, (grad, 0), false)?])
    }

    /// Launches the kernel with a softmax, and gives the log-sum-exp `(batch, heads, queries, 1)`.
    fn normalized(&mut self, pairs: &Pairs<'_>, kernel: Attention, y: Option<&View>) -> Result<View> {
        let log_sum_exp = self.allocate(DType::F32, &[&pairs.scores_dims()[..3], &[1]].concat())?;
        let targets: Vec<_> =
            [&log_sum_exp].into_iter().chain(y).map(|it| it.with(pairs.grouped(&it.layout))).collect();
        let (dims, tiling) = (targets[targets.len() - 1].dims().to_vec(), kernel.tiling);
        // A decoder's one query is little work for the GPU, unless workgroups share its keys.
        let threads = count(&dims[..2]) * count(&dims[2..4]).div_ceil(tiling.len(0)) * tiling.threads();
        let tiles = kernel.dims[COLUMNS].div_ceil(tiling.len(0));
        let parts = (THREADS_TO_FILL / threads).min(if tiles > 2 { tiles } else { 1 }).max(self.fewest_parts(&kernel));
        let stores = |targets: &[View], values: [Expr; 2]| {
            targets.iter().zip(&values).map(|(it, value)| Store::new(it, value)).collect()
        };
        let (totals, grid) = ([1, 0].map(|number| Expr::total(number, DType::F32)), [&[parts], &dims[..]].concat());
        if parts == 1 {
            let results = Map::new(&grid, stores(&targets, totals));
            self.launch(Kernel::Attention(Attention { normalizes: true, results, ..kernel }));
            return Ok(log_sum_exp);
        }
        let partials = [self.allocate(DType::F32, &[&grid[..5], &[1]].concat())?, self.allocate(DType::F32, &grid)?];
        let results = Map::new(&grid, stores(&partials, totals));
        self.launch(Kernel::Attention(Attention { normalizes: true, results, ..kernel }));

        let (grid, total) = ([&dims[..], &[parts]].concat(), |number| Expr::total(number, DType::F32));
        let [log, mixed] = partials.map(|partial| Expr::load(&partial.with_axis_last(0)));
        let share = (&log - finite(&total(0))).exp();
        let is_blind = total(0).is(Eq, f64::NEG_INFINITY);
        let targets: Vec<_> =
            targets.iter().map(|it| it.spread(&[it.dims(), &[1]].concat(), &[0, 1, 2, 3, 4])).collect();
        let values = [total(0) + total(1).unary(UnaryOp::Log), (total(2) / total(1)).unless(&is_blind, 0.0)];
        let totals = vec![(Max, log), (Sum, share.clone()), (Sum, share * mixed)];
        self.along_rows(Map::new(&grid, Vec::new()), totals, stores(&targets, values)).map(|()| log_sum_exp)
    }

    fn fewest_parts(&self, kernel: &Attention) -> usize {
        if self.target.bounds_loops { kernel.dims[COLUMNS].div_ceil(MOST_COLUMNS) } else { 1 }
    }

    /// `(batch, heads, length, width)`, with the heads of each position side by side, as the next layer reads them.
    fn allocate_heads(&mut self, dtype: DType, dims: &[usize]) -> Result<View> {
        Ok(self.allocate(dtype, &[dims[0], dims[2], dims[1], dims[3]])?.select([0, 2, 1, 3]))
    }

    pub(super) fn rotary(&mut self, x: &View, tables: [&View; 2], is_interleaved: bool) -> Result<View> {
        let (y, pairs) = (self.allocate(x.dtype, x.dims())?, tables[0].dims()[2]);
        let (step, second) = if is_interleaved { (2, 1) } else { (1, pairs as i64) };
        let halves = |view: &View| [0, second].map(|start| view.with(view.layout.slice(3, start, step, pairs)));
        let ([a, b], targets) = (halves(x).map(|half| Expr::load(&half).widened()), halves(&y));
        let [cos, sin] = tables.map(|table| Expr::load(&table.spread(targets[0].dims(), &[0, 2, 3])).widened());
        let stores =
            vec![Store::new(&targets[0], &(&a * &cos - &b * &sin)), Store::new(&targets[1], &(a * sin + b * cos))];
        self.map(Map::new(targets[0].dims(), stores));
        let rest = |view: &View| view.narrow(3, 2 * pairs, x.dims()[3] - 2 * pairs);
        self.write(&rest(&y), &Expr::load(&rest(x)));
        Ok(y)
    }
}

/// A maximum or a log-sum-exp that can be subtracted also in a row that sees nothing.
fn finite(x: &Expr) -> Expr {
    x.unless(&x.is(Eq, f64::NEG_INFINITY), 0.0)
}
