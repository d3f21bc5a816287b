//! Attention, a few queries at a time, whose scores stay in the cache between the two products.
//!
//! Keys that the bias hides from all of those queries, before or after the rest, are passed over. That
//! halves causal attention, and lets one plan serve a cache however full it is.

use std::ops::Range;

use anyhow::Result;
use fearless_simd::prelude::*;

use super::copy::Matrix;
use super::dots::dot;
use super::isa::Isa;
use super::kernel::Kernel;
use super::math;
use super::memory::{Canvas, Operands, Scratch};
use super::product::{ENOUGH_ROWS, Left, Panels, Target, offsets};
use super::stack::Stack;
use super::team::{Team, blocks, share};
use crate::runtime::plan::{Operand, Step};
use crate::runtime::program;

/// With fewer queries, packing the keys and values would take longer than using them.
const MIN_PACKED_QUERIES: usize = 4;

/// One head's queries, keys (a column each), values and bias, which may be empty.
#[derive(Clone, Copy)]
struct Head<'a> {
    queries: Matrix<'a>,
    keys: Matrix<'a>,
    values: Matrix<'a>,
    bias: Matrix<'a>,
}

impl<'a> Head<'a> {
    fn bias_of(self, query: usize, keys: Range<usize>) -> &'a [f32] {
        let row = &self.bias.values[query * self.bias.strides[0]..];
        if row.is_empty() { row } else { &row[keys] }
    }
}

pub struct Attention<I> {
    isa: I,
    settings: program::Attention,
    queries: Stack,
    keys: Stack,
    values: Stack,
    bias: Option<Stack>,
    results: Stack,
    /// Of a row of scores: whole vectors, and an odd number so that rows spread over the cache.
    width: usize,
    tables: Tables,
}

/// The offsets within a block of queries, of their scores, and of their sums of values.
struct Tables {
    query_rows: Vec<u32>,
    query_depth: Vec<u32>,
    score_rows: Vec<u32>,
    score_depth: Vec<u32>,
    sum_rows: Vec<u32>,
}

impl<I: Isa> Attention<I> {
    pub fn new(isa: I, step: &Step, settings: program::Attention) -> Self {
        let stack = |operand: &Operand| Stack::new(&operand.layout, None);
        let [queries, keys, values] = [0, 1, 2].map(|index| stack(&step.inputs[index]));
        let width = (keys.shape[1].div_ceil(I::LANES) | 1) * I::LANES;
        let (bias, results) = (step.inputs.get(3).map(stack), stack(&step.outputs[0]));
        let tables = Tables {
            query_rows: offsets(ENOUGH_ROWS, queries.strides[0]),
            query_depth: offsets(queries.shape[1], queries.strides[1]),
            score_rows: offsets(ENOUGH_ROWS, width),
            score_depth: offsets(keys.shape[1], 1),
            sum_rows: offsets(ENOUGH_ROWS, values.shape[1]),
        };
        Self { isa, settings, queries, keys, values, bias, results, width, tables }
    }

    /// Turns a row of scores into weights that are yet to be divided by the sum that is returned.
    #[inline(always)]
    fn weigh(&self, row: &mut [f32], count: usize, bias: &[f32]) -> f32 {
        let isa = self.isa;
        let row = &mut row[..count.next_multiple_of(I::LANES)];
        let hidden = isa.splat(f32::NEG_INFINITY);
        let mut max = hidden;
        for (scores, at) in row.chunks_exact_mut(I::LANES).zip((0..).step_by(I::LANES)) {
            let mut logits = isa.load(scores) * self.settings.scale;
            if !bias.is_empty() {
                logits += isa.load(&bias[at..count]);
            }
            if at + I::LANES > count {
                logits = isa.lanes_below(count - at).select(logits, hidden);
            }
            // A NaN is passed over here, and shows in the sum.
            max = isa.at_least(max, logits);
            isa.store(logits, scores);
        }
        let (max, mut sums) = (max.reduce_max(), isa.splat(0.0));
        for logits in row.chunks_exact_mut(I::LANES) {
            let powers = math::bounded_exp(isa, isa.load(logits) - max);
            sums += powers;
            isa.store(powers, logits);
        }
        match sums.reduce_sum() {
            sum if sum.is_nan() && self.settings.zeroes_nan => {
                row.fill(0.0);
                1.0
            }
            sum => sum,
        }
    }

