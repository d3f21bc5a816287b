//! Elementwise functions, reductions, matrix products and losses.

use anyhow::{Result, bail, ensure};

use super::operators::finite;
use super::{Site, Table, resolve_axis, shared_dtype};
use crate::formats::sw::builder::Builder;
use crate::formats::sw::size::{Size, show};
use crate::formats::sw::value::{Operand, Value};
use crate::runtime::graph::Attribute;
use crate::runtime::tensor::DType;

pub const TABLE: Table = &[
    (&["add"], |site| operator(site, "+")),
    (&["sub"], |site| operator(site, "-")),
    (&["mul"], |site| operator(site, "*")),
    (&["div"], |site| operator(site, "/")),
    (&["pow"], |site| operator(site, "**")),
    (&["matmul", "mm"], |site| operator(site, "@")),
    (&["exp"], |site| function(site, "Exp", f64::exp)),
    (&["log"], |site| function(site, "Log", f64::ln)),
    (&["sqrt"], |site| function(site, "Sqrt", f64::sqrt)),
    (&["tanh"], |site| function(site, "Tanh", f64::tanh)),
    (&["relu"], |site| function(site, "Relu", |x| x.max(0.0))),
    (&["sigmoid"], |site| function(site, "Sigmoid", |x| 1.0 / (1.0 + (-x).exp()))),
    (&["gelu"], |site| site.floats("x").map(|x| Value::Tensor(site.b.gelu(&x)))),
    (&["silu", "swish"], |site| site.floats("x").map(|x| Value::Tensor(site.b.silu(&x)))),
    (&["softmax"], softmax),
    (&["sum"], |site| site.next("x").and_then(|x| reduce(site, "ReduceSum", &x))),
    (&["mean"], |site| site.floats("x").and_then(|x| reduce(site, "ReduceMean", &x))),
    (&["max"], |site| site.floats("x").and_then(|x| reduce(site, "ReduceMax", &x))),
    (&["global_avgpool"], |site| {
        let x = site.floats("x")?;
        ensure!(
            x.rank() > 2,
            "`x` must be [batch, channels, ...] with three axes or more, but is {x}"
        );
        let shape = [&x.shape[..2], &vec![1.into(); x.rank() - 2]].concat();
        Ok(Value::Tensor(site.b.node("GlobalAveragePool", &[&x], &[], x.dtype, &shape)))
    }),
    (&["cross_entropy", "cross_entropy_loss"], cross_entropy),
    (&["mse_loss"], mse_loss),
];

impl Builder {
    pub(super) fn gelu(&mut self, x: &Operand) -> Operand {
        self.map("Gelu", &[x], &[("approximate", Attribute::String("tanh".into()))])
    }

    pub(super) fn silu(&mut self, x: &Operand) -> Operand {
        let gate = self.map("Sigmoid", &[x], &[]);
        self.map("Mul", &[x, &gate], &[])
    }

    pub(super) fn matmul(&mut self, a: &Operand, b: &Operand) -> Result<Operand> {
        let dtype = shared_dtype(&[a, b])?;
        ensure!(dtype.is_float(), "a matrix product needs floats, not {dtype}");
        let refusal = || format!("cannot multiply {} by {}", show(&a.shape), show(&b.shape));
        let ([a_batch @ .., m, k], [b_batch @ .., rows, n]) = (&a.shape[..], &b.shape[..]) else {
            bail!("{}: each needs two axes or more", refusal());
        };
        ensure!(!k.differs_from(rows), "{}: inner sizes {k} and {rows} differ", refusal());
        let mut shape = self.broadcast(a_batch, b_batch)?;
        shape.extend([m.clone(), n.clone()]);
        Ok(self.node("MatMul", &[a, b], &[], dtype, &shape))
    }

