//! Core files.

use anyhow::Result;
use beamsight_process::{Core, Memory, Segments, Target};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The program that the seed is a core of.
const PROGRAM: &str = "/bin/sh";
const PAGE: u64 = 4096;

/// Reads all that a core has, and tries to attach to it.
pub(super) fn core(input: &[u8]) -> Vec<String> {
    let mut file = tempfile::tempfile().expect("there is a temporary folder");
    file.write_all(input).expect("that has room");
    let core = match Core::open(file, Path::new("/")) {
        Ok(core) => core,
        Err(error) => return vec![error.to_string()],
    };
    let mut found = core.notices();
    found.push(format!("{} {} {:?}", core.name(), core.pid(), core.crash()));
    found.extend(core.blocked_threads().iter().map(|thread| format!("{} at {:x}", thread.id, thread.registers.pc)));
    let mappings = core.mappings().unwrap_or_default();
    assert!(mappings.0.array_windows().all(|[lower, upper]| lower.start < lower.end && lower.end <= upper.start));
    for region in mappings.0.iter().take(64) {
        let words = [region.start, region.end - 1, region.end.saturating_sub(8)].map(|address| core.word(address, 0));
        found.push(format!("{:x}: {words:x?} {}", region.start, core.open_mapped(region).is_some()));
    }
    found.push(format!("{} segments of code", Segments::of_program(&core).map_or(0, |it| it.code().len())));
    found.extend(beamsight::runtimes().attach_once(&core).err().map(|error| error.to_string()));
    found
}

/// A core of one thread that has crashed, with its program's first page, a stack, and code that is only in the file.
pub(super) fn seed() -> Result<Vec<u8>> {
    let words = |words: &[u64]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    let note = |kind: u64, content: Vec<u8>| {
        let padding = vec![0; content.len().next_multiple_of(4) - content.len()];
        [
            &words(&[(content.len() as u64) << 32 | 5])[..],
            &(kind as u32).to_le_bytes(),
            b"CORE\0\0\0\0",
            &content,
            &padding,
        ]
        .concat()
    };
    let path = [Path::new(PROGRAM).canonicalize()?.as_os_str().as_bytes(), &[0]].concat();
    let first_page = &std::fs::read(PROGRAM)?[..PAGE as usize];
    let header_count = u64::from(first_page[56]);
    let notes = [
        // NT_PRSTATUS, in which each register points to the stack; NT_PRPSINFO; NT_SIGINFO; NT_AUXV; and NT_FILE.
        note(1, words(&[&[0, 0, 0, 0, 8][..], &[0; 9], &[0x9008; 35]].concat())),
        note(3, [&words(&[0, 0, 0, 7, 0])[..], b"sh", &[0; 94]].concat()),
        note(0x5349_4749, words(&[11, 1, 0x10])),
        note(6, words(&[3, 0x1040, 5, header_count, 0, 0])),
        note(0x4649_4c45, [words(&[2, PAGE, 0x1000, 0x2000, 0, 0x2000, 0x3000, 1]), path.repeat(2)].concat()),
    ]
    .concat();
    // Each has its kind and flags, offset, address, physical address, size in the file, size in memory and alignment.
    let (notes_at, notes_bytes) = (64 + 3 * 56, notes.len() as u64);
    let segments = [
        [4, notes_at, 0, 0, notes_bytes, 0, 4],
        [4 << 32 | 1, notes_at + notes_bytes, 0x1000, 0, PAGE, PAGE, PAGE],
        [6 << 32 | 1, notes_at + notes_bytes + PAGE, 0x9000, 0, 16, 16, PAGE],
    ];
    let machine = u64::from(u16::from_le_bytes([first_page[18], first_page[19]]));
    let header = [0x0001_0102_464c_457f, 0, 1 << 32 | machine << 16 | 4, 0, 64, 0, 56 << 48 | 64 << 32, 3];
    Ok([&words(&header)[..], &words(segments.as_flattened()), &notes, first_page, &words(&[0xabc, 0xdef])].concat())
}
