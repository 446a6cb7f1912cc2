//! Machine code, as each decoder of each architecture takes it.

use beamsight_beam::code::{Analysis, Flavour, Unit};
use beamsight_native::exits;
use beamsight_offsets::Arch;
use beamsight_process::{Image, Memory};
use beamsight_ruby::attach::accessor::last_load;
use beamsight_unwinder::registers::{FRAME, SECOND_STACK};
use std::ops::Range;

const START: u64 = 0x1000;

/// The first half is a function, and the second is its data.
pub(super) fn code(input: &[u8]) -> Vec<String> {
    let (memory, function) = (&Image { start: START, bytes: input.into() }, START..START + input.len() as u64 / 2);
    let mut found = Vec::from_iter(deepest_frames(memory, &function).map(|depth| format!("{depth:?}")));
    for arch in [Arch::X86_64, Arch::Aarch64] {
        let extent = |address| memory.contains(address).then(|| address..memory.end());
        let exits = exits::body(arch, memory, &function, &[START].into(), &extent).exits;
        assert!(exits.iter().all(|&exit| memory.contains(exit)));
        found.push(format!("{arch} exits at {exits:x?} and loads {:x?}", last_load(arch, START, memory)));
    }
    found
}

/// The largest depth that each flavour finds in `function`. Fragments are what lies below it.
fn deepest_frames(code: &dyn Memory, function: &Range<u64>) -> [Option<i32>; 5] {
    let [first, second] = [FRAME, SECOND_STACK].map(|saved_in| Flavour::Native { saved_in });
    [first, second, Flavour::FramePointers, Flavour::Separate, Flavour::Aarch64].map(|flavour| {
        let fragment_returns = &|address| (address < function.start).then_some(address & 16 == 0);
        let raises = &|_, export| export & 1 == 1;
        let analysis = Analysis::new(&Unit {
            flavour,
            code,
            span: function.clone(),
            fragment_returns,
            raises,
            fetches_message: Some(function.start),
        })?;
        function.clone().filter_map(|pc| analysis.during_call(pc)).map(|state| state.depth).max()
    })
}
