//! Turns an image file into the bytes of one sample: channels × height × width.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;
use std::sync::Mutex;
use std::{iter, thread};

use anyhow::{Context, Error, Result, anyhow, ensure};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader};

use super::files::Entry;
use super::glyph;
use super::resize::Pixels;
use crate::model::{Fit, ImagePreprocessing, Resize, Resizer};

/// The most pixels that an image may have. Phone cameras reach 200 million.
pub const MAX_PIXELS: u64 = 250_000_000;
/// The longest side that a model may ask for.
const MAX_SAMPLE_SIDE: usize = 8192;
/// Each reader holds a whole decoded photo.
const MAX_READERS: usize = 16;
const DAMAGED: &str = "cannot decode the image";
pub(super) const FORMATS: &str = "PNG, JPEG, GIF, BMP, WebP, TIFF or PNM";

/// Reads each entry, on up to `threads` threads.
pub fn read_all(
    entries: Vec<Entry>,
    preprocessing: &ImagePreprocessing,
    threads: usize,
) -> Vec<Result<Vec<u8>>> {
    in_parallel(entries, threads, |entry| {
        entry.error.map_or_else(|| read(&entry.path, preprocessing), Err)
    })
}

/// What `read` makes of each item, in their order.
pub(super) fn in_parallel<T: Send, U: Send>(
    items: Vec<T>,
    threads: usize,
    read: impl Fn(T) -> U + Sync,
) -> Vec<U> {
    let threads = threads.min(items.len()).min(MAX_READERS);
    let queue = Mutex::new(items.into_iter().enumerate());
    let work = || {
        Vec::from_iter(
            iter::from_fn(|| queue.lock().ok()?.next()).map(|(index, item)| (index, read(item))),
        )
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let readers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        readers.into_iter().flat_map(|it| it.join().expect("a reader panicked")).collect()
    });
    results.sort_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// The channels, height and width of the picture in a file.
pub(super) fn own_shape(path: &Path) -> Result<[usize; 3]> {
    let picture = decode_upright(&read_if_image(path)?)?;
    Ok([
        if picture.color().has_color() { 3 } else { 1 },
        picture.height() as usize,
        picture.width() as usize,
    ])
}

/// As [`decode`], for a file, or standard input for `-`. An error names the path.
pub fn read(path: &Path, preprocessing: &ImagePreprocessing) -> Result<Vec<u8>> {
    let sample = read_if_image(path).and_then(|bytes| decode(&bytes, preprocessing));
    sample.with_context(|| path.display().to_string())
}

/// Fits the image to the size and channels in `preprocessing`. The mean and deviation are left for
/// the caller to apply.
pub fn decode(bytes: &[u8], preprocessing: &ImagePreprocessing) -> Result<Vec<u8>> {
    let &ImagePreprocessing { channels, height, width, fit, .. } = preprocessing;
    ensure!(
        matches!(channels, 1 | 3)
            && [height, width].iter().all(|side| (1..=MAX_SAMPLE_SIDE).contains(side)),
        "the model takes {channels}×{height}×{width} values, but an image gives 1 or 3 channels \
         with sides of 1 to {MAX_SAMPLE_SIDE}"
    );
    let picture = decode_upright(bytes)?;
    match fit {
        Fit::Glyph => Ok(glyph::extract(&picture, width as u32, height as u32)?.repeat(channels)),
        _ => Ok(resized(picture, preprocessing)),
    }
}

/// Fits a sample of another `shape` likewise. It is framed already.
pub(super) fn refit(
    planes: &[u8],
    [channels, height, width]: [usize; 3],
    preprocessing: &ImagePreprocessing,
) -> Vec<u8> {
    let level = |channel: usize, x: u32, y: u32| {
        planes[(channel % channels * height + y as usize) * width + x as usize]
    };
    let picture = image::RgbImage::from_fn(width as u32, height as u32, |x, y| {
        [0, 1, 2].map(|it| level(it, x, y)).into()
    });
    resized(picture.into(), preprocessing)
}

