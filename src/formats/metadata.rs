//! A model's card as the pairs of strings that a file holds beside its tensors.
//!
//! Keys that start with `shrew.` are ours. The others are the card's free-form metadata, kept where
//! other tools look for it.

use std::collections::BTreeMap;
use std::mem;

use anyhow::{Context, Error, Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{GET_IT_AGAIN, card, tokenizer};
use crate::model::Card;
use crate::runtime::graph::Role;

const FORMAT_VERSION: u32 = 1;

pub const OUR_PREFIX: &str = "shrew.";
const VERSION_KEY: &str = "shrew.version";
const CARD_KEY: &str = "shrew.card";
pub const TENSORS_KEY: &str = "shrew.tensors";
/// Holds the tokenizer in a file whose tensors all belong to its graph.
pub const TOKENIZER_KEY: &str = "shrew.tokenizer";

pub type Metadata = BTreeMap<String, String>;

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StoredRole {
    Constant,
    Parameter,
    State,
}

impl From<Role> for StoredRole {
    fn from(role: Role) -> Self {
        match role {
            Role::Constant => Self::Constant,
            Role::Parameter => Self::Parameter,
            Role::State => Self::State,
        }
    }
}

impl From<StoredRole> for Role {
    fn from(role: StoredRole) -> Self {
        match role {
            StoredRole::Constant => Self::Constant,
            StoredRole::Parameter => Self::Parameter,
            StoredRole::State => Self::State,
        }
    }
}

/// The pairs for `card`, and its tokenizer, compressed. `listings` is the JSON that lists the
/// tensors. If those `are_plain` and the card says nothing, there are no keys of ours.
pub fn of_card(
    card: &Card,
    listings: String,
    are_plain: bool,
) -> Result<(Metadata, Option<Bytes>)> {
    let mut card = card.clone();
    let mut metadata = mem::take(&mut card.metadata);
    if let Some(key) = metadata.keys().find(|key| key.starts_with(OUR_PREFIX)) {
        bail!("the metadata key {key:?} is reserved; rename it");
    }
    if !are_plain || card != Card::default() {
        metadata.insert(VERSION_KEY.into(), FORMAT_VERSION.to_string());
        metadata.insert(CARD_KEY.into(), card::to_json(&card).context("the model's card")?);
        metadata.insert(TENSORS_KEY.into(), listings);
    }
    let file = card.language.and_then(|it| it.tokenizer);
    let compressed = file.as_ref().map(tokenizer::compress).transpose();
    Ok((metadata, compressed.context("the model's tokenizer")?))
}

/// The card, and all our keys. `compressed` is the tokenizer, if that is held as a tensor.
pub fn card_in(metadata: Metadata, compressed: Option<Bytes>) -> Result<(Card, Metadata)> {
    check_version(&metadata)?;
    let (ours, free_form): (Metadata, Metadata) =
        metadata.into_iter().partition(|(key, _)| key.starts_with(OUR_PREFIX));
    let read = || {
        required(&ours, VERSION_KEY)?;
        card::from_json(required(&ours, CARD_KEY)?).context(CARD_KEY)
    };
    let mut card = if ours.is_empty() { Card::default() } else { read().map_err(damaged)? };
    card.metadata.extend(free_form);
    if let Some(language) = &mut card.language {
        let decoded = ours.get(TOKENIZER_KEY).map(|it| BASE64_STANDARD.decode(it));
        let decoded = decoded.transpose().context(TOKENIZER_KEY)?.map(Bytes::from);
        language.tokenizer = compressed.or(decoded).map(tokenizer::from_compressed);
    }
    Ok((card, ours))
}

pub fn required<'a>(ours: &'a Metadata, key: &str) -> Result<&'a String> {
    ours.get(key).with_context(|| format!("{key} is missing"))
}

pub fn damaged(cause: Error) -> Error {
    anyhow!("it is damaged ({cause:#}); {GET_IT_AGAIN}")
}

/// Comes before anything else is read, since a newer file may hold what looks like damage here.
fn check_version(metadata: &Metadata) -> Result<()> {
    let Some(version) = metadata.get(VERSION_KEY) else { return Ok(()) };
    match version.parse() {
        Ok(FORMAT_VERSION) => Ok(()),
        Ok(newer) if newer > FORMAT_VERSION => bail!(
            "it is in model format {newer}, and this shrew reads up to {FORMAT_VERSION}; \
             install a newer shrew"
        ),
        _ => bail!("it is damaged: its format version is {version:?}; {GET_IT_AGAIN}"),
    }
}
