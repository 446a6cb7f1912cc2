//! A process's address space, from `/proc/PID/maps`.

use std::ffi::OsStr;
use std::io::BufRead;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// No more of the file is read. Linux's default limit of 65,530 mappings takes about 8 MiB.
const MAX_BYTES: u64 = 256 << 20;

/// What a region of memory maps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Backing {
    /// A private mapping of a file. `path` is as the target sees it.
    File {
        path: PathBuf,
        device: String,
        inode: u64,
    },
    /// A JIT's file of symbols. The JIT maps it as code only so that perf notices the file.
    Jitdump(PathBuf),
    Vdso,
    /// Memory that is no file's. Shared mappings count too: a JIT maps its code twice that way, once to write and once
    /// to run.
    Anonymous,
}

/// One line of `/proc/PID/maps`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    pub start: u64,
    pub end: u64,
    /// Where in its file the region starts.
    pub offset: u64,
    pub readable: bool,
    pub executable: bool,
    pub backing: Backing,
}

impl Region {
    pub fn is_file(&self) -> bool {
        matches!(self.backing, Backing::File { .. })
    }

    /// Whether this is code from an ELF file, which may have symbols and unwind tables.
    pub fn is_native_code(&self) -> bool {
        self.executable && matches!(self.backing, Backing::File { .. } | Backing::Vdso)
    }

    /// Parses a line such as `1000-2000 r-xp 00003000 fe:00 12 /bin/sh`. The path need not be UTF-8, and may have
    /// spaces.
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut text = || str::from_utf8(fields.next()?).ok();
        let (start, end) = text()?.split_once('-')?;
        let rights = text()?;
        let offset = text()?;
        let device = text()?;
        let inode = text()?;
        let name = fields.next().unwrap_or_default().trim_ascii_start();
        let path = PathBuf::from(OsStr::from_bytes(name.strip_suffix(b" (deleted)").unwrap_or(name)));
        let file_name = path.file_name().unwrap_or_default().as_bytes();
        let backing = if name == b"[vdso]" {
            Backing::Vdso
        } else if file_name.starts_with(b"jit-") && file_name.ends_with(b".dump") {
            Backing::Jitdump(path)
        } else if path.is_absolute() && rights.ends_with('p') {
            Backing::File { path, device: device.into(), inode: inode.parse().ok()? }
        } else {
            Backing::Anonymous
        };
        let number = |text| u64::from_str_radix(text, 16).ok();
        let (readable, executable) = (rights.contains('r'), rights.contains('x'));
        Some(Self { start: number(start)?, end: number(end)?, offset: number(offset)?, readable, executable, backing })
    }
}

/// The regions of a process's address space, in ascending order and with no overlap.
#[derive(Clone, Debug, Default)]
pub struct Mappings(pub Vec<Region>);

impl Mappings {
    /// Parses the text of `/proc/PID/maps`, and skips any line that makes no sense. `None` if it cannot be read.
    pub fn read(maps: impl BufRead) -> Option<Self> {
        let mut mappings = Self::default();
        for line in maps.take(MAX_BYTES).split(b'\n') {
            let line = line.inspect_err(|error| tracing::debug!(%error, "cannot read the mappings")).ok()?;
            Region::parse(&line).into_iter().for_each(|region| mappings.push(region));
        }
        Some(mappings)
    }

    /// Adds a region above all others, and skips any other.
    pub(crate) fn push(&mut self, region: Region) {
        // `[vsyscall]` is in the kernel's half of the address space.
        let is_user_space = region.end >> 63 == 0;
        // The kernel makes its list as that is read, so a mapping that changes meanwhile can come twice.
        let is_in_order = self.0.last().is_none_or(|last| last.end <= region.start);
        if is_user_space && region.start < region.end && is_in_order {
            self.0.push(region);
        }
    }

    /// The region that contains `address`.
    pub fn find(&self, address: u64) -> Option<&Region> {
        self.0.get(self.0.partition_point(|region| region.end <= address)).filter(|region| region.start <= address)
    }

    pub fn is_readable(&self, address: u64) -> bool {
        self.find(address).is_some_and(|region| region.readable)
    }

    /// Whether `address` is in executable memory that is no file's.
    pub fn is_jit_code(&self, address: u64) -> bool {
        self.find(address).is_some_and(|region| region.executable && region.backing == Backing::Anonymous)
    }

    /// The bits that this process's addresses use. On aarch64, pointer authentication keeps its signature in the
    /// others.
    pub fn address_mask(&self) -> u64 {
        self.0.last().and_then(|highest| highest.end.checked_next_power_of_two()).unwrap_or(0).wrapping_sub(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_files_that_are_programs_count_as_native_code() {
        let maps = b"1000-2000 r-xp 00003000 fe:00 12    /opt/my \xff app/beam.smp (deleted)\n\
            2000-3000 r-xs 00000000 00:01 13    /memfd:vmem (deleted)\n\
            3000-4000 r-xp 00000000 fe:00 14    /tmp/jit-7.dump\n\
            4000-5000 rwxp 00000000 00:00 0 \n\
            7000-6000 r-xp 00000000 00:00 0 \n\
            7ffd0000-7ffd1000 r-xp 00000000 00:00 0    [vdso]\n\
            ffffffffff600000-ffffffffff601000 --xp 00000000 00:00 0    [vsyscall]\n";
        let mappings = Mappings::read(&maps[..]).unwrap();
        let kinds = mappings.0.iter().map(|region| (region.is_native_code(), mappings.is_jit_code(region.start)));
        assert_eq!(Vec::from_iter(kinds), [(true, false), (false, true), (false, false), (false, true), (true, false)]);
        let path = OsStr::from_bytes(b"/opt/my \xff app/beam.smp").into();
        assert_eq!(mappings.0[0].backing, Backing::File { path, device: "fe:00".into(), inode: 12 });
        assert_eq!(mappings.address_mask(), 0x7fff_ffff);
    }
}
