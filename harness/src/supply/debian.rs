//! Packages of any Debian suite and architecture, unpacked without root and without touching the system.
//!
//! apt runs with its own lists, sources and cache, in a folder of our cache. It checks each download against the
//! suite's signed index.

use super::host::{self, quietly};
use super::{cached, digest, scratch};
use anyhow::{Context, Result};
use beamsight_offsets::Arch;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;
use xshell::{Shell, cmd};

/// The keys that sign Debian's indices. Ubuntu has them too, in the package `debian-archive-keyring`.
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// How long an index is used before it is fetched again. An old index lists files that have left the mirror.
const INDEX_LIFETIME: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// Debian's name for `arch`.
pub fn arch_name(arch: Arch) -> &'static str {
    match arch {
        Arch::X86_64 => "amd64",
        Arch::Aarch64 => "arm64",
    }
}

/// The environment variable that overrides the mirror.
pub const MIRROR_VARIABLE: &str = "BEAMSIGHT_DEBIAN_MIRROR";

/// The address of a Debian mirror: `$BEAMSIGHT_DEBIAN_MIRROR`, or else the one that the system's apt uses, or else
/// (as on Ubuntu) the default of `debootstrap`.
fn mirror(shell: &Shell) -> Result<String> {
    if let Some(mirror) = std::env::var(MIRROR_VARIABLE).ok().filter(|mirror| !mirror.is_empty()) {
        return Ok(mirror);
    }
    if let Some(mirror) = system_mirror(shell)? {
        return Ok(mirror);
    }
    if host::find("debootstrap").is_none() {
        // apt knows whose a source is only once it has fetched the source's lists, and a fresh image has none.
        host::update_package_lists();
        if let Some(mirror) = system_mirror(shell)? {
            return Ok(mirror);
        }
    }
    let script = fs::read_to_string(host::require("debootstrap", "debootstrap")?)?;
    let mirror = debootstrap_mirror(&script);
    Ok(mirror.context("neither apt nor debootstrap knows a Debian mirror: set BEAMSIGHT_DEBIAN_MIRROR to one")?.into())
}

/// The source of the system's apt that is Debian's main archive, as opposed to its security archive or a vendor's.
fn system_mirror(shell: &Shell) -> Result<Option<String>> {
    let format = "$(REPO_URI)";
    let sources = quietly(cmd!(shell, "apt-get indextargets --format {format} 'Origin: Debian' 'Label: Debian'"))?;
    Ok(sources.lines().next().map(String::from))
}

/// The default mirror in the text of `debootstrap`, which is a shell script and has no option that prints it.
fn debootstrap_mirror(script: &str) -> Option<&str> {
    script.lines().find_map(|line| line.strip_prefix("DEF_MIRROR=")).map(|value| value.trim_matches('"'))
}

/// The options that make apt work for `arch` in the folder `state` alone, as any user.
fn apt_options(state: &Path, arch: Arch) -> Vec<String> {
    let (state, architecture) = (state.display(), arch_name(arch));
    vec![
        format!("-oDir::State::Lists={state}/lists"),
        format!("-oDir::State::Status={state}/status"),
        format!("-oDir::Etc::SourceList={state}/sources.list"),
        format!("-oDir::Etc::SourceParts={state}/none"),
        format!("-oDir::Etc::PreferencesParts={state}/none"),
        format!("-oDir::Cache={state}/cache"),
        format!("-oAPT::Architecture={architecture}"),
        format!("-oAPT::Architectures={architecture}"),
        "-oAcquire::Languages=none".into(),
        "-oDebug::NoLocking=1".into(),
        "-oAPT::Sandbox::User=root".into(),
        "-oAcquire::Retries=3".into(),
    ]
}

/// The packages of one Debian release, such as `bookworm`, for one architecture.
pub struct Suite {
    shell: Shell,
    /// To be given to each run of apt: see [`apt_options`].
    options: Vec<String>,
    /// The name of its index in the cache.
    index: String,
    name: String,
    arch: Arch,
}

impl Suite {
    /// Fetches the suite's index of binary packages, unless the cache has a recent one.
    pub fn open(name: &str, arch: Arch) -> Result<Self> {
        Self::with_index(name, arch, "deb")
    }