    /// Along `axis`, or over everything.
    fn reduce(&mut self, op_type: &str, x: &Operand, axis: Option<usize>, keep: bool) -> Operand {
        let sizes = x.shape.iter().enumerate().filter_map(|(index, size)| match axis {
            Some(axis) if axis != index => Some(size.clone()),
            _ => keep.then(|| 1.into()),
        });
        let axes = axis.map(|axis| self.ints(&[axis as i64]));
        let inputs: Vec<&Operand> = [x].into_iter().chain(&axes).collect();
        let attributes = [("keepdims", Attribute::Int(keep.into()))];
        self.node(op_type, &inputs, &attributes, x.dtype, &sizes.collect::<Vec<_>>())
    }
}

fn operator(site: &mut Site, operator: &str) -> Result<Value> {
    let (a, b) = (site.next("a")?, site.next("b")?);
    site.b.binary(operator, &a, &b)
}

/// These take numbers and sizes too, so that `x / sqrt(width)` works.
fn function(site: &mut Site, op_type: &str, on_constant: fn(f64) -> f64) -> Result<Value> {
    let argument: Value = site.next("x")?;
    if let Some(number) = argument.scalar() {
        return finite(on_constant(number.to_f64()));
    }
    let x = site.b.operand(&argument, DType::F64)?;
    ensure!(x.dtype.is_float(), "`x` must hold floats, but is {x}");
    let kind = if matches!(argument, Value::Tensor(_)) { Value::Tensor } else { Value::Deferred };
    Ok(kind(site.b.map(op_type, &[&x], &[])))
}

fn softmax(site: &mut Site) -> Result<Value> {
    let x = site.floats("x")?;
    let axis = Attribute::Int(site.axis(&x, -1)? as i64);
    Ok(Value::Tensor(site.b.map("Softmax", &[&x], &[("axis", axis)])))
}

fn reduce(site: &mut Site, op_type: &str, x: &Operand) -> Result<Value> {
    ensure!(x.dtype != DType::Bool, "`x` must hold numbers, but is {x}");
    let axis = site.options.get_with("dim", |axis| resolve_axis(axis, x))?;
    let keep = site.options.get("keepdim")?.unwrap_or(false);
    Ok(Value::Tensor(site.b.reduce(op_type, x, axis, keep)))
}

/// Makes sure that `target` has `shape`. Broadcasting it would give a plausible but wrong loss.
fn check_target(b: &mut Builder, target: &Operand, shape: &[Size]) -> Result<()> {
    let message = format!("the target is {}, but must be {}", show(&target.shape), show(shape));
    b.require_shape(&target.shape, shape, &message)
}

fn cross_entropy(site: &mut Site) -> Result<Value> {
    let (logits, target): (_, Operand) = (site.floats("logits")?, site.next("target")?);
    let (last, b) = (resolve_axis(-1, &logits)?, &mut *site.b);
    let log_probabilities = b.map("LogSoftmax", &[&logits], &[]);
    let terms = if target.dtype.is_float() {
        check_target(b, &target, &logits.shape)?;
        b.elementwise("*", &log_probabilities, &target)?
    } else {
        check_target(b, &target, &logits.shape[..last])?;
        let classes = b.indices(&logits.shape[last])?;
        // Looking the ids up among the classes changes none, but refuses those out of range.
        let ids = b.look_up(&classes, &target)?;
        let ids = b.append_axis(&ids);
        let is_target = b.elementwise("==", &ids, &classes)?;
        let zero = b.float(logits.dtype, 0.0);
        b.node("Where", &[&is_target, &log_probabilities, &zero], &[], zero.dtype, &logits.shape)
    };
    let rows = b.reduce("ReduceSum", &terms, Some(last), false);
    let mean = b.reduce("ReduceMean", &rows, None, false);
    b.negate(&Value::Tensor(mean))
}

fn mse_loss(site: &mut Site) -> Result<Value> {
    let (y, target) = (site.floats("y")?, site.floats("target")?);
    check_target(site.b, &target, &y.shape)?;
    let error = site.b.elementwise("-", &y, &target)?;
    let square = site.b.elementwise("*", &error, &error)?;
    Ok(Value::Tensor(site.b.reduce("ReduceMean", &square, None, false)))
}
