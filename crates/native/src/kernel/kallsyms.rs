//! Symbolizes kernel addresses from `/proc/kallsyms`, for a kernel that cannot be asked for single names.
//!
//! The kernel has some 100,000 functions and a profile needs few of them, so the listing is kept in compressed blocks.

use super::NAME_LIFETIME;
use beamsight_profile::{FrameId, Frames, Kind, UNKNOWN};
use flate2::bufread::DeflateDecoder;
use flate2::{Compress, Compression, FlushCompress};
use foldhash::HashMap;
use std::cell::OnceCell;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::time::Instant;

/// The text of one block, before compression.
const BLOCK_BYTES: usize = 4096;

/// Consecutive lines of `/proc/kallsyms`. The lines of modules are not sorted, so the addresses of blocks can overlap.
struct Block {
    /// The lowest and the highest address at which a function of this block starts.
    lowest: u64,
    highest: u64,
    deflated: Box<[u8]>,
    /// The start and name of each function, kept once the block has been needed. Unpacking it again for each new
    /// address would delay the recorder, and short-lived code in the target would be gone before it was symbolized.
    unpacked: OnceCell<Vec<(u64, Box<str>)>>,
}

impl Block {
    fn functions(&self) -> &[(u64, Box<str>)] {
        self.unpacked.get_or_init(|| {
            let text = std::io::read_to_string(DeflateDecoder::new(&*self.deflated)).unwrap_or_default();
            text.lines().filter_map(parse_function).map(|(start, name)| (start, name.into())).collect()
        })
    }
}

/// The kernel's functions. The default value has none, and names every address `[unknown]`.
#[derive(Default)]
pub struct Kallsyms {
    blocks: Vec<Block>,
    /// The code of the kernel proper, which never moves.
    core_code: Range<u64>,
    /// The memory of each loaded module.
    modules: Vec<Range<u64>>,
    /// When `modules` was last checked against `/proc/modules`.
    listed_at: Option<Instant>,
    /// Whether the symbols have outlived [`NAME_LIFETIME`]. Code outside the kernel proper and its modules, such as
    /// eBPF programs, may then have been replaced, and is no longer named.
    is_stale: bool,
    /// The names that have been looked up, by address. Unlike `frames`, they survive [`Self::forget_frames`].
    names: HashMap<u64, Box<str>>,
    frames: HashMap<u64, FrameId>,
}

impl Kallsyms {
    /// Reads `/proc/kallsyms`. The result is empty if the kernel hides its addresses from this process.
    pub fn load() -> Self {
        let modules = list_modules();
        let file = File::open("/proc/kallsyms");
        let symbols = file.map(|file| Self::parse(BufReader::with_capacity(1 << 16, file))).unwrap_or_default();
        Self { modules, listed_at: Some(Instant::now()), ..symbols }
    }

