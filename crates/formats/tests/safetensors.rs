//! Safetensors files without Python, with the `safetensors` crate as the reference.

use std::io::Cursor;
use std::path::Path;

use pelton_formats::safetensors::{Contents, Dtype, Item, Reader};
use pelton_tensor::Tensor;
use safetensors::SafeTensors;

#[test]
fn a_stored_checkpoint_opens() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/version2.safetensors");
    let reader = Reader::open(&path).unwrap();
    assert_eq!(reader.tensor("model.layer.weight").unwrap().to_vec::<f32>().unwrap(), [1.0, -2.5, 0.125, 3.0]);
    assert!(reader.structure().unwrap().unwrap().starts_with(r#"{"dict":[["model","#));
}

#[test]
fn the_reference_reads_what_is_written() {
    let item = Item::of(Tensor::from_slice(&[1u16, 2, 515], [3usize, 1]).unwrap()).unwrap();
    let (contents, mut file) = (Contents { tensors: [("w".into(), item)].into(), metadata: [].into() }, Vec::new());
    contents.write(&mut Cursor::new(&mut file)).unwrap();
    let read = SafeTensors::deserialize(&file).unwrap().tensor("w").unwrap();
    assert_eq!((read.dtype(), read.shape(), read.data()), (Dtype::U16, &[3, 1][..], &[1, 0, 2, 0, 3, 2][..]));
}
