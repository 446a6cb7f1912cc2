//! Names for the code of other JITs in the target, from the perf map and jitdump files that they write.

use beamsight_process::{Backing, Mappings, Target};
use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// What comes after this in a file is not read.
const MAX_FILE_BYTES: u64 = 256 << 20;
const MAX_JITDUMPS: usize = 8;
const MAX_NAME_BYTES: usize = 1024;
const MAX_FUNCTIONS: usize = 1 << 20;
/// A longer line or record is read only for its start.
const MAX_ENTRY_BYTES: u64 = 4096;

// tools/perf/Documentation/jitdump-specification.txt, in Linux.
const JITDUMP_MAGIC: u32 = 0x4a69_5444;
const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;

#[derive(Default)]
pub struct Foreign {
    /// By their start, each with its end. None overlap.
    functions: BTreeMap<u64, (u64, Box<str>)>,
    /// How far each file has been read, and how long it then was. Both kinds only grow.
    read: HashMap<PathBuf, (u64, u64)>,
    /// Tells the entries that the VM itself has written to these files, which are never used.
    pub is_vms_own: Option<fn(&str) -> bool>,
}

impl Foreign {
    /// Reads what the files have gained.
    pub fn update(&mut self, target: &dyn Target, mappings: &Mappings) {
        let map = PathBuf::from(format!("/tmp/perf-{}.map", target.namespace_pid()));
        self.follow(target, &map, Self::map_line);
        let dumps =
            mappings.0.iter().filter_map(|it| if let Backing::Jitdump(path) = &it.backing { Some(path) } else { None });
        for path in dumps.take(MAX_JITDUMPS) {
            self.follow(target, path, Self::dump_record);
        }
        // Those that are no longer mapped.
        self.read.retain(|path, _| {
            *path == map
                || mappings.0.iter().any(|region| matches!(&region.backing, Backing::Jitdump(own) if own == path))
        });
    }

    fn follow(&mut self, target: &dyn Target, path: &Path, entry: fn(&mut Self, &mut dyn BufRead, u64) -> Option<u64>) {
        let Some(mut file) = target.open_in_root(path) else { return };
        let (mut at, before) = self.read.get(path).copied().unwrap_or_default();
        // An older file was left by another process with this pid.
        let own = file.metadata().ok().filter(|it| it.modified().is_ok_and(|time| was_running_at(target, time)));
        let size = own.map_or(0, |metadata| metadata.len().min(MAX_FILE_BYTES));
        if size > before && file.seek(SeekFrom::Start(at)).is_ok() {
            let mut rest = BufReader::new(file.take(size.saturating_sub(at)));
            while let Some(length) = entry(self, &mut rest, at) {
                at += length;
            }
            self.read.insert(path.into(), (at, size));
        }
    }

    /// `START SIZE NAME`. Returns its length, unless it is still being written.
    fn map_line(&mut self, file: &mut dyn BufRead, _at: u64) -> Option<u64> {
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
        fields.inspect(|&(start, size, name)| self.add(start, size, name));
        Some(length as u64)
    }

    /// The header, or a record. Returns its length, unless it is still being written or is no such thing.
    fn dump_record(&mut self, file: &mut dyn BufRead, at: u64) -> Option<u64> {
        let mut head = [0; 16];
        file.read_exact(&mut head).ok()?;
        let [kind, second, third, _] = std::array::from_fn(|index| u32::from_le_bytes(head.as_chunks().0[index]));
        let length = u64::from(if at == 0 { (kind == JITDUMP_MAGIC).then_some(third)? } else { second });
        let (mut rest, mut body) = (file.take(length.checked_sub(16)?), Vec::new());
        rest.by_ref().take(MAX_ENTRY_BYTES).read_to_end(&mut body).ok()?;
        std::io::copy(&mut rest, &mut std::io::sink()).ok().filter(|_| rest.limit() == 0)?;

        let word = |index: usize| body.as_chunks().0.get(index).copied().map(u64::from_le_bytes);
        match kind {
            CODE_LOAD => {
                let name = body.get(40..)?.split(|&byte| byte == 0).next()?;
                self.add(word(2)?, word(3)?, &String::from_utf8_lossy(name));
            }
            CODE_MOVE => {
                if let Some((_, name)) = self.functions.remove(&word(2)?) {
                    self.add(word(3)?, word(4)?, &name);
                }
            }
            _ => {}
        }
        Some(length)
    }

    /// Newer code replaces whatever it overlaps.
    fn add(&mut self, start: u64, size: u64, name: &str) {
        let end = start.saturating_add(size);
        while let Some((&older, _)) = self.functions.range(..end).next_back().filter(|(_, (last, _))| *last > start) {
            self.functions.remove(&older);
        }
        if size > 0 && !self.is_vms_own.is_some_and(|is_own| is_own(name)) && self.functions.len() < MAX_FUNCTIONS {
            self.functions.insert(start, (end, name[..name.floor_char_boundary(MAX_NAME_BYTES)].into()));
        }
    }

    pub fn name(&self, address: u64) -> Option<&str> {
        let (_, (end, name)) = self.functions.range(..=address).next_back()?;
        (address < *end).then_some(name)
    }
}

/// Whether `time` is after the target's start, as far as the coarse clock of file systems can tell.
fn was_running_at(target: &dyn Target, time: SystemTime) -> bool {
    time.elapsed().unwrap_or_default() <= target.lifetime() + Duration::from_millis(50)
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_process::LiveProcess;

    fn read(mut file: &[u8], entry: fn(&mut Foreign, &mut dyn BufRead, u64) -> Option<u64>) -> (Foreign, u64) {
        let (mut foreign, mut at) =
            (Foreign { is_vms_own: Some(|name| name.starts_with('$')), ..Foreign::default() }, 0);
        while let Some(length) = entry(&mut foreign, &mut file, at) {
            at += length;
        }
        (foreign, at)
    }

    #[test]
    fn a_perf_map_reads_as_jits_write_it() {
        let whole = "100 20 old\n0x110 0x20 JS:*f a.js:1\r\nnonsense\n200\t8\ttabbed\n300 8 $lists:map/2\n";
        let (foreign, at) = read(format!("{whole}400 8 unfinis").as_bytes(), Foreign::map_line);
        let names = [0x100, 0x12f, 0x130, 0x200, 0x300, 0x400].map(|address| foreign.name(address));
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
        let (foreign, at) =
            read(&[&whole.concat()[..], &load(0x300, b"g\0\x90\xc3")[..58]].concat(), Foreign::dump_record);
        let names = [0x100, 0x201, 0x300].map(|address| foreign.name(address));
        assert_eq!((names, at), ([None, Some("f"), None], whole.concat().len() as u64));
        assert_eq!(read(&[0x7f; 64], Foreign::dump_record).1, 0);
    }

    #[test]
    fn only_the_first_jitdumps_that_are_mapped_are_followed() {
        let (folder, own) = (tempfile::tempdir().unwrap(), LiveProcess::open(std::process::id()).unwrap());
        let line = |number| {
            let path = folder.path().join(format!("jit-{number}.dump"));
            std::fs::write(&path, [0; 64]).unwrap();
            format!("{number}0-{number}8 r-xp 0 0 1 {}\n", path.display())
        };
        let mut foreign = Foreign::default();
        let followed = [10..30, 30..32].map(|numbers| {
            foreign.update(&own, &Mappings::read(String::from_iter(numbers.map(line)).as_bytes()).unwrap());
            foreign.read.keys().filter(|path| path.starts_with(&folder)).count()
        });
        assert_eq!(followed, [8, 2]);
    }
}
