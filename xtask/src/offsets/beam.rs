//! The Erlang VM's tables.

use anyhow::{Context, Result, bail, ensure};
use beamsight_harness::beam::node::{Erlang, Node};
use beamsight_harness::beam::otp_source::{Tree, gcc_settings};
use beamsight_harness::beam::workloads;
use beamsight_harness::supply::debian::Source;
use beamsight_harness::supply::host::quietly;
use beamsight_harness::supply::{cached, conda, digest, scratch};
use beamsight_offsets::{Arch, Field, Table, generate};
use std::fs;
use std::path::Path;
use xshell::{Shell, cmd};

/// The suites whose sources give tables, each with a build of the same release on which inference must
/// give the same, and whether the suite moves.
const DEBIAN: [(&str, &str, bool); 3] =
    [("bookworm", "25.2.3", false), ("trixie", "27.3.4", false), ("forky", "29.0.1", true)];

/// The releases of which Debian has no source, as conda-forge builds them.
const INFERRED: [&str; 3] = ["24.3.4", "26.2.5", "28.5"];

pub(super) fn from_source(path: &Path, arch: Arch, source: &str) -> Result<Table> {
    ensure!(
        path.join("erts/configure").exists(),
        "{} is not an OTP source tree: it has no erts/configure. A Ruby's needs --ruby too",
        path.display()
    );
    let shell = Shell::new()?;
    let copy = |tree: &Path| quietly(cmd!(shell, "cp --archive --reflink=auto {path}/. {tree}")).map(drop);
    Ok(generate::table(&probe(arch, copy)?, source)?)
}

pub(super) fn all() -> Result<Vec<Table>> {
    let mut tables = Vec::new();
    for (suite, twin, moves) in DEBIAN {
        let both = std::thread::scope(|scope| {
            Arch::ALL.map(|arch| scope.spawn(move || from_debian(suite, arch))).map(|thread| thread.join())
        });
        let both: Result<Vec<Table>> =
            both.into_iter().map(|table| table.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect();
        match both {
            Ok(both) => tables.extend(both),
            Err(error) if moves => {
                println!("{suite}: skipped, since its source is not to be had: {error:#}")
            }
            Err(error) => return Err(error),
        }
        let inferred = from_conda(twin)?;
        let known = tables.iter().cloned().chain(Table::built_in()).find(|table| table.name() == inferred.name());
        let differences = known.context("no table was made from the source of this release")?.differences(&inferred);
        ensure!(
            differences.is_empty(),
            "DWARF and inference disagree on {}: {}",
            inferred.name(),
            differences.join("; ")
        );
        println!("{}: inference gives the same {} fields as DWARF", inferred.name(), inferred.offsets.len());
    }
    INFERRED.into_iter().map(from_conda).chain(tables.into_iter().map(Ok)).collect()
}

fn from_debian(suite: &str, arch: Arch) -> Result<Table> {
    let source = Source::find(suite, "erlang")?;
    let folder = cached(&format!("probes/{}-{arch}-{}", source.version, digest([generate::PROBE])), |folder| {
        Ok(fs::write(folder.join("probe.o"), probe(arch, |tree| source.unpack(tree))?)?)
    })?;
    Ok(generate::table(
        &fs::read(folder.join("probe.o"))?,
        &format!("Debian {suite}, source package erlang {}", source.version),
    )?)
}

/// Compiles the probe in a scratch tree, which `fill` makes.
fn probe(arch: Arch, fill: impl FnOnce(&Path) -> Result<()>) -> Result<Vec<u8>> {
    let work = scratch()?;
    let top = work.path().join("otp");
    fill(&top)?;
    Tree::configure(&top, arch, "gnu", &gcc_settings(arch)?)?.compile_with_dwarf(generate::PROBE)
}

fn from_conda(version: &str) -> Result<Table> {
    let environment = conda::environment(&[&format!("erlang={version}")])?;
    infer(&Erlang(environment.join("lib/erlang")), &format!("conda-forge, erlang {version}"))
}

pub(super) fn infer(erlang: &Erlang, source: &str) -> Result<Table> {
    let beamsight = crate::checked_binary()?;
    let mut node = Node::start(erlang, &workloads::compiled(erlang)?, &[])?;
    let reductions = node.run("calibration")?.concat();
    let (shell, pid, sudo) = (Shell::new()?, node.pid().to_string(), beamsight_harness::supply::host::sudo());
    let table = Table::parse(&quietly(cmd!(
        shell,
        "{sudo} {beamsight} offsets --pid {pid} --purger-reductions {reductions} --source {source}"
    ))?)?;
    if let Some(field) =
        Field::ALL.iter().find(|field| !field.depends_on_release() && !table.offsets.contains_key(field))
    {
        bail!("{field} could not be inferred: make the table from this release's source, with --source");
    }
    Ok(table)
}

pub(super) fn check_releases() -> Result<()> {
    let newest = Table::built_in().iter().map(|table| table.release).max().unwrap_or(0);
    for (origin, version) in
        [("Debian sid", Source::find("sid", "erlang")?.version), ("conda-forge", conda::newest("erlang")?)]
    {
        let release: u32 = version.split(|c: char| !c.is_ascii_digit()).next().unwrap_or_default().parse()?;
        ensure!(release <= newest, "{origin} has OTP {version}, which has no table: see docs/offsets.md");
        println!("{origin} has OTP {version}, and there are tables up to {newest}");
    }
    Ok(())
}
