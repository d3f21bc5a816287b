//! Products of bytes and integer weights, which stay packed. `kernels/integer.cu` has their terms.

use std::ops::Range;

use anyhow::{Context, Result};
use bytes::Bytes;

use super::launch::{Call, File, WARP};
use super::products::Ending;
use super::windows::{band, with_window};
use super::{Form, Place, Script, View};
use crate::runtime::plan::CHANNELS_LAST;
use crate::runtime::program::{Activations, Affine, Integer, Reducer, Steps, Window};
use crate::runtime::tensor::{Coded, CodedColumn, CodedMatrix, DType, Tensor};

const PIECE: usize = 16;
/// The threads along each side of a block of the tiled kernel, and the blocks that fill a large GPU.
const APART: usize = 16;
const WANTED_BLOCKS: usize = if cfg!(test) { 2 } else { 128 };
/// With fewer rows or columns than this, most of such a block would be idle.
const NARROW: usize = 8;

/// How weights lie on the device: the codes, a scale and a zero point for each segment, and their sums.
#[derive(Clone)]
struct Packing {
    columns: usize,
    segments: Vec<Range<usize>>,
    bits: usize,
    /// The level that is stored as 0.
    middle: i32,
}

impl Packing {
    fn new(matrix: &CodedMatrix, run: usize) -> Self {
        let cut = |block: Range<usize>| {
            let starts = (block.start / run * run..block.end).step_by(run);
            starts.map(move |start| start.max(block.start)..block.end.min(start + run))
        };
        let Coded { levels, .. } = matrix.coded;
        Self {
            columns: matrix.shape()[1],
            segments: matrix.blocks().into_iter().flat_map(cut).collect(),
            bits: if levels.len() > 16 { 8 } else { 4 },
            middle: matrix.coded.lowest_level() + levels.len() as i32 / 2,
        }
    }

    /// The segment of each piece.
    fn owners(&self) -> impl Iterator<Item = usize> {
        self.segments
            .iter()
            .enumerate()
            .flat_map(|(at, it)| std::iter::repeat_n(at, it.len().div_ceil(PIECE)))
    }

    /// Where the scales start, and the sums.
    fn offsets_bytes(&self) -> [usize; 2] {
        let codes = self.columns * self.owners().count() * PIECE * self.bits / 8;
        [codes, codes + 8 * self.columns * self.segments.len()]
    }

    fn pack(&self, matrix: &CodedMatrix) -> Bytes {
        let (mut codes, mut affines, mut sums) = (Vec::new(), Vec::new(), Vec::new());
        let (blocks, mut column) = (matrix.blocks(), CodedColumn::default());
        for index in 0..self.columns {
            matrix.read(index, &mut column);
            for segment in &self.segments {
                let block = blocks.partition_point(|it| it.end <= segment.start);
                let ((scale, zero), mut sum) = (column.scales[block], 0);
                for start in segment.clone().step_by(PIECE) {
                    let mut piece = [0_u8; PIECE];
                    for (to, row) in piece.iter_mut().zip(start..segment.end) {
                        let level = matrix.coded.levels[usize::from(column.codes[row])] as i32;
                        (*to, sum) = ((level - self.middle) as u8, sum + level - zero);
                    }
                    match self.bits {
                        8 => codes.extend(piece),
                        _ => codes.extend(
                            [0, 1, 2, 3, 8, 9, 10, 11]
                                .map(|at| piece[at] & 15 | piece[at + 4] << 4),
                        ),
                    }
                }
                affines.extend([scale.to_le_bytes(), (zero - self.middle).to_le_bytes()].concat());
                sums.extend(i32::to_le_bytes(sum));
            }
        }
        matrix.coded.release();
        [codes, affines, sums].concat().into()
    }
}

fn matrix_of(weights: &Tensor) -> Option<CodedMatrix<'_>> {
    weights.coded()?.matrix(weights.layout())
}

