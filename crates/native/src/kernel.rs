//! The names of kernel functions. There are some 100,000, and few are ever needed, so they are kept compressed.

use beamsight_profile::{FrameId, Frames, Kind, UNKNOWN};
use flate2::bufread::DeflateDecoder;
use flate2::{Compress, Compression, FlushCompress};
use foldhash::HashMap;
use std::cell::OnceCell;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::time::{Duration, Instant};

const BLOCK_BYTES: usize = 4096;

/// For so long, modules and eBPF programs are taken to be where they were.
const FRESH: Duration = Duration::from_secs(60);

/// Neighbouring lines of `/proc/kallsyms`. Those of modules are in no order.
struct Block {
    lowest: u64,
    highest: u64,
    deflated: Box<[u8]>,
    /// Kept once needed: the time to unpack it for each new address would let short-lived code go unnamed.
    unpacked: OnceCell<Vec<(u64, Box<str>)>>,
}

impl Block {
    fn functions(&self) -> &[(u64, Box<str>)] {
        self.unpacked.get_or_init(|| {
            let text = std::io::read_to_string(DeflateDecoder::new(&*self.deflated)).unwrap_or_default();
            text.lines().filter_map(function).map(|(start, name)| (start, name.into())).collect()
        })
    }
}

#[derive(Default)]
pub struct KernelSymbols {
    blocks: Vec<Block>,
    /// Where the kernel's own code is, and each module's.
    own: Range<u64>,
    modules: Vec<Range<u64>>,
    /// When the modules were listed.
    listed: Option<Instant>,
    /// Whether code that is in neither, as eBPF programs are, may have been replaced.
    is_old: bool,
    /// By address.
    names: HashMap<u64, Box<str>>,
    frames: HashMap<u64, FrameId>,
}

impl KernelSymbols {
    /// Empty if the kernel hides its addresses.
    pub fn load() -> Self {
        let (modules, file) = (list_modules(), File::open("/proc/kallsyms"));
        let symbols = file.map(|file| Self::parse(BufReader::with_capacity(1 << 16, file))).unwrap_or_default();
        Self { modules, listed: Some(Instant::now()), ..symbols }
    }

