//! Other runtimes do not read a model's card, so `convert` tells it in words.

use crate::model::{Fit, Stored};
use crate::report::text::printable;

/// What another runtime must do to the input, in lines that each start with a line break.
pub fn of(model: &Stored) -> Option<String> {
    if let Some(table) = &model.card.table {
        let back = if table.target.scales().is_empty() {
            ""
        } else {
            "\n  3. multiply each output by its std, and add its mean"
        };
        return Some(format!(
            "\nAnother runtime must prepare each row itself:\n  1. give a number as (number - mean) / std, or 0 if it is missing\n  \
             2. give a word as a 1 at its lower-case place among the categories, and 0 at the others{back}\n\
             The columns, in order, are in the file's metadata, under shrew.card."
        ));
    }
    if model.card.language.as_ref().is_some_and(|it| it.tokenizer.is_some()) {
        return Some("\nAnother runtime must tokenize each text itself, with the repository's tokenizer.json.".into());
    }
    if let Some(text) = model.card.text {
        return Some(format!(
            "\nIt takes up to {} bytes of UTF-8 as its token ids, and scores the byte after each.",
            text.context
        ));
    }
    let (image, input) = (model.card.image.as_ref()?, model.graph.as_ref()?.inputs.first()?);
    let (size, filter) = (
        format!("{} × {}", image.height, image.width),
        format!("{:?}", image.interpolation).to_lowercase(),
    );
    let geometry = match image.fit {
        Fit::Glyph => {
            format!("frame the character as MNIST does: light on black, centred in {size}")
        }
        Fit::Stretch => format!("resize it to {size} ({filter})"),
        Fit::Crop { resize } => format!(
            "resize it to at least {} × {} ({filter}), and keep the central {size}",
            resize.least()[0],
            resize.least()[1]
        ),
    };
    let (colours, mean, std) =
        (if image.channels == 1 { "grey" } else { "RGB" }, &image.mean, &image.std);
    Some(format!(
        "\nAnother runtime must prepare each image itself:\n  1. read it as {colours}\n  2. {geometry}\n  \
         3. compute (byte / 255 - mean) / std, with mean {mean:?} and std {std:?}\n  4. pass it as {}\n\
         This and the labels are in the file's metadata, under shrew.card.",
        printable(&input.to_string())
    ))
}
