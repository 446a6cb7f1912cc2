//! Probes in C code.

use beamsight_native::NativeCode;
use beamsight_native::exits::{Body, Transfer, body, next_instruction, transfers};
use beamsight_offsets::Arch;
use beamsight_process::{Error, ErrorKind, ReadError, Result};
use beamsight_process::{Mappings, Memory, Target};
use beamsight_unwinder::probe::{MAX_FUNCTIONS, NO_ARGUMENT, Point, action};
use std::collections::BTreeSet;
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// The kernel takes tens of milliseconds to remove each.
const MAX_UPROBES: usize = 256;

/// The C library's: its name, the arguments whose product is the size, and one that is 0 when it only calls `malloc`.
const ALLOCATORS: [(&str, [u64; 2], u64); 6] = [
    ("malloc", [0, NO_ARGUMENT], NO_ARGUMENT),
    ("calloc", [0, 1], NO_ARGUMENT),
    ("realloc", [1, NO_ARGUMENT], 0),
    ("posix_memalign", [2, NO_ARGUMENT], NO_ARGUMENT),
    ("aligned_alloc", [1, NO_ARGUMENT], NO_ARGUMENT),
    ("memalign", [1, NO_ARGUMENT], NO_ARGUMENT),
];

/// An address that gets a uprobe. Its point's function is filled in later, from the name.
pub struct Uprobe {
    pub address: u64,
    pub name: String,
    pub point: Point,
}

/// A VM's native code.
#[derive(Clone, Copy)]
pub struct ProbeTarget<'a> {
    pub target: &'a dyn Target,
    pub native: &'a NativeCode,
    pub mappings: &'a Mappings,
}

/// It is read from its files, since in memory it may have another tracer's uprobes.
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

    pub fn missing(self, what: impl Into<String>) -> Error {
        let text = format!("cannot trace that in process {}: {}", self.target.pid(), what.into());
        Error::new(ErrorKind::Untraceable, text)
    }

    pub fn find(self, name: &str) -> Option<Range<u64>> {
        self.native.functions(&|own| own == name).pop().map(|(_, function)| function)
    }

    /// The functions that `function` calls or jumps to.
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

    /// The instructions of `function` that follow its calls of `callee`.
    pub fn return_addresses(self, function: &Range<u64>, callee: u64) -> Vec<u64> {
        self.calls_of(function, callee).into_iter().map(|(_, after)| after).collect()
    }

    fn body(self, function: &Range<u64>, traced: &BTreeSet<u64>) -> Body {
        body(Arch::HOST, &self, function, traced, &|address| self.native.function(address))
    }

    /// Where a call of the function of this name may be running, after any tail calls.
    pub fn parts(self, name: &str) -> Vec<Range<u64>> {
        let function = self.find(name).or_else(|| self.native.unnamed_function(name));
        function.map(|function| self.body(&function, &BTreeSet::new()).parts).unwrap_or_default()
    }

    /// `entry` at the start of each function, and `exit` at each of its exits.
    pub fn around(self, functions: &[(String, Range<u64>)], entry: Point, exit: Point) -> Result<Vec<Uprobe>> {
        let traced = functions.iter().map(|(_, function)| function.start).collect();
        let mut all = Vec::new();
        for (name, function) in functions {
            let uprobe = |address, point| Uprobe { address, name: name.clone(), point };
            let exits = self.body(function, &traced).exits;
            all.push(uprobe(function.start, entry));
            // An address takes one probe, so a function that is nothing but an exit is only counted.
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

    pub fn calls(self, patterns: &[String]) -> Result<Vec<Uprobe>> {
        let mut functions = Vec::new();
        for pattern in patterns {
            let glob = wildmatch::WildMatch::new(pattern);
            // A cold part is jumped to, and not called.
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

    /// In the C library, and in any allocator that takes its place.
    pub fn allocators(self) -> Vec<Uprobe> {
        let uprobe = |(name, function): (String, Range<u64>)| {
            let &(_, arguments, required) = ALLOCATORS.iter().find(|(own, ..)| *own == name)?;
            Some(Uprobe {
                address: function.start,
                name,
                point: Point { arguments, required, ..Point::new(action::EVENT, 0) },
            })
        };
        self.native
            .functions(&|name| ALLOCATORS.iter().any(|(own, ..)| *own == name))
            .into_iter()
            .filter_map(uprobe)
            .collect()
    }
}
