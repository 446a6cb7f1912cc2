//! The names of classes and modules, which each version keeps in a place of its own.

use super::objects::{CLASS, Heap, MODULE};
use beamsight_offsets::ruby::Field;

/// Of a class with more instance variables, only these are searched. Its name is among the first.
const MAX_VARIABLES: u64 = 256;
/// `st_table_entry` is a hash, a key and a value. A deleted one has this hash.
const DELETED: u64 = u64::MAX;

impl Heap<'_> {
    /// What stands before the name of a method of `owner`: `Cart#`, `Tax.`, or nothing for a class
    /// with no permanent name and for the singleton of a plain object.
    pub(super) fn qualifier(self, owner: u64) -> Option<String> {
        let is_singleton = self.flags(owner, &[CLASS, MODULE])? & self.layout.offset(Field::SingletonFlag) != 0;
        // A module uses that bit for something else.
        let (holder, mark) = match self.flags(owner, &[CLASS]).filter(|_| is_singleton) {
            Some(_) => (self.hidden(owner, Field::ClassAttached, "__attached__")??, '.'),
            None => (owner, '#'),
        };
        if self.flags(holder, &[CLASS, MODULE]).is_none() {
            return Some(String::new());
        }
        Some(match self.hidden(holder, Field::ClassPath, "__classpath__")?.filter(|&path| path != 0) {
            Some(path) => Some(self.text(path)?)
                .filter(|it| is_constant_path(it))
                .map(|it| format!("{it}{mark}"))
                .unwrap_or_default(),
            None => String::new(),
        })
    }

    /// A field of the class's extension, or before 3.3 a hidden instance variable. `Some(None)` if it has none.
    fn hidden(self, class: u64, field: Field, name: &str) -> Option<Option<u64>> {
        let extension = match self.layout.get(Field::ClassSize) {
            Some(size) => class.checked_add(size.into())?,
            None => self.word(class, Field::ClassExtension)?,
        };
        if self.layout.get(field).is_some() {
            self.word(extension, field).map(Some)
        } else if self.layout.get(Field::ClassVariables).is_some() {
            self.by_shape(class, self.word(extension, Field::ClassVariables)?, name)
        } else {
            self.in_table(self.word(extension, Field::ClassVariableTable)?, name)
        }
    }

    fn in_table(self, table: u64, name: &str) -> Option<Option<u64>> {
        if table == 0 {
            return Some(None);
        }
        let count = self.word(table, Field::TableBound)?.min(MAX_VARIABLES);
        let words = self.memory.words(self.word(table, Field::TableEntries)?, 3 * count as usize)?;
        let is_it = |&&[hash, key, _]: &&[u64; 3]| hash != DELETED && self.symbol(key).is_some_and(|own| own == name);
        Some(words.as_chunks().0.iter().find(is_it).map(|[_, _, value]| *value))
    }

    /// A shape adds one variable to its parent's.
    fn by_shape(self, class: u64, values: u64, name: &str) -> Option<Option<u64>> {
        let mut id = self.memory.word(class, 0)? >> 32;
        for _ in 0..16 * MAX_VARIABLES {
            let shape = self.layout.shapes.checked_add(id * self.layout.offset(Field::ShapeSize))?;
            let Some(index) = self.half(shape, Field::ShapeCount)?.checked_sub(1) else { return Some(None) };
            if self.symbol(self.word(shape, Field::ShapeName)?).is_some_and(|own| own == name) {
                return self.nth(values, index).map(Some);
            }
            id = self.half(shape, Field::ShapeParent)?;
        }
        None
    }
}

/// A temporary name never is one: it is `#<Class:0x...>::Inner`, or what `set_temporary_name` allows.
fn is_constant_path(path: &str) -> bool {
    let is_constant = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_uppercase() || !first.is_ascii())
            && name.chars().all(|it| it == '_' || it.is_ascii_alphanumeric() || !it.is_ascii())
    };
    path.split("::").all(is_constant)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_permanent_names_are_constant_paths() {
        assert!(["A", "Shop::Cart_2", "Ärger::Größe"].into_iter().all(super::is_constant_path));
        assert!(!["", "#<Module:0x1>::A", "fake", "A::", "Foo(bar)", "A::b"].into_iter().any(super::is_constant_path));
    }
}
