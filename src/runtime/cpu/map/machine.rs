//! Interprets elementwise code. The machine's register is a *block* of vectors, which stays in the
//! processor's registers from one code to the next and repays the cost of choosing each.
//!
//! Every value is an f32; bools are 0 and 1.

use fearless_simd::prelude::*;

use crate::runtime::cpu::isa::{Isa, round_to_bf16};
use crate::runtime::cpu::math;
use crate::runtime::program::reference;
use crate::runtime::program::{Function, Special};
use crate::runtime::tensor::{DType, Scalar};

pub const MAX_SLOTS: usize = 256;

pub const fn block_vectors<I: Isa>() -> usize {
    I::REGISTERS / 2
}

/// An operand in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slot(u8);

impl Slot {
    pub fn new(index: usize) -> Self {
        assert!(index < MAX_SLOTS);
        Self(index as u8)
    }

    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// Where a slot's block for the elements from `at` lies: `start + (at & mask)`.
#[derive(Clone, Copy)]
pub struct Place {
    start: *mut f32,
    mask: usize,
}

impl Place {
    /// An element for each one computed.
    pub fn stream(start: *mut f32) -> Self {
        Self { start, mask: usize::MAX }
    }

    /// One block, used again and again.
    pub fn fixed(start: *mut f32) -> Self {
        Self { start, mask: 0 }
    }

    #[inline(always)]
    fn block(self, at: usize) -> *mut f32 {
        self.start.wrapping_add(at & self.mask)
    }
}

/// The register is the first operand, and takes the result.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Code {
    Load(Slot),
    Store(Slot),
    Neg,
    Abs,
    Floor,
    Nearest,
    Relu,
    Sqrt,
    Exp,
    Tanh,
    Sigmoid,
    Erf,
    Log,
    Log1p,
    IsNonzero,
    Add(Slot),
    Sub(Slot),
    SubFrom(Slot),
    Mul(Slot),
    Div(Slot),
    DivInto(Slot),
    Max(Slot),
    Min(Slot),
    Equal(Slot),
    Less(Slot),
    Greater(Slot),
    LessOrEqual(Slot),
    GreaterOrEqual(Slot),
    /// `register × a + b`.
    MulAdd(Slot, Slot),
    /// `register + a × b`.
    AddProduct(Slot, Slot),
    Select(Slot, Slot),
    /// In these the last slot is *uniform*: it holds one number, which is loaded once.
    AddUniform(Slot),
    MulUniform(Slot),
    /// `a + register × b`.
    ScaleOnto(Slot, Slot),
    /// `register + a × b`.
    AddScaled(Slot, Slot),
    Round(DType),
    /// These rare ones go lane by lane.
    Special(Special),
    Other {
        function: Function,
        with: Slot,
        swapped: bool,
    },
}

impl Code {
    pub fn unary(function: Function, dtype: DType) -> Option<Self> {
        Some(match function {
            Function::Neg => Self::Neg,
            Function::Abs => Self::Abs,
            Function::Floor => Self::Floor,
            Function::Round => Self::Nearest,
            Function::Erf => Self::Erf,
            Function::Special(Special::Log1p) => Self::Log1p,
            Function::Special(function) => Self::Special(function),
            Function::Relu => Self::Relu,
            Function::Sqrt => Self::Sqrt,
            Function::Exp => Self::Exp,
            Function::Log => Self::Log,
            Function::Tanh => Self::Tanh,
            Function::Sigmoid => Self::Sigmoid,
            Function::Cast => return (dtype == DType::Bool).then_some(Self::IsNonzero),
            _ => unreachable!("{function:?} takes more than one argument"),
        })
    }

    /// If `swapped`, the register is the function's second argument.
    pub fn binary(function: Function, with: Slot, swapped: bool) -> Self {
        match (function, swapped) {
            (Function::Add, _) => Self::Add(with),
            (Function::Mul, _) => Self::Mul(with),
            (Function::Max, _) => Self::Max(with),
            (Function::Min, _) => Self::Min(with),
            (Function::Equal, _) => Self::Equal(with),
            (Function::Sub, false) => Self::Sub(with),
            (Function::Sub, true) => Self::SubFrom(with),
            (Function::Div, false) => Self::Div(with),
            (Function::Div, true) => Self::DivInto(with),
            (Function::Less, false) => Self::Less(with),
            (Function::Less, true) => Self::Greater(with),
            (Function::LessOrEqual, false) => Self::LessOrEqual(with),
            (Function::LessOrEqual, true) => Self::GreaterOrEqual(with),
            _ => Self::Other { function, with, swapped },
        }
    }

