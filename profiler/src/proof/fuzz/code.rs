//! Machine code, as each decoder of each architecture takes it.

use crate::target::Image;
use crate::{beam, ruby, trace};
use beamsight_offsets::Arch;

const START: u64 = 0x1000;

/// The first half is a function, and the second is its data.
pub(super) fn code(input: &[u8]) -> Vec<String> {
    let (memory, function) = (&Image { start: START, bytes: input.into() }, START..START + input.len() as u64 / 2);
    let mut found = Vec::from_iter(beam::deepest_frames(memory, &function).map(|depth| format!("{depth:?}")));
    for arch in [Arch::X86_64, Arch::Aarch64] {
        let extent = |address| memory.contains(address).then(|| address..memory.end());
        let exits = trace::body(arch, memory, &function, &[START].into(), &extent).exits;
        assert!(exits.iter().all(|&exit| memory.contains(exit)));
        found.push(format!("{arch} exits at {exits:x?} and loads {:x?}", ruby::last_load(arch, START, memory)));
    }
    found
}
