//! Reads the name, path and lines of the code that a control frame runs.
//!
//! Names are those of Ruby 3.4's backtraces (vm_backtrace.c), with one exception. A backtrace names a method that
//! `define_method` made by its block, which many methods may share. Here such a method has its own name.

use crate::lines::Lines;
use crate::objects::{Heap, T_ARRAY, T_DATA, TYPED_DATA_OFFSET};
use beamsight_offsets::ruby::Field;
use beamsight_process::CachedMemory;
use beamsight_profile::printable;
use beamsight_runtime::WalkMemory;
use beamsight_unwinder::ruby::{self, Frame, Scratch, examine};
use std::sync::Arc;

/// The values of `rb_iseq_type`. offsets/src/ruby/probe.c asserts these.
pub(crate) mod iseq_type {
    pub const METHOD: u64 = 1;
    pub const BLOCK: u64 = 2;
    pub const RESCUE: u64 = 4;
    pub const ENSURE: u64 = 5;
    pub const EVAL: u64 = 6;
    /// The last type.
    pub const PLAIN: u64 = 8;
}

/// From 3.4, the attribute of a core method in Ruby that backtraces show as a method in C.
const BUILTIN_ATTR_C_TRACE: u64 = 8;

/// The type of a method is in the first four bits of its definition.
const METHOD_TYPE_MASK: u64 = 0xf;
/// `VM_METHOD_TYPE_BMETHOD`: a method that `define_method` made from a block.
const METHOD_TYPE_BMETHOD: u64 = 4;

/// The offsets in `rb_proc_t` of the block's iseq and of the block's type.
const PROC_ISEQ_OFFSET: u32 = 16;
const PROC_TYPE_OFFSET: u32 = 24;
/// The type of a block that only wraps another `Proc`, which is then the block's first word.
const BLOCK_TYPE_PROC: u64 = 3;

/// No chain of enclosing iseqs, or of wrapped `Proc`s, is followed further than this.
const MAX_NESTING: usize = 256;

/// What a control frame runs: an iseq, or a method in C.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Code {
    /// Such as `Cart#total` or `block in <main>`.
    pub name: Arc<str>,
    /// `None` for a method in C.
    pub path: Option<Arc<str>>,
    pub lines: Lines,
    /// For a method in C, the address of its function.
    pub c_function: Option<u64>,
    /// Whether the iseq is the body of a method.
    pub is_method: bool,
    /// Whether the iseq is the body of a method, and has the name of the frame's method entry.
    pub matches_method_entry: bool,
    /// Whether it is a `rescue` or `ensure` clause. A backtrace shows the clause's frame in place of the one below it.
    pub is_clause: bool,
    /// Whether it is a core method that is in Ruby under a JIT and in C otherwise. A backtrace shows both as C.
    pub is_shown_as_c: bool,
}

impl Code {
    /// Reads the code of a sampled frame. `None` unless that is still the code which the kernel saw, as the frame's
    /// fingerprint shows. `fork_id` is the id of the fork that the sample is from, or 0.
    pub fn read_validated(heap: Heap, layout: &ruby::Code, frame: Frame, fork_id: u64) -> Option<Self> {
        // The collector can move a string and reuse its place between our reading its address and reading its bytes. So
        // two readings, each with a new cache, must agree.
        let read = || Self::read(Heap { memory: &CachedMemory::new(heap.memory), ..heap }, frame);
        let code = read()?;
        if read()? != code {
            return None;
        }
        let memory = WalkMemory::new(heap.memory);
        let current = examine(layout, frame.iseq, frame.method, fork_id, &mut Scratch::default(), &memory).ok()?;
        (current.fingerprint == frame.fingerprint).then_some(code)
    }