    /// `kind` is the first word of a line in `sources.list`: `deb` for binary packages, `deb-src` for sources.
    fn with_index(name: &str, arch: Arch, kind: &str) -> Result<Self> {
        let shell = Shell::new()?;
        let period = std::time::UNIX_EPOCH.elapsed()?.as_secs() / INDEX_LIFETIME.as_secs();
        let index = format!("apt/{period}/{name}-{}-{kind}", arch_name(arch));
        let state = cached(&index, |state| {
            if !Path::new(KEYRING).exists() {
                host::install("debian-archive-keyring")?;
            }
            for folder in ["lists/partial", "cache/archives/partial", "none"] {
                fs::create_dir_all(state.join(folder))?;
            }
            // With no package installed, apt lists every dependency of what it is asked for.
            fs::write(state.join("status"), "")?;
            // Debian no longer renews the index of the oldest suite, so its date of expiry is ignored.
            let source = format!("{kind} [signed-by={KEYRING} check-valid-until=no] {} {name} main\n", mirror(&shell)?);
            fs::write(state.join("sources.list"), source)?;
            let options = apt_options(state, arch);
            quietly(cmd!(shell, "apt-get {options...} --error-on=any update")).map(drop)
        })?;
        Ok(Self { options: apt_options(&state, arch), shell, index, name: name.into(), arch })
    }

    /// What `program`, which is `apt-get` or `apt-cache`, answers to a question about the index. apt takes seconds to
    /// read an index, so each answer is kept for as long as the index is.
    fn ask(&self, program: &str, question: &[&str]) -> Result<String> {
        let options = &self.options;
        let folder = cached(&format!("{}-answers/{}", self.index, digest([question.join(" ")])), |folder| {
            let answer = quietly(cmd!(self.shell, "{program} {options...} {question...}"))?;
            Ok(fs::write(folder.join("answer"), answer)?)
        })?;
        Ok(fs::read_to_string(folder.join("answer"))?)
    }

    /// A line for each of `packages` and of their dependencies: `NAME_VERSION_ARCH.deb SIZE HASH`.
    fn files_with_dependencies(&self, packages: &[String]) -> Result<Vec<String>> {
        let mut question = vec!["-qq", "--print-uris", "--no-install-recommends", "install"];
        question.extend(packages.iter().map(String::as_str));
        let listing = self.ask("apt-get", &question)?;
        Ok(files_in(&listing).map(String::from).collect())
    }

