//! Buffers over a file give what copies of its bytes give, at any offset.

mod graphs;

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use pelton_cpu::map_file;
use pelton_device::Buffer;
use pelton_ir::{Composite, Convolution, DType, Op, Shape, Sliding, TensorType, UnaryOp};
use pelton_runtime::file::MappedFile;
use smallvec::smallvec;

use self::graphs::{bind, cpu, graph, op};

fn float(dims: &[usize]) -> TensorType {
    TensorType::new(DType::F32, dims.iter().copied().collect::<Shape>())
}

/// Small whole numbers, so that sums are exact in any order.
fn numbers(ty: &TensorType) -> Vec<u8> {
    (0..ty.known_elements()).flat_map(|at| ((at * at / 3 % 11) as f32 - 5.0).to_ne_bytes()).collect()
}

/// The file is written over and deleted at once, which must do no harm.
fn mapped(name: &str, bytes: &[u8]) -> Arc<MappedFile> {
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::write(&path, bytes).unwrap();
    let file = MappedFile::new(File::open(&path).unwrap()).unwrap();
    fs::write(&path, b"something else").and_then(|()| fs::remove_file(path)).unwrap();
    file
}

fn bytes_of(buffer: &dyn Buffer, ty: &TensorType) -> Vec<u8> {
    let mut bytes = vec![0; ty.known_bytes()];
    cpu().download(buffer, &mut bytes).unwrap();
    bytes
}

#[test]
fn products_and_other_readers_see_the_files_values() {
    let sliding = Sliding { stride: 1, dilation: 1, pad_before: 1, pad_after: 1 };
    let cases: [(Op, &[usize], &[usize]); 6] = [
        (Op::MatMul, &[1, 600], &[600, 70]),
        (Op::MatMul, &[3, 5, 3000], &[3000, 70]),
        (Op::MatMul, &[2, 7, 90], &[2, 90, 70]),
        (Composite::Linear.into(), &[1, 90], &[200, 90]),
        (Composite::Linear.into(), &[600, 90], &[200, 90]),
        (Op::Conv(Convolution { axes: smallvec![sliding], groups: 1 }), &[1, 40, 50], &[70, 40, 3]),
    ];
    for (product, x, weight) in cases {
        let (x, weight) = (float(x), float(weight));
        let program = bind(graph(&[x.clone().into(), weight.clone().into()], |b, v| {
            vec![op(b, product.clone(), v), op(b, Op::Unary(UnaryOp::Neg), &v[1..])]
        }));
        let run = |weight| {
            let results = program.run(&mut [cpu().upload(&x, &numbers(&x)).unwrap(), weight], &()).unwrap();
            results.iter().map(|result| bytes_of(&*result.buffer, &result.ty)).collect::<Vec<_>>()
        };
        let expected = run(cpu().upload(&weight, &numbers(&weight)).unwrap());
        for offset in [0, 3, 4, 4098] {
            let file = mapped("products", &[vec![0; offset], numbers(&weight)].concat());
            let buffer = map_file(&file, offset, &weight, true).unwrap();
            assert!([buffer.clone(), buffer.clone(), buffer].map(run).iter().all(|found| *found == expected));
            assert_eq!(file[offset..], numbers(&weight), "even the last holder does not write to it");
        }
    }
}

#[test]
fn what_the_file_does_not_hold_is_refused() {
    let file = mapped("refused", &[2; 20_000]);
    let refusal = |offset, ty| map_file(&file, offset, &ty, true).err().unwrap().to_string();
    assert!(refusal(1, float(&[5000])).contains("beyond the end of a file of 20000 bytes"));
    assert!(refusal(usize::MAX, float(&[1])).contains("beyond the end"));
    assert!(refusal(0, TensorType::new(DType::Bool, [20_000usize])).contains("0 or 1"));
    assert!(map_file(&mapped("empty", &[]), 0, &float(&[0]), true).is_ok());
}
