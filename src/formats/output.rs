//! A file that a format has made ready to write, with no place yet to go to.

use std::io::Write;

use anyhow::Result;

pub type Fill<'a> = Box<dyn FnOnce(&mut dyn Write) -> Result<()> + 'a>;

/// A file to write. The last of a model's is the one to open.
pub struct Output<'a> {
    pub file_name: String,
    pub fill: Fill<'a>,
}

impl<'a> Output<'a> {
    pub(super) fn new(
        file_name: &str,
        fill: impl FnOnce(&mut dyn Write) -> Result<()> + 'a,
    ) -> Self {
        Self { file_name: file_name.into(), fill: Box::new(fill) }
    }
}
