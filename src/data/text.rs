//! A text as tokens, and as passages to learn from. Without a tokenizer, a token is a byte of UTF-8.

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;

use super::tokens::Tokenizer;
use super::{Column, Dataset, Unit};
use crate::model::{Card, Model};
use crate::runtime::graph::{Dim, ValueInfo};
use crate::runtime::tensor::{DType, Layout, Tensor};

/// The tokens that a model with a tokenizer is scored on at a time, unless its card says.
const USUAL_PASSAGE: usize = 512;

/// The one input of a model of text.
pub fn input_of(inputs: &[ValueInfo]) -> Result<&ValueInfo> {
    let takes_ids =
        |it: &&ValueInfo| !it.dtype.is_float() && it.shape.as_ref().is_none_or(|it| it.len() == 2);
    let only = inputs.first().filter(takes_ids).filter(|_| inputs.len() == 1);
    only.context("a model of text takes one input, of integers of shape [N, length]")
}

pub fn fixed_length(input: &ValueInfo) -> Option<usize> {
    if let Some(&Dim::Fixed(length)) = input.dims().get(1) { Some(length) } else { None }
}

/// Its ids, as a vector.
pub fn tokens_of(text: &Bytes, card: &Card) -> Result<Tensor> {
    let Some(language) = &card.language else {
        return Tensor::from_bytes(DType::U8, &[text.len()], text.clone());
    };
    let ids = Tokenizer::new(language)?.encode(str::from_utf8(text)?)?.ids;
    Ok(Tensor::new(&[ids.len()], ids))
}

/// Passages end to end, each with the tokens that follow its own as the target.
pub fn dataset(text: &Bytes, model: &Model) -> Result<Dataset> {
    let (context, unit) = match (model.card.generating(), model.card.text) {
        (Some(it), _) => (it.passage.unwrap_or(USUAL_PASSAGE).min(it.context), "tokens"),
        (_, Some(window)) => (window.context, "bytes"),
        _ if model.card.language.is_some() => bail!(
            "it is a plain text, but the model does not write text; give it a table of texts and their classes"
        ),
        _ => bail!("it is a text, but the model was not trained on one; give it tensors"),
    };
    let (input, all) = (input_of(&model.graph()?.inputs)?, tokens_of(text, &model.card)?);
    let context = fixed_length(input).unwrap_or(context.min(all.count().saturating_sub(1))).max(1);
    let count = all.count().saturating_sub(1) / context;
    ensure!(count > 0, "the text has {} {unit}, but a passage needs {}", all.count(), context + 1);
    let passages = |offset, dtype| {
        Column::Rows(all.view(Layout { offset, ..Layout::row_major(&[count, context]) }), dtype)
    };
    Ok(Dataset {
        columns: vec![passages(0, input.dtype), passages(1, DType::F32)],
        unit: Unit::Passage,
        classes: all.runs().flatten().map(|it| it as usize + 1).max(),
    })
}

/// The tokens of a text that come after its last whole passage, and their targets. Both are one row.
pub fn remainder(data: &Dataset) -> Option<[Tensor; 2]> {
    let Column::Rows(passages, dtype) =
        data.columns.first().filter(|_| data.unit == Unit::Passage)?
    else {
        return None;
    };
    let (done, all) = (passages.count(), passages.stored_count());
    let row = |offset| passages.view(Layout { offset, ..Layout::row_major(&[1, all - done - 1]) });
    (all > done + 1).then(|| [row(done).cast(*dtype), row(done + 1)])
}
