//! What the user sees: results on standard output; notes, warnings and progress on standard error.

pub mod console;
pub mod csv;
pub mod page;
pub mod plot;
mod progress;
mod results;
pub mod table;
pub mod text;
pub mod trace;
pub mod units;

pub use console::Console;
pub use progress::{Download, Progress, Spinner, Transfer};
pub use results::{Form, Results, Stream};
