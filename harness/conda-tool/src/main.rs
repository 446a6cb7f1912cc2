//! Installs packages from conda-forge, for machines that have no micromamba.
//!
//! The harness builds and runs this program (see `harness/src/supply/conda.rs`). It is a workspace of its own so that
//! the rattler crates, with their 300 dependencies, are compiled only where they are needed.

use anyhow::{Context, Result, bail};
use rattler::install::Installer;
use rattler::package_cache::PackageCache;
use rattler_conda_types::{Channel, ChannelConfig, MatchSpec, ParseStrictness, RepoDataRecord, Subdir};
use rattler_repodata_gateway::Gateway;
use rattler_solve::resolvo::Solver;
use rattler_solve::{SolverImpl, SolverTask};
use rattler_virtual_packages::{VirtualPackageOverrides, VirtualPackages};
use std::path::Path;

const USAGE: &str = "usage: conda-tool CACHE COMMAND

CACHE is a folder for the index and the downloads. A SPEC is a name with an optional version, such as ruby=3.4.8.

  create PREFIX SPEC...   install the packages, and all that they depend on, into the folder PREFIX
  unpack PREFIX SPEC      install the newest matching package alone into the folder PREFIX
  newest SPEC             print the newest matching version";

fn main() -> Result<()> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, which public downloads do not need")]
    let cryptography = rustls::crypto::ring::default_provider();
    if cryptography.install_default().is_err() {
        bail!("cannot set up TLS");
    }
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let arguments = Vec::from_iter(arguments.iter().map(String::as_str));
    tokio::runtime::Builder::new_multi_thread().enable_all().build()?.block_on(run(&arguments))
}

async fn run(arguments: &[&str]) -> Result<()> {
    let [cache, command @ ..] = arguments else { bail!(USAGE) };
    let forge = CondaForge::new(Path::new(cache))?;
    match command {
        ["create", prefix, specs @ ..] if !specs.is_empty() => forge.install(prefix, forge.solve(specs).await?).await,
        ["unpack", prefix, spec] => forge.install(prefix, vec![forge.newest(spec).await?]).await,
        ["newest", spec] => {
            println!("{}", forge.newest(spec).await?.package_record.version);
            Ok(())
        }
        _ => bail!(USAGE),
    }
}

/// The conda-forge channel, at the address that rattler knows for it.
struct CondaForge {
    channel: Channel,
    /// The parts of the channel whose packages run on this machine.
    subdirs: [Subdir; 2],
    /// Downloads the channel's index, and answers queries from it.
    gateway: Gateway,
    downloads: PackageCache,
}

impl CondaForge {
    fn new(cache: &Path) -> Result<Self> {
        let platform = Subdir::current().context("conda has no packages for this kind of machine")?;
        Ok(Self {
            channel: Channel::from_name("conda-forge", &ChannelConfig::default_with_root_dir(cache.into())),
            subdirs: [platform, Subdir::NoArch],
            gateway: Gateway::builder().with_cache_dir(cache.join("index")).finish(),
            downloads: PackageCache::new(cache.join("packages")),
        })
    }

    /// The latest build of the newest version that matches `spec`.
    async fn newest(&self, spec: &str) -> Result<RepoDataRecord> {
        let found = self.gateway.query([self.channel.clone()], self.subdirs, [parse(spec)?]).await?;
        let newest = found.iter().flatten().max_by_key(|record| {
            let package = &record.package_record;
            (&package.version, package.build_number)
        });
        newest.cloned().with_context(|| format!("conda-forge has no {spec}"))
    }

    /// A set of packages that satisfies `specs` and each other's dependencies.
    async fn solve(&self, specs: &[&str]) -> Result<Vec<RepoDataRecord>> {
        let specs = specs.iter().copied().map(parse).collect::<Result<Vec<_>>>()?;
        let candidates =
            self.gateway.query([self.channel.clone()], self.subdirs, specs.clone()).recursive(true).await?;
        // Packages state what they need of the machine, such as a glibc version, as dependencies on virtual packages.
        let machine = VirtualPackages::detect(&VirtualPackageOverrides::default(), None)?;
        let virtual_packages = machine.into_generic_virtual_packages().collect();
        let task = SolverTask { specs, virtual_packages, ..SolverTask::from_iter(candidates.iter()) };
        Ok(Solver.solve(task)?.records)
    }

    /// Downloads `packages` and links them into `prefix`. The path that a package has built in is replaced by `prefix`.
    async fn install(&self, prefix: &str, packages: Vec<RepoDataRecord>) -> Result<()> {
        Installer::new().with_package_cache(self.downloads.clone()).install(prefix, packages).await?;
        Ok(())
    }
}

fn parse(spec: &str) -> Result<MatchSpec> {
    MatchSpec::from_str(spec, ParseStrictness::Lenient).with_context(|| format!("`{spec}` does not name a package"))
}
