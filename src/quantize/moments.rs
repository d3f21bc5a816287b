//! The second moments of a layer's inputs, summed as calibration goes.
//!
//! A wide layer's inputs are cut into *spans* with moments of their own, which bounds time and memory.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use anyhow::Result;

use crate::runtime::program::{Builder, Conv, Type};
use crate::runtime::tensor::{DType, Layout, Tensor};
use crate::runtime::{Executable, Session, Sighting};

const MAX_SPAN: usize = 2048;
/// Rows wait until there are this many, so that one program serves whatever the shapes of the samples.
const ROWS: usize = 512;
/// Neighbouring patches are much alike, so this many of an image say enough.
const MAX_PATCHES: usize = 256;
/// Larger inputs would overflow the sums, and stand for masks rather than for data.
const MAX_INPUT: f32 = 1e15;

pub struct Moments {
    /// The view of the weights that these inputs meet, with the channels first.
    layout: Layout,
    groups: usize,
    /// The places of each channel's first weight, and of each input's from there.
    channels: Vec<usize>,
    inputs: Vec<usize>,
    pub width: usize,
    pub samples: usize,
    /// Each is for a group and a span: `ROWS` × `width`, and `width` × `width`.
    waiting: Vec<f32>,
    sums: Arc<Vec<f32>>,
}

/// The inputs of one span, and the channels of one group.
pub struct Part<'a> {
    pub moments: &'a [f32],
    pub inputs: &'a [usize],
    pub channels: &'a [usize],
}

/// Multiplies stacks of matrices by their own transposes, on the device.
#[derive(Default)]
pub struct Squarer(HashMap<[usize; 2], Executable>);

impl Squarer {
    fn square(&mut self, session: &mut Session, rows: Tensor) -> Result<Tensor> {
        let executable = match self.0.entry([rows.shape()[0], rows.shape()[2]]) {
            Entry::Occupied(it) => it.into_mut(),
            Entry::Vacant(place) => {
                let mut b = Builder::default();
                let x = b.input(Type::new(DType::F32, rows.shape()));
                let product = b.transpose(x).and_then(|it| b.matmul(it, x))?;
                place.insert(session.compile(b.finish(&[product]))?)
            }
        };
        Ok(session.run(executable, &[rows])?.remove(0))
    }

    pub fn close(self, session: &mut Session) {
        self.0.into_values().for_each(|it| session.discard(it));
    }
}

fn layout_of(Sighting { weights, conv, .. }: &Sighting) -> (Layout, usize) {
    match conv {
        Some(conv) => (weights.layout().clone(), conv.groups),
        None => (weights.layout().permuted(&[1, 0]), 1),
    }
}

impl Moments {
    pub fn new(sighting: &Sighting) -> Self {
        let (layout, groups) = layout_of(sighting);
        let inputs =
            Vec::from_iter(layout.sliced(0, 0, 1).positions().map(|it| it - layout.offset));
        let channels = (0..layout.shape[0]).map(|it| layout.offset + it * layout.strides[0]);
        let spans = inputs.len().div_ceil(MAX_SPAN);
        let width = inputs.len().div_ceil(spans);
        Self {
            channels: channels.collect(),
            layout,
            groups,
            inputs,
            width,
            samples: 0,
            waiting: Vec::new(),
            sums: vec![0.0; groups * spans * width * width].into(),
        }
    }

    /// Whether the channels are the rows of a matrix of this shape.
    pub fn is_by_rows(&self, shape: &[usize]) -> bool {
        self.layout == Layout::row_major(shape)
    }

    /// The same for only the first `count` rows of such a matrix. They share the finished sums.
    pub fn of_rows(&self, count: usize) -> Self {
        Self {
            layout: self.layout.clone(),
            channels: self.channels[..count].into(),
            inputs: self.inputs.clone(),
            waiting: Vec::new(),
            sums: self.sums.clone(),
            ..*self
        }
    }

    pub fn is_for(&self, sighting: &Sighting) -> bool {
        let (layout, groups) = layout_of(sighting);
        layout == self.layout && groups == self.groups
    }

