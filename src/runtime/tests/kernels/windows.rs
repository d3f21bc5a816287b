//! Convolution and pooling.

use proptest::prelude::*;

use super::{any_width, any_window, plain_conv};
use crate::runtime::program::{Conv, Function};
use crate::runtime::seeded_cases;
use crate::runtime::tests::case::Case;

proptest! {
    #![proptest_config(seeded_cases(60))]

    #[test]
    fn conv_of_any_window(
        window in any_window(),
        (depth, filters, groups) in (any_width(), any_width(), 1..3_usize),
        (batch, height, width) in (1..5_usize, 11..15_usize, 11..15_usize),
        pool in prop::option::of([1..4_usize, 1..4]),
    ) {
        let depth = depth.min(600 / filters).min(17);
        let weights = [filters * groups, depth, window.kernel[0], window.kernel[1]];
        let case = Case::new(&[&[batch, depth * groups, height, width], &weights, &[filters * groups, 1, 1]], |b, x| {
            let maps = b.conv(Conv { window, groups, pool }, x[0], x[1])?;
            let biased = b.add(maps, x[2])?;
            b.map(Function::Relu, &[biased])
        });
        case.matches_reference();
        if depth * filters < 30 {
            case.matches_finite_differences();
        }
    }

    #[test]
    fn max_pool_of_any_window(mut window in any_window(), channels in any_width(), batch in 1..4_usize) {
        for axis in 0..2 {
            window.pad_before[axis] %= window.kernel[axis];
            window.pad_after[axis] %= window.kernel[axis];
        }
        Case::new(&[&[batch, channels, 8, 9]], |b, x| Ok(b.max_pool(window, x[0])?[0]))
            .matches_reference()
            .matches_finite_differences();
    }
}

#[test]
fn convolutions_larger_than_a_band_and_a_panel() {
    for pool in [None, Some([2, 2])] {
        for (images, weights) in [([7, 1, 28, 28], [32, 1, 5, 5]), ([2, 50, 9, 9], [20, 50, 3, 3])]
        {
            let conv = plain_conv(weights[2], pool);
            Case::new(&[&images, &weights], |b, x| b.conv(conv, x[0], x[1])).matches_reference();
        }
    }
}
