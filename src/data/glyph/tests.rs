//! MNIST's samples are the reference: however one is disguised, it must come back as it was.

use std::sync::LazyLock;

use image::imageops::{self, FilterType};
use image::{DynamicImage, GrayAlphaImage, GrayImage, Luma, RgbImage, RgbaImage};
use proptest::prelude::*;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::extract;
use super::plane::{self, Bounds};
use crate::data::{Part, idx_sets};
use crate::runtime::seeded_cases;

/// Samples of different digits stay below this [`likeness`].
const MIN_LIKENESS: f32 = 0.9;

/// The first two test samples of each digit.
static SAMPLES: LazyLock<Vec<GrayImage>> = LazyLock::new(|| {
    let data = &idx_sets::load_embedded(Part::Test).unwrap();
    let of_digit = |digit| (0..data.len()).filter(move |&index| data.class(index) == digit).take(2);
    let sample = |index| GrayImage::from_raw(28, 28, data.pixels(index).into()).unwrap();
    (0..10).flat_map(of_digit).map(sample).collect()
});

fn extracted(picture: impl Into<DynamicImage>) -> GrayImage {
    GrayImage::from_raw(28, 28, extract(&picture.into(), 28, 28).unwrap()).unwrap()
}

/// The cosine between two samples, blurred so that a shift of part of a pixel counts for little.
fn likeness(a: &GrayImage, b: &GrayImage) -> f32 {
    let (a, b) = (imageops::blur(a, 1.0), imageops::blur(b, 1.0));
    let dot = |a: &[u8], b: &[u8]| -> f32 {
        a.iter().zip(b).map(|(&a, &b)| f32::from(a) * f32::from(b)).sum()
    };
    dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt()
}

#[track_caller]
fn assert_comes_back<P: Into<DynamicImage>>(mut disguise: impl FnMut(&GrayImage) -> P) {
    for (index, sample) in SAMPLES.iter().enumerate() {
        let likeness = likeness(&extracted(disguise(sample)), sample);
        assert!(likeness > MIN_LIKENESS, "sample {index}, a {}: likeness {likeness}", index / 2);
    }
}

fn scaled(sample: &GrayImage, side: u32) -> GrayImage {
    imageops::resize(sample, side, side, FilterType::CatmullRom)
}

fn placed(ink: &GrayImage, [x, y]: [i64; 2], [width, height]: [u32; 2]) -> GrayImage {
    let mut canvas = GrayImage::new(width, height);
    imageops::replace(&mut canvas, ink, x, y);
    canvas
}

fn inked_bounds(ink: &GrayImage) -> Bounds {
    let inked = ink.enumerate_pixels().filter(|pixel| pixel.2[0] > 40);
    Bounds::around(inked.map(|(x, y, _)| (x, y))).unwrap()
}

/// Each pixel lies between `paper` and `pen`, by its level in `ink`.
fn painted<const N: usize>(ink: &GrayImage, pen: [u8; N], paper: [u8; N]) -> Vec<u8> {
    let mix = |level: u8, channel: usize| {
        let [pen, paper, level] = [pen[channel], paper[channel], level].map(u32::from);
        ((pen * level + paper * (255 - level)) / 255) as u8
    };
    ink.iter().flat_map(|&level| (0..N).map(move |channel| mix(level, channel))).collect()
}

#[test]
fn likeness_tells_samples_apart() {
    for (index, a) in SAMPLES.iter().enumerate() {
        for b in &SAMPLES[(index / 2 + 1) * 2..] {
            assert!(likeness(a, b) < MIN_LIKENESS, "sample {index} passes for another digit");
        }
    }
}

#[test]
fn a_sample_and_its_inverse_come_back_exactly() {
    for sample in SAMPLES.iter() {
        assert_eq!(&extracted(sample.clone()), sample);
        assert_eq!(&extracted(plane::inverse(sample)), sample);
    }
}

#[test]
fn size_and_polarity_do_not_matter() {
    for side in [20, 75, 400] {
        assert_comes_back(|sample| scaled(sample, side));
        assert_comes_back(|sample| plane::inverse(&scaled(sample, side)));
    }
    assert_comes_back(|sample| imageops::resize(sample, 140, 140, FilterType::Nearest));
}

