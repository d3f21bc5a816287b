//! Sorting, picking and placing.

use super::launch::{Argument, Call, File, THREADS};
use super::map::unsigned;
use super::rows::team;
use super::{Place, Script, View};
use crate::runtime::program::{Direction, Function, Taps};
use crate::runtime::tensor::DType;

/// For more than this many of a row's first, sorting it is quicker than as many passes.
const MAX_PASSES: usize = 32;

/// Adds what checks indices against a table of `rows`.
fn checked(call: Call, rows: usize) -> Call {
    call.group("Checker", |it| {
        it.with("Fault*", Argument::Fault).with("u64", Argument::Site(rows)).size(rows)
    })
}

impl Script {
    pub(super) fn gather(&mut self, x: &[View], y: &View, axis: usize) {
        let (rows, picks) = (x[0].shape()[axis], x[1].count());
        // An axis of size 1 may stand anywhere in an order, so the side on which it is longer tells.
        let inner = if picks > 1 { y.inner(axis) } else { x[0].inner(axis) };
        let [table, y] = [&x[0], y].map(|it| View { dtype: unsigned(it.dtype), ..it.clone() });
        let call = Call::new(File::Indexing, "gather").input(&table).input(&x[1]).output(&y);
        self.launch(
            checked(call.size(y.count()).divisors([picks, inner]), rows).threads(y.count()),
        );
    }

    pub(super) fn resample(&mut self, x: &View, y: &View, axis: usize, taps: &Taps) {
        let ends = taps.iter().scan(0, |end, it| {
            *end += it.len() as u64;
            Some(*end)
        });
        let starts = self.table([0].into_iter().chain(ends));
        let places = self.table(taps.iter().flatten().map(|it| it.0 as u64));
        let weights = match y.dtype {
            DType::F64 => self.table(taps.iter().flatten().map(|it| it.1)),
            _ => self.table(taps.iter().flatten().map(|it| it.1 as f32)),
        };
        let inner = if taps.len() > 1 { y.inner(axis) } else { x.inner(axis) };
        let call = Call::new(File::Indexing, "resample").input(x).input(&starts).input(&places);
        let sizes = [y.count(), x.shape()[axis], taps.len(), inner];
        self.launch(call.input(&weights).output(y).sizes(sizes).threads(y.count()));
    }

    pub(super) fn top(&mut self, direction: Direction, x: &View, y: &View) {
        let (rows, width, few) = (x.count() / x.width(), x.width(), y.width());
        let flip = if direction == Direction::Largest { u64::MAX } else { 0 };
        if few <= MAX_PASSES {
            let call = Call::new(File::Indexing, format!("select_top<{}>", team(width))).input(x);
            return self.launch(
                call.output(y).sizes([rows, width, few]).bits(flip).threads(rows * team(width)),
            );
        }
        let ranked = self.scratch(DType::U64, &[x.count(), 2]).place;
        let call = Call::new(File::Indexing, "rank_values").input(x).pointer("Ranked", ranked);
        self.launch(call.sizes([x.count(), width]).bits(flip).threads(x.count()));
        self.sort(ranked, rows, width);
        let call = Call::new(File::Indexing, "take_ranked").pointer("Ranked", ranked).output(y);
        self.launch(call.sizes([y.count(), width, few]).threads(y.count()));
    }

    /// The rows are sorted by their places first, so that no two threads write to one.
    pub(super) fn scatter(
        &mut self,
        (combine, is_in_place): (Option<Function>, bool),
        x: &[View],
        y: &View,
    ) {
        let (count, size) = (x[1].count(), y.shape()[0]);
        if !is_in_place {
            self.copy(&x[0], y);
        }
        let ranked = self.scratch(DType::U64, &[count, 2]).place;
        let call = Call::new(File::Indexing, "rank_places").input(&x[1]).pointer("Ranked", ranked);
        self.launch(checked(call.size(count), size).threads(count));
        self.sort(ranked, 1, count);
        let (function, dtype) = combine
            .map_or(("Replace".into(), unsigned(y.dtype)), |it| (format!("{it:?}"), y.dtype));
        let [rows, table] = [&x[2], y].map(|it| View { dtype, ..it.clone() });
        let call = Call::new(File::Indexing, format!("scatter<function::{function}>"));
        let call = call.pointer("Ranked", ranked).input(&rows).output(&table);
        self.launch(call.sizes([count, y.count() / size, size]).threads(rows.count()));
    }

    fn sort(&mut self, ranked: Place, rows: usize, width: usize) {
        let (padded, local) = (width.next_power_of_two(), 2 * THREADS);
        let blocks = padded.div_ceil(local);
        let mut stages = |sizes: [usize; 2], gaps: [usize; 2]| {
            let call = Call::new(File::Indexing, "sort_stages").pointer("Ranked", ranked);
            self.launch(call.sizes([width, blocks]).sizes(sizes).sizes(gaps).blocks(rows * blocks));
        };
        stages([2, padded.min(local)], [1, 1]);
        for power in local.ilog2() + 1..=padded.ilog2() {
            (local.ilog2()..power).rev().for_each(|gap| stages([1 << power; 2], [1 << gap; 2]));
            stages([1 << power; 2], [THREADS, 1]);
        }
    }
}
