//! Ruby's tables. No packaged Ruby has debug information, so each route compiles declarations to get some.

use anyhow::{Context, Result, bail, ensure};
use beamsight_harness::supply::debian::Source;
use beamsight_harness::supply::host::{self, quietly};
use beamsight_harness::supply::{cached, conda, digest, scratch};
use beamsight_offsets::AnyTable;
use beamsight_offsets::ruby::{Banner, Minor, Offsets, Origin, Route, Table, generate};
use std::fs;
use std::path::{Path, PathBuf};
use xshell::{Shell, cmd};

/// conda-forge's builds that have an MJIT header.
const WITH_HEADER: [&str; 4] = ["2.6.6", "2.7.2", "3.1.2", "3.2.2"];

/// A suite, its source package, and a build of that minor version on conda-forge, which lends its `config.h`.
const DEBIAN: (&str, &str, &str) = ("trixie", "ruby3.3", "3.3.6");

/// A crate of bindings, and the versions that are taken from it.
const BINDINGS: (&str, &str) = ("rbspy-ruby-structs", "0.55.0");
const FROM_BINDINGS: [&str; 2] = ["3.4.8", "4.0.6"];

/// Its bindings have no classes. Those of the versions around it are alike.
const BETWEEN: (&str, [Minor; 2]) = ("3.0.7", [Minor(2, 7), Minor(3, 1)]);

const DEBUG: [&str; 4] = ["-g", "-c", "-w", "-fno-eliminate-unused-debug-types"];

pub(super) fn all() -> Result<Vec<Table>> {
    let mut tables = Vec::new();
    for version in WITH_HEADER {
        let header = Installation::from_conda(version)?.mjit_header().context("there is no MJIT header")?;
        tables.push(table(version, Route::MjitHeader, format!("conda-forge, ruby {version}"), &from_header(&header)?)?);
    }

    let (suite, package, twin) = DEBIAN;
    let source = Source::find(suite, package)?;
    let folder = cached(&format!("probes/{package}-{}-{}", source.version, digest([generate::PROBE])), |folder| {
        let tree = scratch()?;
        source.unpack(&tree.path().join("ruby"))?;
        Ok(fs::write(folder.join("probe.o"), Installation::from_conda(twin)?.probe(&tree.path().join("ruby"))?)?)
    })?;
    let name = format!("Debian {suite}, source package {package} {}", source.version);
    tables.push(table(twin, Route::Source, name, &generate::offsets(&fs::read(folder.join("probe.o"))?)?)?);

    // The bindings are second-hand, so they must agree with Ruby's own headers wherever both are to be had.
    for (own, version) in tables.iter().zip(WITH_HEADER.into_iter().chain([twin])) {
        let theirs = from_bindings(version)?;
        let shared = own.offsets.iter().filter_map(|(field, ours)| Some((field, ours, theirs.get(field)?)));
        if let Some((field, ours, theirs)) = shared.clone().find(|(_, ours, theirs)| ours != theirs) {
            bail!("in Ruby {version}, {field} is {ours} by the headers and {theirs} by the bindings");
        }
        println!("{}: the bindings give the same {} fields as the headers", own.name(), shared.count());
    }

    let name = |version| format!("the crate {} {}, for Ruby {version}", BINDINGS.0, BINDINGS.1);
    for version in FROM_BINDINGS {
        tables.push(table(version, Route::Bindings, name(version), &from_bindings(version)?)?);
    }
    let (version, [before, after]) = BETWEEN;
    let of = |minor| {
        tables.iter().find(|table| table.version == minor).map(|table| table.offsets.clone()).unwrap_or_default()
    };
    let (mut offsets, later) = (of(before), of(after));
    offsets.retain(|field, offset| later.get(field) == Some(offset));
    offsets.extend(from_bindings(version)?);
    let source = format!("{}; classes as in {before} and {after}", name(version));
    tables.push(table(version, Route::Bindings, source, &offsets)?);
    Ok(tables)
}

/// `None` if it is no Ruby.
pub(super) fn from_binary(bytes: &[u8], source: &str) -> Option<Result<Table>> {
    let version = Banner::find(bytes)?.version;
    Some(generate::offsets(bytes).map_err(Into::into).and_then(|it| table(&version, Route::Binary, source.into(), &it)))
}

pub(super) fn from_installed(ruby: &Path, tree: Option<&Path>) -> Result<Table> {
    let installation = Installation::ask(ruby)?;
    let (version, vm) = (&installation.version, &installation.vm);
    let source = format!("an installed Ruby {version}");
    match (tree, installation.mjit_header()) {
        (Some(tree), _) => table(version, Route::Source, source, &generate::offsets(&installation.probe(tree)?)?),
        (None, Some(header)) => table(version, Route::MjitHeader, source, &from_header(&header)?),
        (None, None) => {
            let table = from_binary(&fs::read(vm)?, &source).context("it is not CRuby").and_then(|table| table);
            table.with_context(|| {
                format!("give the source tree of Ruby {version} with --source: {} will not do", vm.display())
            })
        }
    }
}