    /// From the first key that one of `queries` sees to the last. If they see none, all.
    fn seen(&self, head: Head, queries: Range<usize>) -> Range<usize> {
        let count = self.keys.shape[1];
        let (mut start, mut end) = (count, 0);
        self.isa.run(
            #[inline(always)]
            || {
                for query in queries.rev() {
                    let row = head.bias_of(query, 0..count);
                    let Some(later) = row.get(end..).filter(|_| !row.is_empty()) else { break };
                    let mut last = later.len();
                    while last >= I::LANES && self.is_hidden(&later[last - I::LANES..]) {
                        last -= I::LANES;
                    }
                    end += later[..last]
                        .iter()
                        .rposition(|&it| it != f32::NEG_INFINITY)
                        .map_or(0, |it| it + 1);
                    let mut first = 0;
                    while first + I::LANES <= start && self.is_hidden(&row[first..]) {
                        first += I::LANES;
                    }
                    start = first;
                }
            },
        );
        if start < end { start..end } else { 0..count }
    }

    /// Of the first vector of `bias`.
    #[inline(always)]
    fn is_hidden(&self, bias: &[f32]) -> bool {
        self.isa.load(bias).simd_eq(f32::NEG_INFINITY).all_true()
    }

    /// Gives each query's factor for its sums of values.
    fn weigh_rows(
        &self,
        head: Head,
        [queries, keys]: [Range<usize>; 2],
        scores: &mut [f32],
        factors: &mut [f32],
    ) {
        self.isa.run(
            #[inline(always)]
            || {
                for ((scores, factor), query) in
                    scores.chunks_mut(self.width).zip(factors).zip(queries)
                {
                    *factor =
                        self.weigh(scores, keys.len(), head.bias_of(query, keys.clone())).recip();
                }
            },
        );
    }

    /// `results` starts at the head's first query, as in the next.
    fn attend_packed(
        &self,
        head: Head,
        queries: Range<usize>,
        mut results: Canvas,
        scratch: &mut Scratch,
    ) {
        let (keys, depth, size) =
            (self.seen(head, queries.clone()), head.keys.shape[0], head.values.shape[1]);
        let [by_keys, by_values] =
            [[depth, keys.len()], [keys.len(), size]].map(|[k, n]| Panels::new(self.isa, k, n));
        let most = ENOUGH_ROWS.min(queries.len());
        let [packed_keys, packed_values, scores, sums, factors] = scratch.areas([
            by_keys.total_floats(),
            by_values.total_floats(),
            most * self.width,
            most * size,
            most,
        ]);
        by_keys.pack_all(head.keys.block([0, keys.start], [depth, keys.len()]), packed_keys);
        by_values.pack_all(head.values.block([keys.start, 0], [keys.len(), size]), packed_values);
        let Tables { query_rows, query_depth, score_rows, score_depth, sum_rows } = &self.tables;
        for rows in blocks(queries, ENOUGH_ROWS) {
            let own = keys.start..self.seen(head, rows.clone()).end.min(keys.end);
            let values = &head.queries.values[rows.start * head.queries.strides[0]..];
            let left = Left { values, rows: &query_rows[..rows.len()], depth: query_depth };
            by_keys.multiply_first(
                [depth, own.len()],
                left,
                packed_keys,
                Target::new(Canvas::new(scores), score_rows),
            );
            self.weigh_rows(head, [rows.clone(), own.clone()], scores, factors);
            let left = Left { values: scores, rows: &score_rows[..rows.len()], depth: score_depth };
            by_values.multiply_first(
                [own.len(), size],
                left,
                packed_values,
                Target::new(Canvas::new(sums), sum_rows),
            );
            self.store(
                sums,
                &factors[..rows.len()],
                results.skip(rows.start * self.results.strides[0]),
            );
        }
    }

