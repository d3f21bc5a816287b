//! The gradients of a pooled convolution. Only the winner of each tile has a gradient, and a ReLU
//! zeroes most of those, so the few that are left go into lists and nothing else is multiplied.
//!
//! Both gradients are then weighted sums of rows: of patches for the weights, and of filters for the
//! images. A patch is *spread*: each of its runs is padded to whole vectors.

use std::ops::Range;

use anyhow::Result;
use fearless_simd::prelude::*;

use super::Geometry;
use super::weight_grad::{Batch, Sums};
use crate::runtime::cpu::isa::Isa;
use crate::runtime::cpu::kernel::Kernel;
use crate::runtime::cpu::memory::{Operands, Scratch};
use crate::runtime::cpu::team::Team;

/// Each vector summed at once takes a vector register, and a general one for its offset.
const MAX_VECTORS: usize = 10;
/// Images taken together lengthen the lists, as long as they share the L1 cache.
const IMAGE_BLOCK_FLOATS: usize = 10 << 10;

/// The offset of a row, and the bits of its factor.
type Entry = [u32; 2];

/// Lists of equal capacity, each of which sums to a row of its own.
struct Lists<'a> {
    entries: &'a mut [Entry],
    lengths: &'a mut [u32],
    capacity: usize,
}

impl<'a> Lists<'a> {
    fn new(entries: &'a mut [f32], lengths: &'a mut [f32]) -> Self {
        let capacity = entries.len() / 2 / lengths.len();
        Self {
            entries: bytemuck::cast_slice_mut(entries),
            lengths: bytemuck::cast_slice_mut(lengths),
            capacity,
        }
    }

    /// For each list and vector: `to[row + to_vector] += Σ factor × from[offset + from_vector]`.
    ///
    /// # Safety
    /// A whole vector must lie within `from` at each such position.
    unsafe fn sum<I: Isa>(
        &self,
        isa: I,
        (from, from_vectors): (&[f32], &[u32]),
        (to, to_vectors): (&mut [f32], &[u32]),
        rows: &[u32],
    ) {
        let at_once = from_vectors.len().div_ceil(from_vectors.len().div_ceil(MAX_VECTORS));
        for (from_vectors, to_vectors) in
            from_vectors.chunks(at_once).zip(to_vectors.chunks(at_once))
        {
            let sum = match from_vectors.len() {
                1 => Self::sum_vectors::<I, 1>,
                2 => Self::sum_vectors::<I, 2>,
                3 => Self::sum_vectors::<I, 3>,
                4 => Self::sum_vectors::<I, 4>,
                5 => Self::sum_vectors::<I, 5>,
                6 => Self::sum_vectors::<I, 6>,
                7 => Self::sum_vectors::<I, 7>,
                8 => Self::sum_vectors::<I, 8>,
                9 => Self::sum_vectors::<I, 9>,
                _ => Self::sum_vectors::<I, MAX_VECTORS>,
            };
            // SAFETY: the caller's promise.
            unsafe { sum(self, isa, (from, from_vectors), (to, to_vectors), rows) };
        }
    }

