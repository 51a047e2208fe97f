use std::path::Path;
use std::{env, fs};

/// With `UPDATE_HEADER=1`, it writes the header instead.
#[test]
fn the_shipped_header_is_the_generated_one() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let mut generated = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(root.join("src/lib.rs"))
        .generate()
        .unwrap()
        .write(&mut generated);
    let shipped = root.join("../../python/pelton/include/pelton_plugin.h");
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&shipped, &generated).unwrap();
    }
    assert!(fs::read(shipped).unwrap() == generated, "run UPDATE_HEADER=1 cargo test -p pelton-abi");
}
