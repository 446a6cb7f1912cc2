//! What is kept of one loaded instance of a module.
//!
//! Addresses are reused: the next load often takes a purged module's place, with the same size.
//! So an instance is known by its address together with its fingerprint, which the kernel read
//! while the code was on a stack. Everything that is read from an instance goes through [`Instance::read`].

use super::lines::Lines;
use crate::attach::{Attached, Role};
use crate::code::{Analysis, Paths, Unit};
use crate::structures::{MAX_FUNCTIONS, Mfa};
use beamsight_offsets::Field;
use beamsight_process::{CachedMemory, Image, Memory};
use beamsight_profile::Location;
use beamsight_unwinder::beam::record::fingerprint;
use foldhash::HashMap;
use std::ops::{Range, RangeInclusive};
use std::rc::Rc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Instance {
    pub start: u64,
    pub fingerprint: u32,
}

impl Instance {
    /// Whatever is loaded at `address` now, and its end.
    pub fn at(memory: &dyn Memory, vm: &Attached, address: u64) -> Option<(Self, u64)> {
        let Range { start, end } = vm.validated.code_index.live_range(memory, address)?;
        let md5 = memory.word(memory.word(start, vm.validated.layout[Field::HeaderMd5])?, 0)?;
        Some((Self { start, fingerprint: fingerprint(md5, end - start) }, end))
    }

    /// Its end, if it is loaded.
    pub fn loaded(self, memory: &dyn Memory, vm: &Attached) -> Option<u64> {
        Self::at(memory, vm, self.start).filter(|&(now, _)| now == self).map(|(_, end)| end)
    }

    /// Runs `read`, which is given the instance's end, on memory that is the instance's throughout. Returns
    /// its result and an epoch of which that is true, or `None` if the instance is gone.
    fn read<T: PartialEq>(
        self,
        memory: &dyn Memory,
        vm: &Attached,
        read: impl Fn(u64) -> Option<T>,
    ) -> Option<(T, u64)> {
        read_while_loaded(|| epoch(memory, vm), || self.loaded(memory, vm), read)
    }
}

/// That an instance is loaded before and after a reading does not prove the reading right: in between it may
/// have been purged, replaced and loaded again. The epoch shows that, but also moves for other reasons. So if
/// it has moved, the result stands only if a second reading gives the same.
fn read_while_loaded<T: PartialEq>(
    epoch: impl Fn() -> Option<u64>,
    loaded: impl Fn() -> Option<u64>,
    read: impl Fn(u64) -> Option<T>,
) -> Option<(T, u64)> {
    let before = epoch()?;
    let end = loaded()?;
    let result = read(end)?;
    loaded()?;
    let after = epoch()?;
    let is_confirmed = after == before || (read(end)? == result && loaded().is_some());
    is_confirmed.then_some((result, after))
}

/// The purge epoch now. Where the VM's is not known, the kernel uses the time in its place.
pub(super) fn epoch(memory: &dyn Memory, vm: &Attached) -> Option<u64> {
    vm.validated.epoch.map_or_else(|| Some(beamsight_process::clock::now_ns()), |address| memory.word(address, 0))
}

/// The compiler emits nothing after a call to one of these BIFs, so what follows is another block.
fn only_raises(memory: &dyn Memory, vm: &Attached, fragment: u64, export: u64) -> Option<bool> {
    vm.own_code.fragment(fragment).filter(|fragment| fragment.role == Role::LightBif)?;
    let mfa = Mfa::read(memory, export, vm.validated.layout.get(Field::ExportMfa)?)?;
    let text = |atom| vm.validated.atoms.text(memory, atom);
    let raises =
        matches!((text(mfa.function)?.as_str(), mfa.arity), ("error" | "nif_error", _) | ("exit" | "throw", 1));
    Some(raises && text(mfa.module)? == "erlang")
}

pub(super) struct Module {
    instance: Instance,
    /// The offset of each function's code info, and then of the last one's end.
    functions: Vec<u32>,
    names: Vec<Mfa>,
    lines: Lines,
    /// The MD5 ignores line numbers, so they are known only for the epochs in which they were seen
    /// as they are here, and those in between.
    lines_seen: Option<RangeInclusive<u64>>,
    analyses: HashMap<usize, Option<Rc<Analysis>>>,
    /// A copy of its code. The newest modules keep theirs, since they are the likeliest to be purged.
    pub image: Option<Image>,
}

impl Module {
    pub fn copy(memory: &dyn Memory, vm: &Attached, instance: Instance) -> Option<Self> {
        let (layout, start) = (&vm.validated.layout, instance.start);
        let (bytes, _) = instance.read(memory, vm, |end| Some(Image::copy(memory, start, end)?.bytes))?;
        let image = Image { start, bytes };
        let count = image.word(start, layout[Field::HeaderFunctionCount]).filter(|&count| count < MAX_FUNCTIONS)?;
        let addresses = image.words(start + u64::from(layout[Field::HeaderFunctions]), count as usize + 1)?;
        (addresses.is_sorted() && start <= addresses[0] && addresses[count as usize] <= image.end()).then_some(())?;
        let name = |&address| Mfa::read(&image, address, layout[Field::CodeInfoMfa]);
        let names = addresses[..count as usize].iter().map(name).collect::<Option<_>>()?;
        let functions = addresses.iter().map(|address| (address - start) as u32).collect();

        let (lines, lines_seen, analyses) = (Lines::default(), None, HashMap::default());
        let mut module = Self { instance, functions, names, lines, lines_seen, analyses, image: Some(image) };
        module.read_lines(memory, vm).map(|_| module)
    }

