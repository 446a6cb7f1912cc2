//! Finds the addresses in a VM's C code at which uprobes go: the entries and exits of functions, and their calls.

use beamsight_native::NativeCode;
use beamsight_native::exits::{Body, Transfer, body, next_instruction, transfers};
use beamsight_offsets::Arch;
use beamsight_process::{Error, ErrorKind, Mappings, Memory, ReadError, Result, Target};
use beamsight_unwinder::probe::{MAX_FUNCTIONS, NO_ARGUMENT, Point, action};
use std::collections::BTreeSet;
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// The limit for one VM. The kernel takes tens of milliseconds to remove each uprobe.
const MAX_UPROBES: usize = 256;

/// A function of the C library that allocates memory. Arguments are numbered from 0.
struct Allocator {
    name: &'static str,
    /// The arguments whose product is the size. [`NO_ARGUMENT`] counts as 1.
    size_factors: [u64; 2],
    /// A call is not reported if this argument is 0. The function then only calls `malloc`, which reports it.
    required: u64,
}

const ALLOCATORS: [Allocator; 6] = [
    Allocator { name: "malloc", size_factors: [0, NO_ARGUMENT], required: NO_ARGUMENT },
    Allocator { name: "calloc", size_factors: [0, 1], required: NO_ARGUMENT },
    Allocator { name: "realloc", size_factors: [1, NO_ARGUMENT], required: 0 },
    Allocator { name: "posix_memalign", size_factors: [2, NO_ARGUMENT], required: NO_ARGUMENT },
    Allocator { name: "aligned_alloc", size_factors: [1, NO_ARGUMENT], required: NO_ARGUMENT },
    Allocator { name: "memalign", size_factors: [1, NO_ARGUMENT], required: NO_ARGUMENT },
];

/// An address that gets a uprobe.
pub struct Uprobe {
    pub address: u64,
    /// The function under which its hits are counted.
    pub name: String,
    /// What eBPF does at a hit. The tracer fills in [`Point::function`] from `name`.
    pub point: Point,
}

/// A VM's native code, as the place in which to look for functions to probe.
#[derive(Clone, Copy)]
pub struct ProbeTarget<'a> {
    pub target: &'a dyn Target,
    pub native: &'a NativeCode,
    pub mappings: &'a Mappings,
}

/// Reads code from the mapped files. In memory, instructions may have been replaced by another tracer's uprobes.
impl Memory for ProbeTarget<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), ReadError> {
        let region = self.mappings.find(address).ok_or(ReadError::NotCopied)?;
        let file = self.target.open_mapped(region).ok_or(ReadError::NotCopied)?;
        file.read_exact_at(into, region.offset + (address - region.start)).map_err(|_| ReadError::NotCopied)
    }
}

impl<'a> ProbeTarget<'a> {
    pub fn of(target: &'a dyn Target, native: &'a NativeCode, mappings: &'a Mappings) -> Self {
        Self { target, native, mappings }
    }

    /// The error for a VM that lacks what was to be traced. `what` completes "cannot trace that in process N: ".
    pub fn missing(self, what: impl Into<String>) -> Error {
        let text = format!("cannot trace that in process {}: {}", self.target.pid(), what.into());
        Error::new(ErrorKind::Untraceable, text)
    }

    /// The addresses of the C function whose symbol is `name`.
    pub fn find(self, name: &str) -> Option<Range<u64>> {
        self.native.functions(&|own| own == name).pop().map(|(_, function)| function)
    }

    /// The entry addresses of the functions that `function` calls or jumps to.
    pub fn callees(self, function: &Range<u64>) -> BTreeSet<u64> {
        let target =
            |(_, transfer)| if let Transfer::Call(to) | Transfer::Jump(to) = transfer { Some(to) } else { None };
        transfers(Arch::HOST, &self, function)
            .into_iter()
            .filter_map(target)
            .filter(|to| !function.contains(to))
            .collect()
    }

    /// The calls of `callee` in `function`: the address of each, and of the instruction that follows it.
    pub fn calls_of(self, function: &Range<u64>, callee: u64) -> Vec<(u64, u64)> {
        let calls = transfers(Arch::HOST, &self, function).into_iter().filter(|(_, it)| *it == Transfer::Call(callee));
        calls.filter_map(|(address, _)| Some((address, next_instruction(Arch::HOST, &self, address)?))).collect()
    }

