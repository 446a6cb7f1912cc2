//! The facts about CRuby that the engine needs, and that are the same for every version and process.

use beamsight_profile::Kind;
use beamsight_runtime::RuntimeInfo;
use beamsight_unwinder::WalkKind;

/// The kind of the frame of a Ruby method, block or script, or of a method in C.
pub(crate) const FUNCTION: Kind = Kind::function("ruby");

pub(crate) static INFO: RuntimeInfo = RuntimeInfo {
    name: "Ruby",
    article: "a",
    function_kind: FUNCTION,
    walk: WalkKind::Ruby,
    // A Ruby's executable defines or imports one of the first two, which start the VM. The last two are in the dynamic
    // loaders of glibc and musl: a loader that is run as a program may have been told to run a Ruby.
    symbols: &[b"ruby_options\0", b"ruby_init\0", b"_dl_allocate_tls_init\0", b"\0__dls3\0"],
    program_prefix: "ruby",
    may_be_in_library: true,
    is_multithreaded: false,
    forks_workers: true,
    names_are_constants: false,
    anonymous_call: None,
    has_global_lock: true,
    guess_package: crate::gems::package_of,
    is_own_perf_map_entry: None,
};
