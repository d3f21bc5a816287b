//! Labelled images, held in memory as bytes.

use std::fmt;

use anyhow::{Result, ensure};
use bytes::Bytes;

use super::glyph;
use crate::model::{Fit, ImagePreprocessing};
use crate::runtime::tensor::{DType, Tensor};

/// At least one sample, all of the same shape, each with a class.
#[derive(Clone, PartialEq, Eq)]
pub struct ImageSet {
    sample_shape: [usize; 3],
    pixels: Bytes,
    classes: Vec<u8>,
}

impl ImageSet {
    /// `pixels` holds one sample after another, each as channels × height × width.
    pub fn new(sample_shape: [usize; 3], pixels: Vec<u8>, classes: Vec<u8>) -> Result<Self> {
        ensure!(!classes.is_empty(), "there are no samples");
        ensure!(!sample_shape.contains(&0), "images of shape {sample_shape:?} have no pixels");
        ensure!(
            sample_shape.into_iter().try_fold(classes.len(), usize::checked_mul)
                == Some(pixels.len()),
            "{} bytes are not {} images of shape {sample_shape:?}",
            pixels.len(),
            classes.len()
        );
        Ok(Self { sample_shape, pixels: pixels.into(), classes })
    }

    #[expect(clippy::len_without_is_empty, reason = "a data set is never empty")]
    pub fn len(&self) -> usize {
        self.classes.len()
    }

    /// Channels, height and width.
    pub fn sample_shape(&self) -> [usize; 3] {
        self.sample_shape
    }

    /// One more than the highest class.
    pub fn class_count(&self) -> usize {
        usize::from(self.classes.iter().copied().fold(0, u8::max)) + 1
    }

    pub fn pixels(&self, index: usize) -> &[u8] {
        let size: usize = self.sample_shape.iter().product();
        &self.pixels[index * size..][..size]
    }

    /// `[samples, channels, height, width]`.
    pub fn tensor(&self) -> Tensor {
        let shape = [&[self.len()], &self.sample_shape[..]].concat();
        Tensor::from_bytes(DType::U8, &shape, self.pixels.clone()).expect("the size was checked")
    }

    pub fn class(&self, index: usize) -> usize {
        self.classes[index].into()
    }

    /// How to make an image file resemble these samples, and standardise it.
    pub fn preprocessing(&self) -> ImagePreprocessing {
        let mut levels = Levels::new(self.sample_shape);
        levels.add(&self.pixels);
        let [mean, std] = levels.mean_and_deviation();
        let fit = if self.holds_glyphs() { Fit::Glyph } else { Fit::Stretch };
        ImagePreprocessing { mean, std, ..ImagePreprocessing::plain(self.sample_shape, fit) }
    }

    /// Whether nine in ten of a few hundred evenly spaced samples are framed as MNIST's are.
    fn holds_glyphs(&self) -> bool {
        let [channels, _, width] = self.sample_shape;
        let probes = (0..self.len()).step_by(self.len().div_ceil(200));
        let framed = probes.clone().filter(|&index| glyph::is_framed(self.pixels(index), width));
        channels == 1 && framed.count() * 10 >= probes.len() * 9
    }
}

/// Sums over images, for each channel.
pub struct Levels {
    plane: usize,
    /// The count of bytes, their sum, and that of their squares.
    sums: Vec<[u64; 3]>,
}

impl Levels {
    pub fn new([channels, height, width]: [usize; 3]) -> Self {
        Self { plane: height * width, sums: vec![[0; 3]; channels] }
    }

    pub fn add(&mut self, images: &[u8]) {
        for (plane, channel) in images.chunks(self.plane).zip((0..self.sums.len()).cycle()) {
            // Sums in 32 bits vectorise well, and 65,536 squared bytes just fit.
            for run in plane.chunks(1 << 16) {
                let (sum, squares) = run.iter().fold((0u32, 0u32), |(sum, squares), &byte| {
                    let value = u32::from(byte);
                    (sum.wrapping_add(value), squares.wrapping_add(value * value))
                });
                let more = [run.len() as u64, sum.into(), squares.into()];
                self.sums[channel].iter_mut().zip(more).for_each(|(total, more)| *total += more);
            }
        }
    }

    /// On a scale of 0 to 1, to four places.
    pub fn mean_and_deviation(&self) -> [Vec<f64>; 2] {
        let pairs = self.sums.iter().map(|sums| {
            let [count, sum, squares] = sums.map(|it| it as f64);
            let mean = sum / count;
            let deviation = (squares / count - mean * mean).max(0.0).sqrt();
            let [mean, deviation] =
                [mean, deviation].map(|level| (level / 255.0 * 1e4).round() / 1e4);
            // A constant channel must not become a division by zero.
            (mean, if deviation > 0.0 { deviation } else { 1.0 })
        });
        pairs.unzip::<_, _, Vec<_>, Vec<_>>().into()
    }
}

impl fmt::Debug for ImageSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "ImageSet({} samples of {:?})", self.len(), self.sample_shape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_channel_is_measured_apart() {
        let data =
            ImageSet::new([2, 1, 2], vec![0, 255, 51, 51, 0, 0, 51, 51], vec![4, 1]).unwrap();
        assert_eq!((data.len(), data.class_count(), data.class(1)), (2, 5, 1));
        assert_eq!(data.pixels(1), [0, 0, 51, 51]);
        let preprocessing = data.preprocessing();
        assert_eq!(preprocessing.mean, [0.25, 0.2]);
        assert_eq!(preprocessing.std, [0.433, 1.0]);
    }

    #[test]
    fn large_white_images_do_not_overflow_the_sums() {
        let data = ImageSet::new([1, 300, 300], vec![255; 90_000], vec![0]).unwrap();
        let preprocessing = data.preprocessing();
        assert_eq!((preprocessing.mean[0], preprocessing.std[0]), (1.0, 1.0));
    }

    #[test]
    fn pictures_that_fill_the_frame_are_stretched() {
        let data = ImageSet::new([1, 28, 28], vec![200; 784], vec![0]).unwrap();
        assert_eq!(data.preprocessing().fit, Fit::Stretch);
    }

    #[test]
    fn sizes_that_disagree_are_refused() {
        assert!(ImageSet::new([1, 2, 2], vec![0; 7], vec![0, 1]).is_err());
        assert!(ImageSet::new([1, 2, 2], vec![], vec![]).is_err());
        assert!(ImageSet::new([1, 0, 2], vec![], vec![0]).is_err());
        assert!(ImageSet::new([usize::MAX, 2, 2], vec![0], vec![0]).is_err());
    }
}
