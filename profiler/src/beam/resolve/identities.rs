//! From what the kernel copied of an Erlang process to its pid, name, label and initial call.

use super::functions::Functions;
use crate::beam::attach::Attached;
use crate::beam::structures::{Atoms, Mfa, atom_term};
use crate::beam::terms::{ELIDED, Terms};
use crate::profile::{Process, printable};
use crate::target::{Cached, Source};
use beamsight_unwinder::beam::Key;
use beamsight_unwinder::beam::record::{Identity, flag};
use beamsight_unwinder::record::Header;
use foldhash::HashMap;
use std::sync::Arc;
use std::time::Instant;

/// `proc_lib` brings both keys, among a VM's first 10,000 atoms unless its release is embedded.
const ATOMS_SEARCHED: u64 = 1 << 20;
const ATOMS_PER_SEARCH: u64 = 50_000;
/// `IndexSlot.index`
const SLOT_INDEX: u32 = 16;

const FIRST_RELEASE_WITH_LABELS: u32 = 27;
const MAX_REMEMBERED: usize = 1 << 11;

#[derive(Default)]
pub(super) struct Identities {
    pub initial_call_key: Key,
    pub label_key: Key,
    atoms_searched: u64,
    /// When a label last had to be read from a process's heap.
    pub read_label: Option<Instant>,
    /// By pid.
    known: HashMap<u64, (Identity, Process)>,
}

impl Identities {
    /// Looks among the atoms that are new. Says whether it found a key.
    pub fn find_keys(&mut self, memory: &dyn Source, vm: &Attached) -> bool {
        let (memory, atoms) = (&Cached::in_passing(memory), &vm.proved.atoms);
        let mut missing = vec![("$initial_call", &mut self.initial_call_key)];
        missing.extend(
            (vm.banner.release >= FIRST_RELEASE_WITH_LABELS).then_some(("$process_label", &mut self.label_key)),
        );
        missing.retain(|(_, key)| key.atom == 0);
        let wanted = missing.len();
        for index in self.atoms_searched..(self.atoms_searched + ATOMS_PER_SEARCH).min(ATOMS_SEARCHED) {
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

    pub fn process(
        &mut self,
        header: &Header,
        memory: &dyn Source,
        vm: &Attached,
        functions: &mut Functions,
    ) -> Process {
        // The kernel clears only the word that says whether each part is there.
        let mut identity = header.beam.identity;
        identity.label_words.iter_mut().skip(identity.label_length as usize).for_each(|word| *word = 0);
        if identity.dictionary_call[0] == 0 {
            identity.dictionary_call = [0; 3];
        }
        let before = self.known.get(&identity.id);
        if let Some((_, process)) =
            before.filter(|(known, _)| *known == identity || header.has(flag::PARTLY_IDENTIFIED))
        {
            return process.clone();
        }

        let (terms, shown) = (Terms { memory, vm }, |text: String| Arc::from(printable(&text)));
        let [module, function, arity] = identity.dictionary_call;
        let initial_call = Mfa::new([module, function, arity >> 4]).or(Mfa::new(identity.initial));
        let (label, is_sure) = (identity.label != 0).then(|| label(&identity, memory, vm)).unzip();
        if matches!(identity.label & 3, 1 | 2) {
            self.read_label = Some(Instant::now());
        }
        // A label does not change when a collection moves it out of reach.
        let is_sure = is_sure != Some(false);
        let earlier = before.filter(|_| !is_sure).and_then(|(_, process)| process.label.clone());
        let process = Process {
            pid: terms.pid(identity.id).map(shown),
            name: terms.atom(identity.name).map(shown),
            label: earlier.or(label.map(shown)),
            label_shape: None,
            initial_call: initial_call.and_then(|mfa| functions.name(memory, vm, mfa)),
        };
        if self.known.len() >= MAX_REMEMBERED {
            self.known.clear();
        }
        // One that is incomplete is read again at the next sample.
        self.known.insert(identity.id, (if is_sure { identity } else { Identity::default() }, process.clone()));
        process
    }
}

/// The kernel copied the label's first words. What they point to is read only if they are still in place,
/// since a collection overwrites the head of all that it moves. Also says whether all was within reach.
fn label(identity: &Identity, memory: &dyn Source, vm: &Attached) -> (String, bool) {
    let words = &identity.label_words[..(identity.label_length as usize).min(identity.label_words.len())];
    let (start, bytes) = (identity.label & !7, object::pod::bytes_of_slice(words));
    let text = Terms { memory, vm }.label(identity.label);
    if memory.bytes(start, bytes.len()).is_some_and(|now| now == bytes) {
        // Of a list nothing is copied, and a cell that has moved reads as no term.
        let is_sure = !words.is_empty() || !text.contains(ELIDED);
        return (text, is_sure);
    }
    let flat = |word: &u64| if matches!(word & 3, 1 | 2) && words[0] & 63 == 0 { 0 } else { *word };
    let copy: Vec<u64> = words.iter().map(flat).collect();
    let overlay = Overlay { start, bytes: object::pod::bytes_of_slice(&copy), memory };
    (Terms { memory: &overlay, vm }.label(identity.label), copy == words)
}

/// Memory as it was at `start`, and as it is elsewhere.
struct Overlay<'a> {
    start: u64,
    bytes: &'a [u8],
    memory: &'a dyn Source,
}

impl Source for Overlay<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        match address.checked_sub(self.start).filter(|&offset| offset <= self.bytes.len() as u64) {
            Some(offset) => self.bytes[offset as usize..].get(..into.len()).map(|bytes| into.copy_from_slice(bytes)),
            None => self.memory.read(address, into),
        }
    }
}
