//! Symbolizes C that is compiled during the test, and DWARF that is made to exceed the limits.

use super::units::MAX_INLINED_CALLS;
use super::*;
use crate::{Libraries, NativeCode};
use beamsight_process::{Backing, LiveProcess, Mappings, Region};
use beamsight_profile::Frames;
use object::ObjectSection;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

/// `marker` is the address of an instruction in `inner`, which is inlined into `middle`, and that into `outer`.
const SOURCE: &str = r#"#define INLINE static inline __attribute__((always_inline))
INLINE void inner(void) {
    __asm__ volatile(".globl marker\nmarker: nop");
}
INLINE void middle(void) {
    inner();
}
void outer(void) {
    middle();
}
"#;
const WITH_DWARF: [&str; 3] = ["outer (code.c:9)", "middle (code.c:6)", "inner (code.c:3)"];

/// A shared library in a folder of its own.
struct Compiled {
    folder: tempfile::TempDir,
    path: PathBuf,
}

/// `None` if there is no C compiler. The library's first unit is another, so that the one under test is not at offset
/// 0.
fn compile(source: &str, flags: &[&str]) -> Option<Compiled> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("first.c"), "int first(int x) { return x + 1; }").unwrap();
    std::fs::write(folder.path().join("code.c"), source).unwrap();
    let mut command = Command::new("cc");
    command.current_dir(&folder).args(["-O2", "-shared", "-fPIC", "first.c", "code.c", "-o", "code.so"]).args(flags);
    match command.status() {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            eprintln!("skipped: there is no `cc`");
            return None;
        }
        status => assert!(status.unwrap().success()),
    }
    Some(Compiled { path: folder.path().join("code.so"), folder })
}

/// A library that counts as mapped in this process.
struct Mapped {
    native: NativeCode,
    libraries: Libraries,
    marker: u64,
}

impl Compiled {
    fn map(&self) -> Mapped {
        use object::{ObjectSegment, ObjectSymbol};
        const START: u64 = 1 << 32;

        let bytes = std::fs::read(&self.path).unwrap();
        let elf = Elf::parse(&bytes[..]).unwrap();
        let marker = elf.symbols().chain(elf.dynamic_symbols()).find(|it| it.name() == Ok("marker")).unwrap().address();
        let segment = elf.segments().find(|it| (it.address()..it.address() + it.size()).contains(&marker)).unwrap();
        let marker = START + segment.file_range().0 + marker - segment.address();

        let inode = self.path.metadata().unwrap().ino();
        let backing = Backing::File { path: self.path.clone(), device: String::new(), inode };
        let region = Region { start: START, end: 2 * START, offset: 0, readable: true, executable: true, backing };
        let mut mapped = Mapped { native: NativeCode::default(), libraries: Libraries::default(), marker };
        let target = LiveProcess::open(std::process::id()).unwrap();
        mapped.native.update(&target, &Mappings(vec![region]), &mut mapped.libraries);
        mapped
    }

    fn objcopy(&self, arguments: &[&str]) {
        assert!(Command::new("objcopy").current_dir(&self.folder).args(arguments).status().unwrap().success());
    }
}

impl Mapped {
    /// The frames at `marker`, root first, as `--lines` shows them but without folders.
    fn labels(&mut self) -> Vec<String> {
        let mut frames = Frames::default();
        let [mut stack, mut cached] = [Vec::new(), Vec::new()];
        self.native.forget_frames();
        self.native.push_frames(self.marker, &mut frames, &mut stack);
        self.native.push_frames(self.marker, &mut frames, &mut cached);
        assert_eq!(stack, cached);
        assert_eq!(self.native.inlined_frames(self.marker), &stack[1..]);
        let label = |&id| {
            let frame = frames.get(id);
            let Some(Location { file, line }) = &frame.location else { return frame.name.to_string() };
            format!("{} ({}:{line})", frame.name, file.rsplit('/').next().unwrap())
        };
        stack.iter().map(label).collect()
    }
}

#[test]
fn inlined_functions_are_frames_with_their_lines() {
    for flags in [&["-gdwarf-4"][..], &["-gdwarf-5"], &["-g", "-gz=zlib"], &["-g", "-flto"]] {
        let Some(library) = compile(SOURCE, flags) else { return };
        assert_eq!(library.map().labels(), WITH_DWARF, "{flags:?}");
    }
}

#[test]
fn a_separate_debug_file_is_used_even_after_it_is_deleted() {
    let Some(library) = compile(SOURCE, &["-g"]) else { return };
    library.objcopy(&["--only-keep-debug", "code.so", "code.debug"]);
    library.objcopy(&["--strip-all", "--add-gnu-debuglink=code.debug", "code.so"]);
    let mut mapped = library.map();
    drop(library);
    assert_eq!(mapped.labels(), WITH_DWARF);
}

