//! The inputs whose elements a rule needs. One that is not known yet defers its node.

use anyhow::{Result, bail, ensure};

use super::Site;
use crate::runtime::lower::Deferred;
use crate::runtime::lower::attributes::to_size;
use crate::runtime::tensor::Tensor;

/// The numbers in an input that shapes the program. Only the sizes of a `Split` are ever many.
const MAX_SETTINGS: usize = 1 << 20;

impl Site<'_, '_> {
    /// An input whose elements shape the program, such as a list of axes.
    pub fn known(&mut self, index: usize) -> Result<Option<Tensor>> {
        let Some(value) = self.optional(index) else { return Ok(None) };
        let count = self.type_of(value).count();
        ensure!(
            count <= MAX_SETTINGS,
            "input {} has {count} numbers, more than the {MAX_SETTINGS} allowed",
            index + 1
        );
        Ok(Some(
            self.work_out(value)?
                .ok_or_else(|| Deferred::Shape(self.node.inputs[index].clone()))?,
        ))
    }

    /// An input of an operator that is worked out here and now, since its shape depends on data.
    pub fn data(&mut self, index: usize) -> Result<Tensor> {
        let value = self.input(index)?;
        Ok(self.work_out(value)?.ok_or_else(|| Deferred::Data(self.node.inputs[index].clone()))?)
    }

    pub fn known_ints(&mut self, index: usize) -> Result<Option<Vec<i64>>> {
        Ok(self.known(index)?.map(|known| known.to_vec()))
    }

    pub fn known_sizes(&mut self, index: usize) -> Result<Vec<usize>> {
        self.input(index)?;
        let sizes = self.known_ints(index)?.into_iter().flatten();
        sizes.map(|size| to_size(&self.node.inputs[index], size)).collect()
    }

    pub fn known_size(&mut self, index: usize) -> Result<usize> {
        match self.known_sizes(index)?[..] {
            [size] => Ok(size),
            _ => bail!("input {} must be a single number", index + 1),
        }
    }

    pub fn known_number(&mut self, index: usize) -> Result<Option<f64>> {
        match self.known(index)?.map(|known| known.to_vec()).as_deref() {
            None => Ok(None),
            Some(&[number]) => Ok(Some(number)),
            _ => bail!("input {} must be a single number", index + 1),
        }
    }

    /// A list that was an attribute until opset `since` made it the input at `index`.
    pub fn moved_ints(&mut self, name: &str, index: usize, since: i64) -> Result<Option<Vec<i64>>> {
        match self.version < since {
            true => Ok(self.attributes.ints(name)?.map(<[i64]>::to_vec)),
            false => self.known_ints(index),
        }
    }
}
