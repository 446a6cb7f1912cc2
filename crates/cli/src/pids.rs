//! Process ids, read as people and `$(pgrep beam)` give them.

use std::ffi::OsString;

/// The value of one `--pid`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Pids(pub Vec<u32>);

fn is_separator(character: char) -> bool {
    character == ',' || character.is_whitespace()
}

/// Parses one or more pids, with commas, spaces or newlines between them.
pub(crate) fn several(text: &str) -> Result<Pids, String> {
    let read = |word: &str| {
        word.parse().map_err(|_| match word.contains('<') || word.split('.').count() == 3 {
            true => format!("{word} is an Erlang process: give the VM's own pid, which `beamsight ps` lists"),
            false => format!("`{word}` is not a process id: `beamsight ps` lists those of VMs"),
        })
    };
    let pids: Vec<u32> =
        text.split(is_separator).filter(|word| !word.is_empty()).map(read).collect::<Result<_, _>>()?;
    if pids.is_empty() {
        return Err("it has no process id; if it came from `pgrep`, that found no process".into());
    }
    Ok(Pids(pids))
}

/// Parses the `--pid` of a command that reads only one VM.
pub(crate) fn one(text: &str) -> Result<u32, String> {
    match without_profilers(several(text)?.0)[..] {
        [pid] => Ok(pid),
        ref pids => Err(format!("this command takes one process id, and was given {}: choose one", pids.len())),
    }
}

/// Drops the pids of running beamsights, which `pgrep beam` also finds, unless no other pid would be left.
pub(crate) fn without_profilers(pids: Vec<u32>) -> Vec<u32> {
    let is_profiler = |pid: &u32| std::fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"beamsight\n");
    let others = Vec::from_iter(pids.iter().copied().filter(|pid| !is_profiler(pid)));
    if others.is_empty() { pids } else { others }
}

/// Rewrites the arguments before clap sees them, joining the pids that the shell has split, as in
/// `--pid $(pgrep beam)`, into one word.
///
/// clap could let the option take any number of words, but it would then also take the function in
/// `trace calls --pid 1 m:f/1`.
pub(crate) fn join_words(words: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let is_ids = |text: &str| text.chars().all(|character| character.is_ascii_digit() || is_separator(character));
    let mut words = words.into_iter().peekable();
    let mut joined = Vec::new();
    while let Some(mut word) = words.next() {
        if word == "--" {
            joined.push(word);
            break;
        }
        if let Some(has_value) = word.to_str().and_then(attached_value).map(|value| !value.is_empty()) {
            let ids = std::iter::from_fn(|| words.next_if(|next| next.to_str().is_some_and(is_ids)));
            for (index, id) in ids.enumerate() {
                if index == 0 && !has_value {
                    // The option stays a word of its own, and the first pid starts the next.
                    joined.push(std::mem::take(&mut word));
                } else {
                    word.push(" ");
                }
                word.push(id);
            }
        }
        joined.push(word);
    }
    joined.extend(words);
    joined
}

/// If `word` starts the option `--pid` or `-p`, returns the rest of the word. `-p` may come after `-s`, as in `-sp`.
fn attached_value(word: &str) -> Option<&str> {
    match word.strip_prefix("--pid") {
        Some(rest) => Some(rest).filter(|rest| rest.is_empty() || rest.starts_with('=')),
        None => word.strip_prefix("-p").or(word.strip_prefix("-sp")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_separator_will_do_and_a_mistake_is_named() {
        for text in ["1,2", "1, 2", "1 2", "1\n2\n", " 1 ,2,"] {
            assert_eq!(several(text), Ok(Pids(vec![1, 2])), "{text:?}");
        }
        for (text, cause) in [("", "found no process"), ("1,beam", "`beam` is not"), ("<0.80.0>", "an Erlang process")]
        {
            assert!(several(text).unwrap_err().contains(cause), "{text}");
        }
        assert!(one("4194998 4194999").unwrap_err().contains("was given 2"));
    }

    #[test]
    fn only_ids_after_the_option_are_joined() {
        for (typed, expected) in [
            ("--pid 1 2 3 -d 5", "--pid|1 2 3|-d|5"),
            ("--pid=1 2", "--pid=1 2"),
            ("-p1, 2", "-p1, 2"),
            ("-sp 1 2", "-sp|1 2"),
            ("-p 1 m:f/1", "-p|1|m:f/1"),
            ("-p -d 5", "-p|-d|5"),
            ("-F 9 -- sh -p 1 2", "-F|9|--|sh|-p|1|2"),
        ] {
            assert_eq!(join_words(typed.split(' ').map(OsString::from)).join("|".as_ref()), *expected);
        }
    }
}
