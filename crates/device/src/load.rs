use pelton_ir::{Op, TensorType};

const BYTES_PER_NANOSECOND: usize = 16;
const MULTIPLY_ADDS_PER_NANOSECOND: usize = 100;

/// What work asks of a device, roughly.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub nanoseconds: usize,
    pub bytes: usize,
}

impl Load {
    #[inline]
    pub fn of<'a>(op: &Op, operands: &[&TensorType], results: impl IntoIterator<Item = &'a TensorType>) -> Self {
        let mut results = results.into_iter().peekable();
        let Some(first) = results.peek().filter(|_| !op.is_view()) else { return Self::default() };
        let arithmetic = op.multiply_adds(operands, first) / MULTIPLY_ADDS_PER_NANOSECOND;
        let written = results.fold(0usize, |sum, ty| sum.saturating_add(ty.known_bytes()));
        // A gather reads only as much as it writes, however large its operand is.
        let read = match matches!(op, Op::Gather { .. }) {
            true => written,
            false => operands.iter().fold(0usize, |sum, ty| sum.saturating_add(ty.known_bytes())),
        };
        let moving = Self::of_moving(written.saturating_add(read));
        Self { nanoseconds: moving.nanoseconds.max(arithmetic), ..moving }
    }

    #[inline]
    pub(crate) fn of_moving(bytes: usize) -> Self {
        Self { nanoseconds: bytes / BYTES_PER_NANOSECOND, bytes }
    }
}
