//! The card: what it takes to use a model, beyond its graph and tensors.
//!
//! The serialised names here and in the recipe are part of the model file's format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Language, Purpose, Recipe};

/// Named constants, as a `config.json` or a `@config` holds them.
pub type Settings = serde_json::Map<String, serde_json::Value>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Card {
    /// How an image file becomes the graph's input.
    pub image: Option<ImagePreprocessing>,
    /// How a row of a table does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub table: Option<TableEncoding>,
    /// Set if it predicts the next byte of a text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<TextWindow>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub language: Option<Language>,
    /// What a family's program was filled in with to give the graph, if one was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub family: Option<Settings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sampling: Option<Sampling>,
    /// The name of each class, in the order of the first output's last axis.
    pub labels: Vec<String>,
    /// The built-in data set that the model was trained on, if it was.
    pub dataset: Option<String>,
    /// How the model was trained, or how its source asks to be.
    pub training: Option<Recipe>,
    /// Free-form description.
    pub metadata: BTreeMap<String, String>,
}

impl Card {
    /// Its language, if it writes in tokens.
    pub fn generating(&self) -> Option<&Language> {
        self.language.as_ref().filter(|it| it.purpose == Purpose::Generation)
    }

    /// Whether its data sets are tables: of features, or of texts and their classes.
    pub fn expects_table(&self) -> bool {
        self.table.is_some() || (self.language.is_some() && self.generating().is_none())
    }

    /// A class with no name goes by its number.
    pub fn label(&self, class: usize) -> String {
        self.labels.get(class).cloned().unwrap_or_else(|| class.to_string())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableEncoding {
    /// In the order of the model's input.
    pub features: Vec<Feature>,
    pub target: TableTarget,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Feature {
    /// One value, which is 0 for an empty cell.
    Number(Scaled),
    /// A value for each category: 1 for the cell's own, and otherwise 0.
    Category { column: String, categories: Vec<String> },
}

/// The model sees or gives `(number - mean) / std`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scaled {
    pub column: String,
    pub mean: f64,
    pub std: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TableTarget {
    /// The column that holds one of the card's labels.
    Class(String),
    Numbers(Vec<Scaled>),
}

impl Feature {
    pub fn column(&self) -> &str {
        match self {
            Self::Number(Scaled { column, .. }) | Self::Category { column, .. } => column,
        }
    }

    pub fn width(&self) -> usize {
        if let Self::Category { categories, .. } = self { categories.len() } else { 1 }
    }
}

impl TableEncoding {
    pub fn width(&self) -> usize {
        self.features.iter().map(Feature::width).sum()
    }
}

impl TableTarget {
    pub fn columns(&self) -> Vec<&str> {
        match self {
            Self::Class(column) => vec![column],
            Self::Numbers(all) => all.iter().map(|it| &*it.column).collect(),
        }
    }

    /// Empty for a class.
    pub fn scales(&self) -> &[Scaled] {
        if let Self::Numbers(all) = self { all } else { &[] }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TextWindow {
    /// The most bytes that the model sees at once.
    pub context: usize,
}

/// How a model asks for its next token to be drawn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sampling {
    pub temperature: Option<f64>,
    pub top_k: Option<usize>,
    pub top_p: Option<f64>,
    pub max_tokens: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repetition_penalty: Option<f64>,
}

/// An image is fitted to `height` × `width`; each byte then becomes `(byte / 255 - mean) / std`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImagePreprocessing {
    pub channels: usize,
    pub height: usize,
    pub width: usize,
    pub fit: Fit,
    #[serde(default, skip_serializing_if = "Interpolation::is_default")]
    pub interpolation: Interpolation,
    #[serde(default, skip_serializing_if = "Resizer::is_default")]
    pub resizer: Resizer,
    /// One value per channel.
    pub mean: Vec<f64>,
    /// One value per channel.
    pub std: Vec<f64>,
}

impl ImagePreprocessing {
    /// With the usual filter, and levels that stay from 0 to 1.
    pub fn plain([channels, height, width]: [usize; 3], fit: Fit) -> Self {
        let (interpolation, resizer) = Default::default();
        let (mean, std) = (vec![0.0; channels], vec![1.0; channels]);
        Self { channels, height, width, fit, interpolation, resizer, mean, std }
    }

    pub fn shape(&self) -> [usize; 3] {
        [self.channels, self.height, self.width]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fit {
    /// Find one written character and frame it as MNIST does: light on black, scaled and centred.
    Glyph,
    /// Resize the whole picture.
    Stretch,
    /// Resize, then keep the centre.
    Crop { resize: Resize },
}

impl Fit {
    /// ImageNet's way to get images of this size: a square is the middle 224 of 256 pixels.
    pub fn imagenet([height, width]: [usize; 2]) -> Self {
        let resize = Resize::ShorterSide(height * 256 / 224);
        if height == width { Self::Crop { resize } } else { Self::Stretch }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Resize {
    /// The proportions stay.
    ShorterSide(usize),
    /// Height and width.
    Exact([usize; 2]),
}

impl Resize {
    /// The least height and width that a resized picture can have.
    pub fn least(self) -> [usize; 2] {
        match self {
            Self::ShorterSide(side) => [side; 2],
            Self::Exact(size) => size,
        }
    }
}

/// The filter that resizes, by Pillow's name for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Interpolation {
    #[default]
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Interpolation {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// Whose rounding the resizing and the cropping follow. The last two drop an alpha channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Resizer {
    /// Pillow under torchvision's transforms.
    #[default]
    Pillow,
    /// The same.
    Timm,
    /// PyTorch's filters for bytes, and a crop that starts at the earlier of two pixels.
    Transformers,
}

impl Resizer {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}
