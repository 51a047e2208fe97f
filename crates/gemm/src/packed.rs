//! A right factor that is packed whole, so that many products share the work of packing it.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::pool;

use crate::formats::is_term;
use crate::{Kernel, Matrix, WeightFormat, spans};

const ELEMENTS_PER_TASK: usize = 1 << 15;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    OutOfMemory(#[from] OutOfMemory),
    #[error("a weight that was packed as {packed} cannot be read as {wanted}; pack it again")]
    Mismatch { packed: String, wanted: String },
}

/// What the layout of a packed weight depends on.
#[derive(Clone, Copy, PartialEq)]
struct Label {
    format: &'static str,
    kernel: &'static str,
    shape: [usize; 2],
}

impl Label {
    fn new<F: WeightFormat>(kernel: &Kernel<F::Decoded>, shape: [usize; 2]) -> Self {
        Self { format: F::NAME, kernel: kernel.name, shape }
    }

    fn text(self) -> String {
        format!("{} {:?} for the {} kernel", self.format, self.shape, self.kernel)
    }
}

/// A right factor as panels that follow one another, in the format that it was given in. The last panel is padded to
/// whole vectors.
pub struct PackedWeight {
    label: Label,
    bytes: Scratch<u8>,
}

impl PackedWeight {
    /// Packs a matrix.
    pub fn of<F: WeightFormat>(kernel: &'static Kernel<F::Decoded>, b: Matrix<F>) -> Result<Self, OutOfMemory> {
        if !is_term::<F>() {
            return Self::from_fn(kernel, [b.rows, b.cols], |row, col| b.get(row, col));
        }
        Self::from_panels::<F::Decoded>(kernel, [b.rows, b.cols], |cols, panel| {
            kernel.pack(b.block(0..b.rows, cols.clone()).cast(), panel, kernel.padded(cols.len()));
        })
    }

    /// Packs the matrix of `shape` whose elements `element(row, col)` gives.
    pub fn from_fn<F: WeightFormat>(
        kernel: &'static Kernel<F::Decoded>,
        shape: [usize; 2],
        element: impl Fn(usize, usize) -> F + Sync,
    ) -> Result<Self, OutOfMemory> {
        Self::from_panels::<F>(kernel, shape, |cols, panel| {
            let width = kernel.padded(cols.len());
            panel.fill(F::zeroed());
            // Taking a few rows at a time suits the caches whether the source lies by rows or by columns.
            for rows in spans(0..shape[0], 8) {
                for (at, col) in cols.clone().enumerate() {
                    rows.clone().for_each(|row| panel[row * width + at] = element(row, col));
                }
            }
        })
    }

    /// Packs a matrix of `[terms, cols]` in any format. `fill` is called on the pool, with the columns of each panel
    /// and the memory for it, which holds arbitrary values.
    pub fn from_panels<F: WeightFormat>(
        kernel: &'static Kernel<F::Decoded>,
        shape @ [terms, cols]: [usize; 2],
        fill: impl Fn(Range<usize>, &mut [F]) + Sync,
    ) -> Result<Self, OutOfMemory> {
        let mut bytes = Scratch::<u8>::new(F::stored_len(terms, kernel.padded(cols)).saturating_mul(size_of::<F>()))?;
        let (panel_cols, panel_len) = (kernel.panel_cols(), F::stored_len(terms, kernel.panel_cols()).max(1));
        pool::for_each_chunk(
            cast_slice_mut(&mut bytes),
            ELEMENTS_PER_TASK.next_multiple_of(panel_len),
            |at, panels| {
                let columns = spans(at / panel_len * panel_cols..cols, panel_cols);
                panels.chunks_mut(panel_len).zip(columns).for_each(|(panel, cols)| fill(cols, panel));
            },
        );
        Ok(Self { label: Label::new::<F>(kernel, shape), bytes })
    }

    /// The name of its format.
    pub fn format(&self) -> &'static str {
        self.label.format
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Lends it to a product. It is an error if it was packed in another format or shape, or for another kernel.
    pub fn panels<F: WeightFormat>(
        &self,
        kernel: &'static Kernel<F::Decoded>,
        shape: [usize; 2],
    ) -> Result<Panels<'_, F>, Error> {
        let wanted = Label::new::<F>(kernel, shape);
        if self.label != wanted {
            return Err(Error::Mismatch { packed: self.label.text(), wanted: wanted.text() });
        }
        Ok(Panels { kernel, data: cast_slice(&self.bytes), shape, first_term: 0 })
    }
}

/// The panels of a [`PackedWeight`] whose format has been checked, from some term and some panel on.
#[derive(Clone, Copy)]
pub struct Panels<'a, F: WeightFormat> {
    pub(crate) kernel: &'static Kernel<F::Decoded>,
    data: &'a [F],
    /// That of the whole weight.
    pub(crate) shape: [usize; 2],
    first_term: usize,
}

impl<'a, F: WeightFormat> Panels<'a, F> {
    /// Leaves out the first terms and columns. The columns must be whole panels.
    pub(crate) fn skip(self, terms: usize, cols: usize) -> Self {
        Self { data: &self.data[F::stored_len(self.shape[0], cols)..], first_term: self.first_term + terms, ..self }
    }

    /// All the memory from one term of the panel of `cols` on.
    pub(crate) fn starting_at(self, term: usize, cols: &Range<usize>) -> &'a [F] {
        &self.skip(0, cols.start).data[F::stored_len(self.first_term + term, self.kernel.padded(cols.len()))..]
    }

    /// The memory of some terms of the panel of `cols`.
    pub(crate) fn part(self, terms: &Range<usize>, cols: &Range<usize>) -> &'a [F] {
        &self.starting_at(terms.start, cols)[..F::stored_len(terms.len(), self.kernel.padded(cols.len()))]
    }

    /// The memory that is read after some terms of a panel, and is as long: the next terms, or else the next panel.
    pub(crate) fn after(self, terms: &Range<usize>, cols: &Range<usize>) -> &'a [F] {
        let rest = self.starting_at(terms.end, cols);
        &rest[..rest.len().min(F::stored_len(terms.len(), self.kernel.padded(cols.len())))]
    }

    /// Decodes some terms of the panel of `cols`.
    pub(crate) fn decode(self, terms: &Range<usize>, cols: &Range<usize>, to: &mut [F::Decoded]) {
        let width = self.kernel.padded(cols.len());
        let panel = &self.skip(0, cols.start).data[..F::stored_len(self.shape[0], width)];
        F::decode_panel(self.kernel, panel, self.first_term + terms.start..self.first_term + terms.end, width, to);
    }
}
