//! A *kernel* does one step of a plan. It is made once, with all that can be known ahead, and run often.

use anyhow::Result;

use super::memory::Operands;
use super::team::Team;

pub trait Kernel {
    fn run(&mut self, team: &mut Team, operands: Operands) -> Result<()>;
}

/// For a step with no results, or whose work the next one does.
pub struct Idle;

impl Kernel for Idle {
    fn run(&mut self, _: &mut Team, _: Operands) -> Result<()> {
        Ok(())
    }
}
