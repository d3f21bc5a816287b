//! Running a model on samples, and measuring how well it does.

mod arrangement;
pub mod batching;
mod decoder;
mod engine;
mod forward;
pub mod lanes;
mod metrics;
pub mod outputs;
mod prediction;
mod predictor;
mod sampler;
mod scores;
mod task;
mod tract;
pub mod vision;

pub use arrangement::input_shape;
pub use decoder::{Decoder, Stepwise};
pub use engine::{Engine, EngineChoice};
pub use forward::{Forward, fixed_batch};
pub use metrics::{Metrics, Tally};
pub use prediction::{Prediction, best_class};
pub use predictor::Predictor;
pub use sampler::Sampler;
pub use scores::ClassScores;
pub use task::{Goal, Task};
