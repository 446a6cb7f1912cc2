//! `cargo xtask structure`: keeps the code in the shape that `docs/architecture.md` describes.
//!
//! Cargo refuses a cycle of crates. This adds what it cannot see: cycles of modules, and a runtime that leaks into
//! shared code.

use anyhow::{Context, Result, ensure};
use beamsight_harness::repository;
use heck::ToSnakeCase;
use proc_macro2::{Delimiter, TokenStream, TokenTree};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use xshell::cmd;

/// The crates that serve every runtime.
const SHARED: [&str; 7] = ["cli", "diagnosis", "engine", "native", "process", "profile", "runtime"];
/// The other folders of the product.
const OTHERS: [&str; 5] = ["crates/beam", "crates/ruby", "offsets", "profiler", "unwinder"];
/// No identifier in shared code has one of these words. Its text for users may.
const RUNTIME_WORDS: [&str; 5] = ["beam", "erlang", "erts", "otp", "ruby"];
/// A library user compiles none of these.
const NOT_IN_THE_LIBRARY: [&str; 6] = ["beamsight-cli", "beamsight-harness", "clap", "hyper", "ratatui", "tokio"];

/// Stands for the items that a crate's root defines.
const ROOT: &str = "the crate's root";

/// For each top-level module of a crate, those that it uses.
type Graph = BTreeMap<String, BTreeSet<String>>;

