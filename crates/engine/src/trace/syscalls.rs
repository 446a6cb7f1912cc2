//! Looks up the system calls that a user names to `trace syscalls`.

use syscalls::Sysno;

const MAX_SUGGESTIONS: usize = 4;
/// A name is suggested only if its Jaro-Winkler similarity to what was typed, from 0 to 1, is above this.
const LEAST_SIMILARITY: f64 = 0.8;

/// The call's proper name, and its number on this architecture. The error suggests similar names.
pub fn find(typed: &str) -> Result<(String, u64), String> {
    let lower = typed.trim().to_lowercase();
    let name = ["sys_enter_", "sys_", "__nr_"].iter().find_map(|prefix| lower.strip_prefix(prefix)).unwrap_or(&lower);
    let name = name.trim_end_matches("()");
    if let Some(call) = Sysno::iter().find(|call| call.name() == name) {
        return Ok((name.into(), call.id() as u64));
    }
    let mut near = Vec::from_iter(Sysno::iter().map(|call| (strsim::jaro_winkler(name, call.name()), call.name())));
    near.sort_by(|first, second| second.0.total_cmp(&first.0));
    near.retain(|&(similarity, _)| similarity > LEAST_SIMILARITY);
    let near = Vec::from_iter(near.into_iter().take(MAX_SUGGESTIONS).map(|(_, name)| name));
    let hint =
        if near.is_empty() { "`man syscalls` lists them".into() } else { format!("did you mean {}?", near.join(", ")) };
    Err(format!("{} has no such system call; {hint}", std::env::consts::ARCH))
}

#[cfg(test)]
mod tests {
    use super::find;

    #[test]
    fn names_read_as_people_type_them_and_a_wrong_one_gets_suggestions() {
        for typed in ["fsync", " FSYNC", "sys_fsync", "__NR_fsync", "fsync()"] {
            assert_eq!(find(typed), Ok(("fsync".into(), libc::SYS_fsync as u64)));
        }
        assert!(find("wirte").unwrap_err().contains("did you mean write"));
        assert!(find("zzzz").unwrap_err().contains("man syscalls"));
    }
}
