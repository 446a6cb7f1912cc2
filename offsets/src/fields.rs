//! Declares a runtime's list of fields.

/// After a field's name may come others, by which older or newer versions know it.
macro_rules! fields {
    ($($(#[$doc:meta])* $variant:ident = $name:literal $(| $other:literal)*,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
        pub enum Field {
            $($(#[$doc])* #[serde(rename = $name)] $variant,)*
        }

        impl Field {
            pub const ALL: &[Field] = &[$(Field::$variant,)*];

            pub fn name(self) -> &'static str {
                self.names()[0]
            }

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