    /// Reads whatever code is now at the frame's addresses.
    pub fn read(heap: Heap, Frame { iseq, method, .. }: Frame) -> Option<Self> {
        let qualifier =
            if method == 0 { String::new() } else { heap.qualifier(heap.word(method, Field::EntryOwner)?)? };
        if iseq == 0 {
            let c_function = heap.word(heap.word(method, Field::EntryDefinition)?, Field::DefinitionFunction);
            let name = printable(&(qualifier + &method_name(heap, method)?)).into();
            return Some(Self { name, c_function, ..Self::default() });
        }
        let body = heap.word(iseq, Field::IseqBody)?;
        let body_type = heap.half_word(body, Field::BodyType)?;
        let is_method = body_type == iseq_type::METHOD;
        // This is either the path, or an array of the path and the real path.
        let paths = heap.word(body, Field::BodyPath)?;
        let path = heap.string(if heap.has_type(paths, T_ARRAY) { heap.element(paths, 0)? } else { paths })?;
        Some(Self {
            name: printable(&label(heap, iseq, method, &qualifier)?).into(),
            path: Some(printable(&path).into()),
            lines: Lines::read(heap, body)?,
            c_function: None,
            is_method,
            matches_method_entry: is_method && method != 0 && method_name(heap, method)? == body_label(heap, body)?,
            is_clause: matches!(body_type, iseq_type::RESCUE | iseq_type::ENSURE),
            is_shown_as_c: heap
                .half_word(body, Field::BodyAttributes)
                .is_some_and(|attributes| attributes & BUILTIN_ATTR_C_TRACE != 0),
        })
    }
}

/// The name that a method was defined with, even if it was called by an alias.
fn method_name(heap: Heap, method: u64) -> Option<String> {
    heap.symbol(heap.word(heap.word(method, Field::EntryDefinition)?, Field::DefinitionName)?)
}

/// The label that the compiler gave an iseq, such as `total` or `<main>`.
fn body_label(heap: Heap, body: u64) -> Option<String> {
    heap.string(heap.word(body, Field::BodyLabel)?)
}

/// The iseq of the block that `define_method` made into this method, or 0 for any other method.
fn defining_block(heap: Heap, method: u64) -> Option<u64> {
    let definition = heap.word(method, Field::EntryDefinition)?;
    if heap.memory.number(definition, 0, 1)? & METHOD_TYPE_MASK != METHOD_TYPE_BMETHOD {
        return Some(0);
    }
    // A definition has a union, in which this method's `Proc` has the same offset as a C method's function.
    let mut proc_object = heap.word(definition, Field::DefinitionFunction)?;
    for _ in 0..MAX_NESTING {
        if !heap.has_type(proc_object, T_DATA) {
            return None;
        }
        let block = heap.memory.word(proc_object, TYPED_DATA_OFFSET)?;
        if heap.memory.number(block, PROC_TYPE_OFFSET, 4)? != BLOCK_TYPE_PROC {
            return heap.memory.word(block, PROC_ISEQ_OFFSET);
        }
        proc_object = heap.memory.word(block, 0)?;
    }
    None
}

/// The name of a frame that runs `iseq`, found by climbing to the method, class body or script that encloses it.
///
/// A block is named by that code and by how deeply it is nested: `block (2 levels) in Cart#total`. A `rescue` or
/// `ensure` clause, or evaluated code, has the name of the code around it.
fn label(heap: Heap, mut iseq: u64, method: u64, qualifier: &str) -> Option<String> {
    use iseq_type::{BLOCK, ENSURE, EVAL, METHOD, PLAIN, RESCUE};

    let defining_block = if method == 0 { 0 } else { defining_block(heap, method)? };
    let mut block_levels = 0;
    let mut in_block = false;
    for _ in 0..MAX_NESTING {
        let body = heap.word(iseq, Field::IseqBody)?;
        let body_type = heap.half_word(body, Field::BodyType)?;
        let parent = heap.word(body, Field::BodyParent)?;
        let is_defining_block = iseq == defining_block;
        if matches!(body_type, BLOCK | PLAIN | RESCUE | ENSURE | EVAL) && parent != 0 && !is_defining_block {
            block_levels += usize::from(body_type == BLOCK);
            in_block |= matches!(body_type, BLOCK | PLAIN);
            iseq = parent;
            continue;
        }
        let name = if is_defining_block { method_name(heap, method)? } else { body_label(heap, body)? };
        let qualifier = if body_type == METHOD || is_defining_block { qualifier } else { "" };
        return Some(match block_levels {
            _ if !in_block => format!("{qualifier}{name}"),
            0 | 1 => format!("block in {qualifier}{name}"),
            _ => format!("block ({block_levels} levels) in {qualifier}{name}"),
        });
    }
    None
}
