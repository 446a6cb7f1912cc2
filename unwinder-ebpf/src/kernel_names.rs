//! A program that the loader runs by itself, to have the kernel name one of its own addresses. It takes Linux 5.13.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_F_RDONLY_PROG;
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;
use beamsight_unwinder::interface::{KernelName, NameFormat};

/// The verifier takes a format only from a map that nothing can write. So the loader fills this one, and freezes it.
#[map]
static NAME_FORMAT: Array<NameFormat> = Array::with_max_entries(1, BPF_F_RDONLY_PROG);
#[map]
static KERNEL_NAME: Array<KernelName> = Array::with_max_entries(1, 0);

/// Its one argument is the address.
#[raw_tracepoint]
fn name_address(context: RawTracePointContext) {
    let (Some(format), Some(name)) = (NAME_FORMAT.get(0), KERNEL_NAME.get_ptr_mut(0)) else { return };
    // SAFETY: the loader passes one argument. The helper writes at most the name, and reads only that argument.
    unsafe {
        let mut address = context.as_ptr().cast::<u64>().read();
        helpers::bpf_snprintf(name.cast(), size_of::<KernelName>() as u32, format.as_ptr().cast(), &mut address, 8);
    }
}
