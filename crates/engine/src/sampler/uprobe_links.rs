//! Sets uprobes through `uprobe_multi` links, which aya has only from 0.15.
//!
//! The overhead budget needs such links. Closing one removes its probe at once. Closing the perf event of an ordinary
//! uprobe first waits for a grace period, and then for every other uprobe that is being closed: a tenth of a second
//! each.

use super::syscall::{new_descriptor, no_attributes};
use aya::util::KernelVersion;
use aya_obj::generated::{bpf_attach_type, bpf_cmd, bpf_insn, bpf_prog_type};
use std::collections::{HashMap, HashSet};
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

const ATTACH_TYPE: u32 = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32;

/// Whether this kernel has working links. They came in Linux 6.6, but until 6.10 a link for a process saw only its main
/// thread.
pub(super) fn are_usable() -> bool {
    KernelVersion::current().is_ok_and(|own| own >= KernelVersion::new(6, 10, 0))
}

/// Loads programs for such links. The kernel must be told at loading that a program is for one, and that includes each
/// program that it tail-calls.
pub(super) struct LinkLoader {
    object: aya_obj::Object,
    loaded: HashMap<&'static str, OwnedFd>,
}

impl LinkLoader {
    /// `bytes` is the eBPF object. `maps` are those that aya has made from it, and must stay open for as long as
    /// programs are being loaded.
    pub fn new(bytes: &[u8], maps: &HashMap<&str, BorrowedFd>) -> io::Result<Self> {
        let mut object = aya_obj::Object::parse(bytes).map_err(io::Error::other)?;
        let definitions = std::mem::take(&mut object.maps);
        let maps = definitions.iter().filter_map(|(name, map)| Some((&**name, maps.get(&**name)?.as_raw_fd(), map)));
        object.relocate_maps(maps, &HashSet::new()).map_err(io::Error::other)?;
        Ok(Self { object, loaded: HashMap::new() })
    }

    /// Loads the program `name`, unless it is loaded already.
    pub fn load(&mut self, name: &'static str) -> io::Result<()> {
        if !self.loaded.contains_key(name) {
            let function = &self.object.functions[&self.object.programs[name].function_key()];
            self.loaded.insert(name, load(&function.instructions, &self.object.license)?);
        }
        Ok(())
    }

    /// The program `name`, if it has been loaded.
    pub fn get(&self, name: &str) -> Option<BorrowedFd<'_>> {
        self.loaded.get(name).map(AsFd::as_fd)
    }
}

fn load(instructions: &[bpf_insn], license: &CString) -> io::Result<OwnedFd> {
    let mut attributes = no_attributes();
    attributes.__bindgen_anon_3.prog_type = bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32;
    attributes.__bindgen_anon_3.expected_attach_type = ATTACH_TYPE;
    attributes.__bindgen_anon_3.insns = instructions.as_ptr() as u64;
    attributes.__bindgen_anon_3.insn_cnt = instructions.len() as u32;
    attributes.__bindgen_anon_3.license = license.as_ptr() as u64;
    // SAFETY: the command makes a descriptor, and only reads the instructions and the licence, which outlive it.
    unsafe { new_descriptor(bpf_cmd::BPF_PROG_LOAD, &mut attributes) }
}

/// Runs `program` whenever the process `pid` comes to `offset` in the file at `path`, until the link is closed.
pub(super) fn attach(program: BorrowedFd, path: &str, offset: u64, pid: u32) -> io::Result<OwnedFd> {
    let path = CString::new(path)?;
    let mut attributes = no_attributes();
    attributes.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
    attributes.link_create.attach_type = ATTACH_TYPE;
    attributes.link_create.__bindgen_anon_3.uprobe_multi.path = path.as_ptr() as u64;
    attributes.link_create.__bindgen_anon_3.uprobe_multi.offsets = &raw const offset as u64;
    attributes.link_create.__bindgen_anon_3.uprobe_multi.cnt = 1;
    attributes.link_create.__bindgen_anon_3.uprobe_multi.pid = pid;
    // SAFETY: the command makes a descriptor, and only reads the path and the one offset, which outlive it.
    unsafe { new_descriptor(bpf_cmd::BPF_LINK_CREATE, &mut attributes) }
}
