//! Settles the size at which a network sees images.

use anyhow::{Result, ensure};

use super::{Probe, Start, Wanted};
use crate::commands::input::Network;
use crate::commands::preprocessing::as_flags;
use crate::data::{Pictures, Unit};
use crate::formats::wording::some_of;
use crate::infer::{input_shape, vision};
use crate::model::{Card, Fit, ImagePreprocessing, Model};
use crate::runtime::program::Type;
use crate::runtime::tensor::DType;

impl Start<'_> {
    pub(super) fn for_pictures(&mut self, pictures: &Pictures) -> Result<(Model, Wanted, Probe)> {
        let ([name, data], classes) = (self.names, pictures.classes.names.len());
        ensure!(
            classes > 1,
            "{data}: all the labels are {}, so there is nothing to learn",
            pictures.classes.names[0]
        );
        if pictures.set().is_none() {
            self.listener.note(format!("The classes are {}", some_of(&pictures.classes.names)));
        }
        let (mut image, inputs) = (pictures.own_preprocessing(), self.declared_inputs()?);
        let takes_own = pictures.set().is_some() && input_shape(&inputs, image.shape()).is_ok();
        match self.network {
            Network::Trained(model) if model.card.image.is_some() => {
                image = model.card.image.clone().unwrap_or(image)
            }
            Network::Trained(model) if !takes_own => {
                if let Some(usual) = model.graph.as_ref().and_then(vision::default_preprocessing) {
                    image = usual;
                    let mut shown = Card { image: Some(image.clone()), ..Card::default() };
                    self.args.preprocessing.apply(&mut shown)?;
                    self.listener.note(format!(
                        "{name} does not say how to read an image; using {}",
                        shown.image.as_ref().map(as_flags).unwrap_or_default()
                    ));
                }
            }
            // A flat input of another size is more likely a slip than a wish.
            _ if pictures.set().is_some() && inputs.iter().all(|it| it.dims().len() < 4) => {}
            _ => {
                if let Some([channels, height, width]) =
                    vision::image_shape(&inputs, image.shape()).filter(|&it| it != image.shape())
                {
                    let (mean, std) = (vec![0.0; channels], vec![1.0; channels]);
                    image = ImagePreprocessing {
                        channels,
                        height,
                        width,
                        fit: Fit::Stretch,
                        mean,
                        std,
                        ..image
                    };
                }
            }
        }
        let flags = &self.args.preprocessing;
        // A network that takes any size is made for the one that is asked for.
        if let (Some(resize), None, true) = (flags.resize, flags.crop, inputs.is_empty()) {
            [image.height, image.width] = resize.least();
        }
        flags.apply_geometry(&mut image)?;
        let [channels, height, width] = image.shape();
        if pictures.set().is_none_or(|it| it.sample_shape() != image.shape()) {
            let colours = if channels == 1 { "grey" } else { "colour" };
            self.listener
                .note(format!("The model sees each image at {height} × {width}, in {colours}"));
        }
        let sizes = [
            ("channels", channels),
            ("height", height),
            ("width", width),
            ("classes", classes),
            ("samples", pictures.count()),
        ];
        let mut model =
            self.model(&sizes, |source| Ok(vec![input_shape(&source.inputs()?, image.shape())?]))?;
        let probe = Probe {
            unit: Unit::Image,
            inputs: vec![Type::new(DType::U8, &[1, channels, height, width])],
        };
        (model.card.image, model.card.table, model.card.text) = (Some(image), None, None);
        Ok((model, Wanted::Classes(pictures.classes.clone()), probe))
    }
}
