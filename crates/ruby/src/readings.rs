//! Reads a thread from its saved state, and tells whether it is idle.

use crate::identity::thread_name;
use crate::objects::decode;
use crate::resolve::RubyVm;
use beamsight_process::CachedMemory;
use beamsight_profile::{Frame, GVL, Process};
use beamsight_runtime::{Activity, Context, Idleness, Reading, Sizes, Walker};

/// The methods in which a thread waits to be handed work.
const HANDOVERS: [&str; 7] = [
    "Queue#pop",
    "Queue#shift",
    "Queue#deq",
    "ConditionVariable#wait",
    "Mutex#sleep",
    "#wait_for_cond",
    "Ractor.receive",
];
/// The methods that only wrap the body of a thread's loop.
const WRAPPERS: [&str; 4] = ["Kernel#loop", "Kernel#catch", "#synchronize", "#mon_synchronize"];
/// The methods of Puma and of the standard library in which a helper thread waits for its next job.
const LOOPS: [&str; 7] = [
    "Puma::Reactor#select_loop",
    "Puma::Server#handle_servers",
    "Puma::ThreadPool#wait_until_not_full",
    "Puma::ThreadPool::Automaton#start!",
    "Puma::Cluster#run",
    "Puma::Cluster::Worker#run",
    "Timeout.create_timeout_thread",
];

impl RubyVm {
    /// `None` if the thread has ended.
    pub(crate) fn read_thread(&mut self, thread: u64, walker: &mut Walker, context: &mut Context) -> Option<Reading> {
        let live = context.memory;
        let before = self.vm.threads.state(live, thread)?;
        let raw = walker.process(&CachedMemory::small(live), thread);
        let after = self.vm.threads.state(live, thread).filter(|after| after.vitals.id == before.vitals.id)?;

        let activity = before.vitals.activity;
        let mut names = Process { pid: None, ..self.identify_thread(&raw, live) };
        // The walk read the name through a cache, which may have had an earlier string in its place.
        let walked_name = thread_name(raw.header.vm.ruby()).unwrap_or_default();
        let is_name_right = before.name.as_deref().unwrap_or_default().starts_with(&decode(walked_name));
        names.name.take_if(|_| !is_name_right);
        let is_steady = is_name_right && after.vitals == before.vitals;
        let stack = is_steady.then(|| self.resolve_saved(&raw, activity == Activity::OnThread, context));
        let frames = Vec::from_iter(stack.iter().flatten().map(|&id| context.frames.get(id)));
        Some(Reading {
            vitals: before.vitals,
            state: before.status,
            marker: (activity == Activity::Runnable).then_some(GVL),
            names: names.into(),
            idleness: if activity == Activity::Waiting { idleness(&frames) } else { Idleness::Busy },
            stack: stack.map(Into::into),
            call: None,
            gvl: before.gvl,
            sizes: Sizes::default(),
        })
    }
}

/// For a thread that is blocked in `stack`, which is root first.
///
/// A request that waits for a connection uses the same methods as a pool's thread that waits for a job. They differ in
/// how they got there: the pool's thread waits in its own body, and has called no other method.
fn idleness(stack: &[&Frame]) -> Idleness {
    let names = Vec::from_iter(stack.iter().map(|frame| &*frame.name));
    let is_among = |name: &str, endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    let Some((&leaf, callers)) = names.split_last() else { return Idleness::UnlessItRuns };
    let is_plumbing = |name: &str| is_among(name, &HANDOVERS) || is_among(name, &WRAPPERS);
    let own_code = Vec::from_iter(callers.iter().copied().filter(|name| !is_plumbing(name)));
    let methods = Vec::from_iter(own_code.iter().copied().filter(|name| !name.starts_with("block ")));
    let is_in_own_body = match methods[..] {
        [] => true,
        // The body may be a method, if the loop is in that.
        [method] => callers.iter().skip_while(|&&name| name != method).any(|&name| name == "Kernel#loop"),
        _ => false,
    };
    if is_among(leaf, &HANDOVERS) && is_in_own_body || own_code.last().is_some_and(|name| is_among(name, &LOOPS)) {
        Idleness::AtRest
    } else if is_among(leaf, &["Thread#join", "Thread#value"]) {
        Idleness::UnlessItRuns
    } else {
        Idleness::Busy
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::info::FUNCTION;

    #[test]
    fn only_a_wait_in_the_threads_own_body_is_rest() {
        let of = |stack: &str| {
            let frames = Vec::from_iter(stack.split(';').map(|name| Frame::named(FUNCTION, name)));
            idleness(&Vec::from_iter(&frames))
        };
        let wait = "Thread::Mutex#synchronize;block in x;Thread::ConditionVariable#wait;Thread::Mutex#sleep";
        for stack in [
            &format!("block in Puma::ThreadPool#spawn_thread;{wait}"),
            "block in <main>;Kernel#loop;block (2 levels) in <main>;Thread::Queue#pop",
            "block in Pool#start;Pool#work;Kernel#loop;block in Pool#work;Thread::SizedQueue#pop",
            "block in Puma::Reactor#run;Puma::Reactor#select_loop;NIO::Selector#select",
        ] {
            assert_eq!(of(stack), Idleness::AtRest, "{stack}");
        }
        for stack in [
            &format!("block in Puma::ThreadPool#spawn_thread;Puma::Server#process_client;Db#checkout;{wait}"),
            "block in <main>;Kernel#loop;block (2 levels) in <main>;Object#handle;Thread::Queue#pop",
            "block in <main>;Kernel#loop;block (2 levels) in <main>;Kernel#sleep",
            "block in <main>;IO#read",
        ] {
            assert_eq!(of(stack), Idleness::Busy, "{stack}");
        }
        assert_eq!(of("<main>;Array#each;Thread#join"), Idleness::UnlessItRuns);
    }
}
