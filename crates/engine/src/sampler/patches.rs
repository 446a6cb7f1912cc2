//! The two changes that are made to the bytes of the eBPF object before aya loads it.
//!
//! Both let one compiled object serve every kernel and every kind of trace. aya's loader has no API for either: it
//! takes only bytes, and not an `aya_obj::Object` that has been parsed and changed. That is so up to aya 0.16.

use aya::maps::MapType;
use object::{Object, ObjectSection, ObjectSymbol};

/// The section that has the steps of the walks. The programs that must keep their type are in other sections.
const STEPS_SECTION: &str = "perf_event";

/// Gives the steps of the walks another program type. `section` is that type's section name with a closing zero, and
/// must be no longer than the name that it replaces.
///
/// A tail call can only reach a program of the caller's type, so the steps must have the type of the program that a
/// probe runs. aya takes a program's type from the name of its section, and lacks an equivalent of libbpf's
/// `bpf_program__set_type`. Without this patch the object would need a copy of every step for each of three types.
pub(super) fn rename_steps(object: &mut [u8], section: &[u8]) -> Option<()> {
    let file = object::File::parse(&*object).ok()?;
    let old_name = file.section_by_name(STEPS_SECTION)?.name_bytes().ok()?;
    let offset = old_name.as_ptr().addr() - object.as_ptr().addr();
    overwrite(object, offset, section)
}

/// Turns the map `SAMPLES` from an array of perf buffers into a ring buffer of `bytes`.
///
/// aya creates every map that an object declares, so declaring a ring buffer would fail the whole object before Linux
/// 5.8. `EbpfLoader` can change a map's number of entries, but lacks equivalents of libbpf's `bpf_map__set_type` and
/// `bpf_map__set_autocreate`. Its `allow_unsupported_maps` is for types that aya does not know, and still creates them.
pub(super) fn make_ring_buffer(object: &mut [u8], bytes: u32) -> Option<()> {
    let file = object::File::parse(&*object).ok()?;
    let symbol = file.symbol_by_name("SAMPLES")?;
    let (section_offset, _) = file.section_by_index(symbol.section_index()?).ok()?.file_range()?;
    let offset = (section_offset + symbol.address()) as usize;
    // The first fields of `struct bpf_map_def`: type, key size, value size, entries.
    let definition = [MapType::RingBuf as u32, 0, 0, bytes].map(u32::to_le_bytes);
    overwrite(object, offset, definition.as_flattened())
}

fn overwrite(object: &mut [u8], offset: usize, new: &[u8]) -> Option<()> {
    object.get_mut(offset..)?.get_mut(..new.len())?.copy_from_slice(new);
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sampler::object::{OBJECT, REGISTER};

    #[test]
    fn the_steps_change_their_type_and_the_timers_do_not() {
        let mut bytes = OBJECT.to_vec();
        rename_steps(&mut bytes, b"uprobe\0").unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let section = |name| file.section_by_index(file.symbol_by_name(name)?.section_index()?).ok()?.name().ok();
        assert_eq!(["scan", REGISTER].map(section), [Some("uprobe"), Some("perf_event/timer")]);
    }

    #[test]
    fn only_the_samples_map_is_rewritten() {
        let mut bytes = OBJECT.to_vec();
        make_ring_buffer(&mut bytes, 1 << 20).unwrap();
        let changed: Vec<_> =
            OBJECT.iter().zip(&bytes).filter(|(old, new)| old != new).map(|(&old, &new)| (old, new)).collect();
        // From a perf event array with keys and values of four bytes.
        assert_eq!(changed, [(4, 27), (4, 0), (4, 0), (0, 0x10)]);
    }
}
