//! What a control frame is running, named as vm_backtrace.c of Ruby 3.4 does.
//!
//! A method that `define_method` made is the exception. Backtraces name it by its block, which many methods may share.

use super::lines::Lines;
use super::objects::{ARRAY, DATA, Heap, TYPED_DATA};
use beamsight_offsets::ruby::Field;
use beamsight_process::CachedMemory;
use beamsight_profile::printable;
use beamsight_runtime::WalkMemory;
use beamsight_unwinder::ruby::{self, Frame, examine};
use std::sync::Arc;

// `rb_iseq_type`. offsets/src/ruby/probe.c asserts these.
const METHOD: u64 = 1;
const BLOCK: u64 = 2;
const RESCUE: u64 = 4;
const ENSURE: u64 = 5;
const EVAL: u64 = 6;
const PLAIN: u64 = 8;
/// `BUILTIN_ATTR_C_TRACE`, from 3.4.
const AS_IF_IN_C: u64 = 8;

/// `VM_METHOD_TYPE_BMETHOD`, in the first four bits of a definition.
const MADE_FROM_BLOCK: u64 = 4;
/// In `rb_proc_t`: the block's code, and its type. One of the type `WRAPS_PROC` starts with another `Proc`.
const PROC_CODE: u32 = 16;
const PROC_TYPE: u32 = 24;
const WRAPS_PROC: u64 = 3;

const MAX_NESTING: usize = 256;

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Code {
    pub name: Arc<str>,
    /// `None` for a method in C.
    pub path: Option<Arc<str>>,
    pub lines: Lines,
    /// The address of a method in C.
    pub function: Option<u64>,
    /// Whether it is the body of a method, and whether that is the frame's own.
    pub is_method: bool,
    pub is_own_method: bool,
    /// A `rescue` or `ensure` clause, whose frame stands for the one below it too.
    pub is_clause: bool,
    /// A core method that a JIT has in Ruby and the interpreter in C.
    pub as_if_in_c: bool,
}

impl Code {
    /// `None` unless it is still the code that the kernel saw. `fork` is the record's [`ruby::Fork::id`].
    pub fn read_proved(heap: Heap, layout: &ruby::Code, frame: Frame, fork: u64) -> Option<Self> {
        let is_there = || {
            let now =
                examine(layout, frame.iseq, frame.method, fork, &mut Default::default(), &WalkMemory::new(heap.memory));
            now.is_ok_and(|now| now.fingerprint == frame.fingerprint)
        };
        // A text can be moved, and its place taken, between reading its address and reading it.
        let read = || Self::read(Heap { memory: &CachedMemory::new(heap.memory), ..heap }, frame);
        read().filter(|first| read().as_ref() == Some(first) && is_there())
    }

    pub fn read(heap: Heap, Frame { iseq, method, .. }: Frame) -> Option<Self> {
        let qualifier =
            if method == 0 { String::new() } else { heap.qualifier(heap.word(method, Field::EntryOwner)?)? };
        if iseq == 0 {
            let function = heap.word(heap.word(method, Field::EntryDefinition)?, Field::DefinitionFunction);
            let name = printable(&(qualifier + &method_name(heap, method)?)).into();
            return Some(Self { name, function, ..Self::default() });
        }
        let body = heap.word(iseq, Field::IseqBody)?;
        let (kind, paths) = (heap.half(body, Field::BodyType)?, heap.word(body, Field::BodyPath)?);
        let path = heap.text(heap.flags(paths, &[ARRAY]).map_or(Some(paths), |_| heap.element(paths, 0))?)?;
        Some(Self {
            name: printable(&label(heap, iseq, method, &qualifier)?).into(),
            path: Some(printable(&path).into()),
            lines: Lines::read(heap, body)?,
            function: None,
            is_method: kind == METHOD,
            is_own_method: kind == METHOD
                && method != 0
                && method_name(heap, method)? == heap.text(heap.word(body, Field::BodyLabel)?)?,
            is_clause: matches!(kind, RESCUE | ENSURE),
            as_if_in_c: heap.half(body, Field::BodyAttributes).is_some_and(|attributes| attributes & AS_IF_IN_C != 0),
        })
    }
}

/// The name that a method was defined with, whatever it was called by.
fn method_name(heap: Heap, method: u64) -> Option<String> {
    heap.symbol(heap.word(heap.word(method, Field::EntryDefinition)?, Field::DefinitionName)?)
}

/// The iseq of the block that `define_method` made into this method. 0 for any other method.
fn defining_block(heap: Heap, method: u64) -> Option<u64> {
    let definition = heap.word(method, Field::EntryDefinition)?;
    if heap.memory.number(definition, 0, 1)? & 0xf != MADE_FROM_BLOCK {
        return Some(0);
    }
    // The `Proc` has the place in the definition's union that a function in C has.
    let mut object = heap.word(definition, Field::DefinitionFunction)?;
    for _ in 0..MAX_NESTING {
        heap.flags(object, &[DATA])?;
        let block = heap.memory.word(object, TYPED_DATA)?;
        if heap.memory.number(block, PROC_TYPE, 4)? != WRAPS_PROC {
            return heap.memory.word(block, PROC_CODE);
        }
        object = heap.memory.word(block, 0)?;
    }
    None
}

/// A block is named by its depth and by what it is in. Clauses and evaluated code count as what they are in.
fn label(heap: Heap, mut iseq: u64, method: u64, qualifier: &str) -> Option<String> {
    let defining = if method == 0 { 0 } else { defining_block(heap, method)? };
    let (mut levels, mut in_block) = (0, false);
    for _ in 0..MAX_NESTING {
        let body = heap.word(iseq, Field::IseqBody)?;
        let (kind, parent) = (heap.half(body, Field::BodyType)?, heap.word(body, Field::BodyParent)?);
        if matches!(kind, BLOCK | PLAIN | RESCUE | ENSURE | EVAL) && parent != 0 && iseq != defining {
            (iseq, levels) = (parent, levels + usize::from(kind == BLOCK));
            in_block |= matches!(kind, BLOCK | PLAIN);
            continue;
        }
        let is_defining = iseq == defining;
        let own = if is_defining { method_name(heap, method)? } else { heap.text(heap.word(body, Field::BodyLabel)?)? };
        let qualifier = if kind == METHOD || is_defining { qualifier } else { "" };
        return Some(match levels {
            _ if !in_block => format!("{qualifier}{own}"),
            0 | 1 => format!("block in {qualifier}{own}"),
            _ => format!("block ({levels} levels) in {qualifier}{own}"),
        });
    }
    None
}
