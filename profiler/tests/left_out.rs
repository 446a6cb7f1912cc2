//! Not a test. It says what a plain `cargo test` does not run.

fn main() {
    // `cargo xtask test` passes this, and leaves out nothing.
    if !std::env::args().any(|argument| argument == "--include-ignored") {
        eprintln!(
            "Left out, since they need root or downloads: the tests that are marked as ignored, the end-to-end tests\n\
             in harness/tests, and the accuracy matrix. `cargo xtask test` runs them all.\n"
        );
    }
}
