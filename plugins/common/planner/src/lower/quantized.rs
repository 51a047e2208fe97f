//! Weights that are quantized in blocks. A product decodes each code as it reads it.

use pelton_ir::{BinaryOp, DType, Decoding, Reduction, Result, Scalar, Scheme, UnaryOp};

use super::product::{THIN, of_sums};
use super::{Planner, resized};
use crate::expr::Expr;
use crate::kernel::{Map, Store};
use crate::{Layout, View, count};

/// From so many rows on, decoding the matrix once costs little beside a library's product with it.
const MANY_ROWS: usize = 64;

/// The numbers of a matrix, on a grid of which three axes are its outputs, its blocks and the bytes of a block.
struct Decoder<'a> {
    scheme: Scheme,
    parts: &'a [View],
    byte: Expr,
    scale: Expr,
    /// The zero point or the offset, where there is one.
    base: Expr,
}

impl<'a> Decoder<'a> {
    fn new(scheme: Scheme, parts: &'a [View], dims: &[usize], axes: [usize; 3]) -> Self {
        let of_block = |part: &View| Expr::load(&part.spread(dims, &axes[..2])).widened();
        let scale = of_block(&parts[1]);
        let base = match scheme.decoding {
            Decoding::Centered | Decoding::Table => Expr::number(f64::from(1 << (scheme.bits - 1)), scale.dtype),
            Decoding::Offsets => of_block(&parts[2]),
            Decoding::ZeroPoints => {
                let bit = Expr::index_along(dims, axes[1]) * scheme.bits as i64;
                let row = Expr::position(parts[2].select([0]).spread(dims, &axes[..1]).layout);
                let byte = bit.binary(BinaryOp::Shr, 3) * Expr::index(parts[2].layout.strides[1]);
                field(&Expr::element(&parts[2], &(row + byte)), &(bit & 7), scheme.bits).cast(scale.dtype)
            }
        };
        Self { scheme, parts, byte: Expr::load(&parts[0].spread(dims, &axes)), scale, base }
    }

    /// That of the code with this uint32 place in its byte.
    fn number(&self, place: &Expr) -> Expr {
        let code = field(&self.byte, &(place * self.scheme.bits as i64), self.scheme.bits);
        match self.scheme.decoding {
            Decoding::Centered | Decoding::ZeroPoints => (code.cast(self.scale.dtype) - &self.base) * &self.scale,
            Decoding::Offsets => code.cast(self.scale.dtype) * &self.scale + &self.base,
            Decoding::Table => Expr::load_along(&self.parts[2], 0, &code) * &self.scale,
        }
    }
}

fn field(byte: &Expr, shift: &Expr, bits: usize) -> Expr {
    byte.cast(DType::U32).binary(BinaryOp::Shr, shift) & ((1 << bits) - 1)
}

/// The blocks of a row, the bytes of a block, and the codes of a byte.
fn cuts(Scheme { bits, block, inputs, .. }: Scheme) -> [usize; 3] {
    [inputs.div_ceil(block), block * bits / 8, 8 / bits]
}

impl Planner<'_> {
    pub(super) fn dequantize(&mut self, scheme: Scheme, parts: &[View], dtype: DType) -> Result<View> {
        let dims = [&parts[0].dims()[..1], &cuts(scheme)].concat();
        let number = Decoder::new(scheme, parts, &dims, [0, 1, 2]).number(&Expr::index_along(&dims, 3));
        let padded = self.compute(&dims, &number.cast(dtype))?;
        Ok(padded.with(Layout::row_major(&[dims[0], count(&dims[1..])])).narrow(1, 0, scheme.inputs))
    }

    pub(super) fn quantized_linear(
        &mut self,
        scheme: Scheme,
        x: &View,
        operands: &[View],
        [transposed, rounds]: [bool; 2],
        epilogue: &Map,
    ) -> Result<()> {
        let ((parts, bias), dtype) = (operands.split_at(scheme.parts()), x.dtype);
        let x = &if rounds { self.rounded(x, scheme.block)? } else { x.clone() };
        let last = x.layout.rank() - 1;
        let rows = count(&x.dims()[..last]);
        let is_for_library = self
            .target
            .least_gemm
            .is_some_and(|least| rows >= MANY_ROWS && count(&epilogue.dims) * scheme.inputs >= least);
        if transposed || is_for_library || !scheme.inputs.is_multiple_of(scheme.block) {
            let (matrix, wide) = (self.dequantize(scheme, parts, DType::F32)?, Expr::load(x).widened());
            let x = if x.dtype == DType::F32 { x.clone() } else { self.compute(x.dims(), &wide)? };
            let epilogue = epilogue.given(&[Expr::total(0, DType::F32).cast(dtype)]);
            return self.linear(
                &x,
                &if transposed { matrix.select([1, 0]) } else { matrix },
                bias.first(),
                DType::F32,
                &epilogue,
            );
        }

        let (cuts, epilogue) = (cuts(scheme), of_sums(epilogue, dtype, bias.first(), last));
        let dims = [&epilogue.dims[..], &cuts].concat();
        let axes: Vec<_> = (0..dims.len()).filter(|&axis| axis != last).collect();
        let x = x.with(x.layout.split(last, &cuts)).spread(&dims, &axes);
        let (places, own) = (dims.len() - 1, [last, last + 1, last + 2]);
        if rows > THIN {
            let number = Decoder::new(scheme, parts, &dims, own).number(&Expr::index_along(&dims, places));
            return self.contract(&dims, [Expr::load(&x).widened(), number], epilogue);
        }
        // A thread takes all the codes of a byte at once, so that it reads the byte and the scale only once.
        let decoder = Decoder::new(scheme, parts, &dims[..places], own);
        let term = |place: usize| {
            Expr::load(&x.narrow(places, place, 1).select(0..places)).widened()
                * decoder.number(&Expr::index(place as i64))
        };
        let sum = (1..cuts[2]).fold(term(0), |sum, place| sum + term(place));
        self.reduce(Map::new(&dims[..places], Vec::new()), &own[1..], vec![(Reduction::Sum, sum)], epilogue.stores)
    }

    /// Float32 numbers, with each block of the last axis rounded to 255 levels from minus to plus its largest magnitude.
    fn rounded(&mut self, x: &View, block: usize) -> Result<View> {
        let made = self.once(x, format!("rounded in blocks of {block}"), |planner| {
            let last = x.layout.rank() - 1;
            let (len, blocks) = (x.dims()[last], x.dims()[last].div_ceil(block));
            let padded = planner.pad(x, &[[0, blocks * block - len]], Scalar::Int(0))?;
            let result = planner.allocate(DType::F32, &resized(x.dims(), last, blocks * block))?;
            let [source, target] = [&padded, &result].map(|view| view.with(view.layout.split(last, &[blocks, block])));
            let (element, largest) = (Expr::load(&source).widened(), Expr::total(0, DType::F32));
            let inverse = (Expr::number(127.0, DType::F32) / &largest).binary(BinaryOp::Min, f64::from(f32::MAX));
            let store = Store::new(&target, &((&element * inverse).unary(UnaryOp::Round) * (largest / 127.0)));
            let totals = vec![(Reduction::Max, element.unary(UnaryOp::Abs))];
            planner.along_rows(Map::new(target.dims(), vec![store]), totals, Vec::new())?;
            Ok(vec![result.narrow(last, 0, len)])
        });
        Ok(made?.remove(0))
    }
}
