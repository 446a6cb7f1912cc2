//! Finds what the newest atoms have in common, which is usually what the code that leaks them puts around its data.

use std::collections::BTreeMap;

/// A pattern needs this many atoms, and a tenth of those that are looked at. Fewer could give away one user's data.
const LEAST_ATOMS: usize = 20;
/// Atoms are of one family if they start, or else end, with this many equal characters.
const KEY_CHARACTERS: usize = 3;

/// What the atoms of one family have in common.
type FamilyKey<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Debug, PartialEq, Eq)]
pub struct AtomPattern {
    /// Such as `session_*`. It has no digit, and only what all of its atoms have.
    pub pattern: String,
    pub count: u64,
    /// How many atoms were looked at.
    pub among: u64,
    /// The newest that has the pattern, if contents were asked for.
    pub example: Option<String>,
}

/// `atoms` are oldest first. The commonest pattern comes first.
pub(super) fn patterns(atoms: &[String], with_examples: bool) -> Vec<AtomPattern> {
    let least = LEAST_ATOMS.max(atoms.len() / 10);
    let no_digits = |key: String| Some(key).filter(|key| !key.contains(|it: char| it.is_ascii_digit()));
    let keys: [FamilyKey; 3] = [
        &|atom| no_digits(atom.chars().take(KEY_CHARACTERS).collect()),
        &|atom| no_digits(atom.chars().rev().take(KEY_CHARACTERS).collect()),
        // Ids and hashes have nothing in common but their length.
        &|atom| {
            Some(atom.len()).filter(|_| atom.contains(|it: char| it.is_ascii_digit())).map(|length| length.to_string())
        },
    ];
    // Loading a module makes many atoms such as `-map/2-fun-0-`, which the compiler has named.
    let mut rest =
        Vec::from_iter(atoms.iter().map(String::as_str).filter(|atom| !atom.starts_with('-') || !atom.ends_with('-')));
    let mut patterns = Vec::new();
    for key in keys {
        let mut families = BTreeMap::<_, Vec<&str>>::new();
        rest.drain(..).for_each(|atom| families.entry(key(atom)).or_default().push(atom));
        for (key, family) in families {
            if key.is_none() || family.len() < least {
                rest.extend(family);
                continue;
            }
            let example = family.last().filter(|_| with_examples).map(|atom| beamsight_profile::printable(atom));
            patterns.push(AtomPattern {
                pattern: pattern(&family),
                count: family.len() as u64,
                among: atoms.len() as u64,
                example,
            });
        }
    }
    patterns.sort_by_key(|pattern| std::cmp::Reverse(pattern.count));
    patterns
}

fn pattern(family: &[&str]) -> String {
    fn common<I: Iterator<Item = char>>(mut texts: impl Iterator<Item = I>) -> Vec<char> {
        let first = Vec::from_iter(texts.next().into_iter().flatten().take_while(|it| !it.is_ascii_digit()));
        let length = texts.map(|text| text.zip(&first).take_while(|(own, other)| own == *other).count()).min();
        first[..length.unwrap_or(0)].into()
    }
    let start = String::from_iter(common(family.iter().map(|atom| atom.chars())));
    let end = String::from_iter(common(family.iter().map(|atom| atom[start.len()..].chars().rev())).iter().rev());
    let pattern = beamsight_profile::printable(&format!("{start}*{end}"));
    if pattern == "*" { format!("* of {} bytes", family[0].len()) } else { pattern }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_has_what_a_family_shares_and_none_of_its_data() {
        let mut random = fastrand::Rng::with_seed(1);
        let sessions = (1000..1300).map(|number| format!("session_{number}"));
        let users = Vec::from_iter((0..200).map(|_| String::from_iter((0..9).map(|_| random.lowercase())) + "@host"));
        let ids = Vec::from_iter((0..100).map(|_| format!("7{:031x}", random.u128(..) >> 4)));
        let others = ["secret_one", "secret_two", "lists"].map(String::from);
        let atoms = Vec::from_iter(sessions.chain(users).chain(ids).chain(others));
        let found = Vec::from_iter(patterns(&atoms, false).into_iter().map(|it| (it.pattern, it.count, it.example)));
        let expected = [("session_*", 300), ("*@host", 200), ("* of 32 bytes", 100)];
        assert_eq!(found, expected.map(|(pattern, count)| (pattern.into(), count, None)));
    }
}
