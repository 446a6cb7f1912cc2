//! `cargo xtask dist`: builds the files of a release.

use anyhow::Result;
use beamsight_harness::supply::programs::build_static;
use beamsight_harness::supply::scratch;
use beamsight_offsets::Arch;
use clap_complete::Shell;
use std::path::Path;
use xshell::cmd;

pub fn run() -> Result<()> {
    let (shell, work) = (crate::shell()?, scratch()?);
    let (work, output) = (work.path(), shell.create_dir(crate::target_folder()?.join("dist"))?);
    for arch in Arch::ALL {
        let name = format!("beamsight-{}-{arch}-linux", env!("CARGO_PKG_VERSION"));
        let prefix = work.join(&name);
        shell.copy_file(
            build_static(arch, "dist", &["beamsight"])?.join("beamsight"),
            shell.create_dir(prefix.join("bin"))?,
        )?;
        manuals(&prefix)?;
        let documents = shell.create_dir(prefix.join("share/doc/beamsight"))?;
        cmd!(shell, "cp --recursive README.md LICENSE-APACHE LICENSE-MIT deploy docs {documents}").quiet().run()?;
        let archive = output.join(format!("{name}.tar.gz"));
        cmd!(shell, "tar --create --gzip --owner=0 --group=0 --file {archive} --directory {work} {name}")
            .quiet()
            .run()?;
        println!("Wrote {}", archive.display());
    }
    Ok(())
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
    #[test]
    fn the_man_page_and_each_completion_know_the_options() {
        let prefix = super::scratch().unwrap();
        super::manuals(prefix.path()).unwrap();
        for file in [
            "man/man1/beamsight-record.1",
            "bash-completion/completions/beamsight.bash",
            "zsh/site-functions/_beamsight",
            "fish/vendor_completions.d/beamsight.fish",
        ] {
            let text = std::fs::read_to_string(prefix.path().join("share").join(file)).unwrap();
            assert!(text.contains("subprocesses"), "{file}");
        }
    }
}
