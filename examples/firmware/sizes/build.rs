fn main() {
    println!("cargo::rustc-link-arg-bin=flash-log-defmt=-Tdefmt.x");
}
