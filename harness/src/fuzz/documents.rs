//! What a user hands over: offset tables and captures.

use beamsight_offsets::{AnyTable, Banner, ruby};
use beamsight_profile::formats::capture::{self, MAGIC, VERSION, block_header};
use beamsight_profile::{Format, GroupBy, View};

/// A table, or either runtime's banner.
pub(super) fn table(input: &[u8]) -> Vec<String> {
    let banners = [Banner::parse(input).map(|it| it.erts), ruby::Banner::find(input).map(|it| it.version)];
    let table = AnyTable::parse(&String::from_utf8_lossy(input)).map(|table| {
        assert_eq!(AnyTable::parse(&table.to_json()).ok().as_ref(), Some(&table));
        table.name()
    });
    banners.into_iter().flatten().chain([table.unwrap_or_else(|error| error.to_string())]).collect()
}

/// A byte that chooses the view, and a capture. No fuzzer gets past a checksum, so what is no capture is put
/// into one as a block. Returns the folded stacks.
pub(super) fn capture(input: &[u8]) -> Vec<String> {
    let Some((&choice, rest)) = input.split_first() else { return Vec::new() };
    let header = block_header(rest.len() as u32, crc32fast::hash(rest));
    let file =
        if rest.starts_with(MAGIC) { rest } else { &[&MAGIC[..], &VERSION.to_le_bytes(), &header, rest].concat() };
    let profile = match capture::read(file, file.len() as u64, choice & 1 == 0) {
        Ok((profile, _)) => profile,
        Err(error) => return vec![error.to_string()],
    };
    let group_by = [GroupBy::OsProcess, GroupBy::Thread, GroupBy::Process].get(7 - usize::from(choice >> 5)).copied();
    let mut view = View::default();
    view.lines = choice & 2 != 0;
    view.vm_frames_only = choice & 4 != 0;
    view.group_by = group_by;
    let mut stacks = Vec::new();
    for &format in &Format::ALL {
        let mut out = Vec::new();
        match (format, profile.write(format, view, &mut out)) {
            (Format::Folded, Ok(())) => stacks.extend(String::from_utf8_lossy(&out).lines().map(String::from)),
            (Format::Capture, Ok(())) => {
                let (copy, is_whole) = capture::read(&out[..], 0, true).expect("it has just been written");
                assert!(is_whole && copy.samples == profile.samples);
            }
            _ => {}
        }
    }
    stacks
}
