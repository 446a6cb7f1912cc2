//! From what the kernel copied of an Erlang process to its pid, name, label and initial call.

use super::functions::Functions;
use crate::attach::Attached;
use crate::label::{ELIDED, Label};
use crate::record;
use crate::structures::{Atoms, Mfa, atom_term};
use crate::terms::Terms;
use beamsight_process::{CachedMemory, Memory};
use beamsight_profile::{Process, printable};
use beamsight_runtime::RawSample;
use beamsight_unwinder::beam::Key;
use beamsight_unwinder::beam::record::{Identity, flag};
use beamsight_unwinder::record::Header;
use foldhash::HashMap;
use std::sync::Arc;

/// The VM's default limit on atoms. `proc_lib` brings both keys. Before OTP 27 the label's key comes with Elixir's
/// module `Process`, or never.
const ATOMS_SEARCHED: u64 = 1 << 20;
/// `IndexSlot.index`
const SLOT_INDEX: u32 = 16;

const MAX_REMEMBERED: usize = 1 << 11;

/// A process as of its last sample.
struct Known {
    identity: Identity,
    /// See [`beamsight_unwinder::beam::label`].
    label: Box<[u64]>,
    process: Process,
}

#[derive(Default)]
pub(super) struct Identities {
    pub initial_call_key: Key,
    pub label_key: Key,
    atoms_searched: u64,
    /// By pid.
    known: HashMap<u64, Known>,
}

impl Identities {
    /// Looks among the atoms that are new. Says whether it found a key.
    pub fn find_keys(&mut self, memory: &dyn Memory, vm: &Attached) -> bool {
        let (memory, atoms) = (&CachedMemory::small(memory), &vm.validated.atoms);
        let mut missing = vec![("$initial_call", &mut self.initial_call_key), ("$process_label", &mut self.label_key)];
        missing.retain(|(_, key)| key.atom == 0);
        let wanted = missing.len();
        for index in self.atoms_searched..ATOMS_SEARCHED {
            let term = atom_term(index);
            let exists = |&atom: &u64| !missing.is_empty() && memory.number(atom, SLOT_INDEX, 4) == Some(index);
            let Some(atom) = Atoms::address(memory, atoms.segments, term).filter(exists) else { break };
            let is_it = |text: &str| {
                atoms.length(memory, atom) == Some(text.len())
                    && atoms.text(memory, term).is_some_and(|own| own == text)
            };
            // An atom's hash in a dictionary is its index.
            missing.extract_if(.., |(text, _)| is_it(text)).for_each(|(_, key)| *key = Key { atom: term, hash: index });
            self.atoms_searched = index + 1;
        }
        missing.len() < wanted
    }

    pub fn forget(&mut self) {
        self.known = HashMap::default();
    }

    /// Of `memory` it reads only atoms.
    pub fn process(
        &mut self,
        raw: &RawSample,
        memory: &dyn Memory,
        vm: &Attached,
        functions: &mut Functions,
    ) -> Process {
        let header = &raw.header;
        let mut identity = header.vm.beam().identity;
        // The kernel clears only the first word.
        if identity.dictionary_call[0] == 0 {
            identity.dictionary_call = [0; 3];
        }
        let immediate = [identity.label];
        let label = match record::split(raw).1 {
            [] => &immediate,
            copy => {
                // Labels are compared by their content, so the heap address is dropped.
                identity.label = copy[0];
                copy
            }
        };

        let before = self.known.get(&identity.id);
        // A process may have changed its label since its last sample, so that one cannot stand in.
        match before {
            Some(known) if header.has(flag::PARTLY_IDENTIFIED) => return known.process.clone().without_label(),
            Some(known) if known.identity == identity && *known.label == *label => return known.process.clone(),
            Some(known) if header.has(flag::ENTRY_IN_FLIGHT) => return known.process.clone().without_label(),
            _ => {}
        }

        let (terms, shown) = (Terms { memory, vm }, |text: String| Arc::from(printable(&text)));
        let [module, function, arity] = identity.dictionary_call;
        let initial_call = match Mfa::new([module, function, arity >> 4]) {
            Some(_) if header.has(flag::ENTRY_IN_FLIGHT) => None,
            from_dictionary => from_dictionary.or(Mfa::new(identity.initial)),
        };
        let atom_or_pid = |term| terms.atom_or_pid(term);
        let parsed = (identity.label != 0).then(|| Label::new(label, &atom_or_pid));
        let process = Process {
            pid: terms.pid(identity.id).map(shown),
            name: terms.atom(identity.name).map(shown),
            label: parsed.as_ref().map(Label::text).map(shown),
            label_shape: parsed.as_ref().map(Label::shape).map(shown),
            initial_call: initial_call.and_then(|mfa| functions.name(memory, vm, mfa)),
        };
        if self.known.len() >= MAX_REMEMBERED {
            self.known.clear();
        }
        // A doubtful copy is believed only if it is the label that the process is known to have had, as it is above.
        if header.has(flag::ENTRY_IN_FLIGHT) || label.len() > 1 && is_label_in_doubt(header, process.label.as_deref()) {
            return process.without_label();
        }
        self.known.insert(identity.id, Known { identity, label: label.into(), process: process.clone() });
        process
    }
}

/// Whether the copy of a label that is on the heap, which reads as `text`, may have memory that is not the label's.
/// That can only be while the process is being collected.
fn is_label_in_doubt(header: &Header, text: Option<&str>) -> bool {
    // A walk from user space has no thread id. It lacks the registers that show which term is being moved.
    let may_be_in_flight = header.has(flag::LABEL_IN_FLIGHT) || header.thread == 0;
    // To resize a heap, a collection frees it before it mends the dictionary's pointers into it. Dirty schedulers share
    // an allocator, and take long over that, so there the memory may be another process's by the time of the sample.
    // On a normal scheduler only the allocator has written to it, which makes a part of the label unreadable.
    let may_be_freed = header.has(flag::DIRTY_SCHEDULER) || text.is_some_and(|text| text.contains(ELIDED));
    header.has(flag::COLLECTING) && (may_be_in_flight || may_be_freed)
}
