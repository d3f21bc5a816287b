//! The card as JSON, as model files hold it. Only a card that is fit to use goes in or comes out.

use anyhow::{Result, ensure};

use crate::model::{Card, Feature, Fit, ImagePreprocessing};

/// Bounds the memory that a card can make preprocessing ask for.
const MAX_IMAGE_SIDE: usize = 8192;
pub const MAX_CONTEXT: usize = 1 << 16;

pub fn to_json(card: &Card) -> Result<String> {
    let json = serde_json::to_string(card)?;
    // JSON turns NaN and infinity into `null`, which would give a file that never opens.
    from_json(&json)?;
    Ok(json)
}

pub fn from_json(json: &str) -> Result<Card> {
    let card: Card = serde_json::from_str(json)?;
    if let Some(image) = &card.image {
        check_image(image)?;
    }
    if let Some(table) = &card.table {
        let scales = table
            .features
            .iter()
            .filter_map(|it| if let Feature::Number(it) = it { Some(it) } else { None });
        ensure!(
            scales.chain(table.target.scales()).all(|it| it.std > 0.0),
            "each column's std must be positive"
        );
        ensure!(
            table.width() > 0 && !table.target.columns().is_empty(),
            "its table has no columns"
        );
    }
    if let Some(text) = card.text {
        ensure!(
            (1..=MAX_CONTEXT).contains(&text.context),
            "the context must be from 1 to {MAX_CONTEXT}"
        );
    }
    if let Some(language) = &card.language {
        ensure!(language.context > 0, "the context is 0");
    }
    if let Some(recipe) = &card.training {
        ensure!(recipe.batch_size > 0, "the batch size is 0");
    }
    Ok(card)
}

pub fn check_image(image: &ImagePreprocessing) -> Result<()> {
    let ImagePreprocessing { channels, height, width, mean, std, .. } = image;
    ensure!(matches!(channels, 1 | 3), "images have {channels} channels, not 1 or 3");
    ensure!(
        [height, width].iter().all(|side| (1..=MAX_IMAGE_SIDE).contains(side)),
        "images are {height} × {width}, but each side must be from 1 to {MAX_IMAGE_SIDE}"
    );
    ensure!(
        mean.len() == *channels && std.len() == *channels,
        "mean {mean:?} and std {std:?} must each have one value per channel, which is {channels}"
    );
    ensure!(std.iter().all(|&value| value > 0.0), "std {std:?} must be positive");
    if let Fit::Crop { resize } = image.fit {
        let [least_height, least_width] = resize.least();
        ensure!(
            least_height >= *height && least_width >= *width,
            "images resized to {least_height} × {least_width} are too small to crop to {height} × {width}"
        );
        ensure!(
            least_height.max(least_width) <= 2 * MAX_IMAGE_SIDE,
            "images cannot be resized to {least_height} × {least_width}"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Recipe;

    const GREY: &str =
        r#"{"image":{"channels":1,"height":28,"width":20,"fit":"glyph","mean":[0.1],"std":[0.3]}}"#;

    #[test]
    fn unusable_preprocessing_is_refused() {
        assert_eq!(from_json(GREY).unwrap().image.unwrap().width, 20);
        for (good, bad, expected) in [
            (":1,", ":0,", "0 channels"),
            (":1,", ":3,", "one value per channel"),
            ("28", "0", "0 × 20"),
            ("20", "4000000000", "28 × 4000000000"),
            ("[0.1]", "[]", "one value per channel"),
            ("0.3", "0", "positive"),
            ("0.3", "1e999", "out of range"),
            ("glyph", "pad", "unknown variant"),
            (r#""glyph""#, r#"{"crop":{"resize":24}}"#, "too small"),
        ] {
            let error = from_json(&GREY.replace(good, bad)).unwrap_err().to_string();
            assert!(error.contains(expected), "{expected}: {error}");
        }
    }

    #[test]
    fn a_card_that_would_not_open_is_not_written() {
        let recipe = Recipe { label_smoothing: f64::NAN, ..Recipe::default() };
        assert!(to_json(&Card { training: Some(recipe), ..Card::default() }).is_err());
    }
}
