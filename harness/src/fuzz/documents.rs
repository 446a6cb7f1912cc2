//! What a user hands over: offset tables and captures.

use beamsight_diagnosis::{Case, Facts, findings, page};
use beamsight_offsets::{AnyTable, Banner, ruby};
use beamsight_profile::formats::capture::{self, MAGIC, Selection, VERSION, VERSION_WITH_FACTS, block_header};
use beamsight_profile::{Difference, Format, GroupBy, View};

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
/// into one as a block. Returns the findings and the folded stacks.
pub(super) fn capture(input: &[u8]) -> Vec<String> {
    let Some((&choice, rest)) = input.split_first() else { return Vec::new() };
    let header = block_header(rest.len() as u32, crc32fast::hash(rest));
    let version = if choice & 8 == 0 { VERSION } else { VERSION_WITH_FACTS };
    let file =
        if rest.starts_with(MAGIC) { rest } else { &[&MAGIC[..], &version.to_le_bytes(), &header, rest].concat() };
    let capture = match capture::read(
        file,
        file.len() as u64,
        Selection { keeps_timeline: choice & 1 == 0, ..Default::default() },
    ) {
        Ok(capture) => capture,
        Err(error) => return vec![error.to_string()],
    };
    let stored = capture.facts.and_then(|facts| serde_json::from_value(facts).ok()).and_then(Facts::checked);
    let facts = stored
        .or(capture.profiles.first().map(|profile| Facts::of_profile(profile, choice & 16 != 0)))
        .unwrap_or_default();
    let case = &Case::new(&facts, &capture.profiles);
    let found = findings(case);
    page(case, &found).write(View::default(), &mut std::io::sink()).expect("nothing can fail to be written");
    let mut stacks = Vec::from_iter(found.into_iter().map(|finding| finding.summary));
    let Some(profile) = capture.profiles.first() else { return stacks };
    let difference = Difference::between(profile, profile);
    assert!(difference.changes.is_empty());
    profile.write_differential(profile, &difference, View::default(), &mut std::io::sink()).expect("likewise");

    let group_by = [GroupBy::OsProcess, GroupBy::Thread, GroupBy::Process].get(7 - usize::from(choice >> 5)).copied();
    let mut view = View::default();
    view.lines = choice & 2 != 0;
    view.vm_frames_only = choice & 4 != 0;
    view.group_by = group_by;
    for &format in &Format::ALL {
        let mut out = Vec::new();
        match (format, profile.write(format, view, &mut out)) {
            (Format::Folded, Ok(())) => stacks.extend(String::from_utf8_lossy(&out).lines().map(String::from)),
            (Format::Capture, Ok(())) => {
                let copy = capture::read(&out[..], 0, Selection::default()).expect("it has just been written");
                assert!(copy.is_whole && copy.profiles[0].samples == profile.samples);
            }
            _ => {}
        }
    }
    stacks
}
