//! Varies a sample at random, so that a network learns what is in it and not the sample itself.

use crate::model::Augmentation;
use crate::runtime::random;
use crate::runtime::tensor::{Layout, Tensor};

/// The frame moves by at most this share of a side.
const SHIFT_DIVISOR: usize = 8;

/// Changes `image`, which is planes of `height` × `width`, as `key` decides. Pixels that come into
/// the frame repeat its edge.
pub fn vary(image: &mut [u8], [height, width]: [usize; 2], how: Augmentation, key: u64) {
    let shift = |side: usize, draw: u32| {
        let most = if how.crop { side / SHIFT_DIVISOR } else { 0 };
        // The sum of two draws keeps most frames near the middle, where those of inference are.
        let [a, b] =
            [draw, draw + 1].map(|it| (random::uniform(key, it) * (most + 1) as f32) as isize);
        a - b
    };
    let (down, across, is_mirrored) =
        (shift(height, 0), shift(width, 2), how.flip && random::uniform(key, 4) < 0.5);
    let moved = |at: usize, by: isize, side: usize| at.saturating_add_signed(by).min(side - 1);
    let columns = Vec::from_iter(
        (0..width).map(|x| moved(if is_mirrored { width - 1 - x } else { x }, across, width)),
    );
    for plane in image.chunks_mut(height * width) {
        let old = plane.to_vec();
        for (y, row) in plane.chunks_mut(width).enumerate() {
            let from = &old[moved(y, down, height) * width..][..width];
            row.iter_mut().zip(&columns).for_each(|(pixel, &x)| *pixel = from[x]);
        }
    }
}

/// Some of `passages`, each moved back by less than its length, so that a network cannot tie a token to
/// one position. Forward, it could reach into the validation part.
pub fn shifted(passages: &Tensor, samples: &[usize], key: u64) -> Tensor {
    let (context, mut bytes) = (passages.shape()[1], Vec::new());
    for &sample in samples {
        let shift = random::key(key, sample as u64) as usize % context;
        let offset = passages.layout().offset + (sample * context).saturating_sub(shift);
        bytes.extend_from_slice(
            &passages.view(Layout { offset, ..Layout::row_major(&[context]) }).bytes(),
        );
    }
    Tensor::from_bytes(passages.dtype(), &[samples.len(), context], bytes.into())
        .expect("each is a whole passage")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Where a dot at row 5, column 3 of both planes ends up.
    fn places(how: &str) -> BTreeSet<[usize; 2]> {
        let place = |key| {
            let mut image = [0; 2 * 8 * 16];
            (image[5 * 16 + 3], image[128 + 5 * 16 + 3]) = (9, 9);
            vary(&mut image, [8, 16], how.parse().unwrap(), random::key(0, key));
            assert_eq!(image[..128], image[128..]);
            let at = image.iter().position(|&it| it == 9).unwrap();
            [at / 16, at % 16]
        };
        (0..2000).map(place).collect()
    }

    #[test]
    fn shifted_passages_keep_their_targets_and_never_reach_later_text() {
        let text = Tensor::new(&[41], Vec::from_iter(0..41_u8));
        let [inputs, targets] =
            [0, 1].map(|offset| text.view(Layout { offset, ..Layout::row_major(&[5, 8]) }));
        let mut starts = std::collections::BTreeSet::new();
        for key in 0..200 {
            let [found, next] =
                [&inputs, &targets].map(|it| shifted(it, &[0, 3], key).to_vec::<u8>());
            assert!(found.iter().zip(next).all(|(byte, next)| byte + 1 == next));
            assert_eq!(found, Vec::from_iter((0..8).chain(found[8]..found[8] + 8)));
            starts.insert(found[8]);
        }
        assert!(starts.into_iter().eq(17..=24));
    }

    #[test]
    fn flips_mirror_and_crops_move_by_up_to_an_eighth() {
        assert_eq!(places("none"), [[5, 3]].into());
        assert_eq!(places("flip"), [[5, 3], [5, 12]].into());
        assert_eq!(places("crop"), (4..=6).flat_map(|y| (1..=5).map(move |x| [y, x])).collect());
    }
}
