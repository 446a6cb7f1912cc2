//! A target's files. The input is written to one, and this process stands for the target.

use beamsight_engine::registry::Registry;
use beamsight_native::{Libraries, NativeCode};
use beamsight_process::{Backing, Image, LiveProcess, Mappings, Region, SegmentChunk, Segments};
use beamsight_profile::Frames;
use beamsight_runtime::ProbeTarget;
use beamsight_runtime::Walker;
use beamsight_unwinder::WalkConfig;
use beamsight_unwinder::probe::{Point, action};
use beamsight_unwinder::registers::Registers;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use tempfile::NamedTempFile;

/// Where the file counts as mapped.
const START: u64 = 1 << 32;
const FUNCTIONS_VISITED: usize = 24;

thread_local! {
    static REGISTRY: Registry = beamsight::runtimes();
    static OWN: LiveProcess = LiveProcess::open(std::process::id()).expect("a process may read itself");
}

fn written(folder: &Path, name: &str, input: &[u8]) -> NamedTempFile {
    let mut file = tempfile::Builder::new().prefix(name).rand_bytes(0).tempfile_in(folder).expect("the file is new");
    file.write_all(input).expect("there is room");
    file
}

fn mapped(backing: Backing, length: usize) -> Mappings {
    let end = START + length as u64 + 1;
    Mappings(vec![Region { start: START, end, offset: 0, readable: true, executable: true, backing }])
}

/// A program. Returns the names of its functions, each marked if a walk from its entry finds a rule.
pub(super) fn elf(input: &[u8]) -> Vec<String> {
    // The input may name a debug file beside it.
    let folder = tempfile::tempdir().expect("there is room");
    let file = written(folder.path(), "program", input);
    let (path, inode) = (file.path().into(), file.as_file().metadata().expect("it is open").ino());
    let mappings = &mapped(Backing::File { path, device: String::new(), inode }, input.len());
    let memory = &Image { start: START, bytes: input.into() };
    let runtime = REGISTRY.with(Clone::clone).detect(file.reopen().expect("it exists"), file.path());
    let mut found = Vec::from_iter(runtime.map(|runtime| runtime.info().name.to_owned()));
    if let Some(segments) = Segments::at(memory, START) {
        let pieces = segments.with_strings().into_iter().flat_map(|segment| SegmentChunk::all(memory, segment));
        found.push(format!("{} banners", pieces.map(|piece| piece.find(b"ruby ").count()).sum::<usize>()));
        found.extend(segments.globals(memory).ok().map(|globals| format!("{} globals", globals.iter().count())));
    }

    OWN.with(|target| {
        found.extend(beamsight_ruby::attach::program::accessors(target, &mappings.0[0]).map(|_| "accessors".into()));
        let (mut native, mut libraries, mut frames) = (NativeCode::default(), Libraries::default(), Frames::default());
        native.update(target, mappings, &mut libraries);
        let mut config = Box::<WalkConfig>::default();
        native.describe(&mut config.mappings);
        let (mut walker, mut functions) = (Walker::new(config), native.functions(&|_| true));
        functions.truncate(FUNCTIONS_VISITED);
        for (name, code) in &functions {
            let [from_entry, _] = [code.start, code.start.midpoint(code.end)].map(|pc| {
                let raw = walker.thread(memory, &native, Registers { pc, sp: START, tracked: [START; _] }, 0);
                raw.native.iter().for_each(|&address| native.push_frames(address, &mut frames, &mut Vec::new()));
                raw.header.native_stop != beamsight_unwinder::Stop::NoUnwindInfo.code()
            });
            found.push(if from_entry { format!("{name} unwinds") } else { name.clone() });
        }
        let (code, point) = (ProbeTarget { target, native: &native, mappings }, Point::new(action::ENTER, 0));
        let probes = code.around(&functions, point, point).unwrap_or_default();
        found.extend(probes.iter().map(|uprobe| format!("probe in {}", uprobe.name)));
    });
    found
}

/// The input as `/proc/PID/maps`, as a perf map and as a jitdump. Returns the regions, and the names at some addresses.
pub(super) fn maps(input: &[u8]) -> Vec<String> {
    let mappings = Mappings::read(input).expect("memory can be read");
    for region in &mappings.0 {
        assert_eq!(mappings.find(region.start), Some(region));
        assert_eq!(region.start & mappings.address_mask(), region.start);
    }
    let pid = std::process::id();
    let [_map, dump] =
        [format!("perf-{pid}.map"), format!("jit-{pid}.dump")].map(|it| written("/tmp".as_ref(), &it, input));
    let mut native = NativeCode::default();
    OWN.with(|target| native.jit_symbols.update(target, &mapped(Backing::Jitdump(dump.path().into()), 0)));
    let names = (0..64).filter_map(|bit| native.jit_symbols.name(1 << bit)).map(String::from);
    mappings.0.iter().map(|region| format!("{:x} {:?}", region.start, region.backing)).chain(names).collect()
}
