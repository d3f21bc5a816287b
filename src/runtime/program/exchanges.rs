//! Sums over the ranks of a job, and the order that all ranks must keep.

use std::collections::HashMap;

use anyhow::Result;

use super::{Builder, Exchange, Instruction, Op, Primitive, Program, Type, Value};
use crate::runtime::tensor::DType;

/// Smaller buckets would each pay the network's latency, and larger ones start late.
const BUCKET_BYTES: usize = 4 << 20;

pub(super) fn receipt() -> Type {
    Type::new(DType::U8, &[])
}

impl Builder {
    pub fn sum_over_ranks(&mut self, x: Value) -> Result<Value> {
        let floats = self.cast(x, DType::F32)?;
        let sum =
            self.compute(Primitive::Exchange(Exchange::Sum), &[floats], self.type_of(floats))?;
        self.cast(sum, self.dtype(x))
    }

    /// The same for each of `values`. A bucket of them leaves as soon as it is computed.
    pub fn sum_in_buckets(&mut self, values: &mut [Value]) -> Result<()> {
        let mut order = Vec::from_iter(values.iter_mut());
        order.sort();
        let (mut buckets, mut filled) = (Vec::<Vec<_>>::new(), BUCKET_BYTES);
        for value in order {
            if filled >= BUCKET_BYTES {
                buckets.push(Vec::new());
                filled = 0;
            }
            filled += self.type_of(*value).size_bytes();
            buckets.last_mut().expect("one was opened").push(value);
        }
        let count = buckets.len();
        for (tag, bucket) in buckets.into_iter().enumerate() {
            let parts =
                bucket.iter().map(|it| self.cast(**it, DType::F32)).collect::<Result<Vec<_>>>()?;
            let types = Vec::from_iter(parts.iter().map(|&it| self.type_of(it)));
            // The last has nothing to overlap with, and a sum that is waited for is the faster kind.
            let (finish, inputs) = if tag + 1 == count {
                (Exchange::Sum, parts)
            } else {
                let start = Primitive::Exchange(Exchange::StartSum { tag });
                (Exchange::FinishSum { tag }, vec![self.compute(start, &parts, receipt())?])
            };
            let sums = self.push(Op::Compute(Primitive::Exchange(finish)), &inputs, &types)?;
            for (value, sum) in bucket.into_iter().zip(sums) {
                *value = self.cast(sum, self.dtype(*value))?;
            }
        }
        Ok(())
    }
}

impl Program {
    /// Gives each exchange a last input and a last output, which tie it to those before and after.
    /// Ranks whose shapes differ are planned differently, and would else wait for each other for
    /// ever. The last receipt becomes one more output.
    pub fn order_exchanges(&mut self) {
        if self.instructions.iter().all(|it| it.exchange().is_none()) {
            return;
        }
        self.start_sums_early();
        let mut last = self.add_value(self.inputs[0].clone());
        self.instructions.insert(0, Instruction::new(Op::Input(0), &[], last, "".into()));
        for index in 0..self.instructions.len() {
            if self.instructions[index].exchange().is_some() {
                let next = self.add_value(receipt());
                self.instructions[index].inputs.push(std::mem::replace(&mut last, next));
                self.instructions[index].outputs.push(next);
            }
        }
        self.outputs.push(last);
    }

    fn start_sums_early(&mut self) {
        let (producers, mut places) = (self.producers(), HashMap::new());
        for (index, it) in self.instructions.iter().enumerate() {
            let ready = it.inputs.iter().map(|x| producers[x.index()]).max().unwrap_or(0);
            let is_start = matches!(it.exchange(), Some(Exchange::StartSum { .. }));
            places.insert(it.outputs[0], if is_start { (ready, true) } else { (index, false) });
        }
        self.instructions.sort_by_key(|it| places[&it.outputs[0]]);
    }
}
