//! Uniform random numbers.

use anyhow::Result;

use super::isa::Isa;
use super::kernel::Kernel;
use super::memory::Operands;
use super::team::Team;
use crate::runtime::random;

pub struct Noise<I> {
    pub isa: I,
    pub stream: u64,
    pub first: u32,
}

impl<I: Isa> Kernel for Noise<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let (key, all) = (random::key(operands.input::<u64>(0)[0], self.stream), operands.output());
        team.deal((all.len(), all.len()), [all], |ours, [values], _| {
            self.isa.run(
                #[inline(always)]
                || {
                    for (index, value) in values.iter_mut().enumerate() {
                        *value = random::uniform(
                            key,
                            self.first.wrapping_add((ours.start + index) as u32),
                        );
                    }
                },
            );
        });
        Ok(())
    }
}