    fn parse(mut kallsyms: impl BufRead) -> Self {
        let mut blocks = Vec::new();
        let mut compressor = Compress::new(Compression::fast(), false);
        let mut core_code = Range { start: u64::MAX, end: 0 };
        // The block that is being filled.
        let mut text = String::new();
        let (mut lowest, mut highest) = (u64::MAX, 0);
        loop {
            let start = text.len();
            let has_line = kallsyms.read_line(&mut text).is_ok_and(|length| length > 0);
            match parse_function(&text[start..]) {
                Some((address, _)) => {
                    (lowest, highest) = (lowest.min(address), highest.max(address));
                    // The line of a module or an eBPF program ends with its owner in brackets.
                    if !text.ends_with("]\n") {
                        core_code = core_code.start.min(address)..core_code.end.max(address);
                    }
                }
                None => text.truncate(start),
            }
            if text.len() >= BLOCK_BYTES || (!has_line && !text.is_empty()) {
                let mut deflated = Vec::with_capacity(2 * text.len() + 64);
                let _ = compressor.compress_vec(text.as_bytes(), &mut deflated, FlushCompress::Finish);
                blocks.push(Block { lowest, highest, deflated: deflated[..].into(), unpacked: OnceCell::new() });
                compressor.reset();
                text.clear();
                (lowest, highest) = (u64::MAX, 0);
            }
            if !has_line {
                return Self { blocks, core_code, ..Self::default() };
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// Forgets all frame ids. Call it when the [`Frames`] that they index is replaced. To bound memory, it also drops
    /// the unpacked blocks, and the names that have not been used since the last call.
    pub fn forget_frames(&mut self) {
        self.names.retain(|address, _| self.frames.contains_key(address));
        self.frames.clear();
        for block in &mut self.blocks {
            block.unpacked.take();
        }
    }

    /// The frame for a kernel address.
    pub fn frame(&mut self, address: u64, frames: &mut Frames) -> FrameId {
        if !self.core_code.contains(&address) && self.listed_at.is_some_and(|time| time.elapsed() > NAME_LIFETIME) {
            self.follow_modules(list_modules());
        }
        *self.frames.entry(address).or_insert_with(|| {
            let is_trusted =
                !self.is_stale || self.modules.iter().chain([&self.core_code]).any(|code| code.contains(&address));
            let name = || if is_trusted { name_at(&self.blocks, address) } else { UNKNOWN.into() };
            frames.named(Kind::Kernel, self.names.entry(address).or_insert_with(name))
        })
    }

    /// Reads all symbols again if the loaded modules have changed. Otherwise keeps them, marked as stale.
    fn follow_modules(&mut self, modules: Vec<Range<u64>>) {
        if modules != self.modules {
            *self = Self::load();
            return;
        }
        if !self.is_stale {
            self.is_stale = true;
            (self.names, self.frames) = Default::default();
        }
        self.listed_at = Some(Instant::now());
    }
}

fn list_modules() -> Vec<Range<u64>> {
    parse_modules(&std::fs::read_to_string("/proc/modules").unwrap_or_default())
}

/// A line of `/proc/modules` is `NAME SIZE USERS DEPENDENTS STATE ADDRESS`.
fn parse_modules(listing: &str) -> Vec<Range<u64>> {
    let module = |line: &str| {
        let [_, size, _, _, _, start, ..] = Vec::from_iter(line.split(' '))[..] else { return None };
        let start = u64::from_str_radix(start.strip_prefix("0x")?, 16).ok()?;
        Some(start..start.saturating_add(size.parse().ok()?))
    };
    listing.lines().filter_map(module).collect()
}

/// The name of the last function that starts at or before `address`.
fn name_at(blocks: &[Block], address: u64) -> Box<str> {
    let candidates = blocks.iter().filter(|block| block.lowest <= address);
    // A block's bounds are function starts that are known without unpacking it. The best of them rules out every block
    // that ends before it.
    let known_start = |block: &Block| if block.highest <= address { block.highest } else { block.lowest };
    let best_known_start = candidates.clone().map(known_start).max().unwrap_or(0);
    let functions = candidates.filter(|block| block.highest >= best_known_start).flat_map(Block::functions);
    let before = functions.filter(|(start, _)| *start <= address);
    before.max_by_key(|(start, _)| *start).map_or(UNKNOWN.into(), |(_, name)| name.clone())
}

/// The address and name in a line of `/proc/kallsyms`, if it is a function's and the address is not hidden.
fn parse_function(line: &str) -> Option<(u64, &str)> {
    let mut fields = line.split_ascii_whitespace();
    let (address, "t" | "T" | "w" | "W", name) = (fields.next()?, fields.next()?, fields.next()?) else { return None };
    // These mark the padding before each function, and are half of all symbols.
    if name.starts_with("__pfx_") {
        return None;
    }
    Some((u64::from_str_radix(address, 16).ok().filter(|&address| address != 0)?, name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_named_by_the_function_before_it() {
        let text = "f020 t in_module\t[ext4]\nf000 T first\nf008 D data\nf010 T __pfx_x\n0000 T hidden\n";
        let (mut symbols, mut frames) = (Kallsyms::parse(text.as_bytes()), Frames::default());
        let ids = [0x10, 0xf01f, 0xf020].map(|address| symbols.frame(address, &mut frames));
        assert_eq!(ids.map(|id| &*frames.get(id).name), ["[unknown]", "first", "in_module"]);
    }

    #[test]
    fn in_a_long_run_only_code_that_has_stayed_keeps_its_name() {
        let text = "1000 T first\n1100 T _etext\n2000 t in_module\t[ext4]\n3000 t bpf_prog_old\t[bpf]\n";
        let listed = parse_modules("ext4 256 1 jbd2, Live 0x0000000000002000 (E)\n");
        let mut symbols = Kallsyms { modules: listed.clone(), ..Kallsyms::parse(text.as_bytes()) };
        let names = |symbols: &mut Kallsyms| {
            let mut frames = Frames::default();
            let ids = [0x1010, 0x2010, 0x3010].map(|address| symbols.frame(address, &mut frames));
            ids.map(|id| frames.get(id).name.to_string())
        };
        assert_eq!(names(&mut symbols), ["first", "in_module", "bpf_prog_old"]);
        symbols.follow_modules(listed);
        assert_eq!(names(&mut symbols), ["first", "in_module", "[unknown]"]);
        symbols.follow_modules(Vec::new());
        assert!(!symbols.is_stale && !symbols.core_code.contains(&0x1010), "the symbols were not read anew");
    }

    #[test]
    fn blocks_may_overlap() {
        let order = (1..2000).chain((0..2000).map(|index| 2000 + index * 7 % 2000));
        let text = String::from_iter(order.map(|number| format!("{:x} t f{number}\n", 16 * number)));
        let (mut symbols, mut frames) = (Kallsyms::parse(text.as_bytes()), Frames::default());
        for number in (1..4000).step_by(37) {
            let id = symbols.frame(16 * number + number % 16, &mut frames);
            assert_eq!(*frames.get(id).name, format!("f{number}"));
        }
    }
}