pub fn check() -> Result<()> {
    let shared = SHARED.map(|name| format!("crates/{name}"));
    let mut faults = Vec::new();
    for folder in shared.iter().map(String::as_str).chain(OTHERS) {
        let files = read_crate(&repository().join(folder).join("src"))?;
        if let Some(cycle) = find_cycle(&module_graph(&files)) {
            faults.push(format!("modules of {folder} are in a cycle: {}", cycle.join(" -> ")));
        }
        for (path, tokens) in files.iter().filter(|_| !OTHERS.contains(&folder)) {
            if let Some(name) = runtime_identifier(tokens) {
                faults.push(format!(
                    "{folder}/src/{} is shared by all runtimes, but has the name `{name}`",
                    path.display()
                ));
            }
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    let shell = crate::shell()?;
    let tree =
        cmd!(shell, "cargo tree --locked -p beamsight --no-default-features -e normal --prefix none").quiet().read()?;
    for package in tree.lines().filter_map(|line| line.split(' ').next()) {
        ensure!(!NOT_IN_THE_LIBRARY.contains(&package), "the library depends on {package}");
    }
    println!("No module is in a cycle, shared code names no runtime, and the library has no command line");
    Ok(())
}

/// Each file by its path in `folder`, without its tests.
fn read_crate(folder: &Path) -> Result<BTreeMap<PathBuf, Vec<TokenTree>>> {
    let shell = crate::shell()?;
    let listing = cmd!(shell, "find {folder} -name *.rs -not -name tests.rs -not -path */tests/* -printf '%P\\n'")
        .quiet()
        .read()?;
    let read = |path: &str| Ok((path.into(), tokens(&shell.read_file(folder.join(path))?).context(path.to_owned())?));
    listing.lines().map(read).collect()
}

fn tokens(source: &str) -> Option<Vec<TokenTree>> {
    let mut all = Vec::from_iter(source.parse::<TokenStream>().ok()?);
    while let Some(at) = all.windows(3).position(|it| is(&it[0], "mod") && is(&it[1], "tests")) {
        all.drain(at..at + 3);
    }
    Some(all)
}

fn is(token: &TokenTree, text: &str) -> bool {
    !matches!(token, TokenTree::Group(_)) && token.to_string() == text
}

fn identifiers(tokens: &[TokenTree]) -> Vec<String> {
    let within = |token: &TokenTree| match token {
        TokenTree::Ident(name) => vec![name.to_string()],
        TokenTree::Group(group) => identifiers(&Vec::from_iter(group.stream())),
        _ => Vec::new(),
    };
    tokens.iter().flat_map(within).collect()
}

fn runtime_identifier(tokens: &[TokenTree]) -> Option<String> {
    identifiers(tokens)
        .into_iter()
        .find(|name| name.to_snake_case().split('_').any(|word| RUNTIME_WORDS.contains(&word)))
}

fn module_graph(files: &BTreeMap<PathBuf, Vec<TokenTree>>) -> Graph {
    let top_level = |path: &Path| path.with_extension("").iter().next().unwrap_or_default().display().to_string();
    let modules = BTreeSet::from_iter(files.keys().map(|path| top_level(path)));
    let root = files.get(Path::new("lib.rs")).map_or(&[][..], Vec::as_slice);
    // An item that the root re-exports belongs to the module that has it.
    let owner = |item: &String| {
        let mut exports = root.split(|token| is(token, ";")).filter(|it| it.iter().any(|token| is(token, "use")));
        let export = exports.clone().find(|it| identifiers(it).contains(item));
        let export = export.or_else(|| exports.find(|it| it.last().is_some_and(|token| is(token, "*"))));
        let from = export.and_then(|it| identifiers(it).into_iter().find(|name| modules.contains(name)));
        modules.get(item).cloned().or(from).unwrap_or(ROOT.into())
    };
    let mut graph = Graph::from([(ROOT.into(), modules.clone())]);
    for (path, tokens) in files.iter().filter(|(path, _)| !["lib", "main"].contains(&&*top_level(path))) {
        let depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
        let used =
            items_of_root(tokens, depth).iter().map(owner).filter(|used| *used != top_level(path)).collect::<Vec<_>>();
        graph.entry(top_level(path)).or_default().extend(used);
    }
    graph
}

/// The first name of each path that starts at the crate's root, in a module that is `depth` below that.
fn items_of_root(tokens: &[TokenTree], depth: usize) -> Vec<String> {
    let mut items = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        if let TokenTree::Group(group) = token {
            let is_module = index >= 2 && is(&tokens[index - 2], "mod");
            items.extend(items_of_root(&Vec::from_iter(group.stream()), depth + usize::from(is_module)));
        }
        // Each segment of a path is three tokens, with its two colons.
        let segments = tokens[index..].chunks_exact(3).take_while(|it| is(&it[1], ":") && is(&it[2], ":"));
        let supers = segments.clone().take_while(|it| is(&it[0], "super")).count();
        let prefix = if is(token, "crate") { segments.take(1).count() } else { supers * usize::from(supers == depth) };
        match tokens.get(index + 3 * prefix).filter(|_| prefix > 0) {
            Some(TokenTree::Group(list)) if list.delimiter() == Delimiter::Brace => {
                let list = Vec::from_iter(list.stream());
                items.extend(list.split(|token| is(token, ",")).filter_map(|path| Some(path.first()?.to_string())));
            }
            item => items.extend(item.map(TokenTree::to_string)),
        }
    }
    items
}

fn find_cycle(graph: &Graph) -> Option<Vec<String>> {
    fn extend(
        graph: &Graph,
        path: &mut Vec<String>,
        cleared: &mut BTreeSet<String>,
        module: &String,
    ) -> Option<Vec<String>> {
        if let Some(start) = path.iter().position(|earlier| earlier == module) {
            return Some([&path[start..], std::slice::from_ref(module)].concat());
        }
        if !cleared.contains(module) {
            path.push(module.clone());
            if let Some(cycle) =
                graph.get(module).into_iter().flatten().find_map(|next| extend(graph, path, cleared, next))
            {
                return Some(cycle);
            }
            cleared.extend(path.pop());
        }
        None
    }
    let mut cleared = BTreeSet::new();
    graph.keys().find_map(|module| extend(graph, &mut Vec::new(), &mut cleared, module))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In a crate whose module `a` uses `b`, where `b/inner.rs` has this source.
    fn cycle(inner: &str) -> Option<String> {
        let files = [
            ("lib.rs", "mod a; mod b; pub use a::{A}; fn f() {}"),
            ("a.rs", "use super::b::B;"),
            ("b/inner.rs", inner),
        ];
        let files = files.map(|(path, source)| (path.into(), tokens(source).unwrap()));
        find_cycle(&module_graph(&files.into())).map(|cycle| cycle.join(" "))
    }

    #[test]
    fn a_cycle_is_found_however_its_path_is_spelt() {
        for inner in ["use crate::a::A;", "use crate::{b::C, A};", "fn g() { m!(super::super::a::h()) }"] {
            assert_eq!(cycle(inner).as_deref(), Some("a b a"), "{inner}");
        }
        assert_eq!(cycle("use crate::f;"), Some(format!("a b {ROOT} a")));
        for inner in ["use super::a;", "/// [`crate::A`]\npub(crate) fn g() {}", "mod tests { use crate::A; }"] {
            assert_eq!(cycle(inner), None, "{inner}");
        }
    }

    #[test]
    fn a_runtime_is_found_in_names_and_not_in_text() {
        let found = |source| runtime_identifier(&tokens(source).unwrap());
        assert_eq!(found("fn f() { Kind::NoRubyStacks }").as_deref(), Some("NoRubyStacks"));
        assert_eq!(found("use beamsight_beam::X;").as_deref(), Some("beamsight_beam"));
        assert_eq!(found("/// Ruby\nfn f() { beamsight_process::say(\"Erlang\") }"), None);
    }
}
