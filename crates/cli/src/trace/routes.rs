//! The totals of `trace sends`, by the names of sender and receiver.

use beamsight_engine::trace::Event;
use beamsight_profile::UNKNOWN;
use foldhash::HashMap;
use serde::Serialize;
use std::cmp::Reverse;

/// Past this many pairs, a new one is summed under [`OTHERS`].
const MAX_ROUTES: usize = 10_000;
const OTHERS: &str = "(others)";

/// The field names are those of `--json`.
#[derive(Clone, Default, Serialize)]
pub(super) struct Route {
    pub from: String,
    pub to: String,
    pub count: u64,
    pub bytes: u64,
    pub referenced_bytes: u64,
}

#[derive(Default)]
pub(super) struct Routes(HashMap<(String, String), Route>);

impl Routes {
    pub fn add(&mut self, event: &Event) {
        let Some(message) = &event.message else { return };
        // Pids would give a row to each request.
        let named = |name: Option<&str>| name.filter(|name| !name.starts_with('<')).unwrap_or(UNKNOWN).to_owned();
        let from = event.origin.process.as_ref().map_or(format!("[{}]", message.via), |it| named(Some(it.title())));
        let mut key = (from, named(message.to_name.as_deref().or(message.to.as_deref())));
        if self.0.len() >= MAX_ROUTES && !self.0.contains_key(&key) {
            key = (OTHERS.into(), OTHERS.into());
        }
        let route = self.0.entry(key).or_insert_with_key(|(from, to)| Route {
            from: from.clone(),
            to: to.clone(),
            ..Route::default()
        });
        route.count += 1;
        route.bytes = route.bytes.saturating_add(message.bytes);
        route.referenced_bytes = route.referenced_bytes.saturating_add(message.referenced_bytes);
    }

    /// The most bytes first.
    pub fn ranked(self) -> Vec<Route> {
        let mut routes = Vec::from_iter(self.0.into_values());
        routes.sort_by_cached_key(|it| {
            (Reverse((it.bytes.saturating_add(it.referenced_bytes), it.count)), it.from.clone(), it.to.clone())
        });
        routes
    }
}
