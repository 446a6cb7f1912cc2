//! Packs a file's unwind rules into the table that the kernel searches.

use beamsight_unwinder::native::{Base, CHUNK_WORDS, PAGE_BITS, RULE_BITS, Rule, TableChunk};
use foldhash::HashMap;
use std::ops::Range;

/// A file's code beyond this has no table.
const MAX_CODE_BYTES: u64 = 1 << 30;
const MAX_ROWS: usize = 8 << 20;

const PAGE: u32 = 1 << PAGE_BITS;

/// The rule for code that no function covers.
const MISSING: u32 = 0;

pub(crate) struct Table {
    /// The file's own address of the first page.
    pub origin: u64,
    pub pages: u64,
    /// The position of the page index.
    pub index: u32,
    pub chunks: Vec<TableChunk>,
}

struct Function {
    addresses: Range<u64>,
    rows: Range<usize>,
}

pub(crate) struct TableBuilder {
    code: Range<u64>,
    origin: u64,
    rules: Vec<[u32; 4]>,
    numbers: HashMap<u128, u32>,
    functions: Vec<Function>,
    /// An offset from the origin, and the number of the rule that holds from there.
    rows: Vec<(u32, u32)>,
}

impl TableBuilder {
    pub fn new(code: Range<u64>) -> Self {
        let origin = code.start >> PAGE_BITS << PAGE_BITS;
        let code = code.start..code.end.min(origin.saturating_add(MAX_CODE_BYTES));
        let rules = vec![Rule::end(Base::Missing).pack()];
        Self { code, origin, rules, numbers: HashMap::default(), functions: Vec::new(), rows: Vec::new() }
    }

    /// `rules` ascend by the address from which each holds. Of overlapping functions the lowest wins, and then the first added.
    pub fn add_function(&mut self, addresses: Range<u64>, rules: &[(u64, Rule)]) {
        // A linker leaves the unwind information of code that it dropped, at address 0.
        let is_code = addresses.start != 0 && self.code.contains(&addresses.start) && addresses.end <= self.code.end;
        if !is_code || addresses.is_empty() || self.rows.len() + rules.len() > MAX_ROWS {
            return;
        }
        let first = self.rows.len();
        for (address, rule) in rules.iter().filter(|(address, _)| addresses.contains(address)) {
            let packed = rule.pack();
            let key = packed.iter().fold(0, |key, &word| key << 32 | u128::from(word));
            let number = *self.numbers.entry(key).or_insert_with(|| {
                self.rules.push(packed);
                self.rules.len() as u32 - 1
            });
            self.rows.push(((address - self.origin) as u32, if number >> RULE_BITS == 0 { number } else { MISSING }));
        }
        self.functions.push(Function { addresses, rows: first..self.rows.len() });
    }

    pub fn bytes_covered(&self) -> u64 {
        self.functions.iter().map(|function| function.addresses.end - function.addresses.start).sum()
    }

    /// The table, and the functions in it, ascending.
    pub fn finish(mut self) -> (Table, Vec<Range<u64>>) {
        self.functions.sort_by_key(|function| function.addresses.start);
        self.functions.dedup_by(|later, earlier| later.addresses.start < earlier.addresses.end);
        let mut rows: Vec<(u32, u32)> = Vec::with_capacity(self.rows.len());
        for function in &self.functions {
            let end = ((function.addresses.end - self.origin) as u32, MISSING);
            for &(offset, rule) in self.rows[function.rows.clone()].iter().chain([&end]) {
                rows.pop_if(|last| last.0 >= offset);
                if rows.last().is_none_or(|last| last.0 < offset && last.1 != rule) {
                    rows.push((offset, rule));
                }
            }
        }

        let pages = rows.last().map_or(0, |&(end, _)| end.div_ceil(PAGE));
        let mut words = self.rules.into_flattened();
        let index = words.len();
        words.resize(index + 2 * pages as usize, 0);
        let (mut rest, mut current) = (&rows[..], MISSING);
        for page in 0..pages {
            let own;
            (own, rest) = rest.split_at(rest.partition_point(|&(offset, _)| offset / PAGE == page));
            let carried = own.first().is_none_or(|&(offset, _)| offset % PAGE != 0).then_some((0, current));
            let count = own.len() + usize::from(carried.is_some());
            if words.len() % CHUNK_WORDS + count > CHUNK_WORDS {
                words.resize(words.len().next_multiple_of(CHUNK_WORDS), 0);
            }
            let entry = [words.len() as u32, count as u32];
            words[index + 2 * page as usize..][..2].copy_from_slice(&entry);
            words.extend(carried.iter().chain(own).map(|&(offset, rule)| (offset % PAGE) << RULE_BITS | rule));
            current = own.last().map_or(current, |&(_, rule)| rule);
        }
        words.resize(words.len().next_multiple_of(CHUNK_WORDS), 0);

        let chunks = words.as_chunks().0.to_vec();
        let table = Table { origin: self.origin, pages: pages.into(), index: index as u32, chunks };
        (table, self.functions.into_iter().map(|function| function.addresses).collect())
    }
}