impl Script {
    pub(super) fn integer(
        &mut self,
        it: Integer,
        weights: &Tensor,
        x: &[View],
        y: &View,
    ) -> Result<()> {
        let (order, window, groups, images) = match it.conv {
            Some(conv) => (&CHANNELS_LAST[..], conv.window, conv.groups, x[0].shape().to_vec()),
            None => (&[1, 0][..], Window::tiling([1, 1]), 1, [x[0].shape(), &[1, 1]].concat()),
        };
        let weights = weights.view(weights.layout().permuted(order));
        let matrix = matrix_of(&weights).context("its weights must be integer codes")?;
        let [depth, filters] = matrix.shape();
        let run = if let Activations::Rows { block } = it.input { block } else { depth };
        let packing = Packing::new(&matrix, run);
        let same = packing.clone();
        let packed = self.constant(&weights, Form::Packed(run), move |it| {
            same.pack(&matrix_of(it).expect("it had one"))
        });

        let owners = self.table(packing.owners().map(|it| it as u32).chain([u32::MAX]));
        let (pieces, count, mut piece) = (owners.count() - 1, packing.segments.len(), 0);
        let segments = self.table(packing.segments.iter().flat_map(|it| {
            let (first, run_start) = (piece, it.start / run * run);
            piece += it.len().div_ceil(PIECE);
            [it.start, it.end, first, run_start, depth.min(run_start + run)].map(|it| it as u32)
        }));
        let (input, parameters) = self.parameters(it, x);
        let (places, columns) = (y.count() / filters, filters / groups);
        let band = band(places, groups * pieces * PIECE);
        let staged = [pieces * PIECE, count * 8]
            .map(|size| self.scratch(DType::U8, &[band, groups, size]).place);
        let bytes = |call: Call| {
            call.group("Bytes", |it| {
                it.pointer("Pack<i32, 4>", staged[0]).pointer("Affine", staged[1])
            })
        };

        for top in (0..places).step_by(band) {
            let rows = band.min(places - top);
            let sizes = |call: Call| {
                call.group("Sizes", |it| it.divisors([rows, groups, columns, count, pieces]))
            };
            let call = Call::new(File::Integer, format!("stage<{input}>")).input(&x[0]);
            let call =
                parameters.iter().fold(call, |call, it| call.optional(DType::F32, it.as_ref()));
            let call = sizes(bytes(call.pointer("Segment", segments.place)))
                .size(top)
                .divisors([images[1] / groups]);
            self.launch(with_window(call, window, &images).threads(rows * groups * count * WARP));

            let (is_narrow, team) =
                (rows.min(columns) < NARROW, if pieces >= WARP / 2 { WARP } else { 1 });
            let blocks =
                |own: usize| rows.div_ceil(own * APART) * groups * columns.div_ceil(own * APART);
            let own = [4, 2].into_iter().find(|&it| blocks(it) >= WANTED_BLOCKS).unwrap_or(1);
            let name = match is_narrow {
                true => format!("narrow_product<{team}>"),
                false => {
                    format!(
                        "tiled_product<{own}, {}>",
                        !matrix.coded.has_only_zero_point(packing.middle)
                    )
                }
            };
            let [affines, sums] =
                packing.offsets_bytes().map(|offset_bytes| Place { offset_bytes, ..packed });
            let call = bytes(Call::new(File::Integer, name))
                .group(&format!("Weights<{}>", packing.bits), |it| {
                    it.pointer("i32", packed).pointer("Affine", affines).pointer("i32", sums)
                });
            let ending = Ending::of(it.epilogue, x).from(top * filters);
            let call =
                with_finish(sizes(call.input(&owners)), it, &ending, &y.part(top * filters, &[]));
            self.launch(match is_narrow {
                true => call.threads(rows * filters * team),
                false => call.blocks(blocks(own)),
            });
        }
        Ok(())
    }

    /// What the kernel calls the kind of input, and the two operands that its scales come from.
    fn parameters(&mut self, it: Integer, x: &[View]) -> (&'static str, [Option<View>; 2]) {
        match it.input {
            Activations::Bytes => {
                ("BYTES", [0, 1].map(|at| Some(x[it.scale_input() + at].clone())))
            }
            Activations::Rows { .. } => ("RUNS", [None, None]),
            Activations::Images => {
                let ends = [Reducer::Min, Reducer::Max].map(|reducer| {
                    let ends = self.scratch(DType::F32, &x[0].shape()[..1]);
                    self.reduce(reducer, &x[0], &ends, [x[0].count() / ends.count(), 1]);
                    Some(ends)
                });
                ("IMAGES", ends)
            }
        }
    }
}

fn with_finish(call: Call, it: Integer, ending: &Ending, y: &View) -> Call {
    let residual = ending.residual.as_ref().map_or(DType::F32, |it| it.dtype);
    let Steps { scale: step, limits } =
        it.rounding.unwrap_or(Steps { scale: 0.0, limits: [0.0; 2] });
    call.group(&format!("Finish<{residual}, {}>", y.dtype), |mut call| {
        call = call
            .optional(DType::F32, ending.bias.as_ref())
            .optional(residual, ending.residual.as_ref())
            .output(y);
        for affine in [it.residual, it.output] {
            let Affine { scale, zero } = affine.unwrap_or(Affine { scale: 1.0, zero: 0.0 });
            call = call.group("Scaled", |it| it.floats([scale, zero]));
        }
        call.floats([step]).floats(limits).floats(ending.limits())
    })
}
