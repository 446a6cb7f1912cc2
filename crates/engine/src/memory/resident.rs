//! Divides the resident size into parts that add up to it.
//!
//! The VM counts what it has allocated, and the kernel what is in RAM. To set one against the other, each resident page is
//! looked up among the allocators' carriers. A page that is in none belongs to `malloc`, or to something else outside the VM's
//! sight.

use beamsight_process::{Mappings, PrivatePages, Residency, Target};
use beamsight_runtime::accounting::{Accounting, Carrier, Totals};

/// A carrier with many blocks starts at a multiple of this (erl_mmap.h).
const CARRIER_ALIGNMENT: u64 = 1 << 14;
const MAX_REMEMBERED: usize = 1 << 18;

/// One part of the resident size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Processes,
    Binary,
    Ets,
    Code,
    Atom,
    /// The rest of the VM's own total.
    OtherSystem,
    /// In place of those six, where the VM has no classes: the blocks of the allocators that are enabled.
    Allocated,
    /// Negative: what the VM has allocated, but has never touched or has had swapped out.
    NotResident,
    /// Resident pages of carriers, beyond their blocks. That includes free carriers that are cached for reuse.
    Unused,
    /// Private memory outside the allocators: `malloc`, `mmap` and the stacks of threads.
    Malloc,
    /// The program, its libraries and other mapped files.
    Files,
    /// Shared memory. The JIT maps its code twice, and the kernel counts it twice.
    Shared,
    /// What is left, which may be negative. The kernel's total is not of the same moment as the other figures.
    Unexplained,
}

#[derive(Clone)]
pub struct Resident {
    pub kernel: Residency,
    /// They add up to the kernel's total.
    pub parts: Vec<(Part, i64)>,
    /// How much of each allocator's carriers is resident, in the order of [`Totals::allocators`]. Empty if the pages could not
    /// be listed.
    pub in_allocators: Vec<u64>,
}

/// The resident private pages, by what they are of.
struct Pages {
    in_allocators: Vec<u64>,
    /// In cached carriers that are no allocator's.
    cached: u64,
    /// The size of the carriers that the allocators count, but that were not found.
    missed_carriers: u64,
    jit_code: u64,
    files: u64,
    others: u64,
}

pub(super) fn divide(target: &dyn Target, accounting: &dyn Accounting, totals: &Totals) -> Option<Resident> {
    let kernel = target.residency()?;
    // A carrier may be unmapped just after its pages are listed, so the carriers are listed both before and after.
    let mut carriers = Vec::new();
    accounting.carriers(target, &mut |carrier| carriers.extend((carriers.len() < MAX_REMEMBERED).then_some(carrier)));
    let mappings = target.mappings().ok()?;
    let pages =
        target.private_pages(&mappings).map(|pages| sort(pages, carriers, &mappings, target, accounting, totals));
    let parts = parts(&kernel, totals, pages.as_ref());
    Some(Resident { kernel, parts, in_allocators: pages.map_or(Vec::new(), |pages| pages.in_allocators) })
}

/// `earlier` are the carriers from before the pages were listed.
fn sort(
    mut pages: PrivatePages,
    earlier: Vec<Carrier>,
    mappings: &Mappings,
    target: &dyn Target,
    accounting: &dyn Accounting,
    totals: &Totals,
) -> Pages {
    let mut in_allocators = vec![0; totals.allocators.len()];
    let (mut found, mut cached) = (0u64, 0);
    let mut take = |pages: &mut PrivatePages, carrier: Carrier| {
        let resident = pages.take(carrier.range.clone());
        // A carrier's header is resident, so one that has no page left has been counted.
        found = found.saturating_add(if resident > 0 { carrier.range.end - carrier.range.start } else { 0 });
        *carrier.allocator.and_then(|index| in_allocators.get_mut(index)).unwrap_or(&mut cached) += resident;
    };
    accounting.carriers(target, &mut |carrier| take(&mut pages, carrier));
    earlier.into_iter().for_each(|carrier| take(&mut pages, carrier));

    let (mut jit_code, mut files) = (0, 0);
    for region in mappings.0.iter().filter(|region| region.executable || region.is_file()) {
        *if region.is_file() { &mut files } else { &mut jit_code } += pages.take(region.start..region.end);
    }

    // A carrier that is on no list starts a run of the pages that are left, or is aligned.
    let mut next = pages.next_run(0);
    while let Some(run) = next {
        let mut end = run.end.min((run.start + 1).next_multiple_of(CARRIER_ALIGNMENT));
        if let Some(carrier) = accounting.unlisted_carrier(target, run.start) {
            end = run.start;
            take(&mut pages, carrier);
        }
        next = pages.next_run(end);
    }
    let counted: u64 = totals.allocators.iter().map(|allocator| allocator.carriers).sum();
    Pages {
        in_allocators,
        cached,
        missed_carriers: counted.saturating_sub(found),
        jit_code,
        files,
        others: pages.take(0..1 << 62),
    }
}

