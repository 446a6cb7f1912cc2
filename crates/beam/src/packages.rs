//! Tells the user's own applications from libraries, and from OTP and Elixir.
//!
//! A node knows which application each module is of, and what each application depends on. What nothing depends on is the
//! user's, as is whatever is named like that, and any module that is in no application. Without a node, only names tell.

use beamsight_profile::{Frame, Package, Tier};
use foldhash::HashSet;

const OTP_APPLICATIONS: &str = "asn1 common_test compiler crypto debugger dialyzer diameter edoc eldap erl_interface erts et \
    eunit ftp inets kernel megaco mnesia observer odbc os_mon parsetools public_key reltool runtime_tools sasl snmp ssh ssl \
    stdlib syntax_tools tftp tools wx xmerl";
const ELIXIR_APPLICATIONS: &str = "eex elixir ex_unit iex logger mix";

/// The modules of OTP that often run without their application being loaded, or in a capture that has no applications.
/// Each word stands also for all that start with it and `_`.
const OTP_MODULES: &str = "application array atomics base64 beam binary calendar cerl code compile core_lint core_lib counters \
    crypto dets dict digraph disk_log dist epp erl erlang erpc error_handler erts escript ets file filelib filename gb gen \
    global group httpc httpd inet inet6 init io json kernel lists logger maps math mnesia net_kernel orddict ordsets os otp \
    persistent_term pg prim proc_lib proplists public_key queue rand re rpc sets socket sofs ssl string supervisor sys timer \
    tls unicode uri_string user_drv v3 zlib";
/// The same for Elixir, by the first part of the name.
const ELIXIR_MODULES: &str = "Access Agent Application Atom Base Calendar Code Collectable Date DateTime DynamicSupervisor EEx \
    Enum Enumerable ExUnit Exception File Float GenServer IEx IO Inspect Integer JSON Kernel Keyword List Logger Macro Map \
    MapSet Mix Module NaiveDateTime Path Process Protocol Range Regex Registry Stream String Supervisor System Task Time \
    Tuple URI elixir";

fn is_among(words: &str, word: &str) -> bool {
    words.split(' ').any(|own| own == word)
}

/// The module in a function's name as [`crate::names::function`] prints it.
pub(crate) fn module_of(function: &str) -> Option<&str> {
    let name =
        function.strip_prefix("anonymous fn/").and_then(|rest| Some(rest.split_once(" in ")?.1)).unwrap_or(function);
    if !name.starts_with(|first: char| first.is_ascii_uppercase()) {
        let from = name.strip_prefix('\'').map_or(Some(0), |rest| rest.find("':"))?;
        return name[from..].find(':').map(|end| &name[..from + end]);
    }
    let ends_module = |&(dot, _): &(usize, _)| !name[dot + 1..].starts_with(|first: char| first.is_ascii_uppercase());
    name.match_indices('.').find(ends_module).map(|(dot, _)| &name[..dot])
}

/// What an application's or a module's name starts with: `shop` for `shop_web`, and `Shop` for `Shop.Cart`.
fn stem(name: &str) -> &str {
    name.split(['_', '.']).next().unwrap_or(name)
}

/// See [`beamsight_runtime::RuntimeInfo::guess_package`].
pub(crate) fn guess(frame: &Frame) -> Option<Package> {
    let module = module_of(&frame.name)?;
    let mut prefixes = module.match_indices('_').map(|(end, _)| &module[..end]).chain([module]);
    let file = frame.location.as_ref().map_or("", |location| &location.file);
    let dependency =
        ["/deps/", "/_build/default/lib/"].iter().find_map(|folder| file.split_once(folder)?.1.split('/').next());
    Some(match dependency {
        Some(name) => Package::new(name, Tier::Library),
        None if prefixes.any(|prefix| is_among(OTP_MODULES, prefix)) => Package::new("OTP", Tier::Platform),
        None if is_among(ELIXIR_MODULES, stem(module)) => Package::new("Elixir", Tier::Platform),
        None => Package::new(stem(module), Tier::Own),
    })
}

/// The package of each application, which comes with the names of those that it depends on.
pub(crate) fn of_applications(applications: &[(String, Vec<String>)]) -> Vec<Package> {
    let platform = |name: &str| {
        let known = [(OTP_APPLICATIONS, "OTP"), (ELIXIR_APPLICATIONS, "Elixir")];
        known.into_iter().find(|(all, _)| is_among(all, name)).map(|(_, title)| Package::new(title, Tier::Platform))
    };
    let needed = HashSet::from_iter(applications.iter().flat_map(|(_, needs)| needs));
    let tops =
        applications.iter().map(|(name, _)| name).filter(|name| !needed.contains(name) && platform(name).is_none());
    let tops = Vec::from_iter(tops.map(|name| stem(name)));
    // `rabbitmq_management` makes `rabbit` and `rabbit_common` the user's too.
    let is_own =
        |name: &str| tops.iter().any(|top| *top == stem(name) || stem(name).len() > 3 && top.starts_with(stem(name)));
    let other = |name: &str| Package::new(name, if is_own(name) { Tier::Own } else { Tier::Library });
    applications.iter().map(|(name, _)| platform(name).unwrap_or_else(|| other(name))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_profile::Kind;

    #[test]
    fn a_name_gives_its_module_and_a_guess() {
        for (function, module, package, tier) in [
            ("gen_server:loop/7", "gen_server", "OTP", Tier::Platform),
            ("general:'a:b'/0", "general", "general", Tier::Own),
            ("'odd:one':f/0", "'odd:one'", "'odd:one'", Tier::Own),
            ("Enum.\"-map/2-lists^map/1-1-\"/2", "Enum", "Elixir", Tier::Platform),
            ("anonymous fn/1 in Shop.Cart.total/1", "Shop.Cart", "Shop", Tier::Own),
        ] {
            assert_eq!(module_of(function), Some(module));
            assert_eq!(guess(&Frame::named(Kind::Native, function)), Some(Package::new(package, tier)));
        }
    }

    #[test]
    fn what_nothing_depends_on_is_the_users_with_all_that_is_named_like_it() {
        let applications =
            [("shop_web", "shop phoenix"), ("shop", "ra"), ("phoenix", "ssl"), ("ra", ""), ("ssl", ""), ("iex", "")];
        let applications =
            applications.map(|(name, needs)| (name.into(), needs.split(' ').map(String::from).collect()));
        let tiers = Vec::from_iter(of_applications(&applications).into_iter().map(|package| package.tier));
        assert_eq!(tiers, [Tier::Own, Tier::Own, Tier::Library, Tier::Library, Tier::Platform, Tier::Platform]);
    }
}
