//! Shorter ways to write a frame's name, for a bar that has no room for all of it. The function is the last to go.

use crate::model::{Frame, Kind};

/// With fewer characters than this, a bar gets no text.
const LEAST_CHARACTERS: usize = 3;

/// The longest first, which is the frame's whole label.
pub(super) fn of(frame: &Frame) -> Vec<String> {
    let name = &*frame.name;
    let mut all = vec![frame.label(true), name.into()];
    match (frame.callee(), frame.kind) {
        (Some(callee), _) => {
            let shorter = std::iter::once(callee).chain(tails(callee, ".").into_iter().take(1));
            all.extend(shorter.map(|callee| format!("[on {callee}]")));
        }
        (_, Kind::Function(_)) => {
            // Such as `anonymous fn/1 in Shop.Cart.total/1`, or `block (2 levels) in Cart#total`.
            let (word, outer) = match name.split_once(" in ") {
                Some((start, outer)) if start.starts_with("anonymous fn") => ("fn in ", outer),
                Some((start, outer)) if start.starts_with("block") => ("block in ", outer),
                _ => ("", name),
            };
            let tails = tails(outer, ".:#");
            all.extend(std::iter::once(outer).chain(tails.clone()).map(|tail| format!("{word}{tail}")));
            all.push(tails.last().copied().unwrap_or(outer).into());
        }
        (_, Kind::Native | Kind::Fragment) => all.extend(tails(name, ":").into_iter().map(String::from)),
        _ => {}
    }
    all.dedup();
    all
}

/// The last two parts of a qualified name, and its last part. A separator in quotes or brackets does not count.
fn tails<'a>(name: &'a str, separators: &str) -> Vec<&'a str> {
    let (mut starts, mut depth, mut quote) = (Vec::new(), 0usize, None);
    let mut is_after_separator = false;
    for (index, character) in name.char_indices() {
        let is_separator = quote.is_none() && depth == 0 && separators.contains(character);
        starts.extend((is_after_separator && !is_separator).then_some(index));
        is_after_separator = is_separator;
        match (quote, character) {
            (None, '\'' | '"') => quote = Some(character),
            (Some(open), _) if open == character => quote = None,
            (None, '(' | '<' | '[' | '{') => depth += 1,
            (None, ')' | '>' | ']' | '}') => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    starts[starts.len().saturating_sub(2)..].iter().map(|&start| &name[start..]).collect()
}

/// The longest of `spellings` that has at most this many `characters`, or else the start of the shortest. `fit.js` does
/// the same in the browser.
pub(in crate::formats) fn fit(spellings: &[String], characters: usize) -> String {
    match (spellings.iter().find(|text| text.chars().count() <= characters), spellings.last()) {
        (Some(whole), _) => whole.clone(),
        (_, Some(last)) if characters >= LEAST_CHARACTERS => last.chars().take(characters - 1).chain(['…']).collect(),
        _ => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_function_survives() {
        let shorter = |kind, name| of(&Frame::named(kind, name))[1..].join(" | ");
        let function = |name| shorter(Kind::function("lua"), name);
        assert_eq!(function("Shop.Web.Cart.total/1"), "Cart.total/1 | total/1");
        assert_eq!(function("rabbit_channel:'-a.b:c/2-fun-0-'/1"), "'-a.b:c/2-fun-0-'/1");
        assert_eq!(
            function("anonymous fn/2 in Shop.Cart.total/1"),
            "fn in Shop.Cart.total/1 | fn in Cart.total/1 | fn in total/1 | total/1"
        );
        assert_eq!(function("Shop::Web::Cart#total"), "Cart#total | total");
        assert_eq!(shorter(Kind::Native, "std::vector<a::b>::push(c::d)"), "vector<a::b>::push(c::d) | push(c::d)");
        assert_eq!(shorter(Kind::Marker, "[waiting on Shop.Db.Pool]"), "[on Shop.Db.Pool] | [on Db.Pool]");

        let spellings = of(&Frame::named(Kind::function("lua"), "Shop.Cart.größe/1"));
        assert_eq!(
            [17, 16, 7, 4, 2].map(|room| fit(&spellings, room)),
            ["Shop.Cart.größe/1", "Cart.größe/1", "größe/1", "grö…", ""]
        );
    }
}
