//! Training checkpoints: the stored files, every dtype, the data file, and damage at every byte.

use std::fs;
use std::path::{Path, PathBuf};

use pelton_formats::checkpoint::{self, Checkpoint};
use pelton_ir::{DType, Result, TensorType};
use pelton_tensor::Tensor;

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/ort-training").join(name)
}

fn read(path: &Path) -> Result<Checkpoint> {
    checkpoint::read(path, || Ok(path.with_extension("data")))
}

/// Gives the contents of the checkpoint's own file and of its data file.
fn written(contents: &Checkpoint, most_inline: usize) -> [Vec<u8>; 2] {
    let mut files = [Vec::new(), Vec::new()];
    let [mut own, mut data] = files.each_mut().map(|file| {
        move |piece: &[u8]| {
            file.extend_from_slice(piece);
            Ok(())
        }
    });
    checkpoint::write(contents, most_inline, &mut own, &mut data).unwrap();
    files
}

#[test]
fn onnx_runtimes_checkpoint_has_its_optimizer_and_properties() {
    let found = read(&stored("perceptron/after-five-steps")).unwrap();
    let parameters: Vec<_> = found.parameters.iter().map(|(name, (_, trains))| (&**name, *trains)).collect();
    assert_eq!(parameters, [("b1", false), ("b2", true), ("w1", true), ("w2", true)]);
    let group = &found.groups["group0"];
    assert_eq!((group.step, group.moments["w2"]["momentum1"].ty()), (5, found.parameters["w2"].0.ty()));
    let (ints, floats, texts) = found.properties;
    assert_eq!((ints["epoch"], floats["best"], &*texts["note"]), (-(1 << 40), 0.1, "naïve"));
}

#[test]
fn every_dtype_comes_back_from_either_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint");
    // The larger count makes files that are mapped. Both are odd, so that the data needs padding.
    for (count, most_inline) in [(3usize, usize::MAX), (3, 50), (3, 0), (60_001, 3 << 19)] {
        let bytes = |dtype: DType| (0..count * dtype.bytes()).map(|at| u8::from(at % 3 == 0)).collect::<Vec<_>>();
        let tensor = |dtype| Tensor::from_bytes(TensorType::new(dtype, [1, count]), &bytes(dtype)).unwrap();
        let parameters = DType::ALL.map(|dtype| (dtype.name().into(), (tensor(dtype), dtype.is_float()))).into();
        let [own, data] = written(&Checkpoint { parameters, ..Default::default() }, most_inline);
        assert_eq!(data.is_empty(), most_inline == usize::MAX);
        fs::write(&path, own).and_then(|()| fs::write(path.with_extension("data"), data)).unwrap();
        let found = read(&path).unwrap();
        for dtype in DType::ALL {
            let ((value, trains), mut contents) = (&found.parameters[dtype.name()], vec![9; count * dtype.bytes()]);
            value.read_into(&mut contents).unwrap();
            assert_eq!((value.ty(), *trains), (tensor(dtype).ty(), dtype.is_float()));
            assert!(contents == bytes(dtype), "{dtype} has changed");
        }
    }
}

#[test]
fn a_name_may_not_be_that_of_two_kinds_of_property() {
    let folder = tempfile::tempdir().unwrap();
    let (path, properties) =
        (folder.path().join("c"), ([("a".into(), 1)].into(), [("a".into(), 1.0)].into(), [].into()));
    fs::write(&path, &written(&Checkpoint { properties, ..Default::default() }, 0)[0]).unwrap();
    assert_eq!(read(&path).err().unwrap().to_string(), "it is damaged: it has 'a' twice");
}

/// The file has no trailer, so no checksum hides the damage from the parser.
#[test]
fn no_damaged_byte_panics() {
    let (folder, whole) = (tempfile::tempdir().unwrap(), fs::read(stored("perceptron/after-five-steps")).unwrap());
    let (path, mut refused) = (folder.path().join("checkpoint"), 0);
    for (at, flip) in (0..whole.len()).flat_map(|at| [(at, 0x01), (at, 0x08), (at, 0xFF)]) {
        let mut bytes = whole.clone();
        bytes[at] ^= flip;
        fs::write(&path, bytes).unwrap();
        refused += usize::from(read(&path).is_err());
    }
    assert!(refused > whole.len(), "only {refused} were refused");
}
