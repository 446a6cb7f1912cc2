//! The text of a term in the VM's memory: its *shape*, which has nothing of users' data, or the start of its contents.
//!
//! | Term | Shape |
//! |---|---|
//! | `{'$gen_call', {<0.9.0>, [alias|#Ref<..>]}, {lookup, 42}}` | `{'$gen_call', _, {lookup, _}}` |
//! | `%Shop.Event{id: 7}` | `%Shop.Event{}` |
//! | `#{id => 7, name => <<"x">>}` | `#{id => _, name => _}` |
//! | `"text"`, `<<"text">>`, `7` | `[...]`, `<<...>>`, `_`; inside another term all are `_` |
//!
//! Nothing here can tell whether the term is still there. The caller must prove that.

use crate::binaries;
use crate::structures::{BOXED_TAG, LIST_TAG, NIL, PRIMARY_TAG_MASK, character, is_atom, is_pid};
use beamsight_process::Memory;
use std::cell::Cell;

// The tags of headers (erl_term.h). offsets/src/beam/probe.c asserts them.
const TUPLE: u64 = 0;
const FLOAT: u64 = 0x18;
const FUN: u64 = 0x14;
const REFERENCE: u64 = 0x10;
/// From OTP 27, and before.
const MAP: [u64; 2] = [0x2c, 0x3c];
/// The kinds of a map's header (erl_map.h). A large map is a trie, whose root also has the size.
const FLAT_MAP: u64 = 0;
const TRIE_NODE: u64 = 1;

const HIDDEN: &str = "_";
const ELIDED: &str = "...";
const MAX_DEPTH: usize = 4;
const MAX_ELEMENTS: usize = 8;
const MAX_KEYS: usize = 4;
/// How many terms are printed of one term, and how many entries of a map are searched for `__struct__`.
const MAX_TERMS: usize = 48;
const MAX_ENTRIES: usize = 256;
/// How much of a string or a binary is printed, and of the whole.
const MAX_TEXT: usize = 40;
const MAX_CHARACTERS: usize = 240;

/// What a boxed term's header says of the words that follow it.
pub(super) enum Boxed {
    /// So many terms.
    Tuple(u64),
    /// Its size, a tuple of its keys, and its values.
    FlatMap,
    /// After `skipped` words, so many entries and other nodes.
    Trie {
        skipped: u64,
        children: u64,
    },
    Other,
}

impl Boxed {
    pub fn of(header: u64, has_bitstrings: bool) -> Self {
        match (header & 63, header >> 6 & 3) {
            (TUPLE, _) => Self::Tuple(header >> 6),
            (tag, _) if tag != MAP[usize::from(!has_bitstrings)] => Self::Other,
            (_, FLAT_MAP) => Self::FlatMap,
            (_, kind) => Self::Trie {
                skipped: (kind != TRIE_NODE).into(),
                children: (header >> 16 & 0xffff).count_ones().into(),
            },
        }
    }
}

pub(super) struct Printer<'a> {
    pub memory: &'a dyn Memory,
    pub has_bitstrings: bool,
    pub with_contents: bool,
    /// The text of an atom.
    pub atom: &'a dyn Fn(u64) -> Option<String>,
}

