//! Reductions, and what works along rows.

use super::launch::{Call, File, THREADS, WARP};
use super::{Script, View};
use crate::runtime::program::reference::identity;
use crate::runtime::program::{Function, Normalize, Reducer, Scale};
use crate::runtime::tensor::Scalar;

/// Enough to keep the largest GPUs busy. A reduction with fewer is cut into parts.
const WANTED_THREADS: usize = 1 << 18;
/// The fewest elements that are worth a thread of such a part.
const LEAST_WORK: usize = 32;

/// The threads that take a row of `width` together.
pub fn team(width: usize) -> usize {
    if width > 32 * WARP { THREADS } else { WARP }
}

impl Script {
    pub(super) fn reduce_axes(&mut self, reducer: Reducer, x: &View, y: &View, axes: &[usize]) {
        let inner = axes.iter().map(|&axis| x.inner(axis)).min().unwrap_or(1);
        self.reduce(reducer, x, y, [x.count() / y.count(), inner.max(1)]);
    }

    /// Each result is of `length` elements that lie `inner` apart.
    pub(super) fn reduce(
        &mut self,
        reducer: Reducer,
        x: &View,
        y: &View,
        [length, inner]: [usize; 2],
    ) {
        let (function, is_along_rows) = (reducer.function(), inner == 1 && length >= WARP / 2);
        let team = match length {
            _ if is_along_rows => team(length),
            ..LEAST_WORK => 1,
            _ => THREADS / WARP,
        };
        let parts = (WANTED_THREADS / (y.count() * team)).min(length / (team * LEAST_WORK)).max(1);
        let share = length.div_ceil(parts).next_multiple_of(4);
        let results =
            if parts > 1 { self.scratch(y.dtype, &[y.count() * parts]) } else { y.clone() };
        let width = if length % 4 == 0 && x.starts_a_pack(4) { 4 } else { 1 };
        let name = match is_along_rows {
            true => format!("reduce_rows<function::{function:?}, {team}, {width}>"),
            false => format!("reduce_columns<function::{function:?}, {team}>"),
        };
        let call = Call::new(File::Rows, name).input(x).output(&results);
        let call = call
            .sizes([results.count(), length, parts, share])
            .number(x.dtype, identity(function, x.dtype));
        self.launch(call.sizes((!is_along_rows).then_some(inner)).threads(results.count() * team));
        if parts > 1 {
            self.reduce(reducer, &results, y, [parts, inner]);
        }
    }

    pub(super) fn softmax(&mut self, scale: Scale, x: &View, y: &View) {
        let (rows, team) = (x.count() / x.width(), team(x.width()));
        let call =
            Call::new(File::Rows, format!("softmax<{team}, {}>", scale == Scale::LogProbability));
        self.launch(call.input(x).output(y).sizes([rows, x.width()]).threads(rows * team));
    }

    pub(super) fn normalize(
        &mut self,
        Normalize { centre, epsilon }: Normalize,
        x: &[View],
        y: &View,
    ) {
        let (rows, team) = (y.count() / y.width(), team(y.width()));
        let call = Call::new(File::Rows, format!("normalize<{team}, {centre}>")).input(&x[0]);
        let call = call.optional(y.dtype, x.get(1)).optional(y.dtype, x.get(2)).output(y);
        self.launch(
            call.sizes([rows, y.width()])
                .number(y.dtype, Scalar::Float(epsilon))
                .threads(rows * team),
        );
    }

    pub(super) fn scan(&mut self, function: Function, x: &View, y: &View) {
        let (rows, call) =
            (x.count() / x.width(), Call::new(File::Rows, format!("scan<function::{function:?}>")));
        let call = call.input(x).output(y).sizes([rows, x.width()]);
        self.launch(call.number(x.dtype, identity(function, x.dtype)).threads(rows * WARP));
    }
}
