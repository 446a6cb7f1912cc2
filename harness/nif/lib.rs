//! The NIFs of `natives.erl`. The library is linked to no libc, so one build serves glibc and musl.

#![no_std]

use core::arch::asm;
use core::ffi::{c_char, c_int, c_uint, c_void};
use core::hint::black_box;
use core::ptr::null;

type Term = u64;

/// `ErlNifFunc`, from erl_nif.h.
#[repr(C)]
struct Function {
    name: *const c_char,
    arity: c_uint,
    code: extern "C" fn(*mut c_void, c_int, &Term) -> Term,
    flags: c_uint,
}

/// `ErlNifEntry`
#[repr(C)]
pub struct Entry {
    major: c_int,
    minor: c_int,
    module: *const c_char,
    count: c_int,
    functions: *const Function,
    callbacks: [*const c_void; 4],
    variant: *const c_char,
    options: c_uint,
    resource_type_init_size: usize,
    oldest_erts: *const c_char,
}

// SAFETY: its pointers are to constants.
unsafe impl Sync for Entry {}

/// `ERL_NIF_DIRTY_JOB_CPU_BOUND`
const DIRTY: c_uint = 1;
/// `ERL_NIF_DIRTY_JOB_IO_BOUND`
const DIRTY_IO: c_uint = 2;

const FUNCTIONS: &[Function] = &[
    Function { name: c"spin".as_ptr(), arity: 1, code: harness_nif, flags: 0 },
    Function { name: c"dirty_spin".as_ptr(), arity: 1, code: harness_nif, flags: DIRTY },
    Function { name: c"io_spin".as_ptr(), arity: 1, code: harness_nif, flags: DIRTY_IO },
    Function { name: c"sleep".as_ptr(), arity: 1, code: harness_sleep, flags: 0 },
    Function { name: c"io_sleep".as_ptr(), arity: 1, code: harness_sleep, flags: DIRTY_IO },
    Function { name: c"leak".as_ptr(), arity: 1, code: leak, flags: 0 },
    Function { name: c"crash".as_ptr(), arity: 1, code: harness_crash, flags: 0 },
    Function { name: c"dirty_crash".as_ptr(), arity: 1, code: harness_crash, flags: DIRTY },
];

/// Version 2.16 is that of OTP 24.
static ENTRY: Entry = Entry {
    major: 2,
    minor: 16,
    module: c"natives".as_ptr(),
    count: FUNCTIONS.len() as c_int,
    functions: FUNCTIONS.as_ptr(),
    callbacks: [null(); 4],
    variant: c"beam.vanilla".as_ptr(),
    options: 1,
    resource_type_init_size: 40,
    oldest_erts: c"erts-12.0".as_ptr(),
};

#[unsafe(no_mangle)]
pub extern "C" fn nif_init() -> &'static Entry {
    &ENTRY
}

/// Its argument is a small integer.
#[unsafe(no_mangle)]
extern "C" fn harness_nif(_environment: *mut c_void, _count: c_int, rounds: &Term) -> Term {
    black_box(harness_spin(rounds >> 4));
    *rounds
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn harness_spin(rounds: u64) -> u64 {
    (0..rounds).fold(1, |state: u64, round| black_box(state.wrapping_mul(31) ^ round))
}

/// Its argument is milliseconds.
#[unsafe(no_mangle)]
extern "C" fn harness_sleep(_environment: *mut c_void, _count: c_int, time: &Term) -> Term {
    let timespec = [(time >> 4) / 1000, (time >> 4) % 1000 * 1_000_000];
    // SAFETY: `nanosleep` only reads the array, and changes only the registers that are named.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inout("rax") 35 => _, in("rdi") &timespec, in("rsi") 0, out("rcx") _, out("r11") _);
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") 101, inout("x0") &timespec => _, in("x1") 0);
    }
    *time
}

unsafe extern "C" {
    /// That of whichever libc the VM has.
    safe fn malloc(bytes: usize) -> *mut u8;
}

/// Its argument is bytes.
extern "C" fn leak(_environment: *mut c_void, _count: c_int, bytes: &Term) -> Term {
    let length = (bytes >> 4) as usize;
    let block = malloc(length);
    for offset in (0..length).step_by(1024).filter(|_| !block.is_null()) {
        // SAFETY: the offset is within the block, which nothing else has.
        unsafe { block.add(offset).write_volatile(1) };
    }
    *bytes
}

/// Its argument is an address at which nothing is mapped.
#[unsafe(no_mangle)]
extern "C" fn harness_crash(_environment: *mut c_void, _count: c_int, address: &Term) -> Term {
    black_box(harness_fault(address >> 4))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn harness_fault(address: u64) -> u64 {
    // SAFETY: a volatile read outside any allocation may trap, and this one is meant to.
    unsafe { core::ptr::without_provenance::<u64>(address as usize).read_volatile() }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