#[test]
fn position_does_not_matter() {
    assert_comes_back(|sample| placed(sample, [-3, 0], [28, 28]));
    assert_comes_back(|sample| plane::inverse(&placed(sample, [1400, 30], [1500, 400])));
}

#[test]
fn a_tight_crop_gets_its_margin_back() {
    let cropped = |sample: &GrayImage| {
        let ink = scaled(sample, 112);
        let bounds = inked_bounds(&ink);
        imageops::crop_imm(&ink, bounds.left, bounds.top, bounds.width(), bounds.height())
            .to_image()
    };
    assert_comes_back(cropped);
    assert_comes_back(|sample| plane::inverse(&cropped(sample)));
}

#[test]
fn bold_strokes_along_the_edges_are_not_taken_for_paper() {
    // A bold printed 2, whose top and foot run the whole width.
    let is_inked = |x: u32, y: u32| !(12..68).contains(&y) || (3 * x + 2 * y).abs_diff(152) < 27;
    let two = plane::from_fn(48, 80, |x, y| if is_inked(x, y) { 255 } else { 0 });
    let expected = placed(&imageops::thumbnail(&two, 12, 20), [8, 4], [28, 28]);
    for picture in [plane::inverse(&two), two] {
        assert!(likeness(&extracted(picture), &expected) > MIN_LIKENESS);
    }
}

#[test]
fn ink_may_be_as_bright_as_its_paper() {
    let red_on_green = |sample: &GrayImage| painted(sample, [255, 0, 0], [0, 76, 0]);
    assert_comes_back(|sample| RgbImage::from_raw(28, 28, red_on_green(sample)).unwrap());
}

#[test]
fn the_colour_of_transparent_pixels_is_ignored() {
    for level in [0, 128, 255] {
        assert_comes_back(|sample| {
            let pixels = painted(&scaled(sample, 84), [level, 255], [level, 0]);
            GrayAlphaImage::from_raw(84, 84, pixels).unwrap()
        });
    }
    assert_comes_back(|sample| {
        let ink = scaled(sample, 84);
        RgbaImage::from_fn(84, 84, |x, y| match ink[(x, y)][0] {
            0 => [(x * 37) as u8, (y * 91) as u8, 255, 0].into(),
            opacity => [0, 0, 200, opacity].into(),
        })
    });
}

#[test]
fn a_card_is_read_and_not_its_transparent_surround() {
    for (pen, paper) in [([0, 255], [255, 255]), ([255, 255], [0, 255])] {
        for surround in [0, 20] {
            assert_comes_back(|sample| {
                let card = GrayAlphaImage::from_raw(28, 28, painted(sample, pen, paper)).unwrap();
                let mut picture = GrayAlphaImage::new(28 + 2 * surround, 28 + 2 * surround);
                imageops::replace(&mut picture, &card, surround.into(), surround.into());
                picture
            });
        }
    }
}

#[test]
fn a_box_around_the_digit_is_left_out() {
    assert_comes_back(|sample| {
        let mut ink = placed(&scaled(sample, 100), [20, 20], [140, 140]);
        Bounds { left: 12, top: 12, right: 128, bottom: 128 }.edge().for_each(|p| ink[p][0] = 255);
        plane::inverse(&ink)
    });
}

#[test]
fn a_surround_in_the_colour_of_the_ink_is_left_out() {
    // A plot's margin, bands above and below, bands at the sides, and one band.
    for ([x, y], [width, height]) in
        [([68, 28], [320, 240]), ([0, 55], [184, 294]), ([40, 0], [264, 184]), ([0, 0], [184, 230])]
    {
        let surrounded = |sample: &GrayImage| {
            let sheet = plane::inverse(&imageops::resize(sample, 184, 184, FilterType::Nearest));
            let mut picture = placed(&sheet, [x, y], [width, height]);
            let tick = GrayImage::from_pixel(6, 2, Luma([255]));
            imageops::replace(&mut picture, &tick, x - 6, y + 40);
            picture
        };
        assert_comes_back(surrounded);
        assert_comes_back(|sample| plane::inverse(&surrounded(sample)));
    }
}

#[test]
fn a_square_zero_is_not_taken_for_a_panel() {
    let is_hole = |x, y| (16..32).contains(&x) && (16..64).contains(&y);
    let zero = plane::from_fn(48, 80, |x, y| if is_hole(x, y) { 0 } else { 255 });
    let expected = placed(&imageops::thumbnail(&zero, 12, 20), [8, 4], [28, 28]);
    assert!(likeness(&extracted(placed(&zero, [50, 30], [160, 160])), &expected) > MIN_LIKENESS);
}

