//! Elementwise expressions that f32 cannot compute: those on integers and f64.
//!
//! Every value is held in 64 bits, and each term is one loop over a chunk. The loops are the
//! reference's own functions, specialised.

use anyhow::Result;

use super::staging::walk;
use crate::runtime::cpu::kernel::Kernel;
use crate::runtime::cpu::memory::Operands;
use crate::runtime::cpu::team::{Team, share};
use crate::runtime::plan::Step;
use crate::runtime::program::reference::apply;
use crate::runtime::program::{Argument, Expression, Function};
use crate::runtime::tensor::{DType, Element, Layout, Scalar, with_element};

const CHUNK: usize = 256;

pub struct Wide {
    expression: Expression,
    /// With their axes in the outputs' order.
    inputs: Vec<(DType, Layout)>,
    count: usize,
}

/// How 64 bits are to be read.
#[derive(Clone, Copy)]
enum Kind {
    Float,
    Signed,
    Unsigned,
}

impl Kind {
    fn of(dtype: DType) -> Self {
        match dtype {
            DType::U64 => Self::Unsigned,
            _ if dtype.is_float() => Self::Float,
            _ => Self::Signed,
        }
    }

    #[inline(always)]
    fn read(self, bits: u64) -> Scalar {
        match self {
            Self::Float => Scalar::Float(f64::from_bits(bits)),
            Self::Signed => Scalar::Int((bits as i64).into()),
            Self::Unsigned => Scalar::Int(bits.into()),
        }
    }
}

#[inline(always)]
fn bits_of(value: Scalar) -> u64 {
    match value {
        Scalar::Float(value) => value.to_bits(),
        Scalar::Int(value) => value as u64,
    }
}

impl Wide {
    pub fn new(step: &Step, expression: &Expression) -> Self {
        let order = step.outputs[0].layout.order();
        let inputs = step
            .inputs
            .iter()
            .map(|it| (it.dtype, Layout { offset: 0, ..it.layout.permuted(&order) }.coalesced()));
        Self {
            expression: expression.clone(),
            inputs: inputs.collect(),
            count: step.outputs[0].layout.count(),
        }
    }

    /// `slots` holds a chunk for each input, then for each term, then three for constants.
    fn compute(&self, slots: &mut [u64], count: usize) {
        let (terms, inputs) = (&self.expression.terms, self.inputs.len());
        for (index, term) in terms.iter().enumerate() {
            let (earlier, rest) = slots.split_at_mut((inputs + index) * CHUNK);
            let (results, rest) = rest.split_at_mut(CHUNK);
            let mut spare = rest.rchunks_mut(CHUNK);
            let mut locate = |argument| match argument {
                Argument::Input(at) => {
                    (Kind::of(self.inputs[at].0), &earlier[at * CHUNK..][..count])
                }
                Argument::Term(at) => {
                    (Kind::of(terms[at].dtype), &earlier[(inputs + at) * CHUNK..][..count])
                }
                Argument::Constant(value) => {
                    let repeated =
                        &mut spare.next().expect("a term has at most three arguments")[..count];
                    repeated.fill(bits_of(value));
                    let is_huge = value.to_int() > i64::MAX.into();
                    (
                        if matches!(value, Scalar::Float(_)) {
                            Kind::Float
                        } else if is_huge {
                            Kind::Unsigned
                        } else {
                            Kind::Signed
                        },
                        &*repeated,
                    )
                }
            };
            let results = &mut results[..count];
            match term.arguments[..] {
                [condition, a, b] => {
                    let [(_, condition), (_, a), (_, b)] = [condition, a, b].map(locate);
                    (0..count).for_each(|at| {
                        results[at] = if condition[at] != 0 { a[at] } else { b[at] }
                    });
                }
                [a, b] => each(term.function, term.dtype, [a, b].map(locate), results),
                _ => each(term.function, term.dtype, [locate(term.arguments[0]); 2], results),
            }
        }
    }
}

/// A function of one argument gets it twice.
fn each(
    function: Function,
    dtype: DType,
    [(left, a), (right, b)]: [(Kind, &[u64]); 2],
    results: &mut [u64],
) {
    let pairs = results.iter_mut().zip(a.iter().zip(b));
    macro_rules! specialised {
        ($($($function:ident),+ on $kind:ident into $dtype:ident;)*) => {
            match (function, left, right, dtype) {
                $($((Function::$function, Kind::$kind, Kind::$kind, DType::$dtype) => for (result, (&a, &b)) in pairs {
                    *result = bits_of(DType::$dtype.round(apply(Function::$function, &[Kind::$kind.read(a), Kind::$kind.read(b)])));
                },)*)*
                _ => pairs.for_each(|(result, (&a, &b))| *result = bits_of(dtype.round(apply(function, &[left.read(a), right.read(b)])))),
            }
        };
    }
    specialised! {
        Add, Sub, Mul, Cast on Signed into I64;
        Add, Sub, Mul, Cast on Signed into I32;
        Equal, Less, LessOrEqual, Cast on Signed into Bool;
        Cast on Signed into F32;
        Cast on Float into I64;
        Cast on Float into I32;
        Cast on Float into I8;
        Cast on Float into U8;
        Cast on Float into F32;
        Add, Sub, Mul, Div, Cast on Float into F64;
    }
}

impl Kernel for Wide {
    fn run(&mut self, team: &mut Team, operands: Operands) -> Result<()> {
        let ((inputs, outputs), terms) = (operands.into_spans(), &self.expression.terms);
        let (chunks, slot_count) = (self.count.div_ceil(CHUNK), inputs.len() + terms.len() + 3);
        let parts = team.parts(chunks, self.count * slot_count);
        team.run(parts, |part, scratch| {
            let [slots] = scratch.areas([2 * slot_count * CHUNK]);
            let slots: &mut [u64] = bytemuck::cast_slice_mut(slots);
            for first in share(chunks, part, parts).map(|chunk| chunk * CHUNK) {
                let count = CHUNK.min(self.count - first);
                for (((dtype, layout), &span), slot) in self.inputs.iter().zip(inputs).zip(slots.chunks_mut(CHUNK)) {
                    // SAFETY: the spans are the step's, and other threads write only to other elements.
                    with_element!(*dtype, T => unsafe { walk(span, layout, first, &mut slot[..count], |x: T| bits_of(x.to_scalar())) });
                }
                self.compute(slots, count);
                for (&term, span) in self.expression.outputs.iter().zip(outputs) {
                    let (dtype, values) = (terms[term].dtype, &slots[(inputs.len() + term) * CHUNK..][..count]);
                    with_element!(dtype, T => {
                        // SAFETY: these elements belong to this part alone.
                        let to: &mut [T] = unsafe { span.part(first * size_of::<T>(), count * size_of::<T>()).as_mut_slice() };
                        to.iter_mut().zip(values).for_each(|(to, &bits)| *to = T::from_scalar(Kind::of(T::DTYPE).read(bits)));
                    });
                }
            }
        });
        Ok(())
    }
}
