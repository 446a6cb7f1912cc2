//! Keeps a target's thread from staying stopped because beamsight itself is.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

/// Lets another of our threads know when the tracer may have a thread stopped, and have it stop none.
#[derive(Default)]
pub struct StopControl {
    is_busy: AtomicBool,
    is_suspended: AtomicBool,
    /// See [`Self::observe`].
    observer: OnceLock<Box<dyn Fn(bool) + Send + Sync>>,
}

impl StopControl {
    /// The tracer calls `observer` with true before it stops any thread, and at each tick until it has let go of all. It
    /// then calls it with false. Only the first call of this method has any effect.
    pub fn observe(&self, observer: impl Fn(bool) + Send + Sync + 'static) {
        let _ = self.observer.set(Box::new(observer));
    }

    /// Waits until no thread is stopped, runs `action`, and only then allows more. This is for an action that stops our
    /// whole process.
    pub fn while_none_is_stopped(&self, action: impl FnOnce()) {
        self.is_suspended.store(true, SeqCst);
        while self.is_busy.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(1));
        }
        action();
        self.is_suspended.store(false, SeqCst);
    }

    /// Whether threads may be stopped now. If so, the tracer must call [`Self::end`] once it has let go of all.
    pub(super) fn begin(&self) -> bool {
        let was_busy = self.is_busy.swap(true, SeqCst);
        let may_stop = !self.is_suspended.load(SeqCst);
        if may_stop || was_busy {
            self.tell(true);
        } else {
            self.is_busy.store(false, SeqCst);
        }
        may_stop
    }

    pub(super) fn end(&self) {
        // The observer is told first, since whoever waits for this may stop the process at once.
        if self.is_busy.load(SeqCst) {
            self.tell(false);
            self.is_busy.store(false, SeqCst);
        }
    }

    fn tell(&self, is_busy: bool) {
        if let Some(observer) = self.observer.get() {
            observer(is_busy);
        }
    }
}
