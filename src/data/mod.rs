//! What goes into a model: images, tables, texts and tensors.
//!
//! A [`Source`] is data as the user has it. Given a model, whose card says how to read that, it
//! becomes a [`Dataset`] of tensors.

mod augment;
mod built_in;
pub mod chat;
mod cifar;
mod classes;
mod dataset;
mod download;
pub mod files;
mod fitted;
mod glyph;
pub mod idx;
mod idx_sets;
pub mod image;
mod pictures;
mod pixels;
mod resize;
mod source;
mod spelling;
mod split;
pub mod table;
mod tensors;
pub mod text;
mod text_file;
pub mod tokens;

pub use built_in::BuiltIn;
pub use classes::Classes;
pub use dataset::{Column, Dataset, Unit};
pub use pictures::{Pictures, loose_images};
pub use pixels::ImageSet;
pub use source::{Location, Source};
pub use split::Split;
pub use tensors::{TARGET, Tensors};
pub use text_file::{read_limited, read_text};

/// Of data that comes in two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Train,
    Test,
}

/// Hears how reading goes.
pub trait Listener {
    /// A stage of this many `steps` begins.
    fn begin(&mut self, title: &str, steps: u64);
    fn advance(&mut self, steps: usize);
    fn note(&mut self, message: String);
    fn warn(&mut self, message: String);
}

/// Keeps all that is said.
#[cfg(test)]
impl Listener for Vec<String> {
    fn begin(&mut self, _: &str, _: u64) {}
    fn advance(&mut self, _: usize) {}

    fn note(&mut self, message: String) {
        self.push(message);
    }

    fn warn(&mut self, message: String) {
        self.push(message);
    }
}
