//! Shows each stage of quantizing as a bar.

use std::cell::RefCell;

use crate::quantize::Watcher;
use crate::report::{Console, Progress};

pub struct Stages<'a> {
    console: &'a Console,
    bar: RefCell<Option<Progress>>,
}

impl<'a> Stages<'a> {
    pub fn new(console: &'a Console) -> Self {
        Self { console, bar: RefCell::default() }
    }
}

impl Watcher for Stages<'_> {
    fn begin(&self, stage: &str, steps: usize) {
        self.bar.take();
        self.bar.replace(Some(Progress::of_stage(self.console, stage, steps as u64)));
    }

    fn advance(&self, steps: usize) {
        self.bar.borrow().iter().for_each(|bar| bar.advance(steps));
    }
}
