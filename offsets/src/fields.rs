//! The macro with which each runtime declares its enum `Field`.

/// Each line is `Variant = "name",`. The name is the field's key in a table, and says how to read it from DWARF. After
/// it may come `| "other name"`, for each name by which older or newer versions of the VM know the field.
macro_rules! fields {
    ($($(#[$doc:meta])* $variant:ident = $name:literal $(| $other:literal)*,)*) => {
        /// An offset, size or constant that a table can have.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
        pub enum Field {
            $($(#[$doc])* #[serde(rename = $name)] $variant,)*
        }

        impl Field {
            pub const ALL: &[Field] = &[$(Field::$variant,)*];

            /// The field's key in a table.
            pub fn name(self) -> &'static str {
                self.names()[0]
            }

            /// That name, and then the others that the field may have in DWARF.
            pub(crate) fn names(self) -> &'static [&'static str] {
                match self {
                    $(Field::$variant => &[$name $(, $other)*],)*
                }
            }
        }

        impl std::fmt::Display for Field {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.write_str(self.name())
            }
        }
    };
}
