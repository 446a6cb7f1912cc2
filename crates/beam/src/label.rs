//! A process's label as text, from the copy that the walk made. See [`beamsight_unwinder::beam::label`].

use super::structures::{self, NIL, is_atom};
use beamsight_process::{Image, Memory};
use beamsight_unwinder::beam::label::{BINARY, FLOAT, MAX_BINARY_BYTES, MAX_ELEMENTS, TAG_MASK, TUPLE};

/// A label is cut to this many characters, and to this depth.
const MAX_CHARACTERS: usize = 200;
const MAX_DEPTH: usize = 4;

/// Stands for what was not copied, or is of a kind that has no short text.
pub(super) const ELIDED: &str = "...";
/// In a shape, stands for any term that may be a user's data.
const HIDDEN: &str = "_";

const LIST: u64 = 1;
const BOXED: u64 = 2;

/// Gives the first bytes of the binary whose header is at an address.
type ReadBinary<'a> = &'a dyn Fn(u64) -> Option<Vec<u8>>;

/// One that is made from a record has no way to read the target, so no text can come from memory that has changed owner.
pub(super) struct Label<'a> {
    copy: Image,
    root: u64,
    /// `None` if the copy has its binaries in the walk's own form.
    read_binary: Option<ReadBinary<'a>>,
    /// The text of an atom or a pid.
    immediate: &'a dyn Fn(u64) -> Option<String>,
}

impl<'a> Label<'a> {
    pub fn new(copy: &[u64], immediate: &'a dyn Fn(u64) -> Option<String>) -> Self {
        let root = copy.first().copied().unwrap_or(0);
        let copy = Image { start: 0, bytes: object::pod::bytes_of_slice(copy).into() };
        Self { copy, root, read_binary: None, immediate }
    }

    /// A term in a plain copy of one of the VM's heaps. What lies outside that copy is elided, but for binaries.
    pub fn in_heap(
        copy: Image,
        root: u64,
        binary: ReadBinary<'a>,
        immediate: &'a dyn Fn(u64) -> Option<String>,
    ) -> Self {
        Self { copy, root, read_binary: Some(binary), immediate }
    }

    /// As the shell prints it.
    pub fn as_term(&self) -> String {
        cut(self.term(self.root, MAX_DEPTH))
    }

    /// A string stands for itself, as in `observer`.
    pub fn text(&self) -> String {
        let root = self.root;
        cut(self.string(root).or_else(|| self.binary(root)).unwrap_or_else(|| self.term(root, MAX_DEPTH)))
    }

    /// Only atoms, and the tuples and lists that hold them.
    pub fn shape(&self) -> String {
        cut(self.shape_of(self.root, MAX_DEPTH))
    }

    fn term(&self, term: u64, depth: usize) -> String {
        let inner = |element| self.term(element, depth - 1);
        let text = match term & 3 {
            _ if term == NIL => Some("[]".into()),
            _ if term & 15 == 15 => Some((term as i64 >> 4).to_string()),
            3 => (self.immediate)(term),
            _ if depth == 0 => None,
            LIST => match self.string(term) {
                Some(text) => Some(format!("{text:?}")),
                None => self.list(term).map(|list| format!("[{}]", list.join(inner))),
            },
            _ => (self.tuple(term).map(|tuple| format!("{{{}}}", tuple.join(inner))))
                .or_else(|| self.float(term).map(|number| format!("{number:?}")))
                .or_else(|| self.binary(term).map(|text| format!("<<{text:?}>>"))),
        };
        text.unwrap_or_else(|| ELIDED.into())
    }

    fn shape_of(&self, term: u64, depth: usize) -> String {
        let inner = |element| self.shape_of(element, depth - 1);
        let text = match term & 3 {
            _ if is_atom(term) => (self.immediate)(term),
            _ if depth == 0 => None,
            // The length of a string or of a list of ids is data too.
            LIST => (self.list(term).map(|list| list.join(inner)))
                .filter(|text| text.split(',').any(|part| part != HIDDEN && part != ELIDED))
                .map(|text| format!("[{text}]")),
            _ => self.tuple(term).map(|tuple| format!("{{{}}}", tuple.join(inner))),
        };
        text.unwrap_or_else(|| HIDDEN.into())
    }

    /// The address of a boxed term, if its header has this tag.
    fn unbox(&self, term: u64, tag: u64) -> Option<u64> {
        let address = (term & 3 == BOXED).then(|| term - BOXED)?;
        (self.copy.word(address, 0)? & TAG_MASK == tag).then_some(address)
    }

    fn tuple(&self, term: u64) -> Option<Elements> {
        let address = self.unbox(term, TUPLE)?;
        let arity = self.copy.word(address, 0)? >> 6;
        let terms = self.copy.words(address + 8, arity.min(MAX_ELEMENTS) as usize)?;
        Some(Elements { terms, has_more: arity > MAX_ELEMENTS })
    }