    /// The same code, in a faster form if it has a uniform operand.
    pub fn specialised(self, is_uniform: impl Fn(Slot) -> bool) -> Self {
        match self {
            Self::Add(a) if is_uniform(a) => Self::AddUniform(a),
            Self::Mul(a) if is_uniform(a) => Self::MulUniform(a),
            Self::MulAdd(a, b) if is_uniform(a) => Self::ScaleOnto(b, a),
            Self::AddProduct(a, b) if is_uniform(b) => Self::AddScaled(a, b),
            Self::AddProduct(a, b) if is_uniform(a) => Self::AddScaled(b, a),
            _ => self,
        }
    }

    pub fn reads(self) -> [Option<Slot>; 2] {
        use Code::*;
        match self {
            Store(_) | Neg | Abs | Floor | Relu | Sqrt | Exp | Tanh | Sigmoid | IsNonzero | Log => {
                [None; 2]
            }
            Nearest | Erf | Log1p | Special(_) | Round(_) => [None; 2],
            Max(a) | Min(a) => [Some(a), None],
            Load(a) | Add(a) | Sub(a) | SubFrom(a) | Mul(a) | Div(a) | DivInto(a) => {
                [Some(a), None]
            }
            Equal(a) | Less(a) | Greater(a) | LessOrEqual(a) | GreaterOrEqual(a) => [Some(a), None],
            AddUniform(a) | MulUniform(a) | Other { with: a, .. } => [Some(a), None],
            ScaleOnto(a, b) | AddScaled(a, b) => [Some(a), Some(b)],
            MulAdd(a, b) | AddProduct(a, b) | Select(a, b) => [Some(a), Some(b)],
        }
    }
}

/// Runs `code` on `count` elements, a whole number of blocks.
///
/// # Safety
/// Each slot in `code` must have a place with room for that, which no other thread writes to, nor
/// reads if `code` stores there.
pub unsafe fn run<I: Isa>(isa: I, code: &[Code], places: &[Place; MAX_SLOTS], count: usize) {
    let run = if block_vectors::<I>() == 16 { run_blocks::<I, 16> } else { run_blocks::<I, 8> };
    // SAFETY: the caller's promise.
    unsafe { run(isa, code, places, count) }
}

/// # Safety
/// As for [`run`], with blocks of `VECTORS`.
unsafe fn run_blocks<I: Isa, const VECTORS: usize>(
    isa: I,
    code: &[Code],
    places: &[Place; MAX_SLOTS],
    count: usize,
) {
    isa.run(
        #[inline(always)]
        move || {
            let (zero, one) = (isa.splat(0.0), isa.splat(1.0));
            let mut register = [zero; VECTORS];
            for at in (0..count).step_by(VECTORS * I::LANES) {
                let block = move |slot: Slot| places[slot.index()].block(at);
                /// Sets each vector `x` of the register to `$result`, in which slots stand for
                /// vectors. A slot after `;` is uniform.
                macro_rules! each {
                    ($x:ident $(, $slot:ident)* $(; $uniform:ident)? => $result:expr) => {{
                        $(let $slot = block($slot);)*
                        // SAFETY: the caller's promise.
                        $(let $uniform = isa.splat(unsafe { *places[$uniform.index()].start });)?
                        for index in 0..VECTORS {
                            let $x = register[index];
                            // SAFETY: the caller's promise.
                            $(let $slot = unsafe { isa.read($slot.add(index * I::LANES)) };)*
                            register[index] = $result;
                        }
                    }};
                }
                for code in code {
                    match *code {
                        Code::Load(a) => each!(_x, a => a),
                        Code::Store(to) => {
                            let to = block(to);
                            for (index, vector) in register.into_iter().enumerate() {
                                // SAFETY: the caller's promise.
                                unsafe { isa.write(vector, to.add(index * I::LANES)) };
                            }
                        }
                        Code::Neg => each!(x => -x),
                        Code::Abs => each!(x => x.abs()),
                        Code::Floor => each!(x => x.floor()),
                        Code::Nearest => each!(x => x.round_ties_even()),
                        Code::Max(a) => each!(x, a => math::max::<I>(x, a)),
                        Code::Min(a) => each!(x, a => math::min::<I>(x, a)),
                        Code::Relu => each!(x => math::relu(isa, x)),
                        Code::Sqrt => each!(x => x.sqrt()),
                        Code::IsNonzero => each!(x => x.simd_eq(zero).select(zero, one)),
                        Code::Add(a) => each!(x, a => x + a),
                        Code::Sub(a) => each!(x, a => x - a),
                        Code::SubFrom(a) => each!(x, a => a - x),
                        Code::Mul(a) => each!(x, a => x * a),
                        Code::Div(a) => each!(x, a => x / a),
                        Code::DivInto(a) => each!(x, a => a / x),
                        Code::Equal(a) => each!(x, a => x.simd_eq(a).select(one, zero)),
                        Code::Less(a) => each!(x, a => x.simd_lt(a).select(one, zero)),
                        Code::Greater(a) => each!(x, a => x.simd_gt(a).select(one, zero)),
                        Code::LessOrEqual(a) => each!(x, a => x.simd_le(a).select(one, zero)),
                        Code::GreaterOrEqual(a) => each!(x, a => x.simd_ge(a).select(one, zero)),
                        Code::MulAdd(a, b) => each!(x, a, b => x.mul_add(a, b)),
                        Code::AddProduct(a, b) => each!(x, a, b => a.mul_add(b, x)),
                        Code::Select(a, b) => each!(x, a, b => x.simd_eq(zero).select(b, a)),
                        Code::AddUniform(a) => each!(x; a => x + a),
                        Code::MulUniform(a) => each!(x; a => x * a),
                        Code::ScaleOnto(a, b) => each!(x, a; b => x.mul_add(b, a)),
                        Code::AddScaled(a, b) => each!(x, a; b => a.mul_add(b, x)),
                        Code::Exp
                        | Code::Tanh
                        | Code::Sigmoid
                        | Code::Round(_)
                        | Code::Log
                        | Code::Log1p
                        | Code::Erf
                        | Code::Special(_)
                        | Code::Other { .. } => {
                            let mut spilled = register;
                            // SAFETY: the caller's promise.
                            unsafe { run_long(isa, *code, &mut spilled, places, at) };
                            register = spilled;
                        }
                    }
                }
            }
        },
    );
}