#[test]
fn the_physical_function_keeps_the_name_of_its_symbol() {
    let with_alias =
        format!("{}void known(void) __attribute__((alias(\"__outer\")));", SOURCE.replace("outer", "__outer"));
    let Some(library) = compile(&with_alias, &["-g"]) else { return };
    assert_eq!(library.map().labels()[0], "known (code.c:9)");
}

#[test]
fn dwarf_is_read_on_first_use_and_released_with_its_file() {
    let Some(library) = compile(SOURCE, &["-g"]) else { return };
    let mut mapped = library.map();
    let usage = mapped.libraries.dwarf_usage.clone();
    let open_and_loaded = || (usage.open_files.get(), usage.bytes.get() > 0);
    assert_eq!(open_and_loaded(), (1, false));
    mapped.labels();
    assert_eq!(open_and_loaded(), (0, true));
    let target = LiveProcess::open(std::process::id()).unwrap();
    mapped.native.update(&target, &Mappings::default(), &mut mapped.libraries);
    assert_eq!(open_and_loaded(), (0, false));
}

#[test]
fn without_usable_dwarf_a_frame_has_its_symbol_alone() {
    for flags in [&["-g0"][..], &["-g", "-gsplit-dwarf"]] {
        let Some(library) = compile(SOURCE, flags) else { return };
        assert_eq!(library.map().labels(), ["outer"], "{flags:?}");
    }
    let Some(library) = compile(SOURCE, &["-g"]) else { return };

    let mut out_of_memory = library.map();
    out_of_memory.libraries.dwarf_usage.bytes.set(MAX_TOTAL_BYTES);
    assert_eq!(out_of_memory.labels(), ["outer"]);

    let mut rewritten = library.map();
    File::options().write(true).open(&library.path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(rewritten.labels(), ["outer"]);

    File::create(library.folder.path().join("zeros")).unwrap().set_len(MAX_FILE_BYTES).unwrap();
    library.objcopy(&["--update-section", ".debug_str=zeros", "code.so"]);
    let mut too_large = library.map();
    assert_eq!(too_large.libraries.dwarf_usage.open_files.get(), 0);
    assert_eq!(too_large.labels(), ["outer"]);
}

#[test]
fn deep_inlining_is_cut_and_deeper_nesting_is_refused() {
    let nested = |depth: usize| {
        let mut source = SOURCE[..SOURCE.find("INLINE void middle").unwrap()].replace("inner", "f0");
        for level in 1..depth {
            source += &format!("INLINE void f{level}(void) {{ f{}(); }}\n", level - 1);
        }
        source += &format!("void outer(void) {{ f{}(); }}\n", depth - 1);
        Some(compile(&source, &["-g"])?.map().labels())
    };
    let Some(labels) = nested(40) else { return };
    assert_eq!(labels.len(), 1 + MAX_INLINED_CALLS);
    assert_eq!([&labels[1], &labels[MAX_INLINED_CALLS]], ["f39 (code.c:43)", "f24 (code.c:28)"]);
    assert_eq!(nested(300).unwrap(), ["outer"]);
}

#[test]
fn no_damaged_byte_causes_a_panic_or_changes_the_physical_name() {
    let Some(library) = compile(SOURCE, &["-g"]) else { return };
    let bytes = std::fs::read(&library.path).unwrap();
    let elf = Elf::parse(&bytes[..]).unwrap();
    let file = File::options().write(true).open(&library.path).unwrap();
    for (start, length) in SECTIONS.iter().filter_map(|id| elf.section_by_name(id.name())?.file_range()) {
        for offset in start..start + length {
            for byte in [0, 0xff, bytes[offset as usize]] {
                file.write_all_at(&[byte], offset).unwrap();
                assert!(library.map().labels()[0].starts_with("outer"));
            }
        }
    }
}

#[test]
fn work_that_outruns_its_budget_has_no_result() {
    use gimli::Reader;
    let meter = Rc::<Meter>::default();
    let reader = MeteredReader::new(vec![0; 100], meter.clone());
    let read_all = || {
        let mut reader = reader.clone();
        Some(std::iter::from_fn(|| reader.read_u8().ok()).count())
    };
    let mut budget = 150;
    assert_eq!((meter.run(&mut budget, read_all), budget), (Some(100), 50));
    assert_eq!((meter.run(&mut budget, read_all), budget), (None, 0));
}