    /// Reads the keys and values where they lie, which must be in runs.
    fn attend_directly(
        &self,
        head: Head,
        queries: Range<usize>,
        mut results: Canvas,
        scratch: &mut Scratch,
    ) {
        let (isa, depth, size) = (self.isa, head.keys.shape[0], head.values.shape[1]);
        let [scores, sums] = scratch.areas([self.width, size]);
        for query in queries {
            let (keys, mut factor) = (self.seen(head, query..query + 1), [0.0]);
            let own = &head.queries.values[query * head.queries.strides[0]..][..depth];
            isa.run(
                #[inline(always)]
                || {
                    for (score, key) in scores.iter_mut().zip(keys.clone()) {
                        *score =
                            dot(isa, own, &head.keys.values[key * head.keys.strides[1]..][..depth]);
                    }
                    factor[0] =
                        self.weigh(scores, keys.len(), head.bias_of(query, keys.clone())).recip();
                    let mut done = 0;
                    while done < size {
                        let values = head.values.block([keys.start, done], [keys.len(), size]);
                        done += match (size - done) / I::LANES {
                            4.. => self.mix::<4>(scores, values, 4 * I::LANES, &mut sums[done..]),
                            _ => self.mix::<1>(
                                scores,
                                values,
                                I::LANES.min(size - done),
                                &mut sums[done..],
                            ),
                        };
                    }
                },
            );
            self.store(sums, &factor, results.skip(query * self.results.strides[0]));
        }
    }

    /// Sums the first `columns` of the rows of `values`, each times its weight, and returns how many.
    #[inline(always)]
    fn mix<const VECTORS: usize>(
        &self,
        weights: &[f32],
        values: Matrix,
        columns: usize,
        sums: &mut [f32],
    ) -> usize {
        let (isa, mut totals) = (self.isa, [self.isa.splat(0.0); VECTORS]);
        for (key, &weight) in weights[..values.shape[0]].iter().enumerate() {
            let row = &values.values[key * values.strides[0]..][..columns];
            for (vector, total) in totals.iter_mut().enumerate() {
                *total = isa.load(&row[vector * I::LANES..]).mul_add(weight, *total);
            }
        }
        for (vector, total) in totals.into_iter().enumerate() {
            isa.store(total, &mut sums[vector * I::LANES..]);
        }
        columns
    }

    fn store(&self, sums: &[f32], factors: &[f32], mut results: Canvas) {
        let (isa, size) = (self.isa, self.values.shape[1]);
        isa.run(
            #[inline(always)]
            || {
                for (row, (sums, &factor)) in sums.chunks(size).zip(factors).enumerate() {
                    let mut results = results.skip(row * self.results.strides[0]);
                    for (to, sums) in
                        results.first(size).chunks_mut(I::LANES).zip(sums.chunks(I::LANES))
                    {
                        isa.store(isa.load(sums) * factor, to);
                    }
                }
            },
        );
    }
}

impl<I: Isa> Kernel for Attention<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let ([length, depth], [count, size]) = (self.queries.shape, self.values.shape);
        let [queries, keys, values, bias]: [&[f32]; 4] = [0, 1, 2, 3].map(|it| operands.input(it));
        let (output, all) = (Canvas::new(operands.output()), self.queries.starts.count() * length);
        let parts = team.parts(all, all.max(8) * count * (depth + size) / I::LANES);
        let are_runs =
            [self.queries.strides[1], self.keys.strides[0], self.values.strides[1]] == [1; 3];
        let attend = match length < MIN_PACKED_QUERIES && are_runs {
            true => Self::attend_directly,
            false => Self::attend_packed,
        };
        team.run(parts, |part, scratch| {
            // SAFETY: each query is in one part, and has a row of results of its own.
            let mut output = unsafe { output.share() };
            let mut ours = share(all, part, parts);
            while !ours.is_empty() {
                let (index, first) = (ours.start / length, ours.start % length);
                let (end, none) = (
                    length.min(first + ours.len()),
                    Matrix { values: bias, shape: [0; 2], strides: [0; 2] },
                );
                let head = Head {
                    queries: self.queries.floats(queries, index),
                    keys: self.keys.floats(keys, index),
                    values: self.values.floats(values, index),
                    bias: self.bias.as_ref().map_or(none, |it| it.floats(bias, index)),
                };
                attend(
                    self,
                    head,
                    first..end,
                    output.skip(self.results.starts.position_of(index)),
                    scratch,
                );
                ours.start += end - first;
            }
        });
        Ok(())
    }
}