    /// # Safety
    /// As for [`Self::sum`].
    unsafe fn sum_vectors<I: Isa, const N: usize>(
        &self,
        isa: I,
        (from, from_vectors): (&[f32], &[u32]),
        (to, to_vectors): (&mut [f32], &[u32]),
        rows: &[u32],
    ) {
        isa.run(
            #[inline(always)]
            || {
                let starts =
                    std::array::from_fn(|index| from[from_vectors[index] as usize..].as_ptr());
                // Opaque pointers stay in registers of their own.
                let starts: [*const f32; N] = std::hint::black_box(starts);
                let (to_vectors, reach) = (&to_vectors[..N], to_vectors[N - 1] as usize + I::LANES);
                assert!(to_vectors.is_sorted());
                for ((list, &length), &row) in
                    self.entries.chunks(self.capacity).zip(&*self.lengths).zip(rows)
                {
                    if length == 0 {
                        continue;
                    }
                    let mut sums = [isa.splat(0.0); N];
                    for &[offset, factor] in &list[..length as usize] {
                        let factor = isa.splat(f32::from_bits(factor));
                        for (sum, start) in sums.iter_mut().zip(starts) {
                            // SAFETY: the caller's promise.
                            *sum = factor
                                .mul_add(unsafe { isa.read(start.add(offset as usize)) }, *sum);
                        }
                    }
                    let row = to[row as usize..][..reach].as_mut_ptr();
                    for (sum, &at) in sums.into_iter().zip(to_vectors) {
                        // SAFETY: the row reaches past the last vector.
                        unsafe {
                            isa.write(sum + isa.read(row.add(at as usize)), row.add(at as usize))
                        };
                    }
                }
            },
        );
    }
}

/// The vectors of a spread patch.
struct Spread {
    in_image: Vec<u32>,
    in_filter: Vec<u32>,
    run_floats: usize,
    floats: usize,
}

impl Spread {
    fn new<I: Isa>(g: &Geometry) -> Self {
        let run_floats = g.run_floats().next_multiple_of(I::LANES);
        let runs = g.patch().into_iter().step_by(g.run_floats());
        let vectors = runs.flat_map(|start| (start..start + run_floats as u32).step_by(I::LANES));
        let in_image: Vec<u32> = vectors.collect();
        let floats = in_image.len() * I::LANES;
        Self {
            in_filter: (0..floats as u32).step_by(I::LANES).collect(),
            in_image,
            run_floats,
            floats,
        }
    }
}

/// Lists, for each place, the filters that won there.
pub struct InputGrad<I> {
    isa: I,
    geometry: Geometry,
    spread: Spread,
    corners: Vec<u32>,
}

impl<I: Isa> InputGrad<I> {
    pub fn new(isa: I, geometry: Geometry) -> Self {
        Self { isa, spread: Spread::new::<I>(&geometry), corners: geometry.corners(), geometry }
    }

    fn list(&self, lists: &mut Lists, upstream: &[f32], winners: &[u32], filters: Range<usize>) {
        lists.lengths.fill(0);
        let all = self.geometry.filters;
        for (upstream, winners) in upstream.chunks_exact(all).zip(winners.chunks_exact(all)) {
            let found = upstream[filters.clone()].iter().zip(&winners[filters.clone()]);
            for ((&factor, &place), filter) in found.zip(filters.start..) {
                let length = &mut lists.lengths[place as usize];
                let entry = [(filter * self.spread.floats) as u32, factor.to_bits()];
                // Writing regardless costs less than a branch that cannot be predicted.
                lists.entries[place as usize * lists.capacity + *length as usize] = entry;
                *length += u32::from(factor != 0.0);
            }
        }
    }
}

impl<I: Isa> Kernel for InputGrad<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let Self { geometry: g, spread, corners, .. } = &*self;
        let (weights, upstream): (&[f32], &[f32]) = (operands.input(0), operands.input(1));
        let (winners, per_group): (&[u32], _) = (operands.input(2), g.group_filters());
        team.deal((g.batch, g.cycles::<I>()), [operands.output()], |samples, [images], scratch| {
            let [filters, padded, entries, lengths] = scratch.areas([
                g.filters * spread.floats,
                g.padded_floats() + I::LANES,
                corners.len() * (per_group | 1) * 2,
                corners.len(),
            ]);
            for (run, values) in
                filters.chunks_mut(spread.run_floats).zip(weights.chunks(g.run_floats()))
            {
                run[..values.len()].copy_from_slice(values);
                run[values.len()..].fill(0.0);
            }
            let mut lists = Lists::new(entries, lengths);
            for (sample, image) in samples.zip(images.chunks_mut(g.image_floats())) {
                let maps = sample * g.output_floats()..(sample + 1) * g.output_floats();
                padded.fill(0.0);
                for group in 0..g.conv.groups {
                    let ours = group * per_group..(group + 1) * per_group;
                    self.list(&mut lists, &upstream[maps.clone()], &winners[maps.clone()], ours);
                    let to = (&mut padded[group * g.depth()..], &spread.in_image[..]);
                    // SAFETY: each entry is the start of a spread filter, and `filters` has them all.
                    unsafe { lists.sum(self.isa, (filters, &spread.in_filter), to, corners) };
                }
                g.unpad(padded, image);
            }
        });
        Ok(())
    }
}