/// The codes that are too long to unroll. A loop over the register would force it into memory for
/// all the others too, so these work on a copy.
///
/// # Safety
/// The slot in `code` must have a readable block for the elements from `at`.
#[inline(never)]
unsafe fn run_long<I: Isa>(
    isa: I,
    code: Code,
    vectors: &mut [I::Vector],
    places: &[Place; MAX_SLOTS],
    at: usize,
) {
    isa.run(
        #[inline(always)]
        || {
            macro_rules! each {
                ($function:path $(, $setting:expr)*) => {
                    for x in vectors {
                        *x = $function(isa, *x $(, $setting)*);
                    }
                };
            }
            match code {
                Code::Exp => return each!(math::exp),
                Code::Tanh => return each!(math::tanh),
                Code::Sigmoid => return each!(math::sigmoid),
                Code::Erf => return each!(math::erf),
                Code::Log => return each!(math::log),
                Code::Log1p => return each!(math::log_1p),
                Code::Round(DType::F16) => return each!(math::round_to_f16),
                Code::Round(DType::BF16) => return each!(round_to_bf16),
                Code::Round(dtype) => {
                    let [low, high] = dtype.limits().map(|it| it.to_f64() as f32);
                    return each!(math::wrap, low, high);
                }
                Code::Special(Special::Sin) if math::are_small_angles(isa, vectors) => {
                    return each!(math::sine, 0);
                }
                Code::Special(Special::Cos) if math::are_small_angles(isa, vectors) => {
                    return each!(math::sine, 1);
                }
                _ => {}
            }
            for (index, x) in vectors.iter_mut().enumerate() {
                match code {
                    Code::Special(function) => x
                        .as_mut_slice()
                        .iter_mut()
                        .for_each(|x| *x = reference::special(function, (*x).into()) as f32),
                    Code::Other { function, with, swapped } => {
                        let with = places[with.index()].block(at);
                        // SAFETY: the caller's promise.
                        let with = unsafe { isa.read(with.add(index * I::LANES)) };
                        for (x, &y) in x.as_mut_slice().iter_mut().zip(with.as_slice()) {
                            let pair = if swapped { [y, *x] } else { [*x, y] };
                            *x = reference::apply(
                                function,
                                &pair.map(|it| Scalar::Float(it.into())),
                            )
                            .to_f64() as f32;
                        }
                    }
                    _ => unreachable!("{code:?} is short"),
                }
            }
        },
    );
}
