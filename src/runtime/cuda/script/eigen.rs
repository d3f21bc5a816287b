//! Jacobi's method, a sweep at a time.

use super::launch::{Call, File};
use super::{Command, Script, View};
use crate::runtime::program::reference::eigen::MAX_SWEEPS;
use crate::runtime::tensor::DType;

impl Script {
    pub(super) fn eigen(&mut self, x: &View, y: &View) {
        let (n, pairs) = (x.width(), x.width().div_ceil(2));
        let [matrix, vectors, rotations] =
            [n * n, n * n, 2 * pairs].map(|it| self.scratch(DType::F64, &[it]));
        let (is_done, call) = (self.scratch(DType::U64, &[]), |name| Call::new(File::Eigen, name));
        self.launch(
            call("start_eigen").input(x).output(&matrix).output(&vectors).size(n).threads(n * n),
        );
        let rounds = (0..2 * pairs - 1).flat_map(|round| {
            let (find, rotate) = (
                call("find_rotations").input(&matrix),
                call("rotate").output(&matrix).output(&vectors),
            );
            [(find, pairs), (rotate, pairs * pairs)].map(|(call, threads)| {
                call.pointer("Rotation", rotations.place).sizes([round, n]).threads(threads)
            })
        });
        let check = call("check_diagonal").input(&matrix).output(&is_done).size(n).blocks(1);
        let body = rounds.chain([check]).collect();
        self.commands.push(Command::Repeat { body, is_done: is_done.place, most: MAX_SWEEPS });
        self.launch(
            call("order_eigen").input(&matrix).input(&vectors).output(y).size(n).threads(n),
        );
    }
}
