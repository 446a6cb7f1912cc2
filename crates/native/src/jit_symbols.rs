//! Names for the code of other JITs in the target, from the perf map and jitdump files that they write.
//!
//! An example is a JavaScript engine that a NIF embeds. The VM's own code is never named from these files.

use beamsight_process::{Backing, Mappings, Target};
use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// Only this much of each file is read.
const MAX_FILE_BYTES: u64 = 256 << 20;
const MAX_JITDUMPS: usize = 8;
const MAX_NAME_BYTES: usize = 1024;
const MAX_FUNCTIONS: usize = 1 << 20;
/// Only this much of one line or record is kept.
const MAX_ENTRY_BYTES: u64 = 4096;

// tools/perf/Documentation/jitdump-specification.txt, in Linux.
const JITDUMP_MAGIC: u32 = 0x4a69_5444;
const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;

/// Every record starts with its kind, its length and a timestamp. The file's header is longer.
const RECORD_HEAD_BYTES: usize = 16;
/// Where the name is in the body of a `CODE_LOAD` record.
const LOAD_NAME_OFFSET: usize = 40;

/// File times come from a coarse clock, which may lag by this much.
const FILE_TIME_SLACK: Duration = Duration::from_millis(50);

/// Reads the entry at an offset of a file, and returns its length. `None` ends the reading for now.
type EntryReader = fn(&mut JitSymbols, &mut dyn BufRead, u64) -> Option<u64>;

struct Function {
    end: u64,
    name: Box<str>,
}

/// How far a file has been read. Perf maps and jitdumps are only ever appended to.
#[derive(Clone, Copy, Default)]
struct Progress {
    /// The end of the last whole entry.
    offset: u64,
    /// The file's size at that time.
    size: u64,
}

/// The functions that other JITs in one target have announced.
#[derive(Default)]
pub struct JitSymbols {
    /// By start address. None overlap.
    functions: BTreeMap<u64, Function>,
    progress: HashMap<PathBuf, Progress>,
    /// Recognizes the names that the VM itself writes to these files. Such entries are ignored.
    pub is_written_by_vm: Option<fn(&str) -> bool>,
}

impl JitSymbols {
    /// Reads what has been appended to the target's perf map, and to the jitdumps that it has mapped.
    pub fn update(&mut self, target: &dyn Target, mappings: &Mappings) {
        let map = PathBuf::from(format!("/tmp/perf-{}.map", target.namespace_pid()));
        self.read_new_entries(target, &map, Self::map_line);
        let dumps = mappings.0.iter().filter_map(|region| match &region.backing {
            Backing::Jitdump(path) => Some(path),
            _ => None,
        });
        for path in dumps.clone().take(MAX_JITDUMPS) {
            self.read_new_entries(target, path, Self::dump_record);
        }
        // Forget the jitdumps that are no longer mapped.
        self.progress.retain(|path, _| *path == map || dumps.clone().any(|mapped| mapped == path));
    }

    fn read_new_entries(&mut self, target: &dyn Target, path: &Path, read_entry: EntryReader) {
        let Some(mut file) = target.open_in_root(path) else { return };
        let Progress { mut offset, size: earlier_size } = self.progress.get(path).copied().unwrap_or_default();
        // A file that is older than the target was left by another process with the same pid.
        let metadata = file.metadata().ok().filter(|it| it.modified().is_ok_and(|time| was_running_at(target, time)));
        let size = metadata.map_or(0, |metadata| metadata.len().min(MAX_FILE_BYTES));
        if size > earlier_size && file.seek(SeekFrom::Start(offset)).is_ok() {
            let mut rest = BufReader::new(file.take(size.saturating_sub(offset)));
            while let Some(length) = read_entry(self, &mut rest, offset) {
                offset += length;
            }
            self.progress.insert(path.into(), Progress { offset, size });
        }
    }

    /// Reads a line of a perf map: `START SIZE NAME`. Returns its length, or `None` if it is still being written.
    fn map_line(&mut self, file: &mut dyn BufRead, _offset: u64) -> Option<u64> {
        let mut line = Vec::new();
        let mut length = file.take(MAX_ENTRY_BYTES).read_until(b'\n', &mut line).ok()?;
        if !line.ends_with(b"\n") {
            length += file.skip_until(b'\n').ok().filter(|&rest| rest > 0)?;
        }
        let number = |text: &str| u64::from_str_radix(text.trim_start_matches("0x").trim_start_matches("0X"), 16).ok();
        let line = String::from_utf8_lossy(&line);
        let fields = line.trim().split_once([' ', '\t']).and_then(|(start, rest)| {
            let (size, name) = rest.trim_start().split_once([' ', '\t'])?;
            Some((number(start)?, number(size)?, name.trim_start()))
        });
        if let Some((start, size, name)) = fields {
            self.add(start, size, name);
        }
        Some(length as u64)
    }

