//! `cargo xtask dist`: builds the files of a release.

use anyhow::Result;
use beamsight_harness::supply::host::quietly;
use beamsight_harness::supply::programs::build_static;
use beamsight_harness::supply::{debian, scratch};
use beamsight_offsets::Arch;
use clap_complete::Shell;
use std::path::{Path, PathBuf};
use xshell::cmd;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn run() -> Result<()> {
    let output = crate::shell()?.create_dir(crate::target_folder()?.join("dist"))?;
    for arch in Arch::ALL {
        let program = build_static(arch, "dist", &["beamsight"])?.join("beamsight");
        println!("Wrote {}", archive(&program, arch, &output)?.display());
        println!("Wrote {}", debian_package(&program, arch, &output)?.display());
    }
    Ok(())
}

/// `cargo binstall` finds it, and the program in it, by the templates in `profiler/Cargo.toml`.
fn archive(program: &Path, arch: Arch, output: &Path) -> Result<PathBuf> {
    let (shell, work, name) = (crate::shell()?, scratch()?, format!("beamsight-{VERSION}-{arch}-linux"));
    let (work, archive) = (work.path(), output.join(format!("{name}.tar.gz")));
    install(program, &work.join(&name))?;
    quietly(cmd!(shell, "tar --create --gzip --owner=0 --group=0 --file {archive} --directory {work} {name}"))?;
    Ok(archive)
}

/// It depends on nothing and runs no script, so its service stays off until it is enabled.
fn debian_package(program: &Path, arch: Arch, output: &Path) -> Result<PathBuf> {
    let (shell, work, arch) = (crate::shell()?, scratch()?, debian::arch_name(arch));
    let (root, package) = (work.path(), output.join(format!("beamsight_{VERSION}_{arch}.deb")));
    install(program, &root.join("usr"))?;
    shell.copy_file("deploy/beamsight.service", shell.create_dir(root.join("usr/lib/systemd/system"))?)?;
    shell.change_dir(root);
    quietly(cmd!(shell, "mv usr/share/zsh/site-functions usr/share/zsh/vendor-completions"))?;
    quietly(cmd!(shell, "gzip --best --no-name --recursive usr/share/man"))?;
    let usage = quietly(cmd!(shell, "du --summarize --block-size=1K usr"))?;
    let kibibytes = usage.split_whitespace().next().unwrap_or_default();
    let control = format!(
        "Package: beamsight\nVersion: {VERSION}\nArchitecture: {arch}\nMaintainer: The beamsight project\n\
         Installed-Size: {kibibytes}\nSection: devel\nPriority: optional\n\
         Description: profiler and diagnostic tool for running Erlang VMs and Rubies\n \
         It reads a VM from outside, which needs no preparation and no restart.\n"
    );
    shell.write_file("DEBIAN/control", control)?;
    quietly(cmd!(shell, "chmod --recursive u=rwX,go=rX ."))?;
    // Debian 11 cannot read zstd, which is the default on Ubuntu.
    quietly(cmd!(shell, "dpkg-deb --build --root-owner-group -Zxz . {package}"))?;
    Ok(package)
}

/// Puts the program, its manuals and the documents under `prefix`.
fn install(program: &Path, prefix: &Path) -> Result<()> {
    let shell = crate::shell()?;
    shell.copy_file(program, shell.create_dir(prefix.join("bin"))?.join("beamsight"))?;
    let documents = shell.create_dir(prefix.join("share/doc/beamsight"))?;
    quietly(cmd!(shell, "cp --recursive README.md CHANGELOG.md LICENSE-APACHE LICENSE-MIT deploy docs {documents}"))?;
    manuals(prefix)
}

/// Man pages and completions, where a system looks for them under `prefix`.
fn manuals(prefix: &Path) -> Result<()> {
    let folder = |name: &str| {
        let path = prefix.join("share").join(name);
        std::fs::create_dir_all(&path).map(|()| path)
    };
    clap_mangen::generate_to(beamsight_cli::command(), folder("man/man1")?)?;
    let shells = [
        (Shell::Bash, "bash-completion/completions"),
        (Shell::Zsh, "zsh/site-functions"),
        (Shell::Fish, "fish/vendor_completions.d"),
    ];
    for (shell, name) in shells {
        clap_complete::generate_to(shell, &mut beamsight_cli::command(), "beamsight", folder(name)?)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_package_has_the_program_the_unit_and_manuals_that_know_the_options() {
        let (shell, work) = (crate::shell().unwrap(), scratch().unwrap());
        let package = debian_package(Path::new("/bin/true"), Arch::Aarch64, work.path()).unwrap();
        shell.change_dir(work.path());
        assert_eq!(cmd!(shell, "dpkg-deb --field {package} Architecture").read().unwrap(), "arm64");
        quietly(cmd!(shell, "dpkg-deb --extract {package} root")).unwrap();
        quietly(cmd!(shell, "root/usr/bin/beamsight")).unwrap();
        assert!(shell.path_exists("root/usr/lib/systemd/system/beamsight.service"));
        for file in [
            "man/man1/beamsight-record.1.gz",
            "bash-completion/completions/beamsight.bash",
            "zsh/vendor-completions/_beamsight",
            "fish/vendor_completions.d/beamsight.fish",
        ] {
            assert!(cmd!(shell, "zcat --force root/usr/share/{file}").read().unwrap().contains("sampler"), "{file}");
        }
    }

    #[test]
    fn the_templates_for_binstall_name_the_archive_and_its_program() {
        let (shell, work) = (crate::shell().unwrap(), scratch().unwrap());
        let manifest = shell.read_file("profiler/Cargo.toml").unwrap();
        let filled = |key: &str| {
            let template = manifest.lines().find(|line| line.starts_with(key)).unwrap().split('"').nth(1).unwrap();
            let values = [("name", "beamsight"), ("bin", "beamsight"), ("version", VERSION), ("target-arch", "x86_64")];
            values.iter().fold(template.to_owned(), |text, (name, value)| text.replace(&format!("{{ {name} }}"), value))
        };
        let archive = archive(Path::new("/bin/true"), Arch::X86_64, work.path()).unwrap();
        assert_eq!(Path::new(&filled("pkg-url")).file_name(), archive.file_name());
        let program = filled("bin-dir");
        quietly(cmd!(shell, "tar --list --file {archive} {program}")).unwrap();
    }
}