    /// Says whether they changed. `None` if the instance is gone.
    fn read_lines(&mut self, memory: &dyn Memory, vm: &Attached) -> Option<bool> {
        let name = self.names.first()?.module;
        let read = |_| Lines::read(&CachedMemory::new(memory), vm, self.instance.start, name, self.names.len());
        let (lines, now) = self.instance.read(memory, vm, |end| Some(read(end).unwrap_or_default()))?;
        let changed = lines != self.lines;
        let since = self.lines_seen.take().filter(|_| !changed).map_or(now, |seen| *seen.start());
        self.lines_seen = Some(since..=now);
        self.lines = lines;
        Some(changed)
    }

    /// Makes sure that the lines are as new as `epoch`, if they can be. Says whether they changed.
    pub fn catch_up(&mut self, memory: &dyn Memory, vm: &Attached, epoch: u64) -> bool {
        self.lines_seen.as_ref().is_none_or(|seen| epoch > *seen.end()) && self.read_lines(memory, vm) == Some(true)
    }

    pub fn has_lines_of(&self, epoch: u64) -> bool {
        self.lines_seen.as_ref().is_some_and(|seen| seen.contains(&epoch))
    }

    /// The index of the function that holds `address`. The header and the footer are in none.
    pub fn function(&self, address: u64) -> Option<usize> {
        let offset = address.checked_sub(self.instance.start)?;
        self.functions
            .partition_point(|&start| u64::from(start) <= offset)
            .checked_sub(1)
            .filter(|&index| index < self.names.len())
    }

    pub fn count(&self) -> usize {
        self.names.len()
    }

    pub fn name(&self, function: usize) -> Mfa {
        self.names[function]
    }

    pub fn location(&self, function: usize, address: u64, paths: Option<&Paths>) -> Option<Location> {
        self.lines.location(self.instance.start, function, address, paths)
    }

    /// From its entry, which is past its code info.
    pub fn code(&self, vm: &Attached, function: usize) -> Range<u64> {
        let at = |index: usize| self.instance.start + u64::from(self.functions[index]);
        at(function) + u64::from(vm.validated.layout[Field::CodeInfoSize])..at(function + 1)
    }

    /// Runs `read` on the module's code, from the copy or else from the VM.
    pub fn with_code<T: PartialEq>(
        &self,
        memory: &dyn Memory,
        vm: &Attached,
        read: impl Fn(&dyn Memory) -> Option<T>,
    ) -> Option<T> {
        match &self.image {
            Some(image) => read(image),
            None => self.instance.read(memory, vm, |_| read(&CachedMemory::new(memory))).map(|(result, _)| result),
        }
    }

    pub fn analysis(&mut self, memory: &dyn Memory, vm: &Attached, function: usize) -> Option<Rc<Analysis>> {
        if let Some(known) = self.analyses.get(&function) {
            return known.clone();
        }
        let (flavour, span) = (vm.own_code.flavour, self.code(vm, function));
        let fragment_returns = &|address| vm.own_code.fragment_returns(address);
        let exports = CachedMemory::new(memory);
        let raises = &|fragment, export| only_raises(&exports, vm, fragment, export) == Some(true);
        let analysis = self
            .with_code(memory, vm, |code| {
                Analysis::new(&Unit { flavour, code, span: span.clone(), fragment_returns, raises })
            })
            .map(Rc::new);
        // The same code may be loaded here again, and be readable then.
        if analysis.is_some() || self.image.is_some() {
            self.analyses.insert(function, analysis.clone());
        }
        analysis
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    /// Reads an instance from a VM that goes on by one of `moments` at each look. Each has the epoch, and the module
    /// at the address: `a` and `A` have one fingerprint and different lines, and `b` is another module.
    fn read(moments: &[(u64, char)]) -> Option<(char, u64)> {
        let looks = Cell::new(0);
        let look = || moments[looks.replace(looks.get() + 1).min(moments.len() - 1)];
        super::read_while_loaded(|| Some(look().0), || (look().1 != 'b').then_some(0), |_| Some(look().1))
    }

    #[test]
    fn what_another_owner_had_at_the_address_is_never_returned() {
        assert_eq!(read(&[(1, 'a')]), Some(('a', 1)));
        assert_eq!(read(&[(1, 'a'), (2, 'a'), (3, 'a')]), Some(('a', 3)), "only the epoch moves");
        assert_eq!(read(&[(1, 'a'), (1, 'a'), (2, 'b')]), None, "replaced");
        assert_eq!(read(&[(1, 'a'), (1, 'a'), (2, 'b'), (3, 'a')]), None, "replaced, and loaded again");
        assert_eq!(read(&[(1, 'a'), (1, 'a'), (1, 'a'), (2, 'A')]), None, "loaded again with other lines");
    }
}
