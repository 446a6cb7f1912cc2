//! Finds the allocators' instances, and validates their fields.
//!
//! The first instance of each kind is a global, which is found by its pointer to the prefix of its name. Another global
//! points to an array of all the instances of that kind.

use super::super::process_table::most;
use super::super::{Validator, pairs, words_below};
use super::View;
use crate::allocators::{
    Allocators, CarrierHeader, FIXED_SIZES, INDEX_AFTER_NAME, Instance, KINDS, NUMBER_AFTER_NAME, STATISTICS_WORDS,
    block_bytes_of, carrier_bytes,
};
use beamsight_offsets::Field;
use beamsight_process::Memory;

/// The bounds on the places of an instance's name, of its list of carriers, and of any field.
const NAME_BELOW: u32 = 256;
const LIST_BELOW: u32 = 512;
const INSTANCE_BYTES: u32 = 3072;
/// There is an instance for each scheduler, and may be one for each dirty scheduler.
const MAX_INSTANCES: u64 = 4096;
/// In words, the places in the statistics of the size of a third sort of carriers, which does not exist, and of the peak size
/// of all.
const UNUSED_SIZE: usize = 5;
const PEAK_SIZE: usize = 7;
const CARRIERS_EXAMINED: usize = 4096;

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    KINDS.into_iter().map(|(_, prefix)| prefix)
}

/// `pointers` has the address of each global that points to a known string, with that string.
pub(super) fn find(
    view: &View,
    validator: &mut Validator,
    pointers: &[(u64, &str)],
    process_bytes: Option<u64>,
) -> Option<Allocators> {
    let memory = view.memory;
    let name_field = |(name, prefix)| Some((name, pointers.iter().find(|(_, text)| *text == prefix)?.0));
    let named = Vec::from_iter(KINDS.into_iter().filter_map(name_field));

    // An instance points to its first and its last carrier, and each of those points back to the instance.
    let fields = [Field::AllocatorName, Field::AllocatorCarriers];
    let found = validator.fields(fields, pairs(words_below(NAME_BELOW), words_below(LIST_BELOW)), |[name, list]| {
        let has_list = |instance: u64| {
            let [first, last] = memory.array(instance.wrapping_add(list.into()))?;
            let own =
                |at| CarrierHeader::read(memory, at).filter(|it| it.instance() == instance && !it.has_single_block());
            (first | last != 0).then(|| own(first).zip(own(last)).is_some_and(|(a, b)| a.previous == 0 && b.next == 0))
        };
        most(named.iter().filter_map(|(_, at)| has_list(at.wrapping_sub(name.into())))).then_some([name, list])
    });
    let [name, list] = found.ok()?;

    let mut allocators = Allocators::default();
    for (kind, &(text, name_field)) in named.iter().enumerate() {
        let number = memory.number(name_field, NUMBER_AFTER_NAME, 4)? as usize;
        block_bytes_of(&[0; STATISTICS_WORDS], number)?;
        allocators.kinds.push((text, number));
        let first = name_field.wrapping_sub(name.into());
        let all = instances(view, first, name).unwrap_or(vec![first]);
        allocators.instances.extend(all.into_iter().map(|address| Instance { address, kind }));
    }
    allocators.instances.sort_by_key(|instance| instance.address);

    statistics(memory, validator, &allocators, list);
    // The main carrier is the oldest, and is never given up. The list's own two pointers may be to it as well.
    let first_carriers =
        allocators.instances.iter().filter_map(|it| Some((it.address, memory.word(it.address, list)?)));
    let with_carriers = Vec::from_iter(first_carriers.filter(|&(_, first)| first != 0).map(|(instance, _)| instance));
    let _ = validator.field(Field::AllocatorMainCarrier, words_below(INSTANCE_BYTES), |offset| {
        let mains = with_carriers.iter().filter_map(|&instance| Some((instance, memory.word(instance, offset)?)));
        let is_own = |(instance, main)| CarrierHeader::read(memory, main).is_some_and(|it| it.instance() == instance);
        offset > list + 256 && most(mains.filter(|&(_, main)| main != 0).map(is_own))
    });
    // The first of the fixed sizes is that of a process.
    let _ = validator.field(Field::AllocatorFixedSizes, words_below(INSTANCE_BYTES), |offset| {
        let fixed = allocators.instances.iter().filter(|instance| allocators.kinds[instance.kind].0 == FIXED_SIZES);
        let first_size = |instance: &Instance| memory.word(memory.word(instance.address, offset)?, 0);
        most(fixed.map(|instance| process_bytes.is_some() && first_size(instance) == process_bytes))
    });
    Some(allocators)
}

/// All instances of the kind of `first`, from its `ErtsAllocatorThrSpec_t`. `None` if it is the only one.
fn instances(view: &View, first: u64, name: u32) -> Option<Vec<u64>> {
    let View { memory, globals, mappings, .. } = *view;
    let is_in_place = |(index, &instance): (usize, &u64)| {
        memory.word(instance, name) == memory.word(first, name)
            && memory.number(instance, name + INDEX_AFTER_NAME, 4) == Some(index as u64)
    };
    globals.iter().filter(|&(_, array)| array != 0 && array % 8 == 0).find_map(|(field, array)| {
        let count = globals.number(field - 4, 0, 4).filter(|count| (2..MAX_INSTANCES).contains(count))?;
        (mappings.is_readable(array) && memory.word(array, 0) == Some(first)).then_some(())?;
        memory.words(array, count as usize).filter(|all| all.iter().enumerate().all(is_in_place))
    })
}

/// The statistics must have the size of the carriers that are on the list, and blocks that fit into those.
fn statistics(memory: &dyn Memory, validator: &mut Validator, allocators: &Allocators, list: u32) {
    let listed = |instance: &Instance| {
        let carriers = CarrierHeader::list(memory, instance.address, memory.word(instance.address, list)?);
        let (count, bytes) =
            carriers.take(CARRIERS_EXAMINED).fold((0, 0), |(n, sum), (_, it)| (n + 1, sum + it.bytes()));
        (1..CARRIERS_EXAMINED).contains(&count).then_some((*instance, bytes))
    };
    let listed = Vec::from_iter(allocators.instances.iter().filter_map(listed));
    let fits = |offset: u32| {
        let agrees = |&(instance, bytes): &(Instance, u64)| {
            let words = memory.words(instance.address + u64::from(offset), STATISTICS_WORDS)?;
            let (peak, blocks) = (words[PEAK_SIZE], block_bytes_of(&words, allocators.kinds[instance.kind].1)?);
            Some(carrier_bytes(&words) == bytes && words[UNUSED_SIZE] == 0 && peak >= bytes && blocks <= bytes)
        };
        // A busy VM changes some of its lists while they are read.
        2 * listed.iter().filter(|it| agrees(it) == Some(true)).count() > listed.len()
    };
    let _ = validator.field(Field::AllocatorStatistics, words_below(INSTANCE_BYTES), fits);
}
