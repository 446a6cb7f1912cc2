//! Packs a file's unwind rules into the table that the eBPF unwinder searches.
//!
//! A table is an array of 32-bit words, in three parts:
//!
//! 1. The distinct rules, four words each. A rule's number is its position among them.
//! 2. The page index. For each page of code it has two words: the position of the page's first row, and its row count.
//! 3. The rows. Each is one word, `offset in page << RULE_BITS | rule number`, and holds until the next row. Every page
//!    has a row at offset 0, and a page's rows never cross a chunk, so that one map lookup finds them all.

use beamsight_unwinder::native::{Base, CHUNK_WORDS, PAGE_BITS, RULE_BITS, Rule, TableChunk};
use foldhash::HashMap;
use std::ops::Range;
use std::sync::Arc;

/// A file's code beyond this has no table.
const MAX_CODE_BYTES: u64 = 1 << 30;
/// Functions that would take a file past this many rows get no rules.
const MAX_ROWS: usize = 8 << 20;

const PAGE_BYTES: u32 = 1 << PAGE_BITS;

/// The number of the rule for code that no function covers.
const MISSING: u32 = 0;

pub(crate) struct Table {
    /// The file's own address of the first page.
    pub origin: u64,
    pub pages: u64,
    /// The position of the page index, in words.
    pub index: u32,
    pub chunks: Arc<[TableChunk]>,
}

/// The tables of one target's files, each with the index of its first chunk in the pool. Any thread can use them.
#[derive(Default)]
pub struct UnwindTables(pub(crate) Vec<(usize, Arc<[TableChunk]>)>);

impl UnwindTables {
    /// The chunk at this index of the pool.
    pub fn chunk(&self, index: usize) -> Option<&TableChunk> {
        self.0.iter().find_map(|(first, chunks)| chunks.get(index.checked_sub(*first)?))
    }
}

/// A rule holds from `offset`, in bytes from the table's origin, until the next row.
#[derive(Clone, Copy)]
struct Row {
    offset: u32,
    rule: u32,
}

struct Function {
    addresses: Range<u64>,
    /// Its part of [`TableBuilder::rows`].
    rows: Range<usize>,
}

/// Collects the rules of a file's functions, in any order.
pub(crate) struct TableBuilder {
    code: Range<u64>,
    origin: u64,
    rules: Vec<[u32; 4]>,
    /// The number of each of `rules`, by its four words.
    numbers: HashMap<u128, u32>,
    functions: Vec<Function>,
    rows: Vec<Row>,
}

impl TableBuilder {
    /// `code` spans the file's executable segments.
    pub fn new(code: Range<u64>) -> Self {
        let origin = code.start >> PAGE_BITS << PAGE_BITS;
        let code = code.start..code.end.min(origin.saturating_add(MAX_CODE_BYTES));
        let rules = vec![Rule::end(Base::Missing).pack()];
        Self { code, origin, rules, numbers: HashMap::default(), functions: Vec::new(), rows: Vec::new() }
    }

    /// Each of `rules` comes with the address from which it holds, in ascending order. If functions overlap, the one
    /// that starts lowest is kept, or of those the one that was added first.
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
            let fits_in_row = number >> RULE_BITS == 0;
            self.rows
                .push(Row { offset: (address - self.origin) as u32, rule: if fits_in_row { number } else { MISSING } });
        }
        self.functions.push(Function { addresses, rows: first..self.rows.len() });
    }

    /// How much code the functions added so far have.
    pub fn bytes_covered(&self) -> u64 {
        self.functions.iter().map(|function| function.addresses.end - function.addresses.start).sum()
    }

    /// The table, and the functions in it, ascending.
    pub fn finish(mut self) -> (Table, Vec<Range<u64>>) {
        self.functions.sort_by_key(|function| function.addresses.start);
        self.functions.dedup_by(|later, earlier| later.addresses.start < earlier.addresses.end);
        let rows = self.merged_rows();

        let pages = rows.last().map_or(0, |end| end.offset.div_ceil(PAGE_BYTES));
        let mut words = self.rules.into_flattened();
        let index = words.len();
        words.resize(index + 2 * pages as usize, 0);
        let mut rest = &rows[..];
        let mut current_rule = MISSING;
        for page in 0..pages {
            let in_page;
            (in_page, rest) = rest.split_at(rest.partition_point(|row| row.offset / PAGE_BYTES == page));
            // A page that has no row at its very start carries on with the last rule of the page before.
            let starts_with_row = in_page.first().is_some_and(|row| row.offset % PAGE_BYTES == 0);
            let carried = (!starts_with_row).then_some(Row { offset: 0, rule: current_rule });
            let count = in_page.len() + usize::from(carried.is_some());
            if words.len() % CHUNK_WORDS + count > CHUNK_WORDS {
                words.resize(words.len().next_multiple_of(CHUNK_WORDS), 0);
            }
            let entry = [words.len() as u32, count as u32];
            words[index + 2 * page as usize..][..2].copy_from_slice(&entry);
            words.extend(carried.iter().chain(in_page).map(|row| (row.offset % PAGE_BYTES) << RULE_BITS | row.rule));
            current_rule = in_page.last().map_or(current_rule, |row| row.rule);
        }
        words.resize(words.len().next_multiple_of(CHUNK_WORDS), 0);

        let chunks = words.as_chunks().0.into();
        let table = Table { origin: self.origin, pages: pages.into(), index: index as u32, chunks };
        (table, self.functions.into_iter().map(|function| function.addresses).collect())
    }

    /// The rows of all functions, which must be sorted, as one ascending list in which each row changes the rule. The
    /// gap after a function is [`MISSING`].
    fn merged_rows(&self) -> Vec<Row> {
        let mut rows: Vec<Row> = Vec::with_capacity(self.rows.len());
        for function in &self.functions {
            let end = Row { offset: (function.addresses.end - self.origin) as u32, rule: MISSING };
            for &row in self.rows[function.rows.clone()].iter().chain([&end]) {
                rows.pop_if(|last| last.offset >= row.offset);
                if rows.last().is_none_or(|last| last.offset < row.offset && last.rule != row.rule) {
                    rows.push(row);
                }
            }
        }
        rows
    }
}
