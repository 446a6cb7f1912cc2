//! The sampler that needs no eBPF. At each tick it stops each running thread in turn, for as long as the walk that eBPF
//! would have made takes in user space. So its records are the same, but have no kernel frames.
//!
//! - `tracer` is the thread that does this. The recorder's own thread only names the records.
//! - `targets` has the processes to sample, to which `newcomers` adds forks.
//! - `threads` finds their threads that are runnable, and `candidate` tells which of them were on a CPU. `weights` makes their
//!   samples add up to their CPU time.
//! - `tracee` stops one and lets it go, without its noticing. `alarm` limits the wait for that.

mod alarm;
mod candidate;
mod control;
mod newcomers;
mod targets;
mod threads;
mod tracee;
mod tracer;
mod weights;

pub use control::StopControl;

use crate::attached::AttachedVm;
use crate::sampler::Beat;
use alarm::Alarm;
use beamsight_process::clock::now_ns;
use beamsight_process::{Failed, LiveProcess, Privilege, Result, Target};
use beamsight_runtime::RawSample;
use beamsight_unwinder::record::URGENT;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;
use tracer::{Request, Tracer};

/// Follows an error of the kind [`NoEbpf`](beamsight_process::ErrorKind::NoEbpf).
pub const PTRACE_OFFER: &str =
    "; or sample with `--sampler ptrace`, which needs no eBPF, and pauses a running thread for each sample";

/// Records that wait for the recorder may take this much. It is woken once they take a part of that.
const MAX_WAITING_BYTES: usize = 16 << 20;
const WAKE_AT_BYTES: usize = 256 << 10;
/// About how long after its beat a tick has stopped the last thread of a small VM.
const SPREAD_NS: u64 = 200_000;

/// What the tracer has for the recorder.
struct Outbox {
    contents: Mutex<Contents>,
    /// An `eventfd` that is readable while the contents are urgent.
    is_urgent: OwnedFd,
}

#[derive(Default)]
struct Contents {
    /// Each with the number of samples that it counts for.
    records: Vec<(RawSample, u32)>,
    bytes: usize,
    lost: u64,
    notices: Vec<String>,
}

impl Outbox {
    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn send(&self, raw: RawSample, count: u32) {
        let mut contents = self.lock();
        if contents.bytes > MAX_WAITING_BYTES {
            contents.lost += u64::from(count);
            return;
        }
        contents.bytes += size_of::<RawSample>() + 8 * raw.header.words() as usize;
        let is_urgent = raw.header.has(URGENT) || contents.bytes > WAKE_AT_BYTES;
        contents.records.push((raw, count));
        drop(contents);
        if is_urgent {
            let _ = rustix::io::write(&self.is_urgent, &1u64.to_ne_bytes());
        }
    }

    fn mention(&self, notices: impl IntoIterator<Item = String>) {
        self.lock().notices.extend(notices);
    }
}

/// Its methods mean what those of [`Sampler`](crate::sampler::Sampler) do.
pub struct PtraceSampler {
    pub(crate) beat: Beat,
    outbox: Arc<Outbox>,
    /// `None` only while this is dropped.
    tracer: Option<(Sender<Request>, JoinHandle<()>)>,
}

impl PtraceSampler {
    pub(crate) fn new(period_ns: u64, control: Arc<StopControl>) -> Result<Self> {
        const START: &str = "start the ptrace sampler";
        tracee::check_allowed().or_denied("use ptrace", Privilege::Ptrace)?;
        let is_urgent = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).or_cannot(START)?;
        let outbox = Arc::new(Outbox { contents: Mutex::default(), is_urgent });
        let beat = Beat { origin_ns: now_ns() - period_ns.min(now_ns()), period_ns, spread_ns: SPREAD_NS };
        let ((requests, received), (report, reported)) = (channel(), channel());
        let tracers_outbox = outbox.clone();
        let run = move || match Alarm::for_this_thread() {
            Ok(alarm) => {
                drop(report);
                Tracer::new(beat, control, tracers_outbox).run(&alarm, &received);
            }
            Err(error) => drop(report.send(error)),
        };
        let thread = std::thread::Builder::new().name("tracer".into()).spawn(run).or_cannot(START)?;
        reported.recv().ok().map_or(Ok(()), Err).or_cannot(START)?;
        Ok(Self { beat, outbox, tracer: Some((requests, thread)) })
    }

    fn request(&self, request: Request) {
        let _ = self.tracer.as_ref().map(|(requests, _)| requests.send(request));
    }

    pub(crate) fn set_config(&self, vm: &AttachedVm, follows_forks: bool) -> Result<()> {
        let process = LiveProcess::open(vm.target.pid);
        // This is asked after opening, so that the pid cannot have passed to another process.
        if !vm.target.is_gone() {
            let (config, tables) = (vm.walk_config(), vm.symbolizer.native.unwind_tables());
            self.request(Request::Set(process?, targets::Vm { config, tables, follows_forks }));
        }
        Ok(())
    }

    pub(crate) fn remove(&self, serial: u64) {
        self.request(Request::Remove(serial));
    }

    pub(crate) fn start(&self) {
        self.request(Request::Start);
    }

    pub(crate) fn stop(&self) {
        let (done, is_done) = channel();
        self.request(Request::Stop(done));
        let _ = is_done.recv();
    }

    pub(crate) fn wait(&self, others: Vec<BorrowedFd>, timeout: Duration) {
        let sources = others.into_iter().chain([self.outbox.is_urgent.as_fd()]);
        let mut sources = Vec::from_iter(sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        let _ = poll(&mut sources, Timespec::try_from(timeout).ok().as_ref());
        let _ = rustix::io::read(&self.outbox.is_urgent, &mut [0; 8]);
    }

    /// A record that counts for several samples is given to `take` that often.
    pub(crate) fn drain(&self, mut take: impl FnMut(&RawSample)) {
        let mut contents = self.outbox.lock();
        let records = std::mem::take(&mut contents.records);
        contents.bytes = 0;
        drop(contents);
        for (raw, count) in records {
            (0..count).for_each(|_| take(&raw));
        }
    }

    pub(crate) fn lost(&self) -> u64 {
        self.outbox.lock().lost
    }

    pub(crate) fn take_notices(&self) -> Vec<String> {
        std::mem::take(&mut self.outbox.lock().notices)
    }
}

impl Drop for PtraceSampler {
    fn drop(&mut self) {
        if let Some((requests, thread)) = self.tracer.take() {
            drop(requests);
            let _ = thread.join();
        }
    }
}
