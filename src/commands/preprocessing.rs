//! The flags that say how an image is read, and overrule a model's card.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::exit::usage;
use super::flags::{count, finite, one_of, positive};
use crate::data::{files, read_limited};
use crate::formats::card;
use crate::model::Interpolation::{self, Bicubic, Bilinear, Lanczos};
use crate::model::{Card, Fit, ImagePreprocessing, Resize, Stored};
use crate::report::text::counted;
use crate::runtime::graph::Dim;

#[derive(Args)]
#[command(next_help_heading = "Preprocessing")]
pub struct Preprocessing {
    /// Resize the shorter side to N, or both to HxW
    #[arg(long, value_name = "N|HxW", value_parser = size)]
    pub resize: Option<Resize>,

    /// Then keep the centre [default: the model's size]
    #[arg(long, value_name = "N|HxW", value_parser = |text: &str| size(text).map(Resize::least))]
    pub crop: Option<[usize; 2]>,

    /// bilinear, bicubic or lanczos [default: bilinear]
    #[arg(long, value_name = "NAME", ignore_case = true, hide_possible_values = true)]
    #[arg(value_parser = one_of(["bilinear", "bicubic", "lanczos"], [Bilinear, Bicubic, Lanczos]))]
    pub interpolation: Option<Interpolation>,

    /// Subtract this from pixels, which run from 0 to 1.
    ///
    /// Give one value, or one for each channel with commas between.
    #[arg(long, value_name = "X", value_delimiter = ',', value_parser = finite)]
    #[arg(allow_hyphen_values = true)]
    pub mean: Vec<f64>,

    /// Then divide by this.
    ///
    /// Give one value, or one for each channel with commas between.
    #[arg(long, value_name = "X", value_delimiter = ',', value_parser = positive)]
    pub std: Vec<f64>,

    /// Name the classes, one on each line of FILE
    #[arg(long, value_name = "FILE")]
    pub labels: Option<PathBuf>,
}

fn size(text: &str) -> Result<Resize, String> {
    let sides = text.split(['x', 'X', '×']).map(|side| count(side.trim()).ok());
    match sides.collect::<Vec<_>>()[..] {
        [Some(side)] => Ok(Resize::ShorterSide(side)),
        [Some(height), Some(width)] => Ok(Resize::Exact([height, width])),
        _ => Err("it must be a number of pixels, or a height and a width such as 480x640".into()),
    }
}

impl Preprocessing {
    pub fn is_of_images(&self) -> bool {
        self.resize.is_some()
            || self.crop.is_some()
            || self.interpolation.is_some()
            || self.mean.len() + self.std.len() > 0
    }

    pub fn apply(&self, card: &mut Card) -> Result<()> {
        if let Some(image) = &mut card.image {
            self.apply_geometry(image)?;
            self.apply_levels(image)?;
        }
        self.apply_labels(card)
    }

    pub fn apply_labels(&self, card: &mut Card) -> Result<()> {
        if let Some(path) = &self.labels {
            let labels = read_limited(path).and_then(|it| files::parse_labels(&it));
            card.labels = labels.with_context(|| path.display().to_string())?;
        }
        Ok(())
    }

    pub fn apply_geometry(&self, image: &mut ImagePreprocessing) -> Result<()> {
        let own_size = [image.height, image.width];
        ([image.height, image.width], image.fit) = match (self.resize, self.crop) {
            (None, None) => (own_size, image.fit),
            (None, Some(crop)) => (crop, Fit::imagenet(crop)),
            (Some(Resize::Exact(size)), None) => (size, Fit::Stretch),
            (Some(resize), crop) => (crop.unwrap_or(own_size), Fit::Crop { resize }),
        };
        image.interpolation = self.interpolation.unwrap_or(image.interpolation);
        card::check_image(image)
            .map_err(|cause| usage(format!("{cause}; change --resize or --crop")))
    }

    pub fn apply_levels(&self, image: &mut ImagePreprocessing) -> Result<()> {
        for (flag, given, stored) in
            [("--mean", &self.mean, &mut image.mean), ("--std", &self.std, &mut image.std)]
        {
            match given[..] {
                [] => {}
                [value] => stored.fill(value),
                _ if given.len() == stored.len() => stored.clone_from(given),
                _ => {
                    let (values, channels) = (given.len(), stored.len());
                    return Err(usage(format!(
                        "{flag} has {values} values; give one, or one per channel ({channels})"
                    )));
                }
            }
        }
        let overflows =
            |(mean, std): &(&f64, &f64)| (1.0 + mean.abs()) / *std > f64::from(f32::MAX);
        match image.mean.iter().zip(&image.std).find(overflows) {
            Some((mean, std)) => Err(usage(format!(
                "a mean of {mean:?} and a deviation of {std:?} make pixels too large for f32; give a larger --std"
            ))),
            None => Ok(()),
        }
    }

    /// As [`Self::check_labels`], if the graph states how many classes it has.
    pub fn check_labels_of(&self, model: &Stored) -> Result<()> {
        match model.graph.as_ref().and_then(|it| it.outputs.first()?.dims().last()) {
            Some(&Dim::Fixed(classes)) => self.check_labels(&model.card, classes),
            _ => Ok(()),
        }
    }

    /// Fails if `--labels` does not name each of a model's classes.
    pub fn check_labels(&self, card: &Card, classes: usize) -> Result<()> {
        let (Some(path), labels) = (&self.labels, card.labels.len()) else { return Ok(()) };
        ensure!(
            labels == classes,
            "{}: it holds {}, but the model has {classes} classes; write one on each line",
            path.display(),
            counted(labels, "label", "labels")
        );
        Ok(())
    }
}

/// The flags that ask for `image`.
pub fn as_flags(image: &ImagePreprocessing) -> String {
    let size = format!("{}x{}", image.height, image.width);
    let geometry = match image.fit {
        Fit::Crop { resize: Resize::ShorterSide(side) } => format!("{side} --crop {size}"),
        Fit::Crop { resize: Resize::Exact([height, width]) } => {
            format!("{height}x{width} --crop {size}")
        }
        Fit::Stretch | Fit::Glyph => size,
    };
    let interpolation = format!("{:?}", image.interpolation).to_lowercase();
    let [mean, std] = [&image.mean, &image.std]
        .map(|values| values.iter().map(f64::to_string).collect::<Vec<_>>().join(","));
    format!("--resize {geometry} --interpolation {interpolation} --mean {mean} --std {std}")
}
