//! Reads the names of classes and modules.
//!
//! Up to 3.1 the name is a hidden instance variable, in a hash table. In 3.2 it is the same variable, in an array that
//! the class's shape describes. From 3.3 it is a field of the class's extension, `rb_classext_struct`.

use crate::objects::{Heap, HiddenVariables, T_CLASS, T_MODULE};
use beamsight_offsets::ruby::Field;

/// A class with more instance variables than this cannot be named.
const MAX_VARIABLES: u64 = 4096;
/// An `st_table_entry` is a hash, a key and a value.
const ENTRY_WORDS: usize = 3;
/// The hash of an entry that has been deleted.
const DELETED_HASH: u64 = u64::MAX;
/// In 3.2, the id of a class's shape is the upper half of its flags.
const SHAPE_ID_SHIFT: u32 = 32;

/// An instance variable of a class.
struct Variable {
    id: u64,
    value: u64,
}

impl Heap<'_> {
    /// What stands before the name of a method of `owner`: `Cart#` for an instance method, and `Tax.` for a singleton
    /// method. It is empty for a class with no permanent name, and for the singleton class of a plain object.
    pub(crate) fn qualifier(self, owner: u64) -> Option<String> {
        let flags = self.flags(owner, &[T_CLASS, T_MODULE])?;
        let ids = self.layout.hidden_variables;
        // A module uses the singleton bit for something else.
        let is_singleton = flags & self.layout.offset(Field::SingletonFlag) != 0 && self.type_of(owner)? == T_CLASS;
        let (class, separator) = if is_singleton {
            (self.field_or_variable(owner, Field::ClassAttached, ids.attached)?, '.')
        } else {
            (owner, '#')
        };
        if !matches!(self.type_of(class)?, T_CLASS | T_MODULE) || !self.has_permanent_name(class)? {
            return Some(String::new());
        }
        match self.field_or_variable(class, Field::ClassPath, ids.class_path)? {
            0 => Some(String::new()),
            path => Some(format!("{}{separator}", self.string(path)?)),
        }
    }

    /// Finds the `ID`s among the instance variables of `class`, which must have both a name and a singleton class.
    pub(crate) fn find_hidden_variables(self, class: u64) -> Option<HiddenVariables> {
        let find_id = |class, name| {
            let mut ids = self.variables(class)?.into_iter().map(|variable| variable.id);
            ids.find(|&id| self.symbol(id).as_deref() == Some(name))
        };
        Some(HiddenVariables {
            class_path: find_id(class, "__classpath__")?,
            attached: find_id(self.class_of(class)?, "__attached__")?,
        })
    }

    /// Always true before 3.3, where a temporary name is in another variable than the one that we read.
    fn has_permanent_name(self, class: u64) -> Option<bool> {
        let Some(variation_count) = self.layout.get(Field::ClassVariations) else { return Some(true) };
        let bit_fields = self.memory.number(self.extension(class)?, variation_count + 1, 1)?;
        Some(bit_fields & 1 == 1)
    }

    /// The address of the class's extension. From 3.2 it follows the class, and before that the class points to it.
    fn extension(self, class: u64) -> Option<u64> {
        match self.layout.get(Field::ClassSize) {
            Some(size) => class.checked_add(size.into()),
            None => self.word(class, Field::ClassExtension),
        }
    }

    /// From 3.3, `field` of the class's extension. Before, the hidden instance variable `id`, or 0 if the class lacks
    /// it.
    fn field_or_variable(self, class: u64, field: Field, id: u64) -> Option<u64> {
        if let Some(offset) = self.layout.get(field) {
            return self.memory.word(self.extension(class)?, offset);
        }
        let variable = self.variables(class)?.into_iter().find(|variable| variable.id == id);
        Some(variable.map_or(0, |variable| variable.value))
    }

    /// The instance variables of a class, up to 3.2.
    fn variables(self, class: u64) -> Option<Vec<Variable>> {
        let extension = self.extension(class)?;
        if self.layout.get(Field::ClassVariables).is_some() {
            self.variables_by_shape(class, self.word(extension, Field::ClassVariables)?)
        } else {
            self.variables_in_table(self.word(extension, Field::ClassVariableTable)?)
        }
    }

    /// `table` is the address of an `st_table`, or 0.
    fn variables_in_table(self, table: u64) -> Option<Vec<Variable>> {
        if table == 0 {
            return Some(Vec::new());
        }
        let count = self.word(table, Field::TableBound).filter(|&count| count <= MAX_VARIABLES)?;
        let words = self.memory.words(self.word(table, Field::TableEntries)?, ENTRY_WORDS * count as usize)?;
        let entries = words.as_chunks::<ENTRY_WORDS>().0.iter().filter(|[hash, ..]| *hash != DELETED_HASH);
        Some(entries.map(|&[_, id, value]| Variable { id, value }).collect())
    }

    /// Follows the class's shape up to the root shape. Each shape adds at most one variable to those of its parent, and
    /// gives that variable's index in the array at `values`.
    fn variables_by_shape(self, class: u64, values: u64) -> Option<Vec<Variable>> {
        let mut shape_id = self.memory.word(class, 0)? >> SHAPE_ID_SHIFT;
        let mut variables = Vec::new();
        for _ in 0..MAX_VARIABLES {
            let shape = self.layout.shapes.checked_add(shape_id * self.layout.offset(Field::ShapeSize))?;
            let Some(index) = self.half_word(shape, Field::ShapeCount)?.checked_sub(1) else { return Some(variables) };
            variables.push(Variable { id: self.word(shape, Field::ShapeName)?, value: self.nth_word(values, index)? });
            shape_id = self.half_word(shape, Field::ShapeParent)?;
        }
        None
    }
}
