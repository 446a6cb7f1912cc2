//! `cargo xtask offsets`

mod beam;
mod ruby;

use anyhow::{Context, Result, ensure};
use beamsight_harness::beam::node::Erlang;
use beamsight_harness::repository;
use beamsight_offsets::{AnyTable, Arch, generate};
use std::fs;
use std::path::{Path, PathBuf};

#[derive(Default, clap::Args)]
#[group(skip)]
#[command(group(clap::ArgGroup::new("from").multiple(true)))]
pub struct Arguments {
    /// Make one table, from this beam.smp, ruby or libruby with debug information
    #[arg(long, value_name = "FILE", group = "from", conflicts_with_all = ["source", "erl", "ruby"])]
    binary: Option<PathBuf>,
    /// Make one table, from this source tree, which is left as it is. That of a Ruby needs --ruby too
    #[arg(long, value_name = "FOLDER", group = "from")]
    source: Option<PathBuf>,
    /// Make one table, by running this erl and inferring from it
    #[arg(long, value_name = "FILE", group = "from", conflicts_with_all = ["source", "ruby"])]
    erl: Option<PathBuf>,
    /// Make one table, for this ruby: from --source, its MJIT header or its debug information
    #[arg(long, value_name = "FILE", group = "from")]
    ruby: Option<PathBuf>,
    /// The architecture to configure --source for [default: the host's]
    #[arg(long, requires = "source", conflicts_with = "ruby")]
    arch: Option<Arch>,
    /// Write the table here [default: offsets/tables/NAME.json]
    #[arg(short, long, value_name = "FILE", requires = "from")]
    output: Option<PathBuf>,
    /// Write nothing, and fail if a committed table differs
    #[arg(long)]
    pub check: bool,
    /// Only fail if Debian or conda-forge has a release without a table
    #[arg(long, exclusive = true)]
    check_releases: bool,
}

impl Arguments {
    pub fn check() -> Self {
        Self { check: true, ..Self::default() }
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    if arguments.check_releases {
        return beam::check_releases().and(ruby::check_versions());
    }
    let name = |path: &Path| {
        path.canonicalize().unwrap_or(path.into()).file_name().unwrap_or_default().to_string_lossy().into_owned()
    };
    let tables = match arguments {
        Arguments { binary: Some(path), .. } => {
            let table = || {
                let (bytes, source) = (fs::read(path)?, format!("the binary {}", name(path)));
                let beam = || anyhow::Ok(AnyTable::Beam(generate::table(&bytes, &source)?));
                ruby::from_binary(&bytes, &source).map_or_else(beam, |table| table.map(AnyTable::Ruby))
            };
            vec![table().with_context(|| format!("cannot make a table from {}", path.display()))?]
        }
        Arguments { ruby: Some(path), source, .. } => {
            vec![AnyTable::Ruby(ruby::from_installed(path, source.as_deref())?)]
        }
        Arguments { source: Some(path), arch, .. } => {
            vec![AnyTable::Beam(beam::from_source(
                path,
                arch.unwrap_or(Arch::HOST),
                &format!("the source tree {}", name(path)),
            )?)]
        }
        Arguments { erl: Some(path), .. } => vec![AnyTable::Beam(beam::infer(&Erlang::of(path)?, "an installed VM")?)],
        _ => ruby::all()?.into_iter().map(AnyTable::Ruby).chain(beam::all()?.into_iter().map(AnyTable::Beam)).collect(),
    };

    let mut stale = Vec::new();
    for table in tables {
        let path = arguments
            .output
            .clone()
            .unwrap_or_else(|| repository().join(format!("offsets/tables/{}.json", table.name())));
        if arguments.check {
            let committed =
                fs::read_to_string(&path).map_err(anyhow::Error::from).and_then(|text| Ok(AnyTable::parse(&text)?));
            let differences =
                committed.map_or_else(|error| vec![error.to_string()], |committed| committed.differences(&table));
            println!(
                "{}: {}",
                table.name(),
                if differences.is_empty() { "up to date".into() } else { differences.join("; ") }
            );
            stale.extend((!differences.is_empty()).then(|| table.name()));
        } else {
            fs::write(&path, table.to_json()).with_context(|| format!("cannot write {}", path.display()))?;
            println!("Wrote {}", path.display());
        }
    }
    ensure!(stale.is_empty(), "these tables are out of date: {}", stale.join(", "));
    Ok(())
}
