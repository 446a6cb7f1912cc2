//! Packages of any Debian suite and architecture, unpacked without root and without touching the system.
//!
//! apt runs on a private state, and checks each download against the suite's signed index.

use super::host::{self, quietly};
use super::{cached, digest, scratch};
use anyhow::{Context, Result};
use beamsight_offsets::Arch;
use std::fs;
use std::path::{Path, PathBuf};
use xshell::{Shell, cmd};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// Indices are fetched again after this many days, since files leave the mirror.
const INDEX_DAYS: u64 = 7;

pub fn arch_name(arch: Arch) -> &'static str {
    match arch {
        Arch::X86_64 => "amd64",
        Arch::Aarch64 => "arm64",
    }
}

/// `$BEAMSIGHT_DEBIAN_MIRROR`, or the one that the system uses.
fn mirror(shell: &Shell) -> Result<String> {
    if let Ok(mirror) = std::env::var("BEAMSIGHT_DEBIAN_MIRROR") {
        return Ok(mirror);
    }
    let format = "$(REPO_URI)";
    let sources = quietly(cmd!(shell, "apt-get indextargets --no-release-info --format {format}"))?;
    let found = sources.lines().find(|uri| uri.ends_with("/debian/"));
    Ok(found.context("apt has no Debian mirror on this system: set BEAMSIGHT_DEBIAN_MIRROR to one")?.into())
}

pub struct Suite {
    shell: Shell,
    options: Vec<String>,
    name: String,
    arch: Arch,
}

impl Suite {
    pub fn open(name: &str, arch: Arch) -> Result<Self> {
        Self::with_index(name, arch, "deb")
    }

    fn with_index(name: &str, arch: Arch, kind: &str) -> Result<Self> {
        let shell = Shell::new()?;
        let architecture = arch_name(arch);
        let options = |state: &Path| -> Vec<String> {
            let paths = [
                ("State::Lists", "lists"),
                ("State::Status", "status"),
                ("Etc::SourceList", "sources.list"),
                ("Etc::SourceParts", "none"),
                ("Etc::PreferencesParts", "none"),
                ("Cache", "cache"),
            ];
            let paths = paths.map(|(key, path)| format!("-oDir::{key}={}", state.join(path).display()));
            let others = [
                format!("-oAPT::Architecture={architecture}"),
                format!("-oAPT::Architectures={architecture}"),
                "-oAcquire::Languages=none".into(),
                "-oDebug::NoLocking=1".into(),
                "-oAPT::Sandbox::User=root".into(),
                "-oAcquire::Retries=3".into(),
            ];
            [&paths[..], &others].concat()
        };
        let week = std::time::UNIX_EPOCH.elapsed()?.as_secs() / (INDEX_DAYS * 86_400);
        let state = cached(&format!("apt/{week}/{name}-{architecture}-{kind}"), |state| {
            if !Path::new(KEYRING).exists() {
                host::install("debian-archive-keyring")?;
            }
            ["lists/partial", "cache/archives/partial", "none"]
                .iter()
                .try_for_each(|folder| fs::create_dir_all(state.join(folder)))?;
            fs::write(state.join("status"), "")?;
            // The oldest suite's index is no longer renewed.
            fs::write(
                state.join("sources.list"),
                format!("{kind} [signed-by={KEYRING} check-valid-until=no] {} {name} main\n", mirror(&shell)?),
            )?;
            let options = options(state);
            quietly(cmd!(shell, "apt-get {options...} --error-on=any update")).map(drop)
        })?;
        Ok(Self { options: options(&state), shell, name: name.into(), arch })
    }

    /// Lines that name each file with its hash, for `packages` and all that they need.
    fn closure(&self, packages: &[String]) -> Result<Vec<String>> {
        let options = &self.options;
        let listing = quietly(cmd!(
            self.shell,
            "apt-get {options...} -qq --print-uris --no-install-recommends install {packages...}"
        ))?;
        Ok(listing.lines().filter_map(|line| Some(line.split_once(' ')?.1.to_owned())).collect())
    }

    /// A folder with `packages` unpacked in it, and with `with_dependencies` all that they need.
    pub fn unpack(&self, packages: &[String], with_dependencies: bool) -> Result<PathBuf> {
        let mut files = self.closure(packages)?;
        let package = |file: &String| file.split('_').next().unwrap_or_default().to_owned();
        files.retain(|file| with_dependencies || packages.contains(&package(file)));
        cached(&format!("debian/{}-{}-{}-{}", self.name, self.arch, packages[0], digest(&files)), |folder| {
            let downloads = scratch()?;
            let (options, names) = (&self.options, files.iter().map(package));
            let _inside = self.shell.push_dir(downloads.path());
            quietly(cmd!(self.shell, "apt-get {options...} download {names...}"))?;
            // As on any Debian since 12, these are links into /usr.
            for name in ["bin", "sbin", "lib", "lib64"] {
                fs::create_dir_all(folder.join("usr").join(name))?;
                std::os::unix::fs::symlink(format!("usr/{name}"), folder.join(name))?;
            }
            self.shell.read_dir(".")?.iter().try_for_each(|archive| extract(archive, folder))
        })
    }

