//! Text files. For a model without a tokenizer, a token is a byte of UTF-8.

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;

use super::tokens::Tokenizer;
use super::{Column, Dataset, Unit};
use crate::model::{Card, Model};
use crate::runtime::graph::{Dim, ValueInfo};
use crate::runtime::random;
use crate::runtime::tensor::{DType, Layout, Tensor};

/// The tokens that a model with a tokenizer is scored on at a time, unless its card says.
const USUAL_PASSAGE: usize = 512;

/// UTF-8, or UTF-16 with a byte-order mark, with `\n` at the ends of its lines.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(
        !malformed && !text.contains('\0'),
        "it is not valid {} text; save it as UTF-8",
        encoding.name()
    );
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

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

/// Some of `passages`, each moved back by less than its length, so that a network cannot tie a token to
/// one position. Forward, it could reach into the validation part.
pub fn shifted(passages: &Tensor, samples: &[usize], key: u64) -> Tensor {
    let (context, mut bytes) = (passages.shape()[1], Vec::new());
    for &sample in samples {
        let shift = random::key(key, sample as u64) as usize % context;
        let offset = passages.layout().offset + (sample * context).saturating_sub(shift);
        bytes.extend_from_slice(
            &passages.view(Layout { offset, ..Layout::row_major(&[context]) }).bytes(),
        );
    }
    Tensor::from_bytes(passages.dtype(), &[samples.len(), context], bytes.into())
        .expect("each is a whole passage")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shifted_passages_keep_their_targets_and_never_reach_later_text() {
        let text = Tensor::new(&[41], Vec::from_iter(0..41_u8));
        let [inputs, targets] =
            [0, 1].map(|offset| text.view(Layout { offset, ..Layout::row_major(&[5, 8]) }));
        let mut starts = std::collections::BTreeSet::new();
        for key in 0..200 {
            let [found, next] =
                [&inputs, &targets].map(|it| shifted(it, &[0, 3], key).to_vec::<u8>());
            assert!(found.iter().zip(next).all(|(byte, next)| byte + 1 == next));
            assert_eq!(found, Vec::from_iter((0..8).chain(found[8]..found[8] + 8)));
            starts.insert(found[8]);
        }
        assert!(starts.into_iter().eq(17..=24));
    }
}
