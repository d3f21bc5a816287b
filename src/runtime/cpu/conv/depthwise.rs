//! Convolution in which each channel has one constant filter of its own. Lanes are channels.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use fearless_simd::prelude::*;

use super::Geometry;
use crate::runtime::cpu::constants::Workshop;
use crate::runtime::cpu::copy::block_starts;
use crate::runtime::cpu::isa::Isa;
use crate::runtime::cpu::kernel::Kernel;
use crate::runtime::cpu::memory::{Block, Operands};
use crate::runtime::cpu::product::Finish;
use crate::runtime::cpu::team::Team;
use crate::runtime::program::Epilogue;
use crate::runtime::tensor::Tensor;

pub struct Depthwise<I> {
    isa: I,
    geometry: Geometry,
    epilogue: Epilogue,
    /// `[tap, channel]`.
    weights: Arc<Block>,
    /// Runs of columns of the result, each with the taps across that fall inside the image for all.
    runs: Vec<(Range<usize>, Range<usize>)>,
}

/// Some places of one row of the result, which meet the same taps.
struct Run<'a> {
    images: &'a [f32],
    /// For each tap, where its pixel for the first place starts, and where its weights do.
    taps: &'a [[u32; 2]],
    maps: &'a mut [f32],
    residual: &'a [f32],
    finish: Finish<'a>,
}

impl<I: Isa> Depthwise<I> {
    pub fn suits(g: &Geometry) -> bool {
        g.depth() == 1 && g.filters == g.channels && g.channels >= I::LANES
    }

    pub fn new(
        isa: I,
        g: Geometry,
        epilogue: Epilogue,
        weights: &Tensor,
        workshop: &mut Workshop,
    ) -> Result<Self> {
        let by_tap = weights.view(weights.layout().permuted(&[1, 2, 3, 0]));
        let weights = workshop.form(weights, ("by tap", [0; 2]), weights.count(), |_, to| {
            to.copy_from_slice(&by_tap.to_vec())
        })?;
        let mut runs: Vec<(Range<usize>, Range<usize>)> = Vec::new();
        for column in 0..g.places[1] {
            match (runs.last_mut(), g.taps_inside(1, column)) {
                (Some((columns, taps)), inside) if *taps == inside => columns.end += 1,
                (_, inside) => runs.push((column..column + 1, inside)),
            }
        }
        Ok(Self { isa, geometry: g, epilogue, weights, runs })
    }

    #[inline(always)]
    fn run_of_places(&self, mut run: Run) {
        let (g, places) = (&self.geometry, run.maps.len() / self.geometry.channels);
        let reach = (places - 1) * g.conv.window.stride[1] * g.channels + g.channels;
        assert!(run.taps.iter().all(|&[pixel, _]| pixel as usize + reach <= run.images.len()));
        // A last block moves back to overlap its neighbour, which computes the same values again.
        // SAFETY: every tap of every place was checked to lie within the images.
        unsafe {
            match places {
                12.. => {
                    for it in block_starts(places, 6) {
                        self.block::<6, 2>(&mut run, it);
                    }
                }
                5.. => {
                    for it in block_starts(places, 5) {
                        self.block::<5, 2>(&mut run, it);
                    }
                }
                _ => {
                    for it in 0..places {
                        self.block::<1, 2>(&mut run, it);
                    }
                }
            }
        }
    }

    /// # Safety
    /// All channels of each tap must lie within the images, for `PLACES` places from the `first`.
    #[inline(always)]
    unsafe fn block<const PLACES: usize, const VECTORS: usize>(&self, run: &mut Run, first: usize) {
        let (isa, channels, weights) = (self.isa, self.geometry.channels, self.weights.floats());
        let step = self.geometry.conv.window.stride[1] * channels;
        assert!((first + PLACES) * channels <= run.maps.len());
        for channel in (0..channels).step_by(VECTORS * I::LANES) {
            let mut starts = [0; VECTORS];
            let mut sums = [[isa.splat(0.0); VECTORS]; PLACES];
            for (vector, start) in starts.iter_mut().enumerate() {
                *start = (channel + vector * I::LANES).min(channels - I::LANES);
                let bias = run.finish.bias.get(*start..*start + I::LANES).map_or(
                    isa.splat(0.0),
                    #[inline(always)]
                    |it| isa.load(it),
                );
                for sums in &mut sums {
                    sums[vector] = bias;
                }
            }
            for &[pixel, tap] in run.taps {
                for (vector, start) in starts.into_iter().enumerate() {
                    let pixels =
                        run.images.as_ptr().wrapping_add(pixel as usize + first * step + start);
                    // SAFETY: the caller's promise, and each tap has a weight for every channel.
                    unsafe {
                        let weight = isa.read(weights.as_ptr().add(tap as usize + start));
                        for (place, sums) in sums.iter_mut().enumerate() {
                            sums[vector] =
                                isa.read(pixels.add(place * step)).mul_add(weight, sums[vector]);
                        }
                    }
                }
            }
            for (place, sums) in sums.into_iter().enumerate() {
                for (mut sum, start) in sums.into_iter().zip(starts) {
                    let at = (first + place) * channels + start;
                    if !run.residual.is_empty() {
                        sum += isa.load(&run.residual[at..][..I::LANES]);
                    }
                    // SAFETY: the maps were checked to reach past these places.
                    unsafe {
                        isa.write(run.finish.clamped(isa, sum), run.maps.as_mut_ptr().add(at))
                    };
                }
            }
        }
    }
}

impl<I: Isa> Kernel for Depthwise<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let (g, window, images): (_, _, &[f32]) =
            (&self.geometry, self.geometry.conv.window, operands.input(0));
        let ((finish, residual), row_floats) =
            (Finish::of(self.epilogue, &operands), g.places[1] * g.channels);
        team.deal(
            (g.batch * g.places[0], 2 * g.cycles::<I>()),
            [operands.output()],
            |rows, [maps], scratch| {
                let [taps] = scratch.areas([2 * g.patch_floats()]);
                let taps: &mut [[u32; 2]] = bytemuck::cast_slice_mut(taps);
                for (row, maps) in rows.zip(maps.chunks_mut(row_floats)) {
                    let (images, y) =
                        (&images[row / g.places[0] * g.image_floats()..], row % g.places[0]);
                    for (columns, across) in &self.runs {
                        let mut count = 0;
                        for (down, across) in g
                            .taps_inside(0, y)
                            .flat_map(|down| across.clone().map(move |it| (down, it)))
                        {
                            let at = |axis: usize, place, tap| {
                                place * window.stride[axis] + tap * window.dilation[axis]
                                    - window.pad_before[axis]
                            };
                            let pixel = at(0, y, down) * g.size[1] + at(1, columns.start, across);
                            taps[count] = [pixel, down * window.kernel[1] + across]
                                .map(|it| (it * g.channels) as u32);
                            count += 1;
                        }
                        let residual = residual
                            .get(row * row_floats + columns.start * g.channels..)
                            .unwrap_or_default();
                        let maps = &mut maps[columns.start * g.channels..columns.end * g.channels];
                        self.isa.run(
                            #[inline(always)]
                            || {
                                self.run_of_places(Run {
                                    images,
                                    taps: &taps[..count],
                                    maps,
                                    residual,
                                    finish,
                                })
                            },
                        );
                    }
                }
            },
        );
        Ok(())
    }
}
