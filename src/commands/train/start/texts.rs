//! Settles how much of a text a network sees at once, or which columns of a table are its texts.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;

use super::{Probe, Start, Wanted};
use crate::commands::exit::usage;
use crate::data::table::{Sheet, sentences};
use crate::data::{Unit, text};
use crate::formats::card::MAX_CONTEXT;
use crate::formats::wording::some_of;
use crate::infer::fixed_batch;
use crate::model::{Model, Purpose, TextWindow};
use crate::runtime::lower::infer_types;
use crate::runtime::program::Type;

const USUAL_CONTEXT: usize = 128;
/// A short text gets shorter passages, so as to have this many.
const LEAST_PASSAGES: usize = 20;
/// The start of a text that is counted for that. It holds them all at up to 50 bytes a token.
const COUNTED_BYTES: usize = 50 * USUAL_CONTEXT * LEAST_PASSAGES;

impl Start<'_> {
    pub(super) fn for_text(&mut self, bytes: &Bytes) -> Result<(Model, Wanted, Probe)> {
        let (given, name) = (self.args.data.context, self.names[0].to_owned());
        ensure!(
            given <= Some(MAX_CONTEXT),
            usage(format!("--context may be at most {MAX_CONTEXT}"))
        );
        if self.own_card().is_some_and(|it| it.language.is_some()) {
            return self.for_tokens(bytes);
        }
        let usual = USUAL_CONTEXT.min(bytes.len() / LEAST_PASSAGES).max(1);
        let mut context =
            given.or(self.own_card().and_then(|it| Some(it.text?.context))).unwrap_or(usual);
        let mut model = self
            .model(&[("context", context), ("samples", (bytes.len() / context).max(1))], |_| {
                Ok(Vec::new())
            })?;
        let graph = model.graph()?;
        let input = text::input_of(&graph.inputs).context(name.clone())?;
        let passage = |length| Type::new(input.dtype, &[fixed_batch(graph).unwrap_or(1), length]);
        match text::fixed_length(input) {
            Some(fixed) if given.is_some_and(|it| it != fixed) => {
                return Err(usage(format!(
                    "{name} takes {fixed} bytes at once, so drop --context"
                )));
            }
            Some(fixed) => context = fixed,
            // A network may have positions for only so many.
            None if given.is_none() => {
                let lengths = Vec::from_iter(1..=context);
                let fitting = lengths.partition_point(|&it| {
                    infer_types(graph, &model.tensors, &[passage(it)]).1.is_none()
                });
                context = if fitting > 0 { fitting } else { context };
            }
            None => {}
        }
        let probe = Probe { unit: Unit::Passage, inputs: vec![passage(context)] };
        (model.card.image, model.card.table, model.card.text) =
            (None, None, Some(TextWindow { context }));
        Ok((model, Wanted::AtLeast(0), probe))
    }

    fn for_tokens(&mut self, text: &Bytes) -> Result<(Model, Wanted, Probe)> {
        let (mut model, name) = (self.model(&[], |_| Ok(Vec::new()))?, self.names[0].to_owned());
        ensure!(
            model.card.generating().is_some(),
            usage(format!(
                "{name} does not write text; train it on a table of texts and their classes"
            ))
        );
        let dtype = text::input_of(&model.graph()?.inputs).context(name.clone())?.dtype;
        let start = text.slice(..str::from_utf8(text)?.floor_char_boundary(COUNTED_BYTES));
        let usual = USUAL_CONTEXT.min(
            text::tokens_of(&start, &model.card).context(name.clone())?.count() / LEAST_PASSAGES,
        );
        let language = model.card.language.as_mut().expect("it writes text");
        let passage =
            self.args.data.context.or(language.passage).unwrap_or(usual.clamp(1, language.context));
        ensure!(
            passage <= language.context,
            usage(format!(
                "{name} takes at most {} tokens, so --context cannot be {passage}",
                language.context
            ))
        );
        language.passage = Some(passage);
        Ok((
            model,
            Wanted::AtLeast(0),
            Probe { unit: Unit::Passage, inputs: vec![Type::new(dtype, &[1, passage])] },
        ))
    }

    /// A table of texts and their classes.
    pub(super) fn for_sentences(&mut self, sheet: &Sheet) -> Result<(Model, Wanted, Probe)> {
        let (mut model, flags, [name, data]) =
            (self.model(&[], |_| Ok(Vec::new()))?, &self.args.data, self.names);
        let inputs = model.graph()?.inputs.iter().map(|it| Type::new(it.dtype, &[1, 2])).collect();
        let language = model.card.language.as_mut().expect("the caller looked");
        ensure!(
            ![Purpose::Generation, Purpose::Tags].contains(&language.purpose),
            usage(format!("{name} scores each token, so it does not learn from a table"))
        );
        ensure!(flags.target.len() <= 1, usage(format!("{name} learns one --target")));
        if language.columns.len() < 2 || flags.is_of_tables() {
            let columns =
                sentences::columns(sheet, flags.target.first().map(String::as_str), &flags.ignore);
            language.columns = columns.context(data.to_owned())?;
        }
        let (target, texts) = language.columns.split_last().expect("there are two or more");
        let (rows, classes, _) = sentences::labelled(sheet, target).context(data.to_owned())?;
        ensure!(
            (2..=rows.len().max(8) / 2).contains(&classes.names.len()),
            "{data}: {target:?} has {} values in {} rows, so it holds no classes; name another --target",
            classes.names.len(),
            rows.len()
        );
        self.listener.note(format!("Learning {target:?} from {}", some_of(texts)));
        language.purpose = Purpose::Classes;
        Ok((model, Wanted::Classes(classes), Probe { unit: Unit::Row, inputs }))
    }
}
