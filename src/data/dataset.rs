//! Samples as a model takes them, each with the answer that is wanted.

use anyhow::Result;

use super::augment;
use super::fitted::Fitted;
use crate::model::{Augmentation, Card, Scaled};
use crate::runtime::program::Type;
use crate::runtime::random;
use crate::runtime::tensor::{DType, Tensor};

pub struct Dataset {
    /// One for each of the model's inputs, and then the target.
    pub columns: Vec<Column>,
    pub unit: Unit,
    /// Set if each target is the number of a class below this.
    pub classes: Option<usize>,
}

/// What a sample is.
#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    /// As bytes, channels × height × width, which are yet to be standardised.
    Image,
    Row,
    /// Of a text.
    Passage,
    Sample,
}

impl Unit {
    /// One, and many.
    pub fn names(self) -> [&'static str; 2] {
        match self {
            Self::Image => ["image", "images"],
            Self::Row => ["row", "rows"],
            Self::Passage => ["passage", "passages"],
            Self::Sample => ["sample", "samples"],
        }
    }
}

pub enum Column {
    /// With the samples along its first axis. They are given as the other type.
    Rows(Tensor, DType),
    Pictures(Fitted),
}

impl Column {
    pub fn of(rows: Tensor) -> Self {
        let dtype = rows.dtype();
        Self::Rows(rows, dtype)
    }

    pub fn type_of(&self, samples: usize) -> Type {
        match self {
            Self::Rows(all, dtype) => Type::new(*dtype, &[&[samples], &all.shape()[1..]].concat()),
            Self::Pictures(it) => Type::new(DType::U8, &[&[samples], &it.shape()[..]].concat()),
        }
    }

    /// All of it, if that needs no work.
    pub fn whole(&self) -> Option<&Tensor> {
        match self {
            Self::Rows(all, dtype) if all.dtype() == *dtype && all.layout().is_row_major() => {
                Some(all)
            }
            _ => None,
        }
    }

    pub fn take(&self, samples: &[usize]) -> Result<Tensor> {
        let Type { dtype, shape } = self.type_of(samples.len());
        let all = match self {
            Self::Rows(all, _) => all,
            Self::Pictures(it) => return Ok(Tensor::new(&shape, it.take(samples)?)),
        };
        let size_bytes = all.size_bytes() / all.shape()[0];
        let mut bytes = Vec::with_capacity(samples.len() * size_bytes);
        let whole = all.layout().is_row_major().then(|| all.bytes());
        for &sample in samples {
            match &whole {
                Some(whole) => bytes.extend_from_slice(&whole[sample * size_bytes..][..size_bytes]),
                None => {
                    bytes.extend_from_slice(&all.view(all.layout().sliced(0, sample, 1)).bytes())
                }
            }
        }
        Ok(Tensor::from_bytes(all.dtype(), &shape, bytes.into())?.cast(dtype))
    }
}

impl Dataset {
    #[expect(clippy::len_without_is_empty, reason = "a data set is never empty")]
    pub fn len(&self) -> usize {
        self.targets().shape()[0]
    }

    pub fn inputs(&self) -> &[Column] {
        &self.columns[..self.columns.len() - 1]
    }

    pub fn target(&self) -> &Column {
        &self.columns[self.columns.len() - 1]
    }

    fn targets(&self) -> &Tensor {
        let Column::Rows(all, _) = self.target() else { unreachable!("no target is a picture") };
        all
    }

    /// That of each sample. Empty unless each has just one.
    pub fn class_of_each(&self) -> Vec<usize> {
        let has_one = self.classes.is_some() && self.targets().count() == self.len();
        self.targets().scalars().take_while(|_| has_one).map(|it| it.to_int() as usize).collect()
    }

    /// How its targets were scaled, for the model that has this card.
    pub fn scales<'a>(&self, card: &'a Card) -> &'a [Scaled] {
        card.table.as_ref().filter(|_| self.unit == Unit::Row).map_or(&[], |it| it.target.scales())
    }

    /// Whether a batch takes long enough to be worth making ahead.
    pub fn is_slow(&self) -> bool {
        matches!(&self.columns[0], Column::Pictures(it) if !it.are_all_kept())
    }

    pub fn checksum(&self) -> u32 {
        self.columns.iter().fold(0, |so_far, column| match column {
            Column::Rows(all, _) => crc32c::crc32c_append(so_far, &all.stored_bytes()),
            Column::Pictures(it) => crc32c::crc32c_append(so_far, &it.checksum.to_le_bytes()),
        })
    }

    /// Whether a sample's part in `column` differs each time that it is learnt from.
    pub fn varies(&self, column: usize, how: Augmentation) -> bool {
        self.unit == Unit::Passage || column == 0 && how != Augmentation::default()
    }

    /// Of a column that varies. `key` and a sample's number decide how.
    pub fn varied(
        &self,
        column: usize,
        samples: &[usize],
        how: Augmentation,
        key: u64,
    ) -> Result<Tensor> {
        if let (Column::Rows(all, dtype), Unit::Passage) = (&self.columns[column], self.unit) {
            return Ok(augment::shifted(all, samples, key).cast(*dtype));
        }
        let plain = self.columns[column].take(samples)?;
        let (shape, mut bytes) = (plain.shape(), plain.to_vec::<u8>());
        for (image, &sample) in bytes.chunks_mut(plain.count() / samples.len()).zip(samples) {
            augment::vary(image, [shape[2], shape[3]], how, random::key(key, sample as u64));
        }
        Ok(Tensor::new(shape, bytes))
    }
}
