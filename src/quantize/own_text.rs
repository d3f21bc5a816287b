//! Text that a language model writes, to be calibrated on where there is no other.

use anyhow::{Context, Result, ensure};

use super::draft::Draft;
use super::{Samples, Settings, Watcher, layers};
use crate::data::tokens::Tokenizer;
use crate::infer::{Decoder, Sampler, Stepwise, lanes};
use crate::model::{Sampling, Stored};
use crate::runtime::tensor::Tensor;
use crate::runtime::{Session, random};

const LENGTH: usize = 256;
/// Texts that are written together share a pass over the weights, but each needs a cache.
const TOGETHER: usize = 8;
/// Vocabularies put their commoner tokens first.
const COMMON_TOKENS: usize = 8192;

/// Passages from a plainly rounded copy, which writes much as the original does in a quarter of the
/// memory. Each starts from a token drawn by `seed`, so that they differ in subject.
pub fn own_text(
    stored: &Stored,
    settings: &Settings,
    (count, seed): (usize, u64),
    session: &mut Session,
    watcher: &dyn Watcher,
) -> Result<Samples> {
    let mut draft =
        Draft::new(stored, layers::survey(stored, &settings.kept)?.layers, settings, false);
    draft.spool()?;
    draft.make_all(watcher)?;
    let model = draft.finish().load()?;
    let (language, graph) = (model.card.generating().context("it writes no text")?, model.graph()?);
    let length = LENGTH.min(language.context);
    let stepwise = Stepwise::of(&model, length).context("it has no cache of keys and values")?;
    let vocabulary = model.vocabulary().context("it has no vocabulary")?;
    let opening =
        Tokenizer::new(language).and_then(|it| it.encode("")).map(|it| it.ids).unwrap_or_default();
    let mut passages = Vec::from_iter((0..count).map(|at| {
        let first = random::key(seed, at as u64) % vocabulary.min(COMMON_TOKENS) as u64;
        Vec::from_iter(opening.iter().copied().take(length - 1).chain([first as u32]))
    }));

    let (mut decoder, mut sampler) =
        (Decoder::new(&stepwise, &model)?, Sampler::new(Sampling::default(), seed));
    watcher.begin("Writing text", count * length);
    for texts in passages.chunks_mut(TOGETHER) {
        decoder.position = 0;
        while texts[0].len() < length {
            let unread = Vec::from_iter(texts.iter().map(|it| &it[decoder.position..]));
            let scores = decoder.read(session, &unread)?.to_vec::<f32>();
            ensure!(!lanes::has_nan(&scores), "it gives NaN instead of scores");
            for (text, scores) in texts.iter_mut().zip(scores.chunks(vocabulary)) {
                text.push(sampler.draw(scores.into(), &[]));
            }
            watcher.advance(texts.len());
        }
    }
    let inputs = passages
        .into_iter()
        .map(|it| vec![Tensor::new(&[1, length], it).cast(graph.inputs[0].dtype)]);
    Ok(Samples::listed("text that it wrote".into(), inputs.collect()))
}
