//! Builds the emulator against musl, as on Alpine. Debian has no C++ library for musl, and zig does.

use super::otp_source::Tree;
use crate::beam::node::Erlang;
use crate::supply::debian::Source;
use crate::supply::host::quietly;
use crate::supply::{cached, pypi, scratch};
use anyhow::Result;
use beamsight_offsets::Arch;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use xshell::{Shell, cmd};

const ZIG: &str = "0.14.1";
const FLAGS: &str = "-O2 -g0 -fPIC -fomit-frame-pointer -fno-sanitize=undefined -Wno-date-time";

/// The zig project publishes its toolchain as a Python package.
fn zig() -> Result<PathBuf> {
    let folder = pypi::installed(&[&format!("ziglang=={ZIG}")])?;
    Ok(folder.join("ziglang/zig"))
}

/// The path of a `beam.smp` that links dynamically to musl, built from the suite's source.
///
/// The build runs a code generator that it cannot make for this machine: `same_release` lends its own.
pub(super) fn emulator(suite: &str, arch: Arch, same_release: &Erlang) -> Result<PathBuf> {
    let source = Source::find(suite, "erlang")?;
    let folder = cached(&format!("musl/erlang-{}-{arch}", source.version), |folder| {
        let (shell, work, zig) = (Shell::new()?, scratch()?, zig()?);
        let work = work.path();
        let mut settings = Vec::new();
        let compile = |driver| format!("{driver} -target {arch}-linux-musl");
        for (name, tool) in [
            ("CC", compile("cc")),
            ("CXX", compile("c++")),
            ("LD", compile("cc")),
            ("AR", "ar".into()),
            ("RANLIB", "ranlib".into()),
        ] {
            let script = work.join(name);
            let cache = format!("ZIG_GLOBAL_CACHE_DIR='{0}/zig' ZIG_LOCAL_CACHE_DIR='{0}/zig'", work.display());
            fs::write(&script, format!("#!/bin/sh\n{cache} exec '{}' {tool} \"$@\"\n", zig.display()))?;
            fs::set_permissions(&script, fs::Permissions::from_mode(0o755))?;
            settings.push(format!("{name}={}", script.display()));
        }
        // zig links musl statically unless some shared object is on the link line.
        let (compiler, empty) = (work.join("CC"), work.join("libempty.so"));
        fs::write(work.join("empty.c"), "")?;
        quietly(cmd!(shell, "sh {compiler} -shared -o {empty} {work}/empty.c"))?;
        settings.extend([
            format!("CFLAGS={FLAGS}"),
            format!("CXXFLAGS={FLAGS}"),
            format!("LDFLAGS=-Wl,--as-needed {}", empty.display()),
        ]);

        let top = work.join("otp");
        source.unpack(&top)?;
        let tree = Tree::configure(&top, arch, "musl", &settings)?;
        // zig cannot make the precompiled header, and the sources include the plain one anyway.
        let makefile = fs::read_to_string(tree.makefile())?;
        let skip = |line: &str| {
            if line.starts_with("$(ASMJIT_PCH_OBJ):") {
                format!("{line}\n\ttrue\nunused:\n")
            } else {
                format!("{line}\n")
            }
        };
        fs::write(tree.makefile(), makefile.lines().map(skip).collect::<String>())?;
        let generator = format!("YCF_EXECUTABLE_PATH={}", same_release.programs()?.join("yielding_c_fun").display());
        tree.make(&[generator.clone(), "generate".into()])?;
        tree.make(&[generator, "ERTS_SKIP_DEPEND=false".into(), "DEP_CC=true".into(), "DEP_CXX=true".into()])?;
        fs::copy(top.join("bin").join(&tree.target).join("beam.smp"), folder.join("beam.smp"))?;
        Ok(())
    })?;
    Ok(folder.join("beam.smp"))
}