impl Printer<'_> {
    pub fn text(&self, term: u64) -> String {
        let mut text = self.term(term, MAX_DEPTH, &Cell::new(MAX_TERMS)).unwrap_or_else(|| {
            let outline = match self.unbox(term) {
                _ if term & PRIMARY_TAG_MASK == LIST_TAG => "[...]",
                Some((address, _)) if binaries::read(self.memory, address, self.has_bitstrings, 0).is_some() => {
                    "<<...>>"
                }
                _ => HIDDEN,
            };
            outline.into()
        });
        if let Some((end, _)) = text.char_indices().nth(MAX_CHARACTERS) {
            text.replace_range(end.., ELIDED);
        }
        text
    }

    /// `None` if there is nothing to show of it. `left` is how many terms may still be printed.
    fn term(&self, term: u64, depth: usize, left: &Cell<usize>) -> Option<String> {
        left.set(left.get().checked_sub(1)?);
        if is_atom(term) {
            return (self.atom)(term);
        }
        let is_whole_term = depth == MAX_DEPTH;
        let inner = |term| self.term(term, depth - 1, left);
        let joined = |texts: Vec<Option<String>>, has_more: bool| {
            let texts = texts.into_iter().map(|text| text.unwrap_or(HIDDEN.into()));
            Vec::from_iter(texts.chain(has_more.then(|| ELIDED.into()))).join(", ")
        };
        match self.unbox(term).filter(|_| depth > 0).map(|(at, header)| (at, Boxed::of(header, self.has_bitstrings))) {
            Some((address, Boxed::Tuple(arity))) => {
                let elements = self.memory.words(address + 8, MAX_ELEMENTS.min(arity as usize))?;
                let texts = Vec::from_iter(elements.into_iter().map(inner));
                let shows_something = is_whole_term || self.with_contents || texts.iter().any(Option::is_some);
                shows_something.then(|| format!("{{{}}}", joined(texts, arity > MAX_ELEMENTS as u64)))
            }
            Some((address, Boxed::FlatMap | Boxed::Trie { .. })) => {
                let mut entries = self.entries(address)?;
                let is_struct =
                    |&mut (key, _): &mut (u64, u64)| (self.atom)(key).is_some_and(|it| it == "'__struct__'");
                let name = entries.extract_if(.., is_struct).next().and_then(|(_, name)| (self.atom)(name));
                let count = entries.len();
                // The keys of a large map are likelier to be data than to be the names of fields.
                let has_fields = name.is_none() && count <= 32;
                entries.retain(|&(key, _)| self.with_contents || has_fields && is_atom(key));
                let entry = |&(key, value): &(u64, u64)| {
                    let value = self.with_contents.then(|| inner(value)).flatten();
                    Some(format!("{} => {}", inner(key)?, value.as_deref().unwrap_or(HIDDEN)))
                };
                let texts = Vec::from_iter(entries.iter().take(MAX_KEYS).map(entry));
                let has_more = texts.len() < count && (name.is_none() || self.with_contents);
                let start = name.map_or("#".into(), |name| format!("%{name}"));
                Some(format!("{start}{{{}}}", joined(texts, has_more)))
            }
            _ if !self.with_contents => None,
            _ if term & PRIMARY_TAG_MASK == LIST_TAG && depth > 0 => {
                let (heads, has_more) = self.list(term)?;
                let text: Option<String> =
                    heads.iter().map(|&head| character(head).filter(|it| !it.is_control())).collect();
                let elements = || Vec::from_iter(heads.iter().take(MAX_ELEMENTS).copied().map(inner));
                Some(match text {
                    Some(text) => format!("{text:?}{}", if has_more { ELIDED } else { "" }),
                    None => format!("[{}]", joined(elements(), has_more || heads.len() > MAX_ELEMENTS)),
                })
            }
            _ => self.plain(term),
        }
    }

    /// The contents of a term that has no other terms.
    fn plain(&self, term: u64) -> Option<String> {
        let Some((address, header)) = self.unbox(term) else {
            return match term {
                NIL => Some("[]".into()),
                _ if term & 15 == 15 => Some((term as i64 >> 4).to_string()),
                _ => is_pid(term).then(|| "#Pid".into()),
            };
        };
        match header & 63 {
            FLOAT => Some(format!("{:?}", f64::from_bits(self.memory.word(address, 8)?))),
            FUN => Some("#Fun".into()),
            REFERENCE => Some("#Ref".into()),
            _ => {
                let bytes = binaries::read(self.memory, address, self.has_bitstrings, MAX_TEXT as u64 + 1)?;
                let end = if bytes.len() > MAX_TEXT { ELIDED } else { "" };
                Some(format!("<<{:?}{end}>>", String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_TEXT)])))
            }
        }
    }

    /// The address and the header of a boxed term.
    fn unbox(&self, term: u64) -> Option<(u64, u64)> {
        let address = (term & PRIMARY_TAG_MASK == BOXED_TAG && term >> 63 == 0).then_some(term & !7)?;
        Some((address, self.memory.word(address, 0).filter(|header| header & PRIMARY_TAG_MASK == 0)?))
    }

    /// The first elements of a list, and whether it has more.
    fn list(&self, mut rest: u64) -> Option<(Vec<u64>, bool)> {
        let mut heads = Vec::new();
        while rest & PRIMARY_TAG_MASK == LIST_TAG && heads.len() < MAX_TEXT {
            let [head, tail] = self.memory.array(rest & !7)?;
            heads.push(head);
            rest = tail;
        }
        Some((heads, rest != NIL))
    }

    /// The first keys and values of the map at `address`.
    fn entries(&self, address: u64) -> Option<Vec<(u64, u64)>> {
        let (mut nodes, mut entries) = (vec![address], Vec::new());
        for _ in 0..MAX_ENTRIES {
            let Some(node) = nodes.pop().filter(|_| entries.len() < MAX_ENTRIES) else { break };
            match Boxed::of(self.memory.word(node, 0)?, self.has_bitstrings) {
                Boxed::FlatMap => {
                    let [_, size, keys] = self.memory.array(node)?;
                    let size = MAX_ENTRIES.min(size as usize);
                    let keys = self.memory.words(self.unbox(keys)?.0 + 8, size)?;
                    entries.extend(keys.into_iter().zip(self.memory.words(node + 24, size)?));
                }
                Boxed::Trie { skipped, children } => {
                    for child in self.memory.words(node + 8 + 8 * skipped, children as usize)? {
                        match child & PRIMARY_TAG_MASK {
                            LIST_TAG => entries.push(self.memory.array::<2>(child & !7)?.into()),
                            _ => nodes.push(self.unbox(child)?.0),
                        }
                    }
                }
                // Keys whose hashes collide.
                _ => {}
            }
        }
        Some(entries)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::structures::{atom_index, atom_term};
    use beamsight_process::Image;
    use proptest::prelude::*;

    const ATOMS: [&str; 5] = ["'$gen_call'", "lookup", "'__struct__'", "Shop.Event", "id"];

    /// The shape and the contents of the term at the start of `heap`.
    fn texts(heap: &[u64]) -> [String; 2] {
        let memory = &Image { start: 0, bytes: object::pod::bytes_of_slice(heap).into() };
        let atom = &|term| is_atom(term).then(|| ATOMS[atom_index(term) as usize % ATOMS.len()].into());
        [false, true].map(|with_contents| Printer { memory, has_bitstrings: true, with_contents, atom }.text(heap[0]))
    }

    fn boxed(word: u64) -> u64 {
        8 * word + BOXED_TAG
    }

    #[test]
    fn a_shape_has_atoms_and_the_names_of_structs_and_nothing_else() {
        let [call, lookup, is_struct, event, id] = [0, 1, 2, 3, 4].map(atom_term);
        let secret = u64::from_le_bytes(*b"secret\0\0");
        let heap = [
            &[boxed(1), 3 << 6, call, boxed(5), boxed(10)][..],
            &[2 << 6, 3, 8 * 8 + LIST_TAG, lookup, NIL],
            &[2 << 6, lookup, boxed(13), 2 << 6 | 0x20, 48, secret],
        ];
        let contents = r#"{'$gen_call', {#Pid, [lookup]}, {lookup, <<"secret">>}}"#;
        assert_eq!(texts(&heap.concat()), ["{'$gen_call', _, {lookup, _}}", contents]);
        assert_eq!(texts(&[boxed(1), 2 << 6 | 0x20, 48, secret])[0], "<<...>>");

        let map =
            |first_key| texts(&[boxed(1), 1 << 8 | MAP[0], 2, boxed(6), event, 7 << 4 | 15, 2 << 6, first_key, id]);
        assert_eq!(map(is_struct), ["%Shop.Event{}", "%Shop.Event{id => 7}"]);
        assert_eq!(map(9 << 4 | 15), ["#{id => _, ...}", "#{9 => Shop.Event, id => 7}"]);
    }

    proptest! {
        #[test]
        fn any_heap_gives_a_short_text_and_a_shape_with_no_number(
            heap in prop::collection::vec(prop_oneof![0..400u64, any::<u64>()], 1..50),
        ) {
            let [shape, contents] = texts(&heap);
            prop_assert!(contents.chars().count() <= MAX_CHARACTERS + ELIDED.len());
            prop_assert!(!shape.contains(|character: char| character.is_ascii_digit() || character == '"'), "{}", shape);
        }
    }
}
