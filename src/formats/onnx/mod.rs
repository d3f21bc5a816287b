//! ONNX files, and a graph as the ONNX `ModelProto` that other files hold.
//!
//! In those, the initializers give each named tensor's type and shape but none of its data, which
//! the file around the graph holds.

mod constants;
mod decode;
mod encode;
mod extras;
mod functions;
mod order;
mod proto;
mod quantized;
mod read;
mod rows;
mod tensors;
#[cfg(test)]
mod tests;
mod write;

pub use decode::decode_graph;
pub use encode::encode_graph;
pub use quantized::holds as holds_in_parts;
pub use read::{read, read_tensor};
pub use rows::holds as holds_quantized;
pub use tensors::holds;
pub use write::{MAX_FILE_BYTES, make_standard, outputs};
