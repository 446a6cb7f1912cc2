//! The language of a VM's functions. It is only a name, so a new runtime needs no change to the model or to captures.

use serde::{Deserialize, Serialize};

const MAX_LETTERS: usize = 15;

/// The name of a language, such as `erlang`. It is stored inline and padded with zeros, so that [`super::Kind`] is
/// `Copy`.
///
/// It must differ from the names of the other kinds, such as `native`, or a capture would be read back as that kind.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Language([u8; MAX_LETTERS]);

impl Language {
    /// `None` unless `name` has from 1 to 15 lower-case ASCII letters.
    pub const fn new(name: &str) -> Option<Self> {
        let name = name.as_bytes();
        let mut letters = [0; MAX_LETTERS];
        let mut index = 0;
        while index < name.len() && index < letters.len() && name[index].is_ascii_lowercase() {
            letters[index] = name[index];
            index += 1;
        }
        if index > 0 && index == name.len() { Some(Self(letters)) } else { None }
    }

    pub fn name(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default().trim_end_matches('\0')
    }

    /// The name with a capital first letter.
    pub fn title(&self) -> String {
        let (first, rest) = self.name().split_at(1);
        first.to_uppercase() + rest
    }
}

impl std::fmt::Debug for Language {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(self.name())
    }
}

impl From<Language> for String {
    fn from(language: Language) -> Self {
        language.name().into()
    }
}

impl TryFrom<String> for Language {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        Self::new(&name).ok_or("it is not the name of a language")
    }
}
