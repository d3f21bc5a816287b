//! How a repository's images are read: as transformers' processors do it, or as timm's transforms.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::Folder;
use crate::formats::card::check_image;
use crate::model::{Fit, ImagePreprocessing, Interpolation, Resize, Resizer, Settings};

const PROCESSOR: &str = "preprocessor_config.json";
/// From this size on, ConvNext's processor stretches an image in place of cropping it.
const STRETCHED_SIDE: usize = 384;

#[derive(Deserialize)]
struct Timm {
    input_size: [usize; 3],
    interpolation: Option<Interpolation>,
    crop_pct: Option<f64>,
    crop_mode: Option<String>,
    mean: Vec<f64>,
    std: Vec<f64>,
}

#[derive(Deserialize)]
struct Processor {
    image_processor_type: Option<String>,
    feature_extractor_type: Option<String>,
    do_resize: Option<bool>,
    size: Option<Size>,
    resample: Option<u8>,
    crop_pct: Option<f64>,
    do_center_crop: Option<bool>,
    crop_size: Option<Size>,
    do_rescale: Option<bool>,
    rescale_factor: Option<f64>,
    do_normalize: Option<bool>,
    image_mean: Option<Levels>,
    image_std: Option<Levels>,
    do_pad: Option<bool>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "a size must be a number, a height and a width, or a shortest_edge")]
enum Size {
    Side(usize),
    Both { height: usize, width: usize },
    Shorter { shortest_edge: usize, longest_edge: Option<usize> },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a mean or a deviation must be a number, or a list of them")]
enum Levels {
    All(f64),
    Each(Vec<f64>),
}

/// `None` if the repository does not say.
pub fn preprocessing(
    folder: &mut Folder,
    config: &Value,
    family: &Settings,
) -> Result<Option<ImagePreprocessing>> {
    let (name, image) = match (config.get("pretrained_cfg"), folder.json(PROCESSOR)?) {
        (Some(timm), _) => {
            ("pretrained_cfg", Timm::deserialize(timm).map_err(Into::into).and_then(Timm::settle))
        }
        (None, Value::Null) => return Ok(None),
        (None, it) => (
            PROCESSOR,
            Processor::deserialize(it).map_err(Into::into).and_then(|it| it.settle(family)),
        ),
    };
    image.and_then(|it| check_image(&it).map(|()| Some(it))).context(name)
}

impl Timm {
    fn settle(self) -> Result<ImagePreprocessing> {
        let Self { input_size: [channels, height, width], mean, std, .. } = self;
        let larger =
            [height, width].map(|it| (it as f64 / self.crop_pct.unwrap_or(0.875)) as usize);
        let resize = match self.crop_mode.as_deref().unwrap_or("center") {
            "center" if height == width => Resize::ShorterSide(larger[0]),
            "squash" => Resize::Exact(larger),
            other => bail!("crop_mode {other:?} is not supported at {height} × {width}"),
        };
        let (fit, interpolation) =
            (Fit::Crop { resize }, self.interpolation.unwrap_or(Interpolation::Bicubic));
        Ok(ImagePreprocessing {
            channels,
            height,
            width,
            fit,
            interpolation,
            resizer: Resizer::Timm,
            mean,
            std,
        })
    }
}

impl Size {
    fn resize(self) -> Result<Resize> {
        Ok(match self {
            Self::Side(side) => Resize::Exact([side; 2]),
            Self::Both { height, width } => Resize::Exact([height, width]),
            Self::Shorter { shortest_edge, longest_edge: None } => {
                Resize::ShorterSide(shortest_edge)
            }
            Self::Shorter { .. } => bail!("longest_edge is not supported"),
        })
    }
}

impl Processor {
    fn settle(self, family: &Settings) -> Result<ImagePreprocessing> {
        let usual = family.get("image_processor_type").and_then(Value::as_str);
        let kind = self
            .image_processor_type
            .as_deref()
            .or(self.feature_extractor_type.as_deref())
            .or(usual)
            .unwrap_or("ViT");
        let is_convnext = kind.starts_with("ConvNext");
        ensure!(is_convnext || kind.starts_with("ViT"), "{kind} is not supported");
        ensure!(
            self.do_resize != Some(false) && self.do_pad != Some(true),
            "images must be resized, and not padded"
        );
        let size = self
            .size
            .unwrap_or(Size::Side(if is_convnext { STRETCHED_SIDE } else { 224 }))
            .resize()?;
        let crop = self
            .crop_size
            .filter(|_| self.do_center_crop == Some(true))
            .map(Size::resize)
            .transpose()?;
        let ([height, width], fit) = match (size, crop) {
            (_, None) if is_convnext && size.least()[0] < STRETCHED_SIDE => {
                let side = (size.least()[0] as f64 / self.crop_pct.unwrap_or(0.875)) as usize;
                (size.least(), Fit::Crop { resize: Resize::ShorterSide(side) })
            }
            (_, None) if is_convnext => (size.least(), Fit::Stretch),
            (Resize::Exact(size), None) => (size, Fit::Stretch),
            (resize, Some(crop)) if !is_convnext => (crop.least(), Fit::Crop { resize }),
            _ => bail!("that mix of size and crop_size is not supported"),
        };
        let interpolation = match self.resample.unwrap_or(if is_convnext { 3 } else { 2 }) {
            1 => Interpolation::Lanczos,
            2 => Interpolation::Bilinear,
            3 => Interpolation::Bicubic,
            other => bail!("resample {other} is not supported"),
        };
        let channels =
            family.get("num_channels").and_then(Value::as_u64).unwrap_or(3).min(4) as usize;
        // The card's levels run from 0 to 1, whatever the processor's do.
        let top = 255.0
            * if self.do_rescale == Some(false) {
                1.0
            } else {
                self.rescale_factor.unwrap_or(1.0 / 255.0)
            };
        let [mean, std] =
            [(self.image_mean, 0.0), (self.image_std, 1.0)].map(|(given, neutral)| {
                let levels = match given.unwrap_or(Levels::All(0.5)) {
                    _ if self.do_normalize == Some(false) => vec![neutral; channels],
                    Levels::All(level) => vec![level; channels],
                    Levels::Each(levels) => levels,
                };
                levels.into_iter().map(|it| it / top).collect()
            });
        Ok(ImagePreprocessing {
            channels,
            height,
            width,
            fit,
            interpolation,
            resizer: Resizer::Transformers,
            mean,
            std,
        })
    }
}