fn parts(kernel: &Residency, totals: &Totals, pages: Option<&Pages>) -> Vec<(Part, i64)> {
    let blocks: u64 = totals.allocators.iter().map(|allocator| allocator.blocks).sum();
    let (mut parts, jit_code, mut unused) = match totals.classes {
        Ok(it) => {
            let named = [(Part::Processes, it.processes), (Part::Binary, it.binary), (Part::Ets, it.ets)];
            let named = named.into_iter().chain([(Part::Code, it.code), (Part::Atom, it.atom)]);
            let mut parts = Vec::from_iter(named.map(|(part, bytes)| (part, bytes as i64)));
            parts.push((Part::OtherSystem, it.total as i64 - parts.iter().map(|(_, bytes)| bytes).sum::<i64>()));
            (parts, it.jit_code as i64, it.temporary as i64)
        }
        Err(_) => (vec![(Part::Allocated, blocks as i64)], 0, 0),
    };
    let mut files = kernel.files;
    if let Some(pages) = pages {
        let mut not_resident = 0;
        for (allocator, &resident) in totals.allocators.iter().zip(&pages.in_allocators) {
            let spare = resident as i64 - allocator.blocks as i64;
            (unused, not_resident) = (unused + spare.max(0), not_resident + spare.min(0));
        }
        // A carrier that came or went while the lists were read is no evidence of a leak outside the allocators.
        let of_missed = pages.missed_carriers.min(pages.others);
        let beyond_code = (kernel.shared + pages.jit_code) as i64 - jit_code;
        not_resident = (not_resident + of_missed as i64).min(0) + beyond_code.min(0);
        files += pages.files;
        parts.extend([(Part::NotResident, not_resident), (Part::Unused, unused + pages.cached as i64)]);
        parts.extend([(Part::Malloc, (pages.others - of_missed) as i64), (Part::Shared, beyond_code.max(0))]);
    }
    parts.push((Part::Files, files as i64));
    parts.push((Part::Unexplained, kernel.total as i64 - parts.iter().map(|(_, bytes)| bytes).sum::<i64>()));
    parts
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_runtime::accounting::{Allocator, Classes};

    #[test]
    fn untouched_blocks_of_one_allocator_do_not_hide_the_unused_pages_of_another() {
        let classes =
            Classes { total: 1100, processes: 600, binary: 300, code: 120, jit_code: 100, ..Classes::default() };
        let allocators = [(600, 700), (400, 2000)].map(|(blocks, carriers)| Allocator { name: "", blocks, carriers });
        let (atoms, processes, ports, table_limit) = (None, None, None, None);
        let totals =
            Totals { classes: Ok(classes), allocators: allocators.into(), atoms, processes, ports, table_limit };
        let pages =
            Pages { in_allocators: vec![200, 900], cached: 0, missed_carriers: 0, jit_code: 0, files: 5, others: 70 };
        let kernel = Residency { total: 1430, files: 40, shared: 210, ..Residency::default() };
        let expected = [
            (Part::OtherSystem, 80),
            (Part::NotResident, -400),
            (Part::Unused, 500),
            (Part::Malloc, 70),
            (Part::Shared, 110),
            (Part::Files, 45),
            (Part::Unexplained, 5),
        ];
        assert_eq!(parts(&kernel, &totals, Some(&pages))[5..], expected);
    }
}
