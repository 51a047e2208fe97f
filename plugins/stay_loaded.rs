fn main() {
    // Rust's runtime leaves a destructor with each thread that has called in, so the code must outlive `dlclose`.
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    }
}
