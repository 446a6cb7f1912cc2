//! A survey as a profile, whose stacks say who holds what: `processes;Shop.Cart;heap`, `binary;ets;sessions` and so on.

use super::{Part, Survey};
use beamsight_profile::{Heading, Kind, Measure, Origin, Profile, Sample};
use std::time::SystemTime;

/// Stands for the part of a class that no holder was found for.
const REST: &str = "[other]";

/// The stacks under one root, each with its count and its bytes.
type Holders<'a> = Vec<(Vec<&'a str>, u64, u64)>;

impl Part {
    /// The name that outputs give it.
    pub fn name(self) -> &'static str {
        match self {
            Part::Processes => "processes",
            Part::Binary => "binary",
            Part::Ets => "ets",
            Part::Code => "code",
            Part::Atom => "atom",
            Part::OtherSystem => "other_system",
            Part::Allocated => "allocated",
            Part::NotResident => "not_resident",
            Part::Unused => "unused",
            Part::Malloc => "malloc",
            Part::Files => "files",
            Part::Shared => "shared",
            Part::Unexplained => "unexplained",
        }
    }
}

impl Survey {
    /// It has no negative part, so it adds up to more than the resident size by what is allocated and not resident.
    pub fn profile(&self, host: String) -> Profile {
        let start_unix_ns = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let mut profile = Profile::new(Heading { measure: Measure::Memory, period_ns: 0, start_unix_ns, host }, false);
        let origin = Origin { os_process: self.os_process.clone(), ..Origin::default() };
        // A core has only the VM's own classes.
        let classes = self.totals.classes.iter().flat_map(|it| {
            [
                (Part::Processes, it.processes),
                (Part::Binary, it.binary),
                (Part::Ets, it.ets),
                (Part::Code, it.code),
                (Part::Atom, it.atom),
            ]
        });
        let classes = classes.map(|(part, bytes)| (part, bytes as i64)).collect();
        let mut parts = self.resident.as_ref().map_or(classes, |resident| resident.parts.clone());
        let mut holders = Vec::from_iter(parts.iter().map(|&(part, _)| self.holders_of(part)));
        // Without classes, what the holders have is a part of `malloc`.
        if self.totals.classes.is_err() {
            let mut held = 0;
            for part in [Part::Processes, Part::Binary, Part::Ets] {
                holders.push(self.holders_of(part));
                held += holders.last().into_iter().flatten().map(|(.., bytes)| *bytes as i64).sum::<i64>();
                parts.push((part, 0));
            }
            parts.iter_mut().filter(|(part, _)| *part == Part::Malloc).for_each(|(_, bytes)| *bytes -= held);
        }
        for ((part, bytes), mut holders) in parts.into_iter().zip(holders) {
            let held = holders.iter().fold(0u64, |sum, (.., bytes)| sum.saturating_add(*bytes));
            let rest = u64::try_from(bytes).unwrap_or(0).saturating_sub(held);
            holders.push((Vec::from_iter((held > 0).then_some(REST)), 1, rest));
            for (names, count, weight) in holders.into_iter().filter(|&(.., bytes)| bytes > 0) {
                let names = [part.name()].into_iter().chain(names).enumerate();
                let kind = |depth| if depth == 0 { Kind::Marker } else { Kind::function("memory") };
                let stack = Vec::from_iter(names.map(|(depth, name)| profile.frames.named(kind(depth), name)));
                let (place, _) = profile.place(&stack, origin.clone());
                profile.add(Sample { place, time_ns: 0, count, weight }, None);
            }
        }
        profile
    }

    fn holders_of(&self, part: Part) -> Holders<'_> {
        let (groups, tables) = (self.groups.iter(), self.table_groups.iter());
        match part {
            Part::Processes => groups
                .flat_map(|it| it.memory.parts().map(|(part, bytes)| (vec![&*it.name, part], it.count, bytes)))
                .collect(),
            Part::Binary => {
                let in_heaps = groups.clone().map(|it| (vec!["in heaps", &*it.name], it.count, it.binaries));
                let queued = groups.map(|it| (vec!["in mailboxes", &*it.name], it.count, it.queued_binaries));
                let in_tables = tables.map(|it| (vec!["in ets", &*it.name], it.count, it.binaries));
                let persistent = (vec!["in persistent_term"], 1, self.binaries.persistent_terms.share);
                in_heaps.chain(queued).chain(in_tables).chain([persistent]).collect()
            }
            Part::Ets => tables.map(|it| (vec![&*it.name], it.rows.max(1), it.memory)).collect(),
            Part::Code => self.modules.iter().map(|it| (vec![&*it.name], 1, it.code)).collect(),
            Part::OtherSystem => {
                let literals = self.modules.iter().map(|it| (vec!["literals", &*it.name], 1, it.literals.unwrap_or(0)));
                literals
                    .chain(self.persistent_terms.iter().map(|it| (vec!["persistent_term"], it.count, it.memory)))
                    .collect()
            }
            Part::Unused => {
                let resident = self.resident.iter().flat_map(|resident| &resident.in_allocators);
                self.totals
                    .allocators
                    .iter()
                    .zip(resident)
                    .map(|(it, own)| (vec![it.name], 1, own.saturating_sub(it.blocks)))
                    .collect()
            }
            _ => Vec::new(),
        }
    }
}