pub(super) fn check_versions() -> Result<()> {
    let version = conda::newest("ruby")?;
    let name = format!("ruby-{}", version.parse::<Minor>().map_err(anyhow::Error::msg)?);
    let known = AnyTable::built_in().iter().any(|table| table.name() == name);
    ensure!(known, "conda-forge has Ruby {version}, which has no table: see docs/offsets.md");
    println!("conda-forge has Ruby {version}, which has a table");
    Ok(())
}

fn table(version: &str, route: Route, source: String, offsets: &Offsets) -> Result<Table> {
    let table = Table::new(version.parse().map_err(anyhow::Error::msg)?, Origin { route, source }, offsets);
    table.with_context(|| format!("the debug information for Ruby {version} is incomplete"))
}

struct Installation {
    version: String,
    /// The folder that has `ruby/config.h`.
    headers: PathBuf,
    /// The shared library, or else the program.
    vm: PathBuf,
}

impl Installation {
    fn from_conda(version: &str) -> Result<Self> {
        Self::ask(&conda::environment(&[&format!("ruby={version}")])?.join("bin/ruby"))
    }

    fn ask(ruby: &Path) -> Result<Self> {
        let script = "c = RbConfig::CONFIG; puts RUBY_VERSION, c['rubyarchhdrdir'], c['ENABLE_SHARED'] == 'yes' ? \
            File.join(c[c['libdirname']], c['LIBRUBY_SO']) : RbConfig.ruby";
        let shell = Shell::new()?;
        let answer = quietly(cmd!(shell, "{ruby} --disable-gems -rrbconfig -e {script}"))?;
        let [version, headers, vm] = Vec::from_iter(answer.lines())[..] else {
            bail!("{} is not a Ruby", ruby.display())
        };
        Ok(Self { version: version.into(), headers: headers.into(), vm: vm.into() })
    }

    fn mjit_header(&self) -> Option<PathBuf> {
        Some(self.headers.join(format!("rb_mjit_min_header-{}.h", self.version))).filter(|path| path.exists())
    }

    fn probe(&self, tree: &Path) -> Result<Vec<u8>> {
        ensure!(tree.join("vm_core.h").exists(), "{} is not a Ruby source tree: it has no vm_core.h", tree.display());
        // One of the headers includes itself, which takes absolute paths.
        let (tree, work) = (tree.canonicalize()?, scratch()?);
        let probe = work.path().join("probe.c");
        fs::write(&probe, generate::PROBE)?;
        let folders = [self.headers.clone(), tree.join("include"), tree];
        compile(&probe, &folders.map(|folder| format!("-I{}", folder.display())))
    }
}

fn compile(source: &Path, options: &[String]) -> Result<Vec<u8>> {
    let (shell, work, gcc) = (Shell::new()?, scratch()?, host::require("gcc", "gcc")?);
    let object = work.path().join("probe.o");
    quietly(cmd!(shell, "{gcc} {DEBUG...} -DRUBY_EXPORT {options...} -x c {source} -o {object}"))?;
    Ok(fs::read(object)?)
}

fn from_header(header: &Path) -> Result<Offsets> {
    Ok(generate::offsets(&compile(header, &[])?)?)
}

fn from_bindings(version: &str) -> Result<Offsets> {
    let (shell, work, (name, release)) = (Shell::new()?, scratch()?, BINDINGS);
    let vendored = cached(&format!("sources/{name}-{release}"), |folder| {
        let manifest =
            format!("package.name = 'holder'\nlib.path = 'none.rs'\ndependencies.{name} = '={release}'\n[workspace]");
        shell.write_file(folder.join("Cargo.toml"), manifest)?;
        quietly(cmd!(shell, "cargo vendor --respect-source-config --manifest-path {folder}/Cargo.toml {folder}/vendor"))
            .map(drop)
    })?;
    let bindings =
        shell.read_file(vendored.join(format!("vendor/{name}/src/ruby_{}.rs", version.replace('.', "_"))))?;
    let (probe, object) = (work.path().join("probe.rs"), work.path().join("probe.o"));
    fs::write(&probe, generate::bindings_probe(&bindings))?;
    quietly(cmd!(shell, "rustc -g -Awarnings --crate-type lib --emit obj {probe} -o {object}"))?;
    Ok(generate::offsets(&fs::read(object)?)?)
}