    pub fn version(&self, package: &str) -> Result<String> {
        self.field(package, "Version")
    }

    fn field(&self, package: &str, name: &str) -> Result<String> {
        let options = &self.options;
        let record = quietly(cmd!(self.shell, "apt-cache {options...} --no-all-versions show {package}"))?;
        Ok(record.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).unwrap_or_default().into())
    }

    /// The image of the suite's cloud kernel, which has NVMe and ext4 built in.
    pub fn kernel(&self) -> Result<PathBuf> {
        // The image is in the last of a chain of packages, whose length differs between suites.
        let mut package = format!("linux-image-cloud-{}", arch_name(self.arch));
        while let Some(next) = (self.field(&package, "Depends")?.split([',', ' ']))
            .find(|name| name.starts_with("linux-image-") || name.starts_with("linux-binary-"))
        {
            package = next.into();
        }
        let folder = cached(&format!("kernels/{package}-{}", digest([self.field(&package, "SHA256")?])), |folder| {
            let (downloads, options) = (scratch()?, &self.options);
            let _inside = self.shell.push_dir(downloads.path());
            quietly(cmd!(self.shell, "apt-get {options...} download {package}"))?;
            extract_kernel(&self.shell.read_dir(".")?[0], &folder.join("vmlinuz"))
        })?;
        Ok(folder.join("vmlinuz"))
    }
}

fn extract(archive: &Path, folder: &Path) -> Result<()> {
    let shell = Shell::new()?;
    let pipeline = "dpkg-deb --fsys-tarfile \"$0\" | tar -x --keep-directory-symlink --no-same-owner --exclude=./usr/share/doc --exclude=./usr/share/man --exclude=./usr/share/locale -C \"$1\"";
    quietly(cmd!(shell, "bash -o pipefail -c {pipeline} {archive} {folder}")).map(drop)
}

/// Copies the kernel out of a .deb.
pub fn extract_kernel(archive: &Path, image: &Path) -> Result<()> {
    let (shell, folder) = (Shell::new()?, scratch()?);
    extract(archive, folder.path())?;
    let unpacked = folder.path();
    let found = quietly(cmd!(shell, "find {unpacked} -type f -name vmlinuz*"))?;
    fs::copy(found.lines().next().with_context(|| format!("{} has no vmlinuz", archive.display()))?, image)?;
    Ok(())
}

/// A source package.
pub struct Source {
    package: String,
    pub version: String,
    suite: Suite,
    /// Of the upstream tarball.
    pub digest: String,
}

impl Source {
    pub fn find(suite: &str, package: &str) -> Result<Self> {
        let suite = Suite::with_index(suite, Arch::HOST, "deb-src")?;
        let options = &suite.options;
        let listing = quietly(cmd!(suite.shell, "apt-get {options...} -qq --print-uris source {package}"))?;
        let file = |suffix: &str| {
            listing
                .lines()
                .filter_map(|line| line.split_once(' '))
                .map(|(_, file)| file)
                .find(|file| file.contains(suffix))
        };
        let (description, tarball) =
            file(".dsc ").zip(file(".orig.tar.")).with_context(|| format!("the suite has no source of {package}"))?;
        let version = description
            .trim_start_matches(&format!("{package}_"))
            .split(".dsc")
            .next()
            .unwrap_or_default()
            .replace("%2b", "+");
        Ok(Self { package: package.into(), version, digest: digest([tarball]), suite })
    }

    /// Unpacks it, with Debian's patches, as the new folder `tree`.
    pub fn unpack(&self, tree: &Path) -> Result<()> {
        self.extract(tree, None)
    }

    pub fn unpack_unpatched(&self, tree: &Path) -> Result<()> {
        self.extract(tree, Some("--skip-patches"))
    }

    fn extract(&self, tree: &Path, option: Option<&str>) -> Result<()> {
        let (shell, options, package) = (&self.suite.shell, &self.suite.options, &self.package);
        let downloads = cached(&format!("sources/{package}-{}", self.version), |folder| {
            let _inside = shell.push_dir(folder);
            quietly(cmd!(shell, "apt-get {options...} source --download-only {package}")).map(drop)
        })?;
        let description = shell
            .read_dir(downloads)?
            .into_iter()
            .find(|path| path.extension().is_some_and(|extension| extension == "dsc"));
        let (description, dpkg_source) =
            (description.context("no .dsc file came")?, host::require("dpkg-source", "dpkg-dev")?);
        quietly(cmd!(shell, "{dpkg_source} --no-check --no-copy {option...} --extract {description} {tree}")).map(drop)
    }
}

/// What runs a program of the unpacked `root` with that root's own libraries, once the program's path is appended.
pub fn loader(root: &Path) -> Result<[PathBuf; 3]> {
    let libraries = root.join(format!("usr/lib/{}-linux-gnu", Arch::HOST));
    let is_loader =
        |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("ld-linux"));
    let loader = Shell::new()?.read_dir(&libraries)?.into_iter().find(is_loader).context("the root has no loader")?;
    Ok([loader, "--library-path".into(), libraries])
}
