//! Configuring and making parts of an OTP source tree. Only `erts` is ever built.

use crate::supply::host::{self, quietly};
use anyhow::{Result, ensure};
use beamsight_offsets::Arch;
use std::path::{Path, PathBuf};
use xshell::{Shell, cmd};

pub struct Tree {
    shell: Shell,
    top: PathBuf,
    /// The name of the configuration, which is also that of its folders.
    pub target: String,
}

impl Tree {
    /// Configures the tree at `top` in place. `settings` are `configure`'s, such as `CC=...`.
    pub fn configure(top: &Path, arch: Arch, libc: &str, settings: &[String]) -> Result<Self> {
        ensure!(
            top.join("erts/configure").exists(),
            "{} is not an OTP source tree: it has no erts/configure",
            top.display()
        );
        for (program, package) in [("make", "make"), ("perl", "perl"), ("g++", "g++")] {
            host::require(program, package)?;
        }
        let shell = Shell::new()?;
        shell.set_var("ERL_TOP", top);
        shell.change_dir(top.join("erts"));
        let build = format!("{}-pc-linux-gnu", Arch::HOST);
        let target =
            if arch == Arch::HOST && libc == "gnu" { build.clone() } else { format!("{arch}-unknown-linux-{libc}") };
        let options =
            "--enable-jit --enable-builtin-zlib --disable-pgo --disable-sctp --without-termcap --without-javac"
                .split(' ');
        quietly(cmd!(
            shell,
            "./configure --build={build} --host={target} {options...} erl_xcomp_sysroot={top} {settings...}"
        ))?;
        // The top-level configure, which takes far longer, would make this.
        let output = shell.read_file(top.join("make/output.mk.in"))?.replace("@DEFAULT_VERBOSITY@", "0");
        shell.write_file(top.join("make/output.mk"), output)?;
        shell.set_var("OVERRIDE_TARGET", &target);
        Ok(Self { shell, top: top.into(), target })
    }

    /// Runs the emulator's makefile.
    pub fn make(&self, arguments: &[String]) -> Result<()> {
        let (target, jobs) = (&self.target, host::cores().to_string());
        quietly(cmd!(self.shell, "make -j{jobs} -C emulator -f {target}/Makefile TARGET={target} FLAVOR=jit TYPE=opt ERTS_SKIP_DEPEND=true {arguments...}")).map(drop)
    }

    pub fn makefile(&self) -> PathBuf {
        self.top.join("erts/emulator").join(&self.target).join("Makefile")
    }

    /// Compiles `source` with the emulator's own flags and full debug information, and returns the object.
    pub fn compile_with_dwarf(&self, source: &str) -> Result<Vec<u8>> {
        let target = &self.target;
        let headers =
            ["opt/jit/erl_alloc_types.h", "opt/jit/erl_bif_table.h", "opt/jit/beam_opcodes.h", "erl_version.h"];
        self.make(&headers.map(|header| format!("{target}/{header}")))?;
        self.shell.write_file("emulator/probe.c", source)?;
        let rule =
            "--eval=probe: ; $(CC) $(CFLAGS) $(INCLUDES) -O0 -g -fno-lto -fno-eliminate-unused-debug-types -c probe.c";
        self.make(&[rule.into(), "probe".into()])?;
        Ok(self.shell.read_binary_file("emulator/probe.o")?)
    }
}

/// `configure`'s settings for Debian's GCC for `arch`.
pub fn gcc_settings(arch: Arch) -> Result<Vec<String>> {
    if arch == Arch::HOST {
        return Ok(Vec::new());
    }
    let prefix = format!("{arch}-linux-gnu");
    host::require_cross_compiler(arch)?;
    Ok([("CC", "gcc"), ("CXX", "g++"), ("LD", "gcc"), ("AR", "ar"), ("RANLIB", "ranlib")]
        .map(|(name, tool)| format!("{name}={prefix}-{tool}"))
        .into())
}
