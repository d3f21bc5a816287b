//! Settles what the flags ask for, against the model and the format that it is to be written in.

use std::collections::BTreeSet;

use anyhow::Result;

use super::{ActivationsName, Args};
use crate::commands::context::Context;
use crate::commands::exit::usage;
use crate::commands::names;
use crate::formats::{Format, gguf, onnx};
use crate::model::Stored;
use crate::quantize::{self, Activations, Axes, Family, Granularity, Request, Settings};
use crate::report::Console;
use crate::runtime::graph::Graph;

impl Args {
    pub(super) fn request(&self) -> Result<Request> {
        let family = self.scheme.unwrap_or(if self.int4 { Family::Int4 } else { Family::Int8 });
        if !family.is_integer() && (self.per_channel || self.per_tensor || self.asymmetric) {
            return Err(usage(format!(
                "{} has only symmetric blocks; the other options are for int8 and int4",
                family.name()
            )));
        }
        let granularity = match self.block_size {
            Some(size) => Granularity::Block(size),
            None if self.per_channel => Granularity::Channel,
            None if self.per_tensor => Granularity::Tensor,
            None => family.usual_granularity(),
        };
        let request = Request { family, granularity, is_asymmetric: self.asymmetric };
        if self.activations == ActivationsName::Static && !request.suits_static_scales() {
            return Err(usage("--activations static is for symmetric int8 without blocks"));
        }
        Ok(request)
    }

    /// In GGUF, int8 has blocks unless a flag says otherwise. Fails if `format` cannot hold it.
    pub(super) fn fit_to(&self, format: Format, mut request: Request) -> Result<Request> {
        let is_open = self.block_size.is_none() && !self.per_channel && !self.per_tensor;
        if format == Format::Gguf && request.family == Family::Int8 && is_open {
            request.granularity = Granularity::Block(gguf::BLOCK);
        }
        check_target(format, request).map(|()| request)
    }

    /// Returns the copies that were dropped, and what `--keep` names.
    pub(super) fn gather(
        &self,
        model: &mut Stored,
        context: &mut Context,
    ) -> Result<(Vec<[String; 2]>, BTreeSet<String>)> {
        let named = |model: &Stored| match self.keep.is_empty() {
            true => Ok(BTreeSet::new()),
            false => names::matching(model, "--keep", &self.keep),
        };
        // The flag goes by the names that `inspect` shows, or else by those that a report does.
        let kept = named(model);
        let ties = quantize::gather_weights(
            model,
            kept.as_ref().unwrap_or(&BTreeSet::new()),
            &mut context.session,
        )?;
        Ok(match (kept, named(model)) {
            (Ok(kept), more) => (ties, &kept | &more.unwrap_or_default()),
            (Err(_), kept) => (ties, kept?),
        })
    }

    pub(super) fn settings(
        &self,
        model: &Stored,
        request: Request,
        kept: BTreeSet<String>,
        threads: usize,
    ) -> Settings {
        let activations = match self.activations {
            ActivationsName::Auto => Activations::Auto,
            ActivationsName::Static => Activations::Static,
            ActivationsName::Dynamic => Activations::Dynamic,
        };
        Settings {
            request,
            activations,
            kept,
            // Its table of tokens has 8 bits besides.
            budget: self.budget.unwrap_or(if model.card.generating().is_some() {
                0.05
            } else {
                0.08
            }),
            min_agreement: self.min_agreement,
            threads,
        }
    }

    /// Says why no layer has static scales, where they would be expected.
    pub(super) fn explain_dynamic(
        &self,
        graph: &Graph,
        format: Format,
        is_calibrated: bool,
        console: &mut Console,
    ) {
        if self.activations == ActivationsName::Static {
            console.warn("no layer has static scales: they are for f32 matrices and filters outside subgraphs, with one kind of use");
        } else if format == Format::Onnx && graph.nodes.iter().any(|it| it.op_type == "Conv") {
            let usual = if is_calibrated {
                "they need int8 without blocks, in f32"
            } else {
                "--int8 with --calibrate gives them"
            };
            let cause = quantize::obstacle(graph).unwrap_or(usual.into());
            console.note(&format!(
                "Other runtimes run its convolutions in floats, for lack of static scales: {cause}"
            ));
        }
    }
}

fn check_target(format: Format, request: Request) -> Result<()> {
    let encoding = request.encoding(Axes { depth: 0, channel: 0 });
    let is_ggml = request.granularity == Granularity::Block(gguf::BLOCK)
        && request.family.is_integer()
        && !request.is_asymmetric;
    if format == Format::Gguf && !is_ggml {
        return Err(usage(
            "gguf holds only plain --int4 and --int8, which are Q4_0 and Q8_0; for the others write safetensors or hurray",
        ));
    }
    if format == Format::Onnx && !onnx::holds_quantized(&encoding) {
        let what = if request.family.is_integer() {
            "blocks of more than 256"
        } else {
            request.family.name()
        };
        return Err(usage(format!(
            "onnx cannot hold {what}; use --int4 or --int8 with blocks of at most 256, or write safetensors or hurray"
        )));
    }
    Ok(())
}
