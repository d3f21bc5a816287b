//! The classes that data names, and which of a model's they are.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, bail};

use super::spelling;
use crate::formats::wording::some_of;
use crate::model::{Card, natural_order};

#[derive(Clone, Debug, PartialEq)]
pub struct Classes {
    pub names: Vec<String>,
    /// Whether a model may know them by their places alone.
    pub are_numbered: bool,
}

impl Classes {
    pub fn named(names: impl IntoIterator<Item = String>) -> Self {
        let mut names = Vec::from_iter(BTreeSet::from_iter(names));
        names.sort_by(|a, b| natural_order(a).cmp(&natural_order(b)));
        Self { are_numbered: names.iter().enumerate().all(|(at, it)| *it == at.to_string()), names }
    }

    /// `labels` name the first of them.
    pub fn numbered(count: usize, labels: &[&str]) -> Self {
        let name =
            |class: usize| labels.get(class).map_or_else(|| class.to_string(), |&it| it.into());
        Self { names: (0..count).map(name).collect(), are_numbered: true }
    }

    /// Whether their numbers may stand for the model's classes, in order.
    pub fn go_by_place(&self, card: &Card) -> bool {
        self.are_numbered && !has_own_numbers(card)
    }

    /// The model's number for each that it knows: by its name, by that in another spelling, or as a
    /// number past its labels.
    pub fn each_by_name(&self, card: &Card) -> Vec<Option<usize>> {
        let has_own_numbers = has_own_numbers(card);
        // Backwards, so that of equal labels the first stays.
        let labels = || card.labels.iter().enumerate().rev();
        let exact = HashMap::<_, _>::from_iter(labels().map(|(at, it)| (it, at)));
        let spelt =
            HashMap::<_, _>::from_iter(labels().map(|(at, it)| (spelling::of_class(it), at)));
        let place = |name: &String| {
            let number =
                name.parse().ok().filter(|&it| it >= card.labels.len() && !has_own_numbers);
            exact.get(name).or_else(|| spelt.get(&spelling::of_class(name))).copied().or(number)
        };
        self.names.iter().map(place).collect()
    }

    /// The same, if it knows them all.
    pub fn by_name(&self, card: &Card) -> Option<Vec<usize>> {
        self.each_by_name(card).into_iter().collect()
    }

    /// The model's number for each.
    pub fn in_model(&self, card: &Card) -> Result<Vec<usize>> {
        match self
            .by_name(card)
            .filter(|it| !self.are_numbered || it.iter().all(|&it| it < card.labels.len()))
        {
            Some(numbers) => Ok(numbers),
            None if self.go_by_place(card) => Ok((0..self.names.len()).collect()),
            None if card.labels.is_empty() => {
                bail!("the model does not name its classes; name them with --labels")
            }
            None => {
                let known = BTreeSet::from_iter(&card.labels);
                let unknown = Vec::from_iter(self.names.iter().filter(|it| !known.contains(it)));
                bail!(
                    "the model has no class {}; it has {}",
                    some_of(&unknown),
                    some_of(&card.labels)
                )
            }
        }
    }
}

/// As ratings from 1 to 5 are: its classes are called by numbers that are not their places.
fn has_own_numbers(card: &Card) -> bool {
    let numbers = card.labels.iter().map(|it| it.parse::<i64>().ok()).collect::<Option<Vec<_>>>();
    numbers.is_some_and(|all| all.into_iter().zip(0..).any(|(number, place)| number != place))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_are_matched_by_name_and_else_by_number() {
        let card = |labels: &[&str]| Card {
            labels: labels.iter().map(|&it| it.into()).collect(),
            ..Card::default()
        };
        let named = |names: &[&str]| Classes::named(names.iter().map(|&it| it.into()));
        assert_eq!(named(&["dog", "cat"]).in_model(&card(&["dog", "owl", "cat"])).unwrap(), [2, 0]);
        assert_eq!(
            named(&["Cat", "cat", "eel"]).each_by_name(&card(&["CAT", "cat", "cat"])),
            [Some(0), Some(1), None]
        );
        assert_eq!(named(&["10", "9"]).in_model(&card(&[])).unwrap(), [9, 10]);
        assert_eq!(named(&["1", "0"]).in_model(&card(&["no", "yes"])).unwrap(), [0, 1]);
        assert!(named(&["cat", "eel"]).in_model(&card(&["cat", "dog"])).is_err());
        assert!(named(&["cat", "dog"]).in_model(&card(&[])).is_err());
    }
}
