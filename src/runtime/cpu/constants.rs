//! The constants of plans, in the forms that kernels want.
//!
//! A form that takes work to make is shared by all the plans that use it, and the file's pages are
//! given back once it is made. Anything else is read where it lies.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use anyhow::Result;

use super::memory::{Block, Heap};
use super::team::Team;
use crate::runtime::tensor::{Identity, Tensor};

/// A large table gives back its file's pages after about this many weights, not only at the end.
pub const RELEASED_TOGETHER: usize = 4 << 20;

/// Tells the forms of one tensor apart: a name, and whatever sizes shape it.
pub type Form = (&'static str, [usize; 2]);

#[derive(Default)]
pub struct Forms(HashMap<(Identity, Form), Weak<Block>>);

/// What a kernel has at hand while it is being made.
pub struct Workshop<'a> {
    pub heap: &'a mut Heap,
    pub team: &'a mut Team,
    pub forms: &'a mut Forms,
    /// Whether the processor has [`Isa::native_dot`](super::isa::Isa::native_dot).
    pub has_dot: bool,
}

impl Workshop<'_> {
    /// `make` fills the zeroed `floats`, unless a live plan has this form already.
    pub fn form(
        &mut self,
        tensor: &Tensor,
        form: Form,
        floats: usize,
        make: impl FnOnce(&mut Team, &mut [f32]),
    ) -> Result<Arc<Block>> {
        let key = (tensor.identity(), form);
        if let Some(block) = self.forms.0.get(&key).and_then(Weak::upgrade) {
            return Ok(block);
        }
        let mut block = self.heap.allocate(floats * size_of::<f32>())?;
        make(self.team, &mut block.floats_mut()[..floats]);
        tensor.release();
        if self.forms.0.len() == self.forms.0.capacity() {
            self.forms.0.retain(|_, block| block.strong_count() > 0);
        }
        let block = Arc::new(block);
        self.forms.0.insert(key, Arc::downgrade(&block));
        Ok(block)
    }
}
