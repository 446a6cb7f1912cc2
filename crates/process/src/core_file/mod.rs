//! A process as a core file has it, from the kernel or from `gcore`.
//!
//! A core has the memory that the process could write, and by default that which it shared with no file. The rest is
//! read from its [`programs`]. The file may have come from anywhere, so nothing in it is trusted.

mod notes;
mod programs;

use crate::error::Result;
use crate::mappings::{Backing, Mappings, Region};
use crate::memory::{Memory, PAGE, ReadError};
use crate::target::{BlockedThread, Crash, Target};
use notes::Notes;
use object::read::ReadCache;
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian, elf};
use programs::Program;
use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

const MACHINE: u16 = if cfg!(target_arch = "x86_64") { elf::EM_X86_64 } else { elf::EM_AARCH64 };
/// Linux's default limit is 65,530 mappings. Each thread's notes take up to 12 KiB.
const MAX_SEGMENTS: usize = 1 << 20;
const MAX_NOTE_BYTES: u64 = 256 << 20;
/// Each takes a descriptor.
const MAX_PROGRAMS: usize = 512;
/// A core does not tell how old its process was. It is taken to have finished starting.
const AGE: Duration = Duration::from_secs(3600);

/// Why a core cannot be read. Each message is written to follow the name of the file.
#[derive(Debug, thiserror::Error)]
pub enum CoreError {
    #[error(
        "it is no core file of a 64-bit Linux process. If it is compressed, unpack it, as `coredumpctl dump -o FILE` does"
    )]
    NotACore,
    #[error("it is of another architecture: read it with a beamsight that runs on that one")]
    OtherMachine,
    #[error("it is cut off after {has} of {needs} bytes, as by `ulimit -c`, a limit in coredump.conf, or a full disk")]
    CutOff { has: u64, needs: u64 },
    #[error("it is damaged: {0}")]
    Damaged(&'static str),
    #[error("its program {path} {why}: put the right one in a folder, with its libraries, and give that as --root")]
    Program { path: String, why: &'static str },
    #[error("it has none of the process's private memory: bit 0 of /proc/PID/coredump_filter was off")]
    NoPrivateMemory,
}

/// A `PT_LOAD`.
struct Segment {
    range: Range<u64>,
    flags: u32,
    /// Where its content is in the core, and how much of its start that is.
    offset: u64,
    bytes: u64,
}

pub struct Core {
    file: File,
    notes: Notes,
    /// By ascending address.
    segments: Vec<Segment>,
    mappings: Mappings,
    programs: BTreeMap<PathBuf, Program>,
    root: PathBuf,
}

impl Core {
    /// The process's files are looked for under `root`.
    pub fn open(file: File, root: &Path) -> Result<Self, CoreError> {
        let (notes, segments) = read_headers(&file)?;
        let mut core =
            Self { file, notes, segments, mappings: Mappings::default(), programs: BTreeMap::new(), root: root.into() };
        for mapping in core.notes.files.iter().filter(|mapping| mapping.offset == 0) {
            if !core.programs.contains_key(&mapping.path) && core.programs.len() < MAX_PROGRAMS {
                let program = Program::find(&mapping.path, root, core.bytes(mapping.range.start, PAGE as usize));
                core.programs.extend(program.map(|program| (mapping.path.clone(), program)));
            }
        }
        core.mappings = core.list_mappings();

        let headers = core.notes.auxiliary(libc::AT_PHDR);
        let main = core.notes.files.iter().find(|it| headers.is_some_and(|address| it.range.contains(&address)));
        let path = &main.ok_or(CoreError::Damaged("it does not name its program"))?.path;
        if let Err(&why) = core.programs.get(path).map_or(Err(&"is not there"), |program| program.file.as_ref()) {
            return Err(CoreError::Program { path: path.display().to_string(), why });
        }
        if core.notes.threads.iter().all(|thread| core.has_left_out(thread.registers.sp)) {
            return Err(CoreError::NoPrivateMemory);
        }
        Ok(core)
    }

    /// What the user should know of its files.
    pub fn notices(&self) -> Vec<String> {
        let lost = self.programs.iter().filter_map(|(path, program)| Some((path, program.file.as_ref().err()?)));
        let mut notices = Vec::from_iter(lost.map(|(path, why)| {
            format!("{} {why}, so C stacks end in it: give a folder that has the right one as --root", path.display())
        }));
        if self.programs.values().any(|program| !program.is_checked) {
            notices.push(
                "the core has no ELF headers (bit 4 of coredump_filter), so its files could not be checked".into(),
            );
        }
        notices
    }

    /// When it was written, as far as the file's own time tells.
    pub fn written(&self) -> Option<std::time::SystemTime> {
        self.file.metadata().and_then(|metadata| metadata.modified()).ok()
    }

    /// The kernel writes a segment for each mapping, and `gcore` only for those that it copies.
    fn list_mappings(&self) -> Mappings {
        let vdso = self.notes.auxiliary(libc::AT_SYSINFO_EHDR);
        let mut regions = BTreeMap::from_iter(self.segments.iter().map(|&Segment { ref range, flags, .. }| {
            let backing = if Some(range.start) == vdso { Backing::Vdso } else { Backing::Anonymous };
            let (readable, executable) = (flags & elf::PF_R != 0, flags & elf::PF_X != 0);
            (range.start, Region { start: range.start, end: range.end, offset: 0, readable, executable, backing })
        }));
        for mapping in &self.notes.files {
            let (Range { start, end }, offset, program) =
                (mapping.range.clone(), mapping.offset, self.programs.get(&mapping.path));
            // A JIT's code is in a file that is only in memory.
            let is_code = |program: &Program| program.is_code(offset..offset.saturating_add(end.saturating_sub(start)));
            let executable = program.map_or(mapping.path.to_string_lossy().starts_with("/memfd:"), is_code);
            let unlisted = Region { start, end, offset, readable: true, executable, backing: Backing::Anonymous };
            let region = regions.entry(start).or_insert(unlisted);
            if program.is_some() {
                region.offset = offset;
                region.backing = Backing::File { path: mapping.path.clone(), device: String::new(), inode: 0 };
            }
        }
        let mut mappings = Mappings::default();
        regions.into_values().for_each(|region| mappings.push(region));
        mappings
    }

    fn program_file(&self, region: &Region) -> Option<&File> {
        let Backing::File { path, .. } = &region.backing else { return None };
        self.programs.get(path)?.file.as_ref().ok()
    }

    /// The file that has `address`, the offset in it, and how many bytes it has from there.
    fn locate(&self, address: u64) -> Option<(&File, u64, u64)> {
        let segment = self.segments.get(self.segments.partition_point(|it| it.range.end <= address));
        let segment = segment.filter(|it| it.range.start <= address);
        if let Some((segment, distance)) =
            segment.map(|it| (it, address - it.range.start)).filter(|(it, at)| *at < it.bytes)
        {
            return Some((&self.file, segment.offset + distance, segment.bytes - distance));
        }
        // The file has only what the process started with.
        let region = self.mappings.find(address).filter(|_| segment.is_none_or(|it| it.flags & elf::PF_W == 0))?;
        Some((self.program_file(region)?, region.offset.checked_add(address - region.start)?, region.end - address))
    }
}

fn read_headers(file: &File) -> Result<(Notes, Vec<Segment>), CoreError> {
    let has = file.metadata().map_or(0, |metadata| metadata.len());
    let (data, endian) = (&ReadCache::new(file), LittleEndian);
    if has == 0 {
        return Err(CoreError::Damaged("it is empty, as when the disk was full or `ulimit -c` was too low"));
    }
    let header = elf::FileHeader64::<LittleEndian>::parse(data).ok().filter(|it| it.is_little_endian());
    let header = header.filter(|it| it.e_type(endian) == elf::ET_CORE).ok_or(CoreError::NotACore)?;
    if header.e_machine(endian) != MACHINE {
        return Err(CoreError::OtherMachine);
    }
    let within = |needs: u64| if needs <= has { Ok(()) } else { Err(CoreError::CutOff { has, needs }) };
    within(
        header
            .e_phoff(endian)
            .saturating_add(u64::from(header.e_phnum(endian)) * u64::from(header.e_phentsize(endian))),
    )?;
    let too_many = CoreError::Damaged("its number of segments makes no sense");
    header.phnum(endian, data).ok().filter(|&count| count <= MAX_SEGMENTS).ok_or(too_many)?;
    let headers =
        header.program_headers(endian, data).map_err(|_| CoreError::Damaged("its segments cannot be listed"))?;
    within(headers.iter().map(|it| it.p_offset(endian).saturating_add(it.p_filesz(endian))).max().unwrap_or(0))?;

    let read_notes = || {
        let mut notes = Notes::default();
        let segment =
            headers.iter().find(|it| it.p_type(endian) == elf::PT_NOTE && it.p_filesz(endian) <= MAX_NOTE_BYTES)?;
        for note in segment.notes(endian, data).ok()?? {
            let note = note.ok()?;
            notes.is_by_debugger |= note.name() == b"GDB";
            if [&b"CORE"[..], b"LINUX"].contains(&note.name()) {
                notes.add(note.n_type(endian), note.desc())?;
            }
        }
        Some(notes).filter(|notes| !notes.threads.is_empty())
    };
    let segment = |it: &elf::ProgramHeader64<LittleEndian>| {
        let (start, length) = (it.p_vaddr(endian), it.p_memsz(endian));
        let (offset, bytes) = it.file_range(endian);
        Some(Segment {
            range: start..start.checked_add(length)?,
            flags: it.p_flags(endian),
            offset,
            bytes: bytes.min(length),
        })
    };
    let mut segments =
        Vec::from_iter(headers.iter().filter(|it| it.p_type(endian) == elf::PT_LOAD).filter_map(segment));
    segments.sort_by_key(|segment| segment.range.start);
    if !segments.array_windows().all(|[lower, upper]| lower.range.end <= upper.range.start) {
        return Err(CoreError::Damaged("its segments overlap"));
    }
    Ok((read_notes().ok_or(CoreError::Damaged("its notes make no sense"))?, segments))
}

impl Memory for Core {
    fn read(&self, mut address: u64, mut into: &mut [u8]) -> Result<(), ReadError> {
        while !into.is_empty() {
            let (file, offset, bytes) = self.locate(address).ok_or(ReadError::NotCopied)?;
            let (part, rest) = into.split_at_mut(bytes.min(into.len() as u64) as usize);
            file.read_exact_at(part, offset).map_err(|_| ReadError::NotCopied)?;
            (address, into) = (address + part.len() as u64, rest);
        }
        Ok(())
    }

    fn is_paged(&self) -> bool {
        true
    }
}

impl Target for Core {
    fn pid(&self) -> u32 {
        self.notes.pid
    }

    fn namespace_pid(&self) -> u32 {
        self.notes.pid
    }

    fn name(&self) -> String {
        self.notes.name.clone()
    }

    /// A core's note has only their first 80 bytes.
    fn arguments(&self) -> Vec<String> {
        Vec::new()
    }

    fn container(&self) -> Option<String> {
        None
    }

    fn lifetime(&self) -> Duration {
        AGE
    }

    fn multithreaded_for(&self) -> Duration {
        AGE
    }

    fn is_gone(&self) -> bool {
        false
    }

    fn mappings(&self) -> Result<Mappings> {
        Ok(self.mappings.clone())
    }

    fn program_headers(&self) -> Option<(u64, u64)> {
        self.notes.auxiliary(libc::AT_PHDR).zip(self.notes.auxiliary(libc::AT_PHNUM))
    }

    fn code_size(&self) -> Option<u64> {
        None
    }

    fn crash(&self) -> Option<Crash> {
        self.notes.crash()
    }

    fn has_left_out(&self, address: u64) -> bool {
        self.locate(address).is_none()
    }

    fn open_mapped(&self, region: &Region) -> Option<File> {
        self.program_file(region)?.try_clone().ok()
    }

    /// Only debug information, which is checked against its program. A perf map that is there now is not this process's.
    fn open_in_root(&self, path: &Path) -> Option<File> {
        let open = || Ok::<_, std::io::Error>(crate::live::files::open_under(&self.root, path));
        path.extension().filter(|&ending| ending == "debug").and_then(|_| crate::user_rights::as_user(open).ok()?)
    }

    fn blocked_threads(&self) -> Vec<BlockedThread> {
        self.notes.threads.clone()
    }

    fn is_still_blocked(&self, _thread: &BlockedThread) -> bool {
        true
    }
}
