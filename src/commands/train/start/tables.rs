//! Settles which columns of a table a network takes, and which it learns.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};

use super::{Probe, Start, Wanted};
use crate::data::table::{self, Sheet, Wishes};
use crate::data::{Split, Unit};
use crate::formats::wording::some_of;
use crate::model::{Feature, Loss, Model, Scaled, TableEncoding, TableTarget};
use crate::runtime::graph::Dim;
use crate::runtime::tensor::Tensor;

impl Start<'_> {
    pub(super) fn for_table(&mut self, sheet: &Sheet) -> Result<(Model, Wanted, Probe, Split)> {
        let (encoding, wanted, split) = self.encoding(sheet).context(self.names[1].to_owned())?;
        let (outputs, are_numbers) = match &wanted {
            Wanted::Classes(it) => (it.names.len(), false),
            _ => (encoding.target.scales().len(), true),
        };
        let sizes = [
            ("features", encoding.width()),
            ("outputs", outputs),
            ("numbers", are_numbers.into()),
            ("samples", split.training.len()),
        ];
        let mut model =
            self.model(&sizes, |_| Ok(vec![vec![Dim::Unknown, Dim::Fixed(encoding.width())]]))?;
        let row = Tensor::new(&[1, encoding.width()], vec![0.0_f32; encoding.width()]);
        let input = table::as_input(&row, &encoding, &model.graph()?.inputs)
            .context(self.names[0].to_owned())?;
        (model.card.image, model.card.table, model.card.text) = (None, Some(encoding), None);
        Ok((model, wanted, Probe { unit: Unit::Row, inputs: vec![input.type_of(1)] }, split))
    }

    /// A model from elsewhere knows nothing of shrew's scaling, but its `fresh` layer may learn that.
    pub(super) fn undo_scaling(&mut self, model: &mut Model, fresh: &[String]) {
        let is_exported = self.own_card().is_some_and(|it| it.table.is_none());
        let Some(table) =
            model.card.table.as_mut().filter(|_| is_exported && !self.args.data.standardize)
        else {
            return;
        };
        let undo = |it: &mut Scaled| (it.mean, it.std) = (0.0, 1.0);
        for feature in &mut table.features {
            if let Feature::Number(scaled) = feature {
                undo(scaled);
            }
        }
        if let (TableTarget::Numbers(all), []) = (&mut table.target, fresh) {
            all.iter_mut().for_each(undo);
        }
        self.listener.note(format!(
            "{} gets the columns as they are; --standardize would scale them",
            self.names[0]
        ));
    }

    /// With the split of the rows that have a target. A model that has learnt from a table keeps its columns.
    fn encoding(&mut self, sheet: &Sheet) -> Result<(TableEncoding, Wanted, Split)> {
        let (flags, own) = (&self.args.data, self.own_card().and_then(|it| it.table.clone()));
        let own_targets =
            Vec::from_iter(own.iter().flat_map(|it| it.target.columns()).map(String::from));
        let features = own.iter().flat_map(|it| &it.features);
        let used = HashMap::<_, _>::from_iter(
            features.filter_map(|it| Some((sheet.position(it.column())?, it))),
        );
        for name in flags.ignore.iter().chain(&flags.categorical) {
            let (feature, is_ignored) = (used.get(&sheet.find(name)?), flags.ignore.contains(name));
            ensure!(
                !feature.is_some_and(|it| is_ignored || matches!(it, Feature::Number(_))),
                "the model has learnt from {name:?} as it is; train a new one to change that"
            );
        }
        let wishes = Wishes {
            targets: if flags.target.is_empty() { &own_targets } else { &flags.target },
            ignored: &flags.ignore,
            categorical: &flags.categorical,
            wants_numbers: self.stated_loss()?.map(Loss::is_distance),
        };
        if !sheet.has_header {
            self.listener.note(format!(
                "{} has no header, so its columns are named \"column 1\" and so on",
                self.names[1]
            ));
        }
        let keeps = |it: &&TableEncoding| {
            let places =
                |names: &[String]| Vec::from_iter(names.iter().map(|it| sheet.position(it)));
            places(wishes.targets) == places(&own_targets)
                && wishes.wants_numbers != Some(it.target.scales().is_empty())
        };
        let kept = own.as_ref().filter(keeps).map(|it| it.target.clone());
        let mut target =
            kept.clone().map_or_else(|| table::target(sheet, &wishes, self.listener), Ok)?;
        let rows = sheet.answered(&target)?;
        let (wanted, class_of_each) = match &target {
            TableTarget::Class(column) => {
                let (classes, class_of_each) = table::classes(sheet, column, &rows)?;
                ensure!(
                    classes.names.len() > 1,
                    "every row has the same {column:?}, so there is nothing to learn; name another --target"
                );
                ensure!(
                    2 * classes.names.len() <= rows.len().max(8),
                    "hardly any two rows have the same {column:?}, so it holds no classes; name another --target"
                );
                let mut counts = vec![0; classes.names.len()];
                class_of_each.iter().for_each(|&it| counts[it] += 1);
                let lone = Vec::from_iter(
                    classes.names.iter().zip(counts).filter(|it| it.1 == 1).map(|it| it.0),
                );
                if !lone.is_empty() {
                    self.listener.warn(format!("these values of {column:?} are in one row only, so they may be mistyped: {}", some_of(&lone)));
                }
                (Wanted::Classes(classes), class_of_each)
            }
            TableTarget::Numbers(all) => (Wanted::Numbers(all.len()), Vec::new()),
        };
        let split = Split::at_random(rows.len(), &class_of_each, self.validation, self.seed)?;
        let training = Vec::from_iter(split.training.iter().map(|&it| rows[it]));
        if kept.is_none() {
            table::measure_target(sheet, &mut target, &training)?;
        }
        let features = own.map_or_else(
            || table::features(sheet, &target, &training, &wishes, self.listener),
            |it| Ok(it.features),
        )?;
        let targets = HashSet::<_>::from_iter(target.columns());
        if let Some(feature) = features.iter().find(|it| targets.contains(it.column())) {
            bail!(
                "the model takes {:?} as an input, so that cannot be its target",
                feature.column()
            );
        }
        Ok((TableEncoding { features, target }, wanted, split))
    }
}
