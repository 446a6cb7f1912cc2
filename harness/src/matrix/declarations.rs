//! Reads `vm-images/`. A mistake is reported with its file and line.

use crate::{beam, ruby};
use anyhow::{Context, Result, anyhow};
use beamsight_offsets::Arch;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use toml::Spanned;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DebianKernel {
    pub suite: String,
    /// Whether it comes from a suite that moves, and so may be missing.
    #[serde(default)]
    pub optional: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Root {
    pub suite: String,
    pub packages: Vec<String>,
}

#[derive(Clone, Debug)]
pub enum Kernel {
    Host,
    Debian(DebianKernel),
    /// Given with `--kernel`.
    Image(PathBuf),
}

#[derive(Clone, Debug)]
pub enum Runtime {
    Beam(beam::Runtime),
    Ruby(ruby::Runtime),
}

impl Runtime {
    /// Its name, and the version that has a table of its own.
    pub fn version(&self) -> String {
        match self {
            Self::Beam(runtime) => format!("OTP {}", runtime.release),
            Self::Ruby(runtime) => format!("Ruby {}", runtime.version),
        }
    }

    pub fn libc(&self) -> &'static str {
        match self {
            Self::Beam(runtime) => runtime.libc(),
            Self::Ruby(runtime) => runtime.libc(),
        }
    }

    pub fn is_optional(&self) -> bool {
        match self {
            Self::Beam(runtime) => runtime.optional,
            Self::Ruby(runtime) => matches!(runtime.from, ruby::Origin::Nowhere),
        }
    }

    fn archs(&self) -> Vec<Arch> {
        match self {
            Self::Beam(runtime) => runtime.archs(),
            Self::Ruby(runtime) => runtime.archs(),
        }
    }

    fn root(&self) -> Option<&Spanned<String>> {
        match self {
            Self::Beam(runtime) => runtime.root.as_ref(),
            Self::Ruby(runtime) => runtime.root.as_ref(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Cell {
    pub arch: Arch,
    pub kernel_name: String,
    pub kernel: Kernel,
    pub runtime_name: String,
    pub runtime: Runtime,
    pub root: Option<Root>,
    /// Tells it from the plain cell of the same kernel and runtime.
    pub variant: Option<String>,
    pub flags: Vec<String>,
    pub offline_cpu: bool,
    pub peer: bool,
    pub thorough: bool,
    pub trace: bool,
    pub wall: bool,
    pub memory: bool,
    pub machine: bool,
    pub ptrace: bool,
    pub default: bool,
}

impl Cell {
    /// Whether its clock is the host's. Any other guest counts instructions, and so does not notice a busy host.
    pub fn runs_in_real_time(&self) -> bool {
        matches!(self.kernel, Kernel::Host) || self.machine
    }

    pub fn name(&self) -> String {
        let variant = self.variant.as_ref().map(|variant| format!("-{variant}")).unwrap_or_default();
        format!("{}-{}-{}{variant}", self.arch, self.kernel_name, self.runtime_name)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DeclaredCell {
    arch: Spanned<Arch>,
    kernel: Spanned<String>,
    runtime: Spanned<String>,
    variant: Option<String>,
    #[serde(default)]
    flags: Vec<String>,
    #[serde(default)]
    offline_cpu: bool,
    #[serde(default)]
    peer: bool,
    #[serde(default)]
    thorough: bool,
    #[serde(default)]
    trace: bool,
    #[serde(default)]
    wall: bool,
    #[serde(default)]
    memory: bool,
    #[serde(default)]
    machine: bool,
    #[serde(default)]
    ptrace: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DeclaredRuntimes {
    erlang: BTreeMap<String, beam::Runtime>,
    ruby: BTreeMap<String, ruby::Runtime>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DeclaredCells {
    default: Vec<DeclaredCell>,
    full: Vec<DeclaredCell>,
}

struct Document {
    path: PathBuf,
    text: String,
}

impl Document {
    fn read<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<(Self, T)> {
        let path = folder.join(name);
        let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let document = Self { path, text };
        let value = toml::from_str(&document.text)
            .map_err(|error| document.mistake(error.span().unwrap_or_default(), error.message()))?;
        Ok((document, value))
    }

    fn mistake(&self, span: Range<usize>, message: &str) -> anyhow::Error {
        let line = self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count() + 1;
        anyhow!("{}:{line}: {}", self.path.display(), message.trim())
    }

    fn look_up<T: Clone>(&self, kind: &str, name: &Spanned<String>, known: &BTreeMap<String, T>) -> Result<T> {
        let names = || known.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        let missing =
            || self.mistake(name.span(), &format!("there is no {kind} `{}`, only {}", name.get_ref(), names()));
        known.get(name.get_ref()).cloned().ok_or_else(missing)
    }
}

pub struct Declarations {
    pub runtimes: BTreeMap<String, Runtime>,
    /// Those that are declared, and then every other pair of a kernel and a runtime that can be built.
    pub cells: Vec<Cell>,
}

impl Declarations {
    pub fn of_repository() -> Result<Self> {
        Self::read(&crate::repository().join("vm-images"))
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let (_, debian): (_, BTreeMap<String, DebianKernel>) = Document::read(folder, "kernels.toml")?;
        let (_, roots): (_, BTreeMap<String, Root>) = Document::read(folder, "roots.toml")?;
        let (runtimes_file, DeclaredRuntimes { erlang, ruby }) = Document::read(folder, "runtimes.toml")?;
        let erlang = erlang.into_iter().map(|(name, runtime)| (name, Runtime::Beam(runtime)));
        let runtimes: BTreeMap<_, _> =
            erlang.chain(ruby.into_iter().map(|(name, it)| (name, Runtime::Ruby(it)))).collect();
        let (file, declared): (_, DeclaredCells) = Document::read(folder, "cells.toml")?;
        let kernels: BTreeMap<_, _> = debian
            .into_iter()
            .map(|(name, kernel)| (name, Kernel::Debian(kernel)))
            .chain([("host".into(), Kernel::Host)])
            .collect();
        let plain = |arch, kernel_name: &str, runtime_name: &str| {
            let runtime = runtimes[runtime_name].clone();
            let root = runtime.root().map(|root| runtimes_file.look_up("root", root, &roots)).transpose()?;
            let (kernel, kernel_name, runtime_name) =
                (kernels[kernel_name].clone(), kernel_name.into(), runtime_name.into());
            anyhow::Ok(Cell {
                arch,
                kernel_name,
                kernel,
                runtime_name,
                runtime,
                root,
                variant: None,
                flags: Vec::new(),
                offline_cpu: false,
                peer: false,
                thorough: false,
                trace: false,
                wall: false,
                memory: false,
                machine: false,
                ptrace: false,
                default: false,
            })
        };

        let mut cells: Vec<Cell> = Vec::new();
        for (default, cell) in [(true, declared.default), (false, declared.full)]
            .into_iter()
            .flat_map(|(default, cells)| cells.into_iter().map(move |cell| (default, cell)))
        {
            let DeclaredCell {
                arch,
                kernel,
                runtime,
                variant,
                flags,
                offline_cpu,
                peer,
                thorough,
                trace,
                wall,
                memory,
                machine,
                ptrace,
            } = cell;
            file.look_up("kernel", &kernel, &kernels)?;
            file.look_up("runtime", &runtime, &runtimes)?;
            let cell = Cell {
                variant,
                flags,
                offline_cpu,
                peer,
                thorough,
                trace,
                wall,
                memory,
                machine,
                ptrace,
                default,
                ..plain(*arch.get_ref(), kernel.get_ref(), runtime.get_ref())?
            };
            let problem = if !cell.runtime.archs().contains(&cell.arch) {
                Some(format!("`{}` is not to be had for {}", cell.runtime_name, cell.arch))
            } else if cell.root.is_none() && !matches!(cell.kernel, Kernel::Host) {
                Some(format!("`{}` has no root, so it runs only on the host", cell.runtime_name))
            } else if cell.machine && matches!((&cell.kernel, &cell.runtime), (Kernel::Host, _) | (_, Runtime::Beam(_)))
            {
                Some("a cell marked `machine` needs a guest and a Ruby".into())
            } else {
                cells
                    .iter()
                    .any(|other| other.name() == cell.name())
                    .then(|| format!("`{}` is declared twice: give one a variant", cell.name()))
            };
            if let Some(problem) = problem {
                return Err(file.mistake(arch.span(), &problem));
            }
            cells.push(cell);
        }

        for (runtime_name, runtime) in runtimes.iter().filter(|(_, runtime)| runtime.root().is_some()) {
            for (arch, kernel_name) in runtime
                .archs()
                .into_iter()
                .flat_map(|arch| kernels.keys().filter(|name| *name != "host").map(move |name| (arch, name)))
            {
                let is_pair = |cell: &Cell| {
                    (cell.arch, &cell.kernel_name, &cell.runtime_name) == (arch, kernel_name, runtime_name)
                        && cell.flags.is_empty()
                        && !cell.machine
                        && !cell.ptrace
                };
                if !cells.iter().any(is_pair) {
                    cells.push(plain(arch, kernel_name, runtime_name)?);
                }
            }
        }
        Ok(Self { runtimes, cells })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads the repository's declarations with one edit, which is made on the line that the error must name.
    fn error_after(name: &str, from: &str, to: &str) -> String {
        let folder = tempfile::tempdir().unwrap();
        let mut line = 0;
        for file in ["kernels.toml", "roots.toml", "runtimes.toml", "cells.toml"] {
            let mut text = std::fs::read_to_string(crate::repository().join("vm-images").join(file)).unwrap();
            if file == name {
                line = text.lines().position(|line| line.contains(from)).unwrap() + 1;
                text = text.replacen(from, to, 1);
            }
            std::fs::write(folder.path().join(file), text).unwrap();
        }
        let error = Declarations::read(folder.path()).err().unwrap().to_string();
        error
            .strip_prefix(&format!("{}:{line}: ", folder.path().join(name).display()))
            .unwrap_or_else(|| panic!("{error}"))
            .into()
    }

    #[test]
    fn mistakes_are_reported_with_their_file_and_line() {
        assert!(
            error_after("cells.toml", "kernel = \"5.10\"", "kernel = \"5.1\"")
                .starts_with("there is no kernel `5.1`, only 5.10,")
        );
        assert!(error_after("cells.toml", "arch = \"aarch64\"", "arch = \"arm\"").contains("`arm`"));
        assert!(
            error_after("runtimes.toml", "root = \"bookworm\"", "root = \"sarge\"")
                .starts_with("there is no root `sarge`")
        );
        assert!(error_after("kernels.toml", "suite =", "suit =").contains("`suit`"));
        assert!(
            error_after(
                "cells.toml",
                "arch = \"x86_64\", kernel = \"host\", runtime = \"conda-24\"",
                "arch = \"aarch64\", kernel = \"host\", runtime = \"conda-24\""
            )
            .contains("not to be had")
        );
    }

    #[test]
    fn the_default_set_has_every_release_both_archs_both_libcs_and_an_offline_cpu() {
        let mut cells = Declarations::of_repository().unwrap().cells;
        cells.retain(|cell| cell.default);
        let rubies = ["2.6", "2.7", "3.0", "3.1", "3.2", "3.3", "3.4", "4.0"].map(|version| format!("Ruby {version}"));
        for version in (24..=29).map(|release| format!("OTP {release}")).chain(rubies) {
            assert!(cells.iter().any(|cell| cell.runtime.version() == version), "{version}");
        }
        for start in ["aarch64-5.10-", "x86_64-6.12-"] {
            assert!(cells.iter().any(|cell| cell.name().starts_with(start)), "{start}");
        }
        assert!(cells.iter().any(|cell| cell.runtime.libc() == "musl") && cells.iter().any(|cell| cell.offline_cpu));
        assert!(cells.iter().any(|cell| cell.machine));
    }
}
