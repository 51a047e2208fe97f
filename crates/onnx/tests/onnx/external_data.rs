//! Tensors whose data is in a file beside the model.

use std::fs;
use std::path::Path;

use pelton_ir::Result;
use pelton_onnx::{Dialect, File, Supplied};

use crate::models::*;

/// Gives its one weight, of two floats, whose external data has these entries.
fn pointing(entries: &[(&str, &str)]) -> Vec<u8> {
    let entries = entries.iter().flat_map(|(key, value)| sized(13, [sized(1, key), sized(2, value)].concat()));
    let w = initializer("w", FLOAT, &[2], [entries.collect(), int(14, 1)].concat());
    model(18, &[node("y = Identity w", &[]), w, output("y", FLOAT, "2")])
}

/// Opens such a model in `root/model`. That folder and `root` both have a file `data` with the floats 1, 2 and 3.
fn open(root: &Path, entries: &[(&str, &str)]) -> Result<File> {
    fs::create_dir_all(root.join("model")).unwrap();
    ["data", "model/data"].iter().for_each(|name| fs::write(root.join(name), raw(&[1.0, 2.0, 3.0])).unwrap());
    fs::write(root.join("model/m.onnx"), pointing(entries)).unwrap();
    File::open(&root.join("model/m.onnx"), Supplied::default())
}

#[test]
fn the_offset_and_the_length_are_optional() {
    let root = tempfile::tempdir().unwrap();
    assert_eq!(run(open(root.path(), &[("location", "data")]).unwrap(), &[]), [1.0, 2.0]);
    let entries = [("location", "./sub/../data"), ("offset", "4"), ("length", "8")];
    assert_eq!(run(open(root.path(), &entries).unwrap(), &[]), [2.0, 3.0]);
}

#[test]
fn a_bad_entry_is_named() {
    let root = tempfile::tempdir().unwrap();
    let absolute = root.path().join("data");
    for (entry, cause) in [
        (("offset", "8"), "needs 8 bytes from byte 8"),
        (("offset", "18446744073709551615"), "perhaps cut short"),
        (("offset", "-4"), "not a count of bytes"),
        (("length", "12"), "takes 8 bytes, but it has 12"),
        (("location", "absent"), "is missing"),
        (("location", "../data"), "outside the model's folder"),
        (("location", absolute.to_str().unwrap()), "outside the model's folder"),
    ] {
        assert_says(&open(root.path(), &[("location", "data"), entry]).err().unwrap().to_string(), cause);
    }
    assert_says(&refusal(&pointing(&[])), "has no location");
}

#[cfg(unix)]
#[test]
fn a_link_may_not_lead_out_of_the_folder() {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir(root.path().join("model")).unwrap();
    std::os::unix::fs::symlink("../data", root.path().join("model/link")).unwrap();
    assert_says(&open(root.path(), &[("location", "link")]).err().unwrap().to_string(), "outside the model's folder");
}

#[test]
fn a_model_given_as_bytes_needs_its_data_supplied() {
    let bytes = pointing(&[("location", "data")]);
    assert_says(&refusal(&bytes), "load the model by its path");
    let supplied = Supplied { files: vec![("./data".into(), raw(&[8.0, 9.0]))], ..Default::default() };
    assert_eq!(run(File::from_bytes(&bytes, None, supplied).unwrap(), &[]), [8.0, 9.0]);
}

#[test]
fn an_imported_model_never_reads_its_files_again() {
    let root = tempfile::tempdir().unwrap();
    let file = open(root.path(), &[("location", "data")]).unwrap();
    root.close().unwrap();
    let bytes = saved(&file.reimported(Supplied::default()).unwrap());
    assert_eq!(run(import(&bytes, Dialect::Standard).unwrap(), &[]), [1.0, 2.0]);
}