/// Lists, for each filter, the patches where it won.
pub struct WeightSums<I> {
    isa: I,
    geometry: Geometry,
    spread: Spread,
    corners: Vec<u32>,
    filter_rows: Vec<u32>,
}

impl<I: Isa> WeightSums<I> {
    pub fn new(isa: I, geometry: Geometry) -> Self {
        let spread = Spread::new::<I>(&geometry);
        let filter_rows =
            (0..geometry.filters).map(|filter| (filter * spread.floats) as u32).collect();
        Self { isa, spread, corners: geometry.corners(), filter_rows, geometry }
    }

    /// Adds one sample, whose padded image is at `image_offset`.
    fn list(&self, lists: &mut Lists, upstream: &[f32], winners: &[u32], image_offset: usize) {
        let g = &self.geometry;
        let each = lists.entries.chunks_mut(lists.capacity).zip(&mut *lists.lengths);
        for (filter, (list, length)) in each.enumerate() {
            let base = (image_offset + filter / g.group_filters() * g.depth()) as u32;
            let (mut at, mut count) = (filter, *length as usize);
            while at < upstream.len() {
                list[count] = [base + self.corners[winners[at] as usize], upstream[at].to_bits()];
                count += usize::from(upstream[at] != 0.0);
                at += g.filters;
            }
            *length = count as u32;
        }
    }
}

impl<I: Isa> Sums for WeightSums<I> {
    fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    fn cycles(&self) -> usize {
        self.geometry.cycles::<I>()
    }

    fn floats(&self) -> usize {
        self.geometry.filters * self.spread.floats
    }

    fn layout(&self) -> (usize, Vec<u32>) {
        let run = self.geometry.run_floats();
        let spread = |index: usize| (index / run * self.spread.run_floats + index % run) as u32;
        (self.spread.floats, (0..self.geometry.patch_floats()).map(spread).collect())
    }

    fn add(&self, batch: Batch, samples: Range<usize>, sums: &mut [f32], scratch: &mut Scratch) {
        let Self { geometry: g, spread, .. } = self;
        let block = (IMAGE_BLOCK_FLOATS / (g.padded_floats() + g.output_floats())).max(1);
        let capacity = (block * g.output_floats() / g.filters) | 1;
        let [padded, entries, lengths] = scratch.areas([
            block * g.padded_floats() + I::LANES,
            g.filters * capacity * 2,
            g.filters,
        ]);
        let mut lists = Lists::new(entries, lengths);
        for first in samples.clone().step_by(block) {
            lists.lengths.fill(0);
            for sample in first..samples.end.min(first + block) {
                let offset = (sample - first) * g.padded_floats();
                let maps = sample * g.output_floats()..(sample + 1) * g.output_floats();
                g.pad(
                    &batch.images[sample * g.image_floats()..],
                    0..g.padded[0],
                    &mut padded[offset..],
                );
                self.list(&mut lists, &batch.upstream[maps.clone()], &batch.winners[maps], offset);
            }
            // SAFETY: each entry is the corner of a patch in `padded`, which has a vector to spare
            // for the end of a spread run.
            unsafe {
                lists.sum(
                    self.isa,
                    (padded, &spread.in_image),
                    (sums, &spread.in_filter),
                    &self.filter_rows,
                )
            };
        }
    }
}