    /// A folder with `packages` unpacked in it, and if `with_dependencies` also all that they depend on. The packages'
    /// installation scripts are not run.
    pub fn unpack(&self, packages: &[String], with_dependencies: bool) -> Result<PathBuf> {
        let mut files = self.files_with_dependencies(packages)?;
        let package = |file: &String| file.split('_').next().unwrap_or_default().to_owned();
        files.retain(|file| with_dependencies || packages.contains(&package(file)));
        cached(&format!("debian/{}-{}-{}-{}", self.name, self.arch, packages[0], digest(&files)), |folder| {
            let downloads = scratch()?;
            let options = &self.options;
            let names = files.iter().map(package);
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

    /// The version of `package` in this suite.
    pub fn version(&self, package: &str) -> Result<String> {
        self.field(package, "Version")
    }

    /// The field `name` of the index's record for `package`. It is empty if the record has no such field.
    fn field(&self, package: &str, name: &str) -> Result<String> {
        let record = self.ask("apt-cache", &["--no-all-versions", "show", package])?;
        Ok(record.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).unwrap_or_default().into())
    }

    /// The image of the suite's cloud kernel, which has NVMe and ext4 built in.
    pub fn kernel(&self) -> Result<PathBuf> {
        // Each of a chain of packages depends on the next, and the last has the image. Suites differ in its length.
        let is_kernel = |name: &&str| name.starts_with("linux-image-") || name.starts_with("linux-binary-");
        let mut package = format!("linux-image-cloud-{}", arch_name(self.arch));
        while let Some(next) = self.field(&package, "Depends")?.split([',', ' ']).find(is_kernel) {
            package = next.into();
        }
        let folder = cached(&format!("kernels/{package}-{}", digest([self.field(&package, "SHA256")?])), |folder| {
            let downloads = scratch()?;
            let options = &self.options;
            let _inside = self.shell.push_dir(downloads.path());
            quietly(cmd!(self.shell, "apt-get {options...} download {package}"))?;
            extract_kernel(&self.shell.read_dir(".")?[0], &folder.join("vmlinuz"))
        })?;
        Ok(folder.join("vmlinuz"))
    }
}

/// The lines that `apt-get --print-uris` printed, each without its address: `FILE SIZE HASH`.
fn files_in(listing: &str) -> impl Iterator<Item = &str> {
    listing.lines().filter_map(|line| line.split_once(' ')).map(|(_address, file)| file)
}

/// Unpacks the .deb `archive` into `folder`, without documentation and translations. Unlike `dpkg-deb --extract`,
/// this keeps the links from `/bin` and `/lib` into `/usr`.
fn extract(archive: &Path, folder: &Path) -> Result<()> {
    let shell = Shell::new()?;
    let pipeline = "dpkg-deb --fsys-tarfile \"$0\" | tar -x --keep-directory-symlink --no-same-owner --exclude=./usr/share/doc --exclude=./usr/share/man --exclude=./usr/share/locale -C \"$1\"";
    quietly(cmd!(shell, "bash -o pipefail -c {pipeline} {archive} {folder}")).map(drop)
}

/// Copies the kernel out of the .deb `archive`, to the file `image`.
pub fn extract_kernel(archive: &Path, image: &Path) -> Result<()> {
    let (shell, folder) = (Shell::new()?, scratch()?);
    extract(archive, folder.path())?;
    let unpacked = folder.path();
    let found = quietly(cmd!(shell, "find {unpacked} -type f -name vmlinuz*"))?;
    fs::copy(found.lines().next().with_context(|| format!("{} has no vmlinuz", archive.display()))?, image)?;
    Ok(())
}

/// A Debian source package: the upstream tarball and Debian's patches.
pub struct Source {
    package: String,
    /// Debian's version without its epoch, such as `25.2.3+dfsg-1`.
    pub version: String,
    suite: Suite,
    /// Identifies the upstream tarball, and so stays the same when only Debian's patches change.
    pub digest: String,
}

impl Source {
    /// Looks `package` up in the index of `suite`. Its files are downloaded only when it is unpacked.
    pub fn find(suite: &str, package: &str) -> Result<Self> {
        let suite = Suite::with_index(suite, Arch::HOST, "deb-src")?;
        let listing = suite.ask("apt-get", &["-qq", "--print-uris", "source", package])?;
        let file = |suffix: &str| files_in(&listing).find(|file| file.contains(suffix));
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

    /// Unpacks the source, with Debian's patches, as the new folder `tree`.
    pub fn unpack(&self, tree: &Path) -> Result<()> {
        self.extract(tree, None)
    }

    /// Unpacks the source, without Debian's patches, as the new folder `tree`.
    pub fn unpack_unpatched(&self, tree: &Path) -> Result<()> {
        self.extract(tree, Some("--skip-patches"))
    }

    fn extract(&self, tree: &Path, option: Option<&str>) -> Result<()> {
        let Suite { shell, options, .. } = &self.suite;
        let package = &self.package;
        let downloads = cached(&format!("sources/{package}-{}", self.version), |folder| {
            let _inside = shell.push_dir(folder);
            quietly(cmd!(shell, "apt-get {options...} source --download-only {package}")).map(drop)
        })?;
        let is_description = |path: &PathBuf| path.extension().is_some_and(|extension| extension == "dsc");
        let description = shell.read_dir(downloads)?.into_iter().find(is_description).context("no .dsc file came")?;
        let dpkg_source = host::require("dpkg-source", "dpkg-dev")?;
        quietly(cmd!(shell, "{dpkg_source} --no-check --no-copy {option...} --extract {description} {tree}")).map(drop)
    }
}

/// The start of a command line that runs a program of the unpacked `root` with that root's own libraries: the root's
/// dynamic loader and its options. The caller appends the program's path.
pub fn loader(root: &Path) -> Result<[PathBuf; 3]> {
    let libraries = root.join(format!("usr/lib/{}-linux-gnu", Arch::HOST));
    let is_loader =
        |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("ld-linux"));
    let loader = Shell::new()?.read_dir(&libraries)?.into_iter().find(is_loader).context("the root has no loader")?;
    Ok([loader, "--library-path".into(), libraries])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_mirror_is_the_scripts_top_level_assignment() {
        let script = "set -e\n\tDEF_MIRROR=\"$1\"\nDEF_HTTPS_MIRROR=\"b\"\nDEF_MIRROR=\"http://mirror.test/debian\"\n";
        assert_eq!(debootstrap_mirror(script), Some("http://mirror.test/debian"));
        assert_eq!(debootstrap_mirror("set -e\n"), None);
    }
}
