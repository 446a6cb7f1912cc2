//! Builds the Rubies that nobody packages. Only the interpreter is built, with no extension or library.

use crate::supply::debian::{Source, Suite};
use crate::supply::host::{self, quietly};
use crate::supply::programs::Toolchain;
use crate::supply::{cached, conda, scratch};
use anyhow::Result;
use beamsight_offsets::Arch;
use std::path::{Path, PathBuf};
use xshell::{Shell, cmd};

/// It generates sources during the build.
const BASE_RUBY: &str = "ruby=3.3.6";

/// The suite of the musl that guests have.
const MUSL_SUITE: &str = "bookworm";

/// As `configure` does by default.
pub(super) fn statically(suite: &str, package: &str) -> Result<PathBuf> {
    build(suite, package, "static", Arch::HOST, |_| Ok(Vec::new()))
}

/// With a shared library, as on Alpine.
pub(super) fn for_musl(suite: &str, package: &str, arch: Arch) -> Result<PathBuf> {
    build(suite, package, "musl", arch, |work| {
        let (shell, specs) = (Shell::new()?, work.join("musl.specs"));
        let root = Suite::open(MUSL_SUITE, arch)?.unpack(&["musl-dev".into(), "musl".into()], false)?;
        let original = shell.read_file(root.join(format!("usr/lib/{arch}-linux-musl/musl-gcc.specs")))?;
        shell.write_file(&specs, original.replace("/usr/", &format!("{}/usr/", root.display())))?;
        // Atomics must be inline, since libgcc's outlined atomics need glibc.
        let atomics = if arch == Arch::Aarch64 { "-mno-outline-atomics" } else { "" };
        Ok(vec![
            // A build machine unlike the host makes it a cross build, which runs nothing that it made.
            format!("--build={}-pc-linux-gnu", Arch::HOST),
            format!("--host={arch}-unknown-linux-musl"),
            format!("CC={} {atomics} -specs {}", Toolchain::for_arch(arch)?.linker()?.display(), specs.display()),
            "--enable-shared".into(),
            "cross_compiling=yes".into(),
        ])
    })
}

/// A folder with `bin/ruby`, and any library in `lib`, both stripped.
fn build(
    suite: &str,
    package: &str,
    kind: &str,
    arch: Arch,
    settings: impl Fn(&Path) -> Result<Vec<String>>,
) -> Result<PathBuf> {
    let source = Source::find(suite, package)?;
    cached(&format!("runtimes/{package}-{}-{kind}-{arch}", source.version), |folder| {
        let (shell, work, make) = (Shell::new()?, scratch()?, host::require("make", "make")?);
        let (top, base) = (work.path().join("ruby"), conda::environment(&[BASE_RUBY])?.join("bin/ruby"));
        // Debian's patches are left out, since they would force `configure` to be generated again.
        source.unpack_unpatched(&top)?;
        shell.change_dir(&top);
        let (settings, jobs) = (settings(work.path())?, host::cores().to_string());
        let options = "--enable-load-relative --disable-rubygems --disable-yjit --disable-rjit --without-gmp optflags=-O2 debugflags=-g0".split(' ');
        quietly(cmd!(shell, "./configure --with-baseruby={base} {options...} {settings...}"))?;
        quietly(cmd!(shell, "{make} -j{jobs} ruby"))?;

        let strip = if arch == Arch::HOST { "strip".into() } else { format!("{arch}-linux-gnu-strip") };
        let (bin, lib) = (shell.create_dir(folder.join("bin"))?, shell.create_dir(folder.join("lib"))?);
        quietly(cmd!(shell, "{strip} -o {bin}/ruby ruby"))?;
        for name in quietly(cmd!(shell, "find . -maxdepth 1 -name libruby*.so.*"))?.lines() {
            quietly(cmd!(shell, "{strip} -o {lib}/{name} {name}"))?;
        }
        Ok(())
    })
}
