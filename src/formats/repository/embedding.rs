//! What sentence-transformers does around a model: pooling, normalising, and limits on its texts.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::{Folder, MODULES};
use crate::model::{Card, Purpose, Settings};

/// Older files have a flag for each way, under these endings.
const FLAGS: [[&str; 2]; 6] = [
    ["cls_token", "cls"],
    ["max_tokens", "max"],
    ["mean_tokens", "mean"],
    ["mean_sqrt_len_tokens", "mean_sqrt_len_tokens"],
    ["weightedmean_tokens", "weightedmean"],
    ["lasttoken", "lasttoken"],
];

#[derive(Default)]
pub struct Modules {
    pooling_mode: Option<String>,
    normalizes: bool,
    truncate_dim: Option<u64>,
    context: Option<u64>,
    lower_case: bool,
    prefix: String,
}

impl Modules {
    /// `None` unless the folder lists any.
    pub fn read(folder: &mut Folder) -> Result<Option<Self>> {
        let Value::Array(modules) = folder.json(MODULES)? else { return Ok(None) };
        let (own, general) = (
            folder.json("sentence_bert_config.json")?,
            folder.json("config_sentence_transformers.json")?,
        );
        let prefix =
            general["default_prompt_name"].as_str().and_then(|it| general["prompts"][it].as_str());
        let mut it = Self {
            truncate_dim: general["truncate_dim"].as_u64(),
            context: own["max_seq_length"].as_u64(),
            lower_case: own["do_lower_case"] == true,
            prefix: prefix.unwrap_or_default().into(),
            ..Self::default()
        };
        for module in modules {
            let [kind, path] = ["type", "path"].map(|key| module[key].as_str().unwrap_or_default());
            match kind.rsplit('.').next().unwrap_or_default() {
                "Transformer" => {}
                "Normalize" => it.normalizes = true,
                "Pooling" => {
                    let name = format!("{path}/config.json");
                    let pooling = folder.json(&name)?;
                    ensure!(!pooling.is_null(), "{name} is missing, and it says how to pool");
                    ensure!(
                        pooling["include_prompt"] != false || it.prefix.is_empty(),
                        "{name}: include_prompt must be true"
                    );
                    it.pooling_mode = Some(pooling_mode(&pooling));
                }
                _ => bail!("modules.json: the module {kind:?} is not supported"),
            }
        }
        Ok(Some(it))
    }

    pub fn fill_in(&self, settings: &mut Settings) {
        settings.insert("normalizes".into(), self.normalizes.into());
        settings.insert("truncate_dim".into(), self.truncate_dim.into());
        settings.insert("pooling_mode".into(), self.pooling_mode.clone().into());
    }

    pub fn describe(self, card: &mut Card) -> Result<()> {
        let language = card
            .language
            .as_mut()
            .filter(|it| it.purpose == Purpose::Embedding || self.pooling_mode.is_none());
        let language = language
            .context("modules.json pools it into embeddings, which its family cannot give")?;
        language.context = self
            .context
            .filter(|&it| it > 0)
            .map_or(language.context, |it| language.context.min(it as usize));
        (language.lower_case, language.prefix) = (self.lower_case, self.prefix);
        Ok(())
    }
}

/// Several are joined by `+`, which no family takes.
fn pooling_mode(pooling: &Value) -> String {
    let modes: Vec<&str> = match &pooling["pooling_mode"] {
        Value::String(mode) => vec![mode],
        Value::Array(modes) => modes.iter().filter_map(Value::as_str).collect(),
        _ => FLAGS
            .iter()
            .filter(|it| pooling[format!("pooling_mode_{}", it[0])] == true)
            .map(|it| it[1])
            .collect(),
    };
    if modes.is_empty() { "mean".into() } else { modes.join("+") }
}
