//! Copies what is needed of one loaded instance of a module, without mistaking another module for it.
//!
//! A sample is resolved up to a second after it was taken, and the VM reuses addresses: the next load often takes a
//! purged module's place, with the same size. An address alone would then give a wrong name:
//!
//! ```text
//! time ->       sample taken      purge a, load b      sample resolved
//! at 0x7000     module a                               module b
//! fingerprint   0xaaaa                                 0xbbbb: not the sample's, so the frame is [unknown]
//! purge epoch   41                                     57
//! ```
//!
//! Two numbers prevent that:
//!
//! - The **fingerprint** is 32 bits of a module's MD5 and size. The eBPF program reads it while the code is on a stack,
//!   and sends it with each pointer. An [`Instance`] is an address together with a fingerprint.
//! - The **purge epoch** is the reduction count of `erts_code_purger`, the only process that frees code. While the
//!   count stays the same, no address changes owner. It also moves for other reasons, so a change shows only that a
//!   purge may have happened.
//!
//! Every read of an instance's memory goes through [`Instance::read`], which checks both. A [`Module`] that was copied
//! in time goes on naming its samples after the purge.

use super::lines::{Lines, Source};
use crate::attach::{Attached, FETCH_FRAGMENT, FragmentKind};
use crate::code::{Analysis, Paths, Unit};
use crate::structures::{MAX_FUNCTIONS, Mfa};
use beamsight_offsets::Field;
use beamsight_process::{CachedMemory, Image, Memory};
use beamsight_profile::Location;
use beamsight_unwinder::beam::record::{Pointer, fingerprint};
use foldhash::HashMap;
use std::cell::{Cell, RefCell};
use std::ops::{Range, RangeInclusive};
use std::rc::Rc;

/// One version of a module, loaded at one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Instance {
    /// The address of its `BeamCodeHeader`, with which a module starts.
    pub start: u64,
    pub fingerprint: u32,
}

impl Instance {
    /// The instance that held `pointer` when the sample was taken.
    pub fn of(pointer: Pointer) -> Self {
        Self { start: pointer.module, fingerprint: pointer.fingerprint }
    }

    /// The instance that holds `address` now.
    pub fn at(memory: &dyn Memory, vm: &Attached, address: u64) -> Option<Self> {
        Self::with_end_at(memory, vm, address).map(|(instance, _)| instance)
    }

    fn with_end_at(memory: &dyn Memory, vm: &Attached, address: u64) -> Option<(Self, u64)> {
        let Range { start, end } = vm.validated.code_index.live_range(memory, address)?;
        let md5_address = memory.word(start, vm.validated.layout[Field::HeaderMd5])?;
        let md5 = memory.word(md5_address, 0)?;
        Some((Self { start, fingerprint: fingerprint(md5, end - start) }, end))
    }

    /// The address at which this instance ends, or `None` if it is not loaded now.
    pub fn end_if_loaded(self, memory: &dyn Memory, vm: &Attached) -> Option<u64> {
        let (loaded, end) = Self::with_end_at(memory, vm, self.start)?;
        (loaded == self).then_some(end)
    }

    /// Runs `read`, which is given the instance's end, and checks that the memory was this instance's throughout.
    ///
    /// Returns the result and an epoch in which it holds, or `None` if the instance is gone.
    fn read<T: PartialEq>(
        self,
        memory: &dyn Memory,
        vm: &Attached,
        read: impl Fn(u64) -> Option<T>,
    ) -> Option<(T, u64)> {
        read_while_loaded(|| current_epoch(memory, vm), || self.end_if_loaded(memory, vm), read)
    }
}

/// The logic of [`Instance::read`], with the VM behind closures so that a test can change it between any two looks.
///
/// It is not enough that the instance is loaded before and after the read: in between it may have been purged, replaced
/// and loaded again. The epoch would show that, but it also moves for other reasons. So if the epoch has moved, the
/// result stands only if a second read gives the same.
fn read_while_loaded<T: PartialEq>(
    epoch: impl Fn() -> Option<u64>,
    end_if_loaded: impl Fn() -> Option<u64>,
    read: impl Fn(u64) -> Option<T>,
) -> Option<(T, u64)> {
    let epoch_before = epoch()?;
    let end = end_if_loaded()?;
    let result = read(end)?;
    end_if_loaded()?;
    let epoch_after = epoch()?;
    let is_confirmed = epoch_after == epoch_before || (read(end)? == result && end_if_loaded().is_some());
    is_confirmed.then_some((result, epoch_after))
}

/// The purge epoch now. If the offset of the purger's reductions is not known, this is the time instead, as it is in
/// the eBPF program. Every look then finds a new epoch, which is safe but slow.
pub(super) fn current_epoch(memory: &dyn Memory, vm: &Attached) -> Option<u64> {
    match vm.validated.epoch {
        Some(address) => memory.word(address, 0),
        None => Some(beamsight_process::clock::now_ns()),
    }
}

