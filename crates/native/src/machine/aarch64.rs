//! The few aarch64 instructions that steer control or move a stack pointer, as the Arm
//! Architecture Reference Manual encodes them. All else is [`Operation::Other`].

/// A load or store at a constant offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// 31 is sp.
    pub base: u8,
    /// The general registers moved, in order of address.
    pub registers: [Option<u8>; 2],
    pub store: bool,
    /// For each register.
    pub bytes: u8,
    /// From the base as it was before.
    pub offset: i64,
    /// What is added to the base.
    pub writeback: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Nop,
    Call(u64),
    CallTo(u8),
    Jump(u64),
    JumpTo(u8),
    Branch(u64),
    Return,
    Trap,
    /// `add` or `sub` of an immediate. 31 is sp.
    Add {
        to: u8,
        from: u8,
        amount: i64,
    },
    /// `add` or `sub` of a register, into sp.
    AdjustStack,
    /// With an immediate, or with a register.
    Compare(Option<u64>),
    Move {
        to: u8,
        from: u8,
    },
    /// `movz`
    Constant {
        register: u8,
        value: u64,
    },
    /// `movk`
    Insert {
        register: u8,
        value: u64,
        shift: u32,
    },
    /// `adr`
    Address {
        register: u8,
        value: u64,
    },
    /// `adrp`
    Page {
        register: u8,
        value: u64,
    },
    LoadLiteral {
        register: u8,
        address: u64,
    },
    /// `ldr x, [base, index, lsl #3]`
    LoadIndexed {
        base: u8,
        index: u8,
    },
    Transfer(Transfer),
    Other,
}

pub fn decode_one(word: u32, address: u64) -> Operation {
    let bits = |low: u32, count: u32| word >> low & ((1 << count) - 1);
    let signed = |low: u32, count: u32| i64::from((word << (32 - low - count)) as i32 >> (32 - count));
    let is = |mask: u32, value: u32| word & mask == value;
    let relative = |low, count| address.wrapping_add_signed(signed(low, count) * 4);
    let (first, second, third) = (bits(0, 5) as u8, bits(5, 5) as u8, bits(16, 5) as u8);
    let immediate = i64::from(bits(10, 12) << (12 * bits(22, 1)));
    let (wide, shift) = (u64::from(bits(5, 16)), 16 * bits(21, 2));
    let vector = bits(26, 1) == 1;

    match word {
        0xd503_201f => Operation::Nop,
        // udf, brk
        _ if is(0xffff_0000, 0) || is(0xffe0_001f, 0xd420_0000) => Operation::Trap,
        _ if is(0xfc00_0000, 0x9400_0000) => Operation::Call(relative(0, 26)),
        _ if is(0xfc00_0000, 0x1400_0000) => Operation::Jump(relative(0, 26)),
        // b.cond, cbz and cbnz; tbz and tbnz
        _ if is(0xff00_0000, 0x5400_0000) || is(0x7e00_0000, 0x3400_0000) => Operation::Branch(relative(5, 19)),
        _ if is(0x7e00_0000, 0x3600_0000) => Operation::Branch(relative(5, 14)),
        _ if is(0xffff_fc1f, 0xd63f_0000) => Operation::CallTo(second),
        _ if is(0xffff_fc1f, 0xd61f_0000) => Operation::JumpTo(second),
        // ret, retaa, retab
        _ if is(0xffff_f000, 0xd65f_0000) => Operation::Return,
        _ if is(0xff80_0000, 0x9100_0000) => Operation::Add { to: first, from: second, amount: immediate },
        _ if is(0xff80_0000, 0xd100_0000) => Operation::Add { to: first, from: second, amount: -immediate },
        // The extended-register forms, and `and` with an immediate.
        _ if is(0xbfe0_001f, 0x8b20_001f) || is(0xff80_001f, 0x9200_001f) => Operation::AdjustStack,
        _ if is(0x7f80_001f, 0x7100_001f) => Operation::Compare(Some(immediate as u64)),
        _ if is(0x7f20_001f, 0x6b00_001f) => Operation::Compare(None),
        _ if is(0xffe0_ffe0, 0xaa00_03e0) => Operation::Move { to: first, from: third },
        _ if is(0x7f80_0000, 0x5280_0000) => Operation::Constant { register: first, value: wide << shift },
        _ if is(0x7f80_0000, 0x7280_0000) => Operation::Insert { register: first, value: wide, shift },
        _ if is(0x9f00_0000, 0x1000_0000) => {
            Operation::Address { register: first, value: relative(5, 19).wrapping_add(bits(29, 2).into()) }
        }
        _ if is(0x9f00_0000, 0x9000_0000) => {
            let pages = signed(5, 19) << 2 | i64::from(bits(29, 2));
            Operation::Page { register: first, value: (address & !0xfff).wrapping_add_signed(pages << 12) }
        }
        _ if is(0xff00_0000, 0x5800_0000) => Operation::LoadLiteral { register: first, address: relative(5, 19) },
        _ if is(0xffe0_fc00, 0xf860_7800) => Operation::LoadIndexed { base: second, index: third },
        // A pair.
        _ if is(0x3a00_0000, 0x2800_0000) => {
            let bytes = 4 << if vector { bits(30, 2) } else { bits(31, 1) };
            let registers = [first, bits(10, 5) as u8].map(|register| (!vector).then_some(register));
            transfer(second, registers, bits(22, 1) == 0, bytes, signed(15, 7) * i64::from(bytes), bits(23, 2))
        }
        // One register, with a scaled unsigned offset or an unscaled signed one.
        _ if is(0x3b00_0000, 0x3900_0000) || is(0x3b20_0000, 0x3800_0000) => {
            let bytes = if vector && bits(23, 1) == 1 { 16 } else { 1 << bits(30, 2) };
            let store = if vector { bits(22, 1) == 0 } else { bits(22, 2) == 0 };
            let (offset, mode) = if bits(24, 1) == 1 {
                (i64::from(bits(10, 12)) * i64::from(bytes), 0)
            } else {
                (signed(12, 9), bits(10, 2))
            };
            transfer(second, [(!vector).then_some(first), None], store, bytes, offset, mode)
        }
        _ => Operation::Other,
    }
}

/// `mode` is 1 for post-indexed and 3 for pre-indexed.
fn transfer(base: u8, registers: [Option<u8>; 2], store: bool, bytes: u8, amount: i64, mode: u32) -> Operation {
    let (offset, writeback) = match mode {
        1 => (0, amount),
        3 => (amount, amount),
        _ => (amount, 0),
    };
    Operation::Transfer(Transfer { base, registers, store, bytes, offset, writeback })
}