    /// Rows that are not finite are passed over.
    pub fn add(
        &mut self,
        sighting: &Sighting,
        squarer: &mut Squarer,
        session: &mut Session,
    ) -> Result<()> {
        // A tensor that two stages read goes on from where it was finished.
        if self.waiting.is_empty() {
            self.waiting = vec![0.0; self.sums.len() / self.width * ROWS];
        }
        let (values, shape, depth) =
            (sighting.input.to_vec::<f32>(), sighting.input.shape(), self.inputs.len());
        let Some(conv) = sighting.conv else {
            return values.chunks(depth).try_for_each(|row| self.add_row(row, squarer, session));
        };
        let size = [shape[2], shape[3]];
        let ([down, across], mut patch) = (conv.window.output(size), Vec::new());
        // An odd step, and a start that moves on, keep the patches from lining up.
        let step = (down * across).div_ceil(MAX_PATCHES) | 1;
        for image in values.chunks(values.len() / shape[0]) {
            for place in (self.samples % step..down * across).step_by(step) {
                read_patch(conv, (image, size), [place / across, place % across], &mut patch);
                self.add_row(&patch, squarer, session)?;
            }
        }
        Ok(())
    }

    fn add_row(&mut self, row: &[f32], squarer: &mut Squarer, session: &mut Session) -> Result<()> {
        if !row.iter().fold(true, |all, it| all & (it.abs() < MAX_INPUT)) {
            return Ok(());
        }
        let spans = row.chunks(self.inputs.len()).flat_map(|it| it.chunks(self.width));
        for (span, waiting) in spans.zip(self.waiting.chunks_mut(ROWS * self.width)) {
            waiting[self.samples % ROWS * self.width..][..span.len()].copy_from_slice(span);
        }
        self.samples += 1;
        if self.samples.is_multiple_of(ROWS) { self.flush(squarer, session) } else { Ok(()) }
    }

    fn flush(&mut self, squarer: &mut Squarer, session: &mut Session) -> Result<()> {
        let shape = [self.waiting.len() / (ROWS * self.width), ROWS, self.width];
        let rows = std::mem::replace(&mut self.waiting, vec![0.0; shape.iter().product()]);
        let squares = squarer.square(session, Tensor::new(&shape, rows))?.bytes();
        let squares = squares.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it));
        Arc::make_mut(&mut self.sums).iter_mut().zip(squares).for_each(|(sum, it)| *sum += it);
        Ok(())
    }

    /// Says whether they tell anything.
    pub fn finish(&mut self, squarer: &mut Squarer, session: &mut Session) -> Result<bool> {
        if !self.samples.is_multiple_of(ROWS) && !self.waiting.is_empty() {
            self.flush(squarer, session)?;
        }
        self.waiting = Vec::new();
        let total = self.sums.iter().map(|it| it.abs()).sum::<f32>();
        Ok(total.is_finite() && total > 0.0)
    }

    pub fn parts(&self) -> Vec<Part<'_>> {
        let groups = self.channels.chunks(self.channels.len() / self.groups);
        let pairs = groups.flat_map(|channels| {
            self.inputs.chunks(self.width).map(move |inputs| (inputs, channels))
        });
        let parts = self.sums.chunks(self.width * self.width).zip(pairs);
        parts.map(|(moments, (inputs, channels))| Part { moments, inputs, channels }).collect()
    }

    /// Adds to each weight's importance the mean square of its input, with a mean of 1.
    pub fn add_importance(&self, importance: &mut [f32]) {
        let parts = self.parts();
        let own = |part: &Part, input: usize| part.moments[input * (self.width + 1)];
        let total: f32 =
            parts.iter().flat_map(|it| (0..it.inputs.len()).map(move |at| own(it, at))).sum();
        let mean = total / (self.groups * self.inputs.len()) as f32;
        for part in &parts {
            let shares = Vec::from_iter((0..part.inputs.len()).map(|at| own(part, at) / mean));
            for channel in part.channels {
                part.inputs
                    .iter()
                    .zip(&shares)
                    .for_each(|(at, share)| importance[channel + at] += share);
            }
        }
    }
}

/// In the order of the weights: by channel, then by tap.
fn read_patch(
    conv: Conv,
    (image, size): (&[f32], [usize; 2]),
    place: [usize; 2],
    patch: &mut Vec<f32>,
) {
    let (window, [tall, wide]) = (conv.window, conv.window.kernel);
    let pixel = |tap: usize| {
        let y = window.pixel(0, place[0], tap / wide, size[0])?;
        Some(y * size[1] + window.pixel(1, place[1], tap % wide, size[1])?)
    };
    let pixels = Vec::from_iter((0..tall * wide).map(pixel));
    patch.clear();
    for plane in image.chunks(size[0] * size[1]) {
        patch.extend(pixels.iter().map(|it| it.map_or(0.0, |at| plane[at])));
    }
}