fn resized(picture: DynamicImage, preprocessing: &ImagePreprocessing) -> Vec<u8> {
    let &ImagePreprocessing { channels, height, width, fit, interpolation, resizer, .. } =
        preprocessing;
    let resize =
        if let Fit::Crop { resize } = fit { resize } else { Resize::Exact([height, width]) };
    let pixels = opaque_pixels(
        if resizer == Resizer::Pillow { on_white(picture) } else { picture },
        channels,
    );
    // Sizes and offsets are rounded as in torchvision.
    let size = match resize {
        Resize::Exact(size) => size,
        Resize::ShorterSide(side) => {
            pixels.size.map(|old| old * side / pixels.size[0].min(pixels.size[1]))
        }
    };
    let window = [(size[0], height), (size[1], width)].map(|(whole, kept)| {
        let half = whole.saturating_sub(kept) as f64 / 2.0;
        let start =
            if resizer == Resizer::Transformers { half } else { half.round_ties_even() } as usize;
        start..start + kept
    });
    pixels.resized(size, window, (interpolation, resizer)).planes()
}

/// Whether the name is that of a format that can be read, in any case.
pub fn has_extension(path: &Path) -> bool {
    ImageFormat::from_path(path).is_ok_and(|format| format.reading_enabled())
}

/// Looks at the start first, so that a large file of another kind is refused without being read.
fn read_if_image(path: &Path) -> Result<Vec<u8>> {
    let mut file: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    file.by_ref().take(32).read_to_end(&mut bytes)?;
    format_of(&bytes)?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn format_of(bytes: &[u8]) -> Result<ImageFormat> {
    ensure!(!bytes.is_empty(), "the file is empty");
    let format = image::guess_format(bytes).ok().filter(ImageFormat::reading_enabled);
    format.with_context(|| format!("it is not a {FORMATS} image; convert it to one of those"))
}

/// The picture as a viewer shows it, with 8 bits to a channel.
fn decode_upright(bytes: &[u8]) -> Result<DynamicImage> {
    let format = format_of(bytes)?;
    let reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut decoder = reader.into_decoder().map_err(undecodable)?;
    let (width, height) = decoder.dimensions();
    ensure!(width > 0 && height > 0, "the image has no pixels");
    ensure!(
        u64::from(width) * u64::from(height) <= MAX_PIXELS,
        "{width}×{height} pixels is over the limit of {} million; scale the image down",
        MAX_PIXELS / 1_000_000
    );
    // The JPEG decoder makes up whatever is missing, and half a 9 passes for a 2.
    ensure!(format != ImageFormat::Jpeg || is_whole_jpeg(bytes), "{DAMAGED}: it is cut short");
    // Viewers show a picture whose EXIF data is broken, so that is no reason to refuse it.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut picture = DynamicImage::from_decoder(decoder).map_err(undecodable)?;
    if picture.color().bytes_per_pixel() > picture.color().channel_count() {
        picture = picture.into_rgba8().into();
    }
    picture.apply_orientation(orientation);
    Ok(picture)
}

fn undecodable(error: ImageError) -> Error {
    match error {
        ImageError::Unsupported(variant) => {
            anyhow!("{DAMAGED}: {variant}; convert it to PNG, or to 8-bit grey or RGB")
        }
        _ => Error::new(error).context(DAMAGED),
    }
}

/// Whether an end marker follows the start of the pixels. The segments before them are skipped by
/// their lengths, because a thumbnail among them has an end marker of its own.
fn is_whole_jpeg(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    const END_OF_IMAGE: [u8; 2] = [0xff, 0xd9];
    let mut rest = bytes;
    loop {
        let skipped = match *rest {
            [] => return false,
            [0xff, START_OF_SCAN, ..] => return rest.windows(2).any(|pair| pair == END_OF_IMAGE),
            [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] => {
                2 + usize::from(u16::from_be_bytes([high, low]))
            }
            _ => 1,
        };
        rest = rest.get(skipped..).unwrap_or_default();
    }
}

fn opaque_pixels(picture: DynamicImage, channels: usize) -> Pixels {
    let size = [picture.height() as usize, picture.width() as usize];
    let colours = picture.into_rgb8();
    // ITU-R 601 luma in 16-bit fixed point, as Pillow makes grey.
    let grey = |pixel: &image::Rgb<u8>| {
        let [red, green, blue] = pixel.0.map(u32::from);
        ((red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16) as u8
    };
    let bytes =
        if channels == 1 { colours.pixels().map(grey).collect() } else { colours.into_raw() };
    Pixels { bytes, size, channels }
}

fn on_white(picture: DynamicImage) -> DynamicImage {
    if !picture.has_alpha() {
        return picture;
    }
    let mut pixels = picture.into_rgba8();
    for pixel in pixels.pixels_mut() {
        let opacity = u16::from(pixel[3]);
        pixel.0 = pixel.0.map(|level| 255 - (u16::from(255 - level) * opacity / 255) as u8);
    }
    pixels.into()
}

#[cfg(test)]
mod tests;
