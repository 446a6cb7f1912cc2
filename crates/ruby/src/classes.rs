//! The names of classes and modules, which each version keeps in a place of its own.

use super::objects::{CLASS, Heap, MODULE};
use beamsight_offsets::ruby::Field;

/// A class with more instance variables cannot be named.
const MAX_VARIABLES: u64 = 4096;
/// `st_table_entry` is a hash, a key and a value. A deleted one has this hash.
const DELETED: u64 = u64::MAX;

/// Before 3.3, the `ID`s of the hidden instance variables that hold a class's name and a singleton's object.
#[derive(Clone, Copy, Default)]
pub(super) struct HiddenNames {
    path: u64,
    attached: u64,
}

impl Heap<'_> {
    /// What stands before the name of a method of `owner`: `Cart#`, `Tax.`, or nothing for a class
    /// with no permanent name and for the singleton of a plain object.
    pub(super) fn qualifier(self, owner: u64) -> Option<String> {
        let (flags, names) = (self.flags(owner, &[CLASS, MODULE])?, self.layout.hidden_names);
        // A module uses that bit for something else.
        let is_singleton = flags & self.layout.offset(Field::SingletonFlag) != 0 && self.kind(owner)? == CLASS;
        let (holder, mark) =
            if is_singleton { (self.hidden(owner, Field::ClassAttached, names.attached)?, '.') } else { (owner, '#') };
        let path = if matches!(self.kind(holder)?, CLASS | MODULE) && self.is_permanent(holder)? {
            self.hidden(holder, Field::ClassPath, names.path)?
        } else {
            0
        };
        Some(if path == 0 { String::new() } else { format!("{}{mark}", self.text(path)?) })
    }

    /// Before 3.3 a temporary name is in another variable.
    fn is_permanent(self, class: u64) -> Option<bool> {
        let Some(offset) = self.layout.get(Field::ClassVariations) else { return Some(true) };
        Some(self.memory.number(self.extension(class)?, offset + 1, 1)? & 1 == 1)
    }

    /// From a class that has a name and a singleton.
    pub(super) fn hidden_names(self, class: u64) -> Option<HiddenNames> {
        let id = |class, name| {
            self.variables(class)?.into_iter().map(|(id, _)| id).find(|&id| self.symbol(id).as_deref() == Some(name))
        };
        Some(HiddenNames { path: id(class, "__classpath__")?, attached: id(self.class_of(class)?, "__attached__")? })
    }

    fn extension(self, class: u64) -> Option<u64> {
        self.layout
            .get(Field::ClassSize)
            .map_or_else(|| self.word(class, Field::ClassExtension), |size| class.checked_add(size.into()))
    }

    /// A field of the class's extension, or before 3.3 a hidden instance variable. 0 if it has none.
    fn hidden(self, class: u64, field: Field, id: u64) -> Option<u64> {
        match self.layout.get(field) {
            Some(offset) => self.memory.word(self.extension(class)?, offset),
            None => Some(self.variables(class)?.into_iter().find(|&(own, _)| own == id).map_or(0, |(_, value)| value)),
        }
    }

    /// Each one's `ID` and value.
    fn variables(self, class: u64) -> Option<Vec<(u64, u64)>> {
        if self.layout.get(Field::ClassVariables).is_some() {
            return self.by_shape(class, self.word(self.extension(class)?, Field::ClassVariables)?);
        }
        let table = self.word(self.extension(class)?, Field::ClassVariableTable)?;
        if table == 0 {
            return Some(Vec::new());
        }
        let count = self.word(table, Field::TableBound).filter(|&count| count <= MAX_VARIABLES)?;
        let words = self.memory.words(self.word(table, Field::TableEntries)?, 3 * count as usize)?;
        Some(
            words
                .as_chunks::<3>()
                .0
                .iter()
                .filter(|[hash, ..]| *hash != DELETED)
                .map(|&[_, id, value]| (id, value))
                .collect(),
        )
    }

    /// A shape adds at most one variable to its parent's.
    fn by_shape(self, class: u64, values: u64) -> Option<Vec<(u64, u64)>> {
        let (mut id, mut all) = (self.memory.word(class, 0)? >> 32, Vec::new());
        for _ in 0..MAX_VARIABLES {
            let shape = self.layout.shapes.checked_add(id * self.layout.offset(Field::ShapeSize))?;
            let Some(index) = self.half(shape, Field::ShapeCount)?.checked_sub(1) else { return Some(all) };
            all.push((self.word(shape, Field::ShapeName)?, self.nth(values, index)?));
            id = self.half(shape, Field::ShapeParent)?;
        }
        None
    }
}
