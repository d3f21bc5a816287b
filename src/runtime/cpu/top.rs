//! The places of the largest or smallest of each row.

use anyhow::Result;

use super::kernel::Kernel;
use super::memory::Operands;
use super::team::Team;
use crate::runtime::program::Direction;

pub struct Top {
    pub direction: Direction,
    pub width: usize,
}

impl Top {
    /// Integers in the order that is asked for, with the place in the low half to settle ties.
    fn key(&self, (place, &value): (usize, &f32)) -> u64 {
        // Adding zero makes the two zeros one.
        let bits = if value.is_nan() { f32::NAN } else { value + 0.0 }.to_bits();
        let rising = bits ^ ((bits as i32 >> 31) as u32 | 1 << 31);
        u64::from(if self.direction == Direction::Smallest { rising } else { !rising }) << 32
            | place as u64
    }
}

impl Kernel for Top {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let (values, places): (&[f32], &mut [i64]) = (operands.input(0), operands.output());
        let rows = values.len() / self.width;
        let count = places.len() / rows;
        team.deal((rows, 3 * values.len()), [places], |rows, [places], scratch| {
            let [keys] = scratch.areas([2 * self.width]);
            let keys: &mut [u64] = bytemuck::cast_slice_mut(keys);
            for (row, places) in values[rows.start * self.width..]
                .chunks_exact(self.width)
                .zip(places.chunks_exact_mut(count))
            {
                let all = row.iter().enumerate().map(|it| self.key(it));
                if count == 1 {
                    keys[0] = all.fold(u64::MAX, u64::min);
                } else {
                    keys.iter_mut().zip(all).for_each(|(to, key)| *to = key);
                    keys.select_nth_unstable(count - 1).0.sort_unstable();
                }
                places
                    .iter_mut()
                    .zip(&*keys)
                    .for_each(|(place, &key)| *place = (key as u32).into());
            }
        });
        Ok(())
    }
}
