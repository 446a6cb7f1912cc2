//! The language of a VM's functions. It is only a name, so a new runtime needs no change to the model or to captures.

use serde::{Deserialize, Serialize};

/// Such as `erlang`. It is kept inline, and padded with zeros.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Language([u8; 15]);

impl Language {
    /// `None` unless `name` has from 1 to 15 lower-case ASCII letters.
    pub const fn new(name: &str) -> Option<Self> {
        let (name, mut letters) = (name.as_bytes(), [0; 15]);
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

    /// Its name with a capital letter.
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
