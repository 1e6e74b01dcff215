//! rustdoc does not see `RUSTFLAGS`, so `--cfg loom` is passed on to it here. `lib.rs` then leaves
//! the doctests out, because they do not run inside a loom model.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var_os("CARGO_CFG_LOOM").is_some() {
        println!("cargo::rustc-cfg=loom");
    }
}
