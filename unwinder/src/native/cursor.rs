//! What the walk through C frames keeps between two of its programs.

#[derive(Default)]
#[repr(C)]
pub(crate) struct Cursor {
    /// The addresses from `window_start` to `window_end` are the part of the C stack that is in the walk's window.
    pub window_start: u64,
    pub window_end: u64,
    /// 1 once the walk has come to code in no known mapping, which may be JIT code.
    pub left_native_code: u64,
}

impl Cursor {
    #[inline(always)]
    pub fn reset(&mut self, zero: u64) {
        *self = Self { window_start: zero, window_end: zero, left_native_code: zero };
    }
}