/// Which BIFs always raise an exception, by the address of their export entry. The VM never frees those. All modules of a
/// VM share one.
#[derive(Clone, Default)]
pub(super) struct RaisingBifs(Rc<RefCell<HashMap<u64, bool>>>);

impl RaisingBifs {
    /// Whether a call to `fragment` with the export entry `export` runs such a BIF. The compiler emits nothing after that
    /// call, so the code that follows it is another block. `None` also means no.
    fn is_called(&self, memory: &dyn Memory, vm: &Attached, fragment: u64, export: u64) -> Option<bool> {
        if vm.global_code.fragment(fragment)?.kind != FragmentKind::LightBif {
            return None;
        }
        if let Some(&raises) = self.0.borrow().get(&export) {
            return Some(raises);
        }
        let mfa = Mfa::read(memory, export, vm.validated.layout.get(Field::ExportMfa)?)?;
        let text = |atom| vm.validated.atoms.text(memory, atom);
        let raises =
            matches!((text(mfa.function)?.as_str(), mfa.arity), ("error" | "nif_error", _) | ("exit" | "throw", 1))
                && text(mfa.module)? == "erlang";
        self.0.borrow_mut().insert(export, raises);
        Some(raises)
    }
}

/// What has been copied of one [`Instance`]. Its functions are referred to by their index. In the VM it looks like
/// this:
///
/// ```text
/// | header | code info 0 | code 0 | code info 1 | code 1 | ... | footer: veneers, line table, MD5 |
///          ^ functions[0]         ^ functions[1]               ^ functions[count]
/// ```
///
/// A function's code info (`ErtsCodeInfo`) has its module, name and arity. Its entry comes right after that.
pub(super) struct Module {
    instance: Instance,
    /// Where each function's code info is, and then where the last function ends, in bytes from the instance's start.
    functions: Vec<u32>,
    /// One for each function.
    names: Vec<Mfa>,
    code_info_bytes: u32,
    /// The last epoch in which a read found it loaded.
    loaded_in_epoch: Cell<u64>,
    lines: Lines,
    /// The memory that `lines` was last read from.
    line_source: Option<Source>,
    /// The epochs for which `lines` is known to be right: from the first to the last in which it was read as it is now.
    /// The MD5 ignores line numbers, so a module can be loaded again with the same fingerprint and other lines.
    line_epochs: Option<RangeInclusive<u64>>,
    /// By function, for those that have been needed. `None` if the analysis failed.
    analyses: HashMap<usize, Option<Rc<Analysis>>>,
    raising_bifs: RaisingBifs,
    /// A copy of the whole instance. Only the newest modules keep theirs, since they are the likeliest to be purged.
    pub image: Option<Image>,
}

impl Module {
    /// `None` if `instance` is no longer loaded, or its header makes no sense.
    pub fn copy(memory: &dyn Memory, vm: &Attached, instance: Instance, raising_bifs: RaisingBifs) -> Option<Self> {
        let layout = &vm.validated.layout;
        let start = instance.start;
        let (bytes, epoch) = instance.read(memory, vm, |end| Some(Image::copy(memory, start, end)?.bytes))?;
        let image = Image { start, bytes };

        let count =
            image.word(start, layout[Field::HeaderFunctionCount]).filter(|&count| count < MAX_FUNCTIONS)? as usize;
        let addresses = image.words(start + u64::from(layout[Field::HeaderFunctions]), count + 1)?;
        if !addresses.is_sorted() || addresses[0] < start || addresses[count] > image.end() {
            return None;
        }
        let name = |&code_info| Mfa::read(&image, code_info, layout[Field::CodeInfoMfa]);
        let names = addresses[..count].iter().map(name).collect::<Option<_>>()?;

        let mut module = Self {
            instance,
            functions: addresses.iter().map(|address| (address - start) as u32).collect(),
            names,
            code_info_bytes: layout[Field::CodeInfoSize],
            loaded_in_epoch: epoch.into(),
            lines: Lines::default(),
            line_source: None,
            line_epochs: None,
            analyses: HashMap::default(),
            raising_bifs,
            image: Some(image),
        };
        module.read_lines(memory, vm)?;
        Some(module)
    }

    /// Like [`Instance::read`]. While the epoch stays the one in which the module was last found, that takes no search.
    fn read<T: PartialEq>(&self, memory: &dyn Memory, vm: &Attached, read: impl Fn() -> Option<T>) -> Option<(T, u64)> {
        let is_same_epoch = || current_epoch(memory, vm) == Some(self.loaded_in_epoch.get());
        if is_same_epoch() {
            let result = read();
            if is_same_epoch() {
                return Some((result?, self.loaded_in_epoch.get()));
            }
        }
        let (result, epoch) = self.instance.read(memory, vm, |_| read())?;
        self.loaded_in_epoch.set(epoch);
        Some((result, epoch))
    }