    fn parse(mut kallsyms: impl BufRead) -> Self {
        let (mut blocks, mut compressor) = (Vec::new(), Compress::new(Compression::fast(), false));
        let (mut text, mut lowest, mut highest) = (String::new(), u64::MAX, 0);
        let mut own = Range { start: u64::MAX, end: 0 };
        loop {
            let start = text.len();
            let goes_on = kallsyms.read_line(&mut text).is_ok_and(|length| length > 0);
            match function(&text[start..]) {
                Some((address, _)) => {
                    (lowest, highest) = (lowest.min(address), highest.max(address));
                    if !text.ends_with("]\n") {
                        own = own.start.min(address)..own.end.max(address);
                    }
                }
                None => text.truncate(start),
            }
            if text.len() >= BLOCK_BYTES || (!goes_on && !text.is_empty()) {
                let mut deflated = Vec::with_capacity(2 * text.len() + 64);
                let _ = compressor.compress_vec(text.as_bytes(), &mut deflated, FlushCompress::Finish);
                blocks.push(Block { lowest, highest, deflated: deflated[..].into(), unpacked: OnceCell::new() });
                compressor.reset();
                text.clear();
                (lowest, highest) = (u64::MAX, 0);
            }
            if !goes_on {
                return Self { blocks, own, ..Self::default() };
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// Also forgets the names that have been out of use since the last call.
    pub fn forget_frames(&mut self) {
        self.names.retain(|address, _| self.frames.contains_key(address));
        self.frames.clear();
        self.blocks.iter_mut().for_each(|block| _ = block.unpacked.take());
    }

    pub fn frame(&mut self, address: u64, frames: &mut Frames) -> FrameId {
        if !self.own.contains(&address) && self.listed.is_some_and(|time| time.elapsed() > FRESH) {
            self.follow_modules(list_modules());
        }
        *self.frames.entry(address).or_insert_with(|| {
            let is_sure = !self.is_old || self.modules.iter().chain([&self.own]).any(|code| code.contains(&address));
            let name = || if is_sure { name(&self.blocks, address) } else { UNKNOWN.into() };
            frames.named(Kind::Kernel, self.names.entry(address).or_insert_with(name))
        })
    }

    fn follow_modules(&mut self, modules: Vec<Range<u64>>) {
        if modules != self.modules {
            *self = Self::load();
            return;
        }
        if !std::mem::replace(&mut self.is_old, true) {
            (self.names, self.frames) = Default::default();
        }
        self.listed = Some(Instant::now());
    }
}

fn list_modules() -> Vec<Range<u64>> {
    modules(&std::fs::read_to_string("/proc/modules").unwrap_or_default())
}

fn modules(listing: &str) -> Vec<Range<u64>> {
    let module = |line: &str| {
        let [_, size, _, _, _, start, ..] = Vec::from_iter(line.split(' '))[..] else { return None };
        let start = u64::from_str_radix(start.strip_prefix("0x")?, 16).ok()?;
        Some(start..start.saturating_add(size.parse().ok()?))
    };
    listing.lines().filter_map(module).collect()
}

fn name(blocks: &[Block], address: u64) -> Box<str> {
    let reached = blocks.iter().filter(|block| block.lowest <= address);
    let known = |block: &Block| if block.highest <= address { block.highest } else { block.lowest };
    let nearest = reached.clone().map(known).max().unwrap_or(0);
    let near = reached.filter(|block| block.highest >= nearest).flat_map(Block::functions);
    let before = near.filter(|(start, _)| *start <= address);
    before.max_by_key(|(start, _)| *start).map_or(UNKNOWN.into(), |(_, name)| name.clone())
}

fn function(line: &str) -> Option<(u64, &str)> {
    let mut fields = line.split_ascii_whitespace();
    let (address, "t" | "T" | "w" | "W", name) = (fields.next()?, fields.next()?, fields.next()?) else { return None };
    // Padding before each function, and half of all symbols.
    (!name.starts_with("__pfx_")).then_some(())?;
    Some((u64::from_str_radix(address, 16).ok().filter(|&address| address != 0)?, name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_named_by_the_function_before_it() {
        let text = "f020 t in_module\t[ext4]\nf000 T first\nf008 D data\nf010 T __pfx_x\n0000 T hidden\n";
        let (mut symbols, mut frames) = (KernelSymbols::parse(text.as_bytes()), Frames::default());
        let ids = [0x10, 0xf01f, 0xf020].map(|address| symbols.frame(address, &mut frames));
        assert_eq!(ids.map(|id| &*frames.get(id).name), ["[unknown]", "first", "in_module"]);
    }

    #[test]
    fn in_a_long_run_only_code_that_has_stayed_keeps_its_name() {
        let text = "1000 T first\n1100 T _etext\n2000 t in_module\t[ext4]\n3000 t bpf_prog_old\t[bpf]\n";
        let listed = modules("ext4 256 1 jbd2, Live 0x0000000000002000 (E)\n");
        let mut symbols = KernelSymbols { modules: listed.clone(), ..KernelSymbols::parse(text.as_bytes()) };
        let names = |symbols: &mut KernelSymbols| {
            let mut frames = Frames::default();
            let ids = [0x1010, 0x2010, 0x3010].map(|address| symbols.frame(address, &mut frames));
            ids.map(|id| frames.get(id).name.to_string())
        };
        assert_eq!(names(&mut symbols), ["first", "in_module", "bpf_prog_old"]);
        symbols.follow_modules(listed);
        assert_eq!(names(&mut symbols), ["first", "in_module", "[unknown]"]);
        symbols.follow_modules(Vec::new());
        assert!(!symbols.is_old && !symbols.own.contains(&0x1010), "the symbols were not read anew");
    }

    #[test]
    fn blocks_may_overlap() {
        let order = (1..2000).chain((0..2000).map(|index| 2000 + index * 7 % 2000));
        let text = String::from_iter(order.map(|number| format!("{:x} t f{number}\n", 16 * number)));
        let (mut symbols, mut frames) = (KernelSymbols::parse(text.as_bytes()), Frames::default());
        for number in (1..4000).step_by(37) {
            let id = symbols.frame(16 * number + number % 16, &mut frames);
            assert_eq!(*frames.get(id).name, format!("f{number}"));
        }
    }
}