    /// Reads a jitdump's header, at offset 0, or one of its records. Returns the length, or `None` if the entry is
    /// still being written or is malformed.
    fn dump_record(&mut self, file: &mut dyn BufRead, offset: u64) -> Option<u64> {
        let mut head = [0; RECORD_HEAD_BYTES];
        file.read_exact(&mut head).ok()?;
        let fields: [u32; 4] = std::array::from_fn(|index| u32::from_le_bytes(head.as_chunks().0[index]));
        let (kind, length) = match (offset, fields) {
            (0, [JITDUMP_MAGIC, _version, length, _]) => (JITDUMP_MAGIC, u64::from(length)),
            (0, _) => return None,
            (_, [kind, length, ..]) => (kind, u64::from(length)),
        };
        let mut rest = file.take(length.checked_sub(RECORD_HEAD_BYTES as u64)?);
        let mut body = Vec::new();
        rest.by_ref().take(MAX_ENTRY_BYTES).read_to_end(&mut body).ok()?;
        std::io::copy(&mut rest, &mut std::io::sink()).ok()?;
        if rest.limit() > 0 {
            return None;
        }

        // Both kinds of body start with a word for the pid and thread id, and one for a virtual address.
        let word = |index: usize| body.as_chunks().0.get(index).copied().map(u64::from_le_bytes);
        match kind {
            CODE_LOAD => {
                let (start, size) = (word(2)?, word(3)?);
                let name = body.get(LOAD_NAME_OFFSET..)?.split(|&byte| byte == 0).next()?;
                self.add(start, size, &String::from_utf8_lossy(name));
            }
            CODE_MOVE => {
                let old_start = word(2)?;
                if let Some(function) = self.functions.remove(&old_start) {
                    let (new_start, size) = (word(3)?, word(4)?);
                    self.add(new_start, size, &function.name);
                }
            }
            _ => {}
        }
        Some(length)
    }

    /// Newer code replaces whatever it overlaps.
    fn add(&mut self, start: u64, size: u64, name: &str) {
        let end = start.saturating_add(size);
        while let Some((&older, _)) = self.functions.range(..end).next_back().filter(|(_, older)| older.end > start) {
            self.functions.remove(&older);
        }
        if size > 0 && !self.is_written_by_vm.is_some_and(|is_own| is_own(name)) && self.functions.len() < MAX_FUNCTIONS
        {
            self.functions
                .insert(start, Function { end, name: name[..name.floor_char_boundary(MAX_NAME_BYTES)].into() });
        }
    }

    /// The name of the function that holds `address`, as its JIT wrote it.
    pub fn name(&self, address: u64) -> Option<&str> {
        let (_, Function { end, name }) = self.functions.range(..=address).next_back()?;
        (address < *end).then_some(name)
    }
}

/// Whether `time` is after the target's start, as far as the coarse clock of file systems can tell.
fn was_running_at(target: &dyn Target, time: SystemTime) -> bool {
    time.elapsed().unwrap_or_default() <= target.lifetime() + FILE_TIME_SLACK
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_process::LiveProcess;

    fn read(mut file: &[u8], entry: EntryReader) -> (JitSymbols, u64) {
        let (mut symbols, mut at) =
            (JitSymbols { is_written_by_vm: Some(|name| name.starts_with('$')), ..JitSymbols::default() }, 0);
        while let Some(length) = entry(&mut symbols, &mut file, at) {
            at += length;
        }
        (symbols, at)
    }

    #[test]
    fn a_perf_map_reads_as_jits_write_it() {
        let whole = "100 20 old\n0x110 0x20 JS:*f a.js:1\r\nnonsense\n200\t8\ttabbed\n300 8 $lists:map/2\n";
        let (symbols, at) = read(format!("{whole}400 8 unfinis").as_bytes(), JitSymbols::map_line);
        let names = [0x100, 0x12f, 0x130, 0x200, 0x300, 0x400].map(|address| symbols.name(address));
        assert_eq!((names, at), ([None, Some("JS:*f a.js:1"), None, Some("tabbed"), None, None], whole.len() as u64));
    }

    #[test]
    fn a_jitdump_reads_up_to_its_last_whole_record() {
        let record = |kind: u64, words: &[u64], rest: &[u8]| {
            let head = [kind | ((16 + 8 * words.len() + rest.len()) as u64) << 32, 0];
            head.iter().chain(words).flat_map(|word| word.to_le_bytes()).chain(rest.iter().copied()).collect::<Vec<_>>()
        };
        let header = [JITDUMP_MAGIC, 1, 40, 62, 0, 7, 0, 0, 0, 0].map(u32::to_le_bytes).concat();
        let load = |at, name: &[u8]| record(0, &[7, at, at, 2, 0], name);
        let whole =
            [header, load(0x100, b"f\0\x90\xc3"), record(2, &[0], b""), record(1, &[7, 0, 0x100, 0x200, 2, 0], b"")];
        let (symbols, at) =
            read(&[&whole.concat()[..], &load(0x300, b"g\0\x90\xc3")[..58]].concat(), JitSymbols::dump_record);
        let names = [0x100, 0x201, 0x300].map(|address| symbols.name(address));
        assert_eq!((names, at), ([None, Some("f"), None], whole.concat().len() as u64));
        assert_eq!(read(&[0x7f; 64], JitSymbols::dump_record).1, 0);
    }

    #[test]
    fn only_the_first_jitdumps_that_are_mapped_are_followed() {
        let (folder, own) = (tempfile::tempdir().unwrap(), LiveProcess::open(std::process::id()).unwrap());
        let line = |number| {
            let path = folder.path().join(format!("jit-{number}.dump"));
            std::fs::write(&path, [0; 64]).unwrap();
            format!("{number}0-{number}8 r-xp 0 0 1 {}\n", path.display())
        };
        let mut symbols = JitSymbols::default();
        let followed = [10..30, 30..32].map(|numbers| {
            symbols.update(&own, &Mappings::read(String::from_iter(numbers.map(line)).as_bytes()).unwrap());
            symbols.progress.keys().filter(|path| path.starts_with(&folder)).count()
        });
        assert_eq!(followed, [8, 2]);
    }
}
