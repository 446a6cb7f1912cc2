//! Remembers which runtime each program's file may be, so that a file is examined once however many processes run it.

use crate::registry::Registry;
use beamsight_runtime::Runtime;
use foldhash::HashMap;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;

/// The cache is emptied when it has this many programs.
const MAX_PROGRAMS: usize = 4096;

/// Identifies one version of a program's file.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct ProgramId {
    device: u64,
    inode: u64,
    modified: i64,
}

impl ProgramId {
    /// The program that the process `pid` runs now.
    pub fn of_process(pid: u32) -> io::Result<Self> {
        std::fs::metadata(program_link(pid)).map(Self::of_file)
    }

    fn of_file(file: Metadata) -> Self {
        Self { device: file.dev(), inode: file.ino(), modified: file.mtime() }
    }
}

#[derive(Default)]
pub(super) struct Programs {
    /// `None` for a program that is no VM.
    runtimes: HashMap<ProgramId, Option<Rc<dyn Runtime>>>,
}

impl Programs {
    /// The runtime that `program` may be. The process `pid` has just been seen to run it.
    pub fn runtime_of(&mut self, pid: u32, program: ProgramId, registry: &Registry) -> Option<Rc<dyn Runtime>> {
        if self.runtimes.len() >= MAX_PROGRAMS {
            self.runtimes.clear();
        }
        if !self.runtimes.contains_key(&program)
            && let Err(error) = self.examine(pid, registry)
        {
            tracing::trace!(pid, %error, "cannot open the program of a process");
        }
        self.runtimes.get(&program)?.clone()
    }

    /// The process may have run `exec` since the caller looked, so the result is kept under the file that was opened.
    fn examine(&mut self, pid: u32, registry: &Registry) -> io::Result<()> {
        let link = program_link(pid);
        let file = File::open(&link)?;
        let opened = ProgramId::of_file(file.metadata()?);
        let program = std::fs::read_link(&link)?;
        let runtime = registry.detect(file, &program);
        tracing::debug!(pid, ?program, runtime = runtime.as_ref().map(|it| it.info().name), "examined a program");
        self.runtimes.insert(opened, runtime);
        Ok(())
    }
}

fn program_link(pid: u32) -> String {
    format!("/proc/{pid}/exe")
}
