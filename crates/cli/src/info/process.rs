//! The facts about a process that tell one build of a VM from another, whether or not it can be attached to.
//!
//! They are safe to put in a bug report: the process's arguments, which may hold a cookie, are left out.

use beamsight_process::{Backing, BoundedFile, LiveProcess, Region, Target};
use object::Object;
use serde::Serialize;

/// How the file names of glibc and of musl start.
const C_LIBRARIES: [&str; 3] = ["libc.", "libc-", "ld-musl"];
/// The build id comes from an untrusted file, so no more than this is shown.
const MAX_BUILD_ID_BYTES: usize = 64;

#[derive(Serialize)]
pub(super) struct ProcessFacts {
    program: Option<String>,
    /// The program's GNU build id, in hex.
    build_id: Option<String>,
    /// The name of its C library's file. `None` if it is linked statically.
    libc: Option<String>,
    threads: usize,
    age_seconds: u64,
    in_pid_namespace: bool,
}

impl ProcessFacts {
    pub fn of(target: &LiveProcess) -> Self {
        let program = target.program();
        let regions = target.mappings().unwrap_or_default().0;
        let files = || {
            regions.iter().filter(|region| region.executable).filter_map(|region| match &region.backing {
                Backing::File { path, .. } => Some((region, path)),
                _ => None,
            })
        };
        let mut names = files().filter_map(|(_, path)| Some(path.file_name()?.display().to_string()));
        let program_file = files().find(|(_, path)| Some(*path) == program.as_ref());
        Self {
            build_id: program_file.and_then(|(region, _)| build_id(target, region)),
            program: program.map(|path| path.display().to_string()),
            libc: names.find(|name| C_LIBRARIES.iter().any(|start| name.starts_with(start))),
            threads: target.threads().len(),
            age_seconds: target.lifetime().as_secs(),
            in_pid_namespace: target.namespace_pid() != target.pid,
        }
    }

    /// The facts as text: a name and a value for each row.
    pub fn rows(&self) -> Vec<(&'static str, String)> {
        let namespace = if self.in_pid_namespace { ", in a PID namespace" } else { "" };
        let process = format!("{} threads, {} s old{namespace}", self.threads, self.age_seconds);
        let rows = [("Program", &self.program), ("Build id", &self.build_id), ("C library", &self.libc)];
        let known = rows.into_iter().filter_map(|(name, value)| Some((name, value.clone()?)));
        known.chain([("Process", process)]).collect()
    }
}

fn build_id(target: &LiveProcess, region: &Region) -> Option<String> {
    let file = BoundedFile::new(target.open_mapped(region)?);
    let id = object::File::parse(&file).ok()?.build_id().ok()??;
    Some(id.iter().take(MAX_BUILD_ID_BYTES).map(|byte| format!("{byte:02x}")).collect())
}
