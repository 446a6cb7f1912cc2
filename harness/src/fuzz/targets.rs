//! The ways in for a fuzzer. Each gives any bytes to some readers, and returns what they made of them.

use super::{code, cores, documents, files, scenes};

/// It panics only if a reader does, or gives what cannot be right.
pub type Entry = fn(&[u8]) -> Vec<String>;

/// The last two differ in the scenes that are added first.
pub const TARGETS: [(&str, Entry); 8] = [
    ("elf", files::elf),
    ("code", code::code),
    ("maps", files::maps),
    ("tables", documents::table),
    ("captures", documents::capture),
    ("cores", cores::core),
    ("beam", scenes::play),
    ("ruby", scenes::play),
];

/// That of the target `name`.
pub fn entry(name: &str) -> Option<Entry> {
    TARGETS.iter().find(|(own, _)| *own == name).map(|&(_, entry)| entry)
}
