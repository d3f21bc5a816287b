//! A table of texts and their classes, for a model with a tokenizer.

use anyhow::{Context, Result, ensure};

use super::{Sheet, classes, warn_of_unanswered};
use crate::data::tokens::{Tokenizer, padded};
use crate::data::{Classes, Column, Dataset, Listener, Unit};
use crate::formats::wording::some_of;
use crate::model::{Model, Purpose, TableTarget};
use crate::runtime::tensor::Tensor;

const USUAL_TARGETS: [&str; 5] = ["label", "labels", "class", "target", "sentiment"];
/// Each text is filled to the length of the longest. This is 8 GiB of ids.
const MAX_TOKENS: usize = 1 << 30;

/// One column of texts, or two, and then that of the classes. Unless it is named, that is the one
/// with a usual name, or else the one with the shortest cells.
pub fn columns(sheet: &Sheet, target: Option<&str>, ignored: &[String]) -> Result<Vec<String>> {
    let ignored = ignored.iter().map(|it| sheet.find(it)).collect::<Result<Vec<_>>>()?;
    let length = |column: &usize| sheet.cells(*column).map(str::len).sum::<usize>();
    let mut kept =
        Vec::from_iter((0..sheet.names.len()).filter(|it| !ignored.contains(it) && length(it) > 0));
    let usual =
        kept.iter().copied().find(|&it| USUAL_TARGETS.contains(&&*sheet.names[it].to_lowercase()));
    let shortest = kept.iter().copied().min_by_key(length);
    let target = target
        .map(|it| sheet.find(it))
        .transpose()?
        .or(usual)
        .or(shortest)
        .context("every column is ignored")?;
    kept.retain(|&it| it != target && !super::fit::is_numeric(sheet.cells(it)));
    // Beside the longest, a column of single words holds ids or tags.
    let longest = kept.iter().copied().max_by_key(length);
    let is_prose = |cell: &&str| cell.contains(' ') || !cell.is_ascii();
    kept.retain(|&it| {
        Some(it) == longest || 2 * sheet.cells(it).filter(is_prose).count() > sheet.rows()
    });
    let mut names = Vec::from_iter(kept.into_iter().map(|it| sheet.names[it].clone()));
    ensure!(!names.is_empty(), "it has no column of texts besides {:?}", sheet.names[target]);
    ensure!(
        names.len() <= 2,
        "the model reads one text, or a pair, but {} are texts; leave some out with --ignore",
        some_of(&names)
    );
    names.push(sheet.names[target].clone());
    Ok(names)
}

/// The rows that have a class, all the classes, and that of each such row.
pub fn labelled(sheet: &Sheet, target: &str) -> Result<(Vec<usize>, Classes, Vec<usize>)> {
    let rows = sheet.answered(&TableTarget::Class(target.into()))?;
    let (found, class_of_each) = classes(sheet, target, &rows)?;
    Ok((rows, found, class_of_each))
}

pub fn dataset(sheet: &Sheet, model: &Model, listener: &mut dyn Listener) -> Result<Dataset> {
    let language = model.card.language.as_ref().filter(|it| it.purpose == Purpose::Classes);
    let language =
        language.context("only a model that gives each text one class can be scored on it; --lines gives its answers")?;
    let is_guessed = language.columns.len() < 2;
    let names = if is_guessed { columns(sheet, None, &[])? } else { language.columns.clone() };
    let (target, texts) = names.split_last().expect("there are two or more");
    if is_guessed {
        listener
            .note(format!("Taking {} for the text, and {target:?} for its class", some_of(texts)));
    }
    let texts = texts.iter().map(|it| sheet.find(it)).collect::<Result<Vec<_>>>()?;
    let ((rows, found, class_of_each), tokenizer) =
        (labelled(sheet, target)?, Tokenizer::new(language)?);
    let (mut all, mut cut) = (Vec::new(), 0);
    for &row in &rows {
        let cells = Vec::from_iter(texts.iter().map(|&it| sheet.cell(row, it)));
        let mut tokens = tokenizer.encode_texts(&cells, None)?;
        if tokens.ids.len() > language.context {
            (tokens, cut) = (tokenizer.encode_texts(&cells, Some(language.context))?, cut + 1);
        }
        all.push(tokens);
    }
    if cut > 0 {
        listener.warn(format!(
            "{cut} of {} texts are cut to the {} tokens that the model takes",
            rows.len(),
            language.context
        ));
    }
    warn_of_unanswered(sheet, &rows, &[target], listener);
    let (length, numbers) =
        (all.iter().map(|it| it.ids.len()).fold(1, usize::max), found.in_model(&model.card)?);
    ensure!(
        rows.len().saturating_mul(length) <= MAX_TOKENS,
        "{} texts of up to {length} tokens are over the limit of {MAX_TOKENS} tokens; take fewer rows, or shorten the longest",
        rows.len()
    );
    let targets =
        Tensor::new(&[rows.len()], class_of_each.iter().map(|&it| numbers[it] as f32).collect());
    let inputs = padded(&Vec::from_iter(&all), length, &model.graph()?.inputs)?;
    let columns = inputs.into_iter().chain([targets]).map(Column::of).collect();
    Ok(Dataset { columns, unit: Unit::Row, classes: numbers.iter().max().map(|it| it + 1) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_and_empty_columns_are_no_texts() {
        for (table, expected) in [
            ("id,note,kind,\nrow-1,it is good,y,\nrow-2,it is bad,n,\n", "note kind"),
            ("label,ask,reply\nyes,is it,it is\nno,何ですか,それではない\n", "ask reply label"),
        ] {
            let sheet = Sheet::parse(table).unwrap();
            assert_eq!(columns(&sheet, None, &[]).unwrap().join(" "), expected);
        }
    }
}
