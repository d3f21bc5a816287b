//! The built-in networks: `.sw` programs that are compiled into the binary.

use anyhow::{Result, ensure};

use super::sw::Source;

#[derive(Clone, Copy)]
pub struct Network {
    pub name: &'static str,
    text: &'static str,
    pub takes: Takes,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Takes {
    /// With the shortest side that leaves something after the convolutions.
    Images {
        min_side: usize,
    },
    Numbers,
    Text,
}

macro_rules! network {
    ($name:literal, $takes:expr) => {
        Network {
            name: $name,
            text: include_str!(concat!("../../assets/networks/", $name, ".sw")),
            takes: $takes,
        }
    };
}

pub const DIGITS: Network = network!("digits", Takes::Images { min_side: 12 });
pub const RESNET: Network = network!("resnet", Takes::Images { min_side: 4 });
pub const TABULAR: Network = network!("tabular", Takes::Numbers);
pub const LSTM: Network = network!("lstm", Takes::Text);
pub const GPT: Network = network!("gpt", Takes::Text);

const NETWORKS: [Network; 7] = [
    DIGITS,
    network!("cnn", Takes::Images { min_side: 12 }),
    network!("mlp", Takes::Images { min_side: 1 }),
    RESNET,
    TABULAR,
    LSTM,
    GPT,
];

pub fn find(name: &str) -> Option<Network> {
    NETWORKS.into_iter().find(|network| network.name == name)
}

pub fn names() -> Vec<&'static str> {
    NETWORKS.map(|network| network.name).into()
}

impl Network {
    /// `sizes` replace those in its `@config`.
    pub fn source(self, sizes: &[(&str, usize)]) -> Result<Source> {
        let Self { name, text, takes } = self;
        if let Takes::Images { min_side } = takes {
            let mut sides = sizes.iter().filter(|it| ["height", "width"].contains(&it.0));
            ensure!(
                sides.all(|it| it.1 >= min_side),
                "{name} needs images of {min_side}×{min_side} or more; train mlp instead"
            );
        }
        let mut text = text.to_owned();
        for (key, size) in sizes {
            let config = text.find("@config").expect("each has one");
            let line = text[config..].lines().next().unwrap_or_default();
            if let Some(start) = line.find(&format!(" {key}: ")).map(|it| config + it) {
                let end = start + text[start..].find(';').expect("a setting ends so");
                text.replace_range(start..end, &format!(" {key}: {size}"));
            }
        }
        Source::parse(name, text.as_bytes(), None)
    }
}
