//! How this processor multiplies bytes, which settles the shapes of panels and tiles.

use crate::runtime::cpu::isa::Isa;

#[derive(Clone, Copy)]
pub struct Multiplier<I> {
    pub isa: I,
    /// Whether the processor has [`Isa::native_dot`].
    pub has_dot: bool,
}

impl<I: Isa> Multiplier<I> {
    /// Widening takes registers of its own.
    pub fn widest(self) -> usize {
        I::LANES * if I::REGISTERS == 32 { 4 } else { 2 }
    }
}