#[test]
fn a_small_digit_on_a_large_page_is_found_but_dust_is_not() {
    let page = |ink: &GrayImage| plane::inverse(&placed(ink, [2010, 301], [3000, 600]));
    assert_comes_back(page);
    let dust = page(&GrayImage::from_pixel(4, 4, Luma([255])));
    assert!(extract(&dust.into(), 28, 28).is_err());
}

#[test]
fn shading_grain_rules_and_a_speck_are_left_out() {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    assert_comes_back(|sample| {
        let ink = placed(&scaled(sample, 112), [90, 30], [240, 180]);
        GrayImage::from_fn(240, 180, |x, y| {
            let light = (150.0 + x as f32 / 4.0) * if x + y < 110 { 0.7 } else { 1.0 };
            let rule = if (y + x / 30) % 50 < 2 { 0.75 } else { 1.0 };
            let pen = if (x / 3, y / 3) == (10, 50) { 255 } else { ink[(x, y)][0] };
            let level = light * rule * (1.0 - f32::from(pen) / 340.0);
            Luma([(level + random.random_range(-6.0..6.0)) as u8])
        })
    });
}

#[test]
fn a_hairline_is_given_the_weight_of_a_pen() {
    let ring = |side: u32, radius: f32, stroke: f32| {
        plane::from_fn(side, side, |x, y| {
            let [u, v] = [x, y].map(|position| position as f32 - (side / 2) as f32);
            ((stroke / 2.0 + 0.5 - (u.hypot(v) - radius).abs()) * 255.0) as u8
        })
    };
    let (found, expected) = (extracted(ring(600, 200.0, 1.0)), ring(28, 8.9, 2.2));
    let mass = |ink: &GrayImage| ink.iter().map(|&level| f32::from(level)).sum::<f32>();
    assert!(likeness(&found, &expected) > MIN_LIKENESS);
    assert!((0.75..1.25).contains(&(mass(&found) / mass(&expected))));
}

#[test]
fn a_detached_stroke_is_kept() {
    let gapped = |sample: &GrayImage| {
        let ink = scaled(sample, 112);
        plane::from_fn(112, 112, |x, y| if y / 2 == 28 { 0 } else { ink[(x, y)][0] })
    };
    assert_comes_back(gapped);
}

#[test]
fn a_picture_without_a_character_is_an_error() {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let blanks: [DynamicImage; 8] = [
        GrayImage::new(1, 1).into(),
        GrayImage::new(1, 5000).into(),
        GrayImage::new(5000, 1).into(),
        GrayImage::new(28, 28).into(),
        RgbaImage::new(300, 200).into(),
        RgbaImage::from_pixel(300, 200, [255; 4].into()).into(),
        plane::from_fn(200, 200, |x, _| x as u8).into(),
        GrayImage::from_fn(200, 200, |_, _| Luma([random.random_range(190..210)])).into(),
    ];
    for (index, blank) in blanks.iter().enumerate() {
        let message = extract(blank, 28, 28).err().map(|error| error.to_string());
        assert!(message.is_some_and(|text| text.contains("blank")), "picture {index}");
    }
}

proptest! {
    #![proptest_config(seeded_cases(512))]

    #[test]
    fn any_picture_gives_a_whole_sample_or_an_error(
        [width, height] in prop::array::uniform2(prop_oneof![1..4u32, 1..40u32, 250..300u32]),
        [sample_width, sample_height] in prop::array::uniform2(1..40u32),
        patches in prop::collection::vec(any::<([u8; 4], [u8; 2])>(), 0..6),
    ) {
        let mut picture = GrayAlphaImage::new(width, height);
        for (corners, colour) in patches {
            let [x, y, across, down] = corners.map(u32::from);
            let patch = GrayAlphaImage::from_pixel(across % width + 1, down % height + 1, colour.into());
            imageops::replace(&mut picture, &patch, (x % width).into(), (y % height).into());
        }
        let size = (sample_width * sample_height) as usize;
        let sample = extract(&picture.into(), sample_width, sample_height);
        prop_assert!(sample.ok().is_none_or(|sample| sample.len() == size));
    }
}
