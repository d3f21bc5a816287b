//! Any model that takes an image, and what its input should hold.

use anyhow::{Context, Result, bail};

use super::arrangement::Arrangement;
use super::batching;
use crate::model::{Fit, ImagePreprocessing, Model};
use crate::runtime::graph::{Dim, Graph, ValueInfo};
use crate::runtime::program::Type;
use crate::runtime::tensor::{DType, Tensor};

const IMAGENET_SIDE: usize = 224;
const IMAGENET_MEAN: [f64; 3] = [0.485, 0.456, 0.406];
const IMAGENET_STD: [f64; 3] = [0.229, 0.224, 0.225];

pub struct Vision<'a> {
    pub image: &'a ImagePreprocessing,
    model: &'a Model,
    input: ImageInput,
    arrangement: Arrangement,
    /// What each byte becomes, for each channel.
    levels: Vec<[f32; 256]>,
}

/// A model's one input, as floats with a batch axis whether or not it has those.
struct ImageInput {
    batched: ValueInfo,
    dtype: DType,
    has_batch_axis: bool,
}

impl ImageInput {
    fn of(inputs: &[ValueInfo]) -> Option<Self> {
        let [ValueInfo { name, dtype, shape }] = inputs else { return None };
        let mut dims = shape.clone().unwrap_or(vec![Dim::Unknown; 4]);
        let has_batch_axis = !matches!(dims[..], [Dim::Fixed(3), _, _] | [_, _, Dim::Fixed(3)]);
        if !has_batch_axis {
            dims.insert(0, Dim::Fixed(1));
        }
        let batched = ValueInfo { name: name.clone(), dtype: DType::F32, shape: Some(dims) };
        let takes_pixels = dtype.is_float() || *dtype == DType::U8;
        takes_pixels.then_some(Self { batched, dtype: *dtype, has_batch_axis })
    }

    /// Channels, height and width. What it leaves open is as `usual` has it.
    fn image_shape(&self, usual: [usize; 3]) -> Option<[usize; 3]> {
        let fixed = |dim: &Dim| if let Dim::Fixed(size) = dim { Some(*size) } else { None };
        let (channels, height, width) =
            match self.batched.dims().iter().map(fixed).collect::<Vec<_>>()[..] {
                [_, Some(channels @ (1 | 3)), height, width]
                | [_, height, width, Some(channels @ (1 | 3))] => (channels, height, width),
                [_, None, height, width] => (usual[0], height, width),
                [_, height @ Some(_), width @ Some(_)] => (1, height, width),
                [_, Some(count)] if count.isqrt().pow(2) == count => {
                    (1, Some(count.isqrt()), Some(count.isqrt()))
                }
                _ => return None,
            };
        Some([channels, height.unwrap_or(usual[1]), width.unwrap_or(usual[2])])
    }
}

/// That of the images which a model with these `inputs` takes: `own` if it can.
pub fn image_shape(inputs: &[ValueInfo], own: [usize; 3]) -> Option<[usize; 3]> {
    Arrangement::of(inputs, own)
        .ok()
        .map(|_| own)
        .or_else(|| ImageInput::of(inputs)?.image_shape(own))
}

/// For a model that does not say how to read an image: ImageNet's way, at the size of its input.
/// Grey images are only resized, and bytes are not normalised. `None` if it takes no image.
pub fn default_preprocessing(graph: &Graph) -> Option<ImagePreprocessing> {
    let input = ImageInput::of(&graph.inputs)?;
    let [channels, height, width] = input.image_shape([3, IMAGENET_SIDE, IMAGENET_SIDE])?;
    let fit = if channels == 3 { Fit::imagenet([height, width]) } else { Fit::Stretch };
    let mut image = ImagePreprocessing::plain([channels, height, width], fit);
    if channels == 3 && input.dtype.is_float() {
        (image.mean, image.std) = (IMAGENET_MEAN.into(), IMAGENET_STD.into());
    }
    Some(image)
}

impl<'a> Vision<'a> {
    pub fn new(model: &'a Model) -> Result<Self> {
        let graph = model.graph()?;
        let image = model.card.image.as_ref().context("it does not say how to read an image")?;
        let input = ImageInput::of(&graph.inputs).context("its input is not an image")?;
        let Ok(arrangement) = Arrangement::of(std::slice::from_ref(&input.batched), image.shape())
        else {
            let (height, width) = (image.height, image.width);
            bail!(
                "it takes {}, but the images come out {height}x{width}; give --crop the model's size",
                graph.inputs[0]
            );
        };
        let levels = image.mean.iter().zip(&image.std).map(|(&mean, &std)| {
            std::array::from_fn(|byte| (byte as f32 / 255.0 - mean as f32) / std as f32)
        });
        Ok(Self { image, model, input, arrangement, levels: levels.collect() })
    }

    /// Whether the input is the pixels themselves, so that `mean` and `std` play no part.
    pub fn takes_bytes(&self) -> bool {
        self.input.dtype == DType::U8
    }

    /// The only batch size that the model takes, if it is that strict.
    pub fn fixed_batch(&self) -> Option<usize> {
        match self.input.batched.dims()[0] {
            Dim::Fixed(size) => Some(size.max(1)),
            _ => None,
        }
    }

    /// How many of `samples` to run at once.
    pub fn batch_size(&self, samples: usize) -> usize {
        let one = Type::new(DType::F32, &self.image.shape());
        batching::size(self.model, self.input.batched.dims().first(), [one], samples)
    }

    /// Joins `samples` into the model's input, repeating them if they are fewer than `batch`.
    pub fn input(&self, batch: usize, samples: &[&[u8]]) -> Tensor {
        let [channels, height, width] = self.image.shape();
        let (shape, samples) =
            ([batch, channels, height, width], samples.iter().cycle().take(batch));
        let mut images = if self.takes_bytes() {
            Tensor::new(&shape, samples.flat_map(|it| it.iter().copied()).collect())
        } else {
            let mut values = Vec::with_capacity(shape.iter().product());
            for (plane, levels) in
                samples.flat_map(|it| it.chunks(height * width).zip(&self.levels))
            {
                values.extend(plane.iter().map(|&byte| levels[usize::from(byte)]));
            }
            Tensor::new(&shape, values)
        };
        if self.arrangement == Arrangement::ChannelsLast {
            images = images.view(images.layout().permuted(&[0, 2, 3, 1]));
        }
        let batch_axis = Vec::from_iter(self.input.has_batch_axis.then_some(batch));
        let shape = [batch_axis, self.arrangement.sample_shape(self.image.shape())].concat();
        let images = images.cast(self.input.dtype);
        Tensor::from_bytes(images.dtype(), &shape, images.bytes()).expect("the count is the same")
    }
}
