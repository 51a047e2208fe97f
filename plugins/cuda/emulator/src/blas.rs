//! Stands in for cuBLASLt's product, with the conditions that its documentation sets.

use half::{bf16, f16};
use pelton_cuda_provider::driver::{Address, Gemm, Matrix};
use pelton_ir::{DType, Result, ensure};

use crate::memory::{Lane, Memory};

/// The bits that TF32 keeps of a float32.
const TF32: u32 = !0 << 13;

pub fn check(gemm @ &Gemm { dtype, m, n, k, batch, operands: [ref a, ref b], .. }: &Gemm) -> Result<()> {
    let fits = |matrix: &Matrix, rows, columns| matrix.leading >= if matrix.is_transposed { columns } else { rows };
    ensure!(
        dtype.is_float() && m * n * k * batch > 0 && fits(a, m, k) && fits(b, k, n),
        Runtime,
        "cuBLASLt refuses {gemm:?}"
    );
    Ok(())
}

pub fn multiply(memory: &mut Memory, lane: Lane, gemm: &Gemm, [a, b, bias, d]: [Address; 4]) -> Result<()> {
    let &Gemm { dtype, m, n, k, batch, ref operands, has_bias, allows_tf32 } = gemm;
    let alignments = [operands[0].alignment, operands[1].alignment, 16, 16];
    let is_aligned = [a, b, bias, d].iter().zip(alignments).all(|(address, to)| address.is_multiple_of(to as u64));
    ensure!(is_aligned && has_bias == (bias != 0), Runtime, "the addresses do not suit {gemm:?}");
    let mut read = |address, count: usize, is_rounded: bool| {
        let bytes = memory.access(Some(lane), address, count * dtype.bytes(), false)?;
        Ok::<Vec<_>, pelton_ir::Error>(bytes.chunks(dtype.bytes()).map(|it| number(it, dtype, is_rounded)).collect())
    };
    let place = |it: &Matrix, matrix: usize, row: usize, column: usize| {
        matrix * it.batch_stride + if it.is_transposed { column + row * it.leading } else { row + column * it.leading }
    };
    let left = read(a, place(&operands[0], batch - 1, m - 1, k - 1) + 1, allows_tf32)?;
    let right = read(b, place(&operands[1], batch - 1, k - 1, n - 1) + 1, allows_tf32)?;
    let bias = if has_bias { read(bias, m, false)? } else { vec![0.0; m] };
    let results = memory.access(Some(lane), d, batch * m * n * dtype.bytes(), true)?;
    for (at, result) in results.chunks_mut(dtype.bytes()).enumerate() {
        let (matrix, column, row) = (at / (m * n), at / m % n, at % m);
        let term =
            |term| left[place(&operands[0], matrix, row, term)] * right[place(&operands[1], matrix, term, column)];
        let sum = (0..k).map(term).sum::<f64>() + bias[row];
        match dtype {
            DType::F16 => result.copy_from_slice(&f16::from_f64(sum).to_ne_bytes()),
            DType::BF16 => result.copy_from_slice(&bf16::from_f64(sum).to_ne_bytes()),
            DType::F32 => result.copy_from_slice(&(sum as f32).to_ne_bytes()),
            _ => result.copy_from_slice(&sum.to_ne_bytes()),
        }
    }
    Ok(())
}

fn number(bytes: &[u8], dtype: DType, is_rounded: bool) -> f64 {
    match dtype {
        DType::F16 => f16::from_bits(bytemuck::pod_read_unaligned(bytes)).into(),
        DType::BF16 => bf16::from_bits(bytemuck::pod_read_unaligned(bytes)).into(),
        DType::F32 => {
            f32::from_bits(bytemuck::pod_read_unaligned::<u32>(bytes) & if is_rounded { TF32 } else { !0 }).into()
        }
        _ => bytemuck::pod_read_unaligned(bytes),
    }
}