    fn float(&self, term: u64) -> Option<f64> {
        self.copy.word(self.unbox(term, FLOAT)?, 8).map(f64::from_bits)
    }

    /// The head and the tail.
    fn cell(&self, term: u64) -> Option<(u64, u64)> {
        let address = (term & 3 == LIST).then(|| term - LIST)?;
        self.copy.word(address, 0).zip(self.copy.word(address, 8))
    }

    fn list(&self, mut rest: u64) -> Option<Elements> {
        let mut terms = Vec::new();
        while let Some((head, tail)) = self.cell(rest).filter(|_| terms.len() < MAX_ELEMENTS as usize) {
            terms.push(head);
            rest = tail;
        }
        (!terms.is_empty()).then_some(Elements { terms, has_more: rest != NIL })
    }

    /// A list of characters. If the copy had no room for its end, it ends in [`ELIDED`].
    fn string(&self, mut rest: u64) -> Option<String> {
        let mut text = String::new();
        for _ in 0..=MAX_CHARACTERS {
            let Some((head, tail)) = self.cell(rest) else { break };
            text.push(structures::character(head)?);
            rest = tail;
        }
        let end = match rest {
            NIL => "",
            _ if rest & 3 == LIST => ELIDED,
            _ => return None,
        };
        (!text.is_empty() && is_text(&text)).then(|| text + end)
    }

    fn binary(&self, term: u64) -> Option<String> {
        let bytes = match self.read_binary {
            Some(read) => read((term & 3 == BOXED).then(|| term - BOXED)?)?,
            None => {
                let address = self.unbox(term, BINARY)?;
                self.copy.bytes(address + 16, self.copy.word(address, 8)?.min(MAX_BINARY_BYTES) as usize)?
            }
        };
        let text = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let is_whole = text.len() == bytes.len() || text.chars().count() > MAX_CHARACTERS;
        (is_whole && is_text(text)).then(|| text.into())
    }
}

/// The first elements of a tuple or a list.
struct Elements {
    terms: Vec<u64>,
    has_more: bool,
}

impl Elements {
    /// It stops once the text is too long, so a term that contains itself costs little.
    fn join(&self, text: impl Fn(u64) -> String) -> String {
        let (mut texts, mut length) = (Vec::new(), 0);
        for &term in &self.terms {
            if length <= 4 * MAX_CHARACTERS {
                texts.push(text(term));
                length += texts.last().map_or(0, String::len) + 1;
            }
        }
        texts.extend(self.has_more.then(|| ELIDED.into()));
        texts.join(",")
    }
}

fn cut(mut text: String) -> String {
    if let Some((end, _)) = text.char_indices().nth(MAX_CHARACTERS) {
        text.replace_range(end.., ELIDED);
    }
    text
}

fn is_text(text: &str) -> bool {
    text.chars().all(|character| !character.is_control() || character.is_ascii_whitespace())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const ATOM: u64 = 11;

    fn texts(copy: &[u64]) -> [String; 2] {
        let label = Label::new(copy, &|term| Some(if is_atom(term) { "user" } else { "<0.7.0>" }.into()));
        [label.text(), label.shape()]
    }

    fn small(number: u64) -> u64 {
        number << 4 | 15
    }

    #[test]
    fn a_shape_keeps_atoms_and_hides_the_rest() {
        let (list, boxed) = (|word: u64| 8 * word + LIST, |word: u64| 8 * word + BOXED);
        let copy = [
            &[boxed(1), 6 << 6, ATOM, small(42), 3, boxed(8), list(11), list(15)][..],
            // Its last word also holds three bytes that follow the binary in the VM.
            &[2 << 6 | BINARY, 5, u64::from_le_bytes(*b"alicepwd")],
            &[small(105), list(13), small(100), NIL],
            &[ATOM, list(17), small(7), NIL],
        ];
        assert_eq!(
            texts(&copy.concat()),
            [r#"{user,42,<0.7.0>,<<"alice">>,"id",[user,7]}"#, "{user,_,_,_,_,[user,_]}"]
        );
        assert_eq!(texts(&[list(1), small(105), NIL]), ["i", "_"]);
    }

    #[test]
    fn what_still_points_into_the_vm_is_elided() {
        assert_eq!(texts(&[0x7f00_0000_1002]), ["...", "_"]);
        assert_eq!(texts(&[8 + LIST, small(105), 0x7f00_0000_1001]), ["i...", "_"]);
    }

    proptest! {
        #[test]
        fn any_copy_gives_a_short_text(copy in prop::collection::vec(prop_oneof![0..400u64, any::<u64>()], 0..50)) {
            prop_assert!(texts(&copy).iter().all(|text| text.chars().count() <= MAX_CHARACTERS + ELIDED.len()));
        }
    }
}