    /// Reads the line table from the VM. Returns whether it has changed, or `None` if the instance is gone.
    fn read_lines(&mut self, memory: &dyn Memory, vm: &Attached) -> Option<bool> {
        let name = self.names.first()?.module;
        let read = || Lines::read(&CachedMemory::new(memory), vm, self.instance.start, name, self.names.len());
        let ((lines, source), epoch) = self.read(memory, vm, || Some(read().unwrap_or_default()))?;
        self.line_source = source;
        let has_changed = lines != self.lines;
        let first_epoch = match &self.line_epochs {
            Some(epochs) if !has_changed => *epochs.start(),
            _ => epoch,
        };
        self.line_epochs = Some(first_epoch..=epoch);
        self.lines = lines;
        Some(has_changed)
    }

    /// Checks the line table again if `epoch` is later than the last check. Returns whether the lines have changed.
    pub fn refresh_lines(&mut self, memory: &dyn Memory, vm: &Attached, epoch: u64) -> bool {
        if let Some(epochs) = &mut self.line_epochs {
            if epoch <= *epochs.end() {
                return false;
            }
            if let Some(now) = self.line_source.as_ref().and_then(|source| source.epoch_if_unchanged(memory, vm)) {
                *epochs = *epochs.start()..=now;
                return false;
            }
        }
        self.read_lines(memory, vm) == Some(true)
    }

    /// The epochs around `epoch` in which a sample gets the same lines as in that one.
    pub fn epochs_like(&self, epoch: u64) -> RangeInclusive<u64> {
        self.line_epochs.clone().filter(|epochs| epochs.contains(&epoch)).unwrap_or(epoch..=epoch)
    }

    /// Whether the lines are known to be right for a sample that was taken in `epoch`.
    pub fn has_lines_for(&self, epoch: u64) -> bool {
        self.line_epochs.as_ref().is_some_and(|epochs| epochs.contains(&epoch))
    }

    /// The function whose code or code info holds `address`. `None` for the module's header and footer.
    pub fn function(&self, address: u64) -> Option<usize> {
        let offset = address.checked_sub(self.instance.start)?;
        self.functions
            .partition_point(|&start| u64::from(start) <= offset)
            .checked_sub(1)
            .filter(|&index| index < self.names.len())
    }

    pub fn function_count(&self) -> usize {
        self.names.len()
    }

    pub fn name(&self, function: usize) -> Mfa {
        self.names[function]
    }

    /// See [`Lines::location`].
    pub fn location(&self, function: usize, address: u64, paths: Option<&Paths>) -> Option<Location> {
        self.lines.location(self.instance.start, function, address, paths)
    }

    /// The addresses of a function's code, from its entry. Its code info is not included.
    pub fn code(&self, function: usize) -> Range<u64> {
        let code_info = |index: usize| self.instance.start + u64::from(self.functions[index]);
        code_info(function) + u64::from(self.code_info_bytes)..code_info(function + 1)
    }

    /// Runs `read` on the module's code: on the copy if there still is one, and otherwise on the VM's memory.
    pub fn with_code<T: PartialEq>(
        &self,
        memory: &dyn Memory,
        vm: &Attached,
        read: impl Fn(&dyn Memory) -> Option<T>,
    ) -> Option<T> {
        match &self.image {
            Some(image) => read(image),
            None => self.read(memory, vm, || read(&CachedMemory::new(memory))).map(|(result, _)| result),
        }
    }

    /// The analysis of a function's code, which is made the first time that it is asked for.
    pub fn analysis(&mut self, memory: &dyn Memory, vm: &Attached, function: usize) -> Option<Rc<Analysis>> {
        if let Some(known) = self.analyses.get(&function) {
            return known.clone();
        }
        let flavour = vm.global_code.flavour;
        let span = self.code(function);
        let fragment_returns = &|address| vm.global_code.fragment_returns(address);
        let raises = &|fragment, export| self.raising_bifs.is_called(memory, vm, fragment, export) == Some(true);
        let fetches_message = vm.global_code.named(FETCH_FRAGMENT).map(|fragment| fragment.span.start);
        let analysis = self
            .with_code(memory, vm, |code| {
                Analysis::new(&Unit { flavour, code, span: span.clone(), fragment_returns, raises, fetches_message })
            })
            .map(Rc::new);
        // A failure to read from the VM is not remembered: the same code may be loaded here again, and be readable
        // then.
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
