//! Image files of every format, whole and damaged.

use std::fs;

use image::codecs::jpeg::JpegEncoder;
use image::{GrayImage, ImageBuffer, ImageEncoder, Luma, RgbImage, RgbaImage};
use proptest::prelude::*;

use super::*;
use crate::data::files;
use crate::runtime::seeded_cases;

const READABLE: [ImageFormat; 7] = {
    use ImageFormat::*;
    [Png, Jpeg, Gif, Bmp, WebP, Tiff, Pnm]
};

fn stretched_to(shape: [usize; 3]) -> ImagePreprocessing {
    ImagePreprocessing::plain(shape, Fit::Stretch)
}

fn encode(picture: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    picture.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

/// Levels 0, 80, 160 and 240 in reading order. JPEG keeps flat blocks of this size all but exactly.
fn quadrants() -> RgbImage {
    RgbImage::from_fn(32, 32, |x, y| [(80 * (x / 16) + 160 * (y / 16)) as u8; 3].into())
}

/// The order in which the [`quadrants`] in `file` are shown.
fn quadrant_order(file: &[u8]) -> [u8; 4] {
    let sample = decode(file, &stretched_to([1, 32, 32])).unwrap();
    [(8, 8), (24, 8), (8, 24), (24, 24)].map(|(x, y)| sample[y * 32 + x].saturating_add(40) / 80)
}

fn jpeg_with_exif(exif: &[u8]) -> Vec<u8> {
    let mut file = Vec::new();
    let mut encoder = JpegEncoder::new(&mut file);
    encoder.set_exif_metadata(exif.into()).unwrap();
    quadrants().write_with_encoder(encoder).unwrap();
    file
}

#[track_caller]
fn assert_refused(file: &[u8], cause: &str) {
    let message = format!("{:#}", decode(file, &stretched_to([1, 4, 4])).unwrap_err());
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}

#[test]
fn every_format_is_read_whole_and_refused_when_cut() {
    for format in READABLE {
        let file = encode(quadrants(), format);
        assert_eq!(quadrant_order(&file), [0, 1, 2, 3], "{format:?}");
        assert_refused(&file[..file.len() * 3 / 4], "cannot decode the image");
    }
}

#[test]
fn a_jpeg_ends_at_its_own_end_marker() {
    let thumbnail = encode(quadrants(), ImageFormat::Jpeg);
    let file = jpeg_with_exif(&thumbnail);
    assert_refused(&file[..file.len() - 8], "cut short");
    // Phones append video and depth maps.
    assert_eq!(quadrant_order(&[&file[..], b"\xff\xda and more"].concat()), [0, 1, 2, 3]);
}

#[test]
fn each_exif_orientation_is_shown_upright() {
    for (orientation, order) in [
        (1, [0, 1, 2, 3]),
        (2, [1, 0, 3, 2]),
        (3, [3, 2, 1, 0]),
        (4, [2, 3, 0, 1]),
        (5, [0, 2, 1, 3]),
        (6, [2, 0, 3, 1]),
        (7, [3, 1, 2, 0]),
        (8, [1, 3, 0, 2]),
        (99, [0, 1, 2, 3]),
    ] {
        // A big-endian TIFF header, then one entry: tag 0x112, holding one short.
        let entry = [1, 0x12, 0, 3, 0, 0, 0, 1, 0, orientation, 0, 0];
        let exif = [&b"MM\0\x2a\0\0\0\x08\0\x01"[..], &entry, &[0; 4]].concat();
        assert_eq!(quadrant_order(&jpeg_with_exif(&exif)), order, "orientation {orientation}");
    }
}

#[test]
fn colours_come_as_planes_on_white() {
    let pixels = [[10, 20, 30, 255], [10, 20, 30, 0], [0, 255, 0, 51]].concat();
    let file = encode(RgbaImage::from_raw(3, 1, pixels).unwrap(), ImageFormat::Png);
    let planes = [[10, 255, 204], [20, 255, 255], [30, 255, 204]];
    assert_eq!(decode(&file, &stretched_to([3, 1, 3])).unwrap(), planes.concat());
}

#[test]
fn a_crop_is_centred_with_halves_rounded_to_even() {
    let fit = Fit::Crop { resize: Resize::ShorterSide(2) };
    for (width, first) in [(3, 0), (4, 1), (5, 2), (7, 2)] {
        let file = encode(GrayImage::from_fn(width, 2, |x, _| Luma([x as u8])), ImageFormat::Png);
        let sample = decode(&file, &ImagePreprocessing { fit, ..stretched_to([1, 2, 2]) });
        assert_eq!(sample.unwrap(), [first, first + 1].repeat(2), "width {width}");
    }
}

#[test]
fn sixteen_bits_are_scaled_to_eight() {
    let deep = ImageBuffer::<Luma<u16>, _>::from_raw(3, 1, vec![0, 0x6464, 0xffff]).unwrap();
    let sample = decode(&encode(deep, ImageFormat::Png), &stretched_to([1, 1, 3]));
    assert_eq!(sample.unwrap(), [0, 0x64, 0xff]);
}

#[test]
fn what_cannot_be_an_input_says_why() {
    assert_refused(b"", "the file is empty");
    assert_refused(b"%PDF-1.7", "it is not a PNG, JPEG");
    assert_refused(b"P5 20000 12501 255 ", "20000×12501 pixels is over the limit of 250 million");
}

#[test]
fn a_model_that_takes_no_picture_is_refused() {
    let file = encode(quadrants(), ImageFormat::Png);
    for shape in [[2, 4, 4], [1, 0, 4], [3, 4, 8193]] {
        let message = decode(&file, &stretched_to(shape)).unwrap_err().to_string();
        assert!(message.contains("1 or 3 channels"), "{shape:?}: {message}");
    }
}

#[test]
fn files_are_answered_in_order_and_a_bad_one_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let paths: Vec<_> = (0..9).map(|index| folder.path().join(format!("{index}.jpg"))).collect();
    for level in 1..9 {
        // The contents decide the format, whatever the name says.
        let file = encode(GrayImage::from_pixel(1, 1, Luma([level])), ImageFormat::Png);
        fs::write(&paths[usize::from(level)], file).unwrap();
    }
    let mut samples = read_all(files::expand(&paths), &stretched_to([1, 1, 1]), 3);
    assert!(samples.remove(0).unwrap_err().to_string().ends_with("0.jpg"));
    let levels: Vec<u8> = samples.into_iter().flat_map(Result::unwrap).collect();
    assert_eq!(levels, [1, 2, 3, 4, 5, 6, 7, 8]);
}

proptest! {
    #![proptest_config(seeded_cases(128))]

    #[test]
    fn a_damaged_file_gives_a_whole_sample_or_an_error(
        format in prop::sample::select(&READABLE[..]),
        place: prop::sample::Index,
        bit in 0..8,
    ) {
        let mut file = encode(quadrants(), format);
        *place.get_mut(&mut file) ^= 1u8 << bit;
        let sample = decode(&file, &stretched_to([3, 2, 2]));
        prop_assert!(sample.ok().is_none_or(|sample| sample.len() == 12));
    }
}