    /// The return address of each call of `callee` in `function`.
    pub fn return_addresses(self, function: &Range<u64>, callee: u64) -> Vec<u64> {
        self.calls_of(function, callee).into_iter().map(|(_, after)| after).collect()
    }

    fn body(self, function: &Range<u64>, traced: &BTreeSet<u64>) -> Body {
        body(Arch::HOST, &self, function, traced, &|address| self.native.function(address))
    }

    /// The ranges of code in which a call of the function `name` may be running: its own, and those that it reaches by
    /// tail calls.
    pub fn parts(self, name: &str) -> Vec<Range<u64>> {
        let function = self.find(name).or_else(|| self.native.unnamed_function(name));
        function.map(|function| self.body(&function, &BTreeSet::new()).parts).unwrap_or_default()
    }

    /// Uprobes that time `functions`: the point `entry` at the start of each, and the point `exit` at each of its
    /// exits.
    pub fn around(self, functions: &[(String, Range<u64>)], entry: Point, exit: Point) -> Result<Vec<Uprobe>> {
        let traced = functions.iter().map(|(_, function)| function.start).collect();
        let mut all = Vec::new();
        for (name, function) in functions {
            let uprobe = |address, point| Uprobe { address, name: name.clone(), point };
            let exits = self.body(function, &traced).exits;
            all.push(uprobe(function.start, entry));
            // An address can have only one probe. So if a function's first instruction is also its exit, its calls are
            // counted and not timed.
            all.extend(exits.into_iter().filter(|exit| !traced.contains(exit)).map(|address| uprobe(address, exit)));
        }
        all.sort_by_key(|uprobe| uprobe.address);
        all.dedup_by_key(|uprobe| uprobe.address);
        if all.len() > MAX_UPROBES {
            return Err(self.missing(format!(
                "these functions have {} entries and exits, and the limit is {MAX_UPROBES}",
                all.len()
            )));
        }
        Ok(all)
    }

    /// Uprobes that time the C functions whose names match any of the globs in `patterns`.
    pub fn calls(self, patterns: &[String]) -> Result<Vec<Uprobe>> {
        let mut functions = Vec::new();
        for pattern in patterns {
            let glob = wildmatch::WildMatch::new(pattern);
            // A symbol such as `f.cold` is a rarely run part of `f`, which is jumped to and never called.
            let mut found = self.native.functions(&|name| glob.matches(name) && !name.contains(".cold"));
            found.extend(self.native.unnamed_function(pattern).map(|function| (pattern.clone(), function)));
            if found.is_empty() {
                let why = "no file that it has mapped has a C function of that name; a stripped one names only what it exports, one that is chosen at load time, as memcpy is, has no address";
                return Err(self.missing(format!(
                    "`{pattern}` is not found: {why}, and an Erlang function needs its module, as in m:f/1"
                )));
            }
            functions.extend(found);
        }
        functions.sort_by_key(|(_, function)| function.start);
        functions.dedup_by_key(|(_, function)| function.start);
        if functions.len() > MAX_FUNCTIONS as usize {
            return Err(self.missing(format!("{} functions match, and the limit is {MAX_FUNCTIONS}", functions.len())));
        }
        self.around(&functions, Point::new(action::ENTER, 0), Point::new(action::LEAVE, 0))
    }

    /// Uprobes on `malloc` and its relatives, in the C library and in any allocator that takes its place.
    pub fn allocators(self) -> Vec<Uprobe> {
        let allocator = |name: &str| ALLOCATORS.iter().find(|allocator| allocator.name == name);
        let uprobe = |(name, function): (String, Range<u64>)| {
            let &Allocator { size_factors, required, .. } = allocator(&name)?;
            let point = Point { arguments: size_factors, required, ..Point::new(action::EVENT, 0) };
            Some(Uprobe { address: function.start, name, point })
        };
        self.native.functions(&|name| allocator(name).is_some()).into_iter().filter_map(uprobe).collect()
    }
}
