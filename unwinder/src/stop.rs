//! The one list of reasons why a stack may be incomplete.

macro_rules! reasons {
    ($($name:ident => $text:literal,)*) => {
        /// Why a walk ended early, or a frame has no name. In a record, 0 means no reason.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(u32)]
        pub enum Stop {
            $(#[doc = $text] $name,)*
        }

        impl Stop {
            /// Every reason, in the order of their codes.
            pub const ALL: &[Stop] = &[$(Stop::$name,)*];

            /// The reason as the closing summary gives it.
            pub fn text(self) -> &'static str {
                match self {
                    $(Stop::$name => $text,)*
                }
            }
        }
    };
}

// Capture files store a reason by its position in this list, so a new reason must go last.
reasons! {
    NoUserRegisters => "user registers unavailable",
    UnknownMapping => "native code in an unknown mapping",
    NoUnwindInfo => "native code without unwind information",
    UnsupportedRule => "unsupported native unwind rule",
    NativeStackUnreadable => "native stack unreadable",
    NativeTooDeep => "native stack too deep",
    CodeIndexUnreadable => "code index unreadable",
    ProcessUnreadable => "Erlang process unreadable",
    ErlangStackUnreadable => "Erlang stack unreadable",
    StackMoving => "Erlang stack was being moved by a collection",
    ErlangTooDeep => "Erlang stack too deep, both ends kept",
    StackPointerUnproved => "Erlang stack pointer not proved",
    FrameSizeUnknown => "size of the top Erlang frame not proved",
    RootNotReached => "root of the Erlang stack not reached",
    CodeGone => "code purged before it could be named",
    RubyThreadUnreadable => "Ruby thread unreadable",
    RubyTooDeep => "Ruby stack too deep, both ends kept",
    RubyFrameUnreadable => "a Ruby frame was unreadable",
    RubyCodeGone => "Ruby code freed or moved before it could be named",
    ProfileFull => "too many different stacks, only the leaf kept",
    RestingRegisters => "a blocked thread's registers could not be recovered",
}

impl Stop {
    /// The number that stands for this reason in records and captures. It is never 0.
    #[inline(always)]
    pub fn code(self) -> u32 {
        self as u32 + 1
    }

    /// Whether the stack was walked, and its code had gone before it could be named.
    pub fn is_code_gone(self) -> bool {
        matches!(self, Stop::CodeGone | Stop::RubyCodeGone)
    }

    /// The inverse of [`Stop::code`]. `None` for 0, and for a code that this version does not know.
    pub fn from_code(code: u32) -> Option<Stop> {
        Self::ALL.get(code.checked_sub(1)? as usize).copied()
    }
}
