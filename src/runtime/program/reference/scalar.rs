//! What each elementwise function means.

use crate::runtime::program::{Function, Special};
use crate::runtime::tensor::{DType, Scalar};

/// The result before it is rounded to a type. Integers stay exact until that rounding wraps them.
#[inline(always)]
pub fn apply(function: Function, arguments: &[Scalar]) -> Scalar {
    let (a, b) = (arguments[0], arguments[arguments.len() - 1]);
    if let (Scalar::Int(a), Scalar::Int(b)) = (a, b)
        && let Some(exact) = on_integers(function, a, b)
    {
        return Scalar::Int(exact);
    }
    let (x, y) = (a.to_f64(), b.to_f64());
    Scalar::Float(match function {
        Function::Cast => return a,
        Function::Select => return if a.is_true() { arguments[1] } else { b },
        Function::Equal => return (a == b).into(),
        Function::Less => return (a < b).into(),
        Function::LessOrEqual => return (a <= b).into(),
        Function::Neg => -x,
        Function::Abs => x.abs(),
        Function::Floor => x.floor(),
        Function::Round => x.round_ties_even(),
        Function::Relu if x < 0.0 => 0.0,
        Function::Relu => x,
        Function::Exp => x.exp(),
        Function::Log => x.ln(),
        Function::Sqrt => x.sqrt(),
        Function::Tanh => x.tanh(),
        Function::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Function::Erf => libm::erf(x),
        Function::Special(function) => special(function, x),
        Function::Add => x + y,
        Function::Sub => x - y,
        Function::Mul => x * y,
        Function::Div => x / y,
        Function::Mod => x - (x / y).floor() * y,
        Function::Rem => x % y,
        Function::Pow => x.powf(y),
        Function::Max | Function::Min if x.is_nan() || y.is_nan() => f64::NAN,
        Function::Max => x.max(y),
        Function::Min => x.min(y),
        Function::BitAnd
        | Function::BitOr
        | Function::BitXor
        | Function::ShiftLeft
        | Function::ShiftRight => f64::NAN,
    })
}

/// What `function` gives for no values.
pub fn identity(function: Function, dtype: DType) -> Scalar {
    match function {
        Function::Mul => Scalar::Int(1),
        Function::Max if dtype.is_float() => Scalar::Float(f64::NEG_INFINITY),
        Function::Min if dtype.is_float() => Scalar::Float(f64::INFINITY),
        Function::Max => dtype.limits()[0],
        Function::Min => dtype.limits()[1],
        _ => Scalar::Int(0),
    }
}

pub fn special(function: Special, x: f64) -> f64 {
    match function {
        Special::Sin => x.sin(),
        Special::Cos => x.cos(),
        Special::Tan => x.tan(),
        Special::Asin => x.asin(),
        Special::Acos => x.acos(),
        Special::Atan => x.atan(),
        Special::Sinh => x.sinh(),
        Special::Cosh => x.cosh(),
        Special::Asinh => x.asinh(),
        Special::Acosh => x.acosh(),
        Special::Atanh => x.atanh(),
        Special::Log1p => x.ln_1p(),
        Special::Expm1 => x.exp_m1(),
    }
}

#[inline(always)]
fn on_integers(function: Function, a: i128, b: i128) -> Option<i128> {
    Some(match function {
        Function::Neg => -a,
        Function::Abs => a.abs(),
        Function::Floor | Function::Round => a,
        Function::Relu => a.max(0),
        Function::Add => a + b,
        Function::Sub => a - b,
        Function::Mul => a.wrapping_mul(b),
        Function::Div => a.checked_div(b).unwrap_or(0),
        Function::Mod => a.checked_rem(b).map_or(0, |rest| (rest + b) % b),
        Function::Rem => a.checked_rem(b).unwrap_or(0),
        Function::Max => a.max(b),
        Function::Min => a.min(b),
        Function::BitAnd => a & b,
        Function::BitOr => a | b,
        Function::BitXor => a ^ b,
        Function::ShiftLeft => {
            if (0..64).contains(&b) {
                a << b
            } else {
                0
            }
        }
        Function::ShiftRight => a >> if (0..64).contains(&b) { b } else { 127 },
        Function::Pow => a.wrapping_pow(b.try_into().ok()?),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_divide_as_onnx_says() {
        let of = |function, a, b| apply(function, &[Scalar::Int(a), Scalar::Int(b)]).to_int();
        assert_eq!([of(Function::Div, -7, 2), of(Function::Div, 7, 0)], [-3, 0]);
        assert_eq!([of(Function::Mod, -7, 3), of(Function::Mod, 7, -3)], [2, -2]);
        assert_eq!(of(Function::Add, 1 << 60, 1), (1 << 60) + 1);
    }
}
