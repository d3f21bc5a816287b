//! Reads IDX, the format of MNIST's files, gzipped or not.
//!
//! A file is two zero bytes, an element type and a rank; then each dimension as a big-endian
//! `u32`; then the elements.

use std::io::{self, Read};

use anyhow::{Error, Result, anyhow, bail, ensure};
use flate2::bufread::MultiGzDecoder;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const UNSIGNED_BYTE: u8 = 0x08;
/// Deflate can expand its input no further than this.
const MAX_GZIP_RATIO: usize = 1032;
/// Room is made at once for this many times a file's size, which holds MNIST. More comes only with
/// the elements themselves, so a false header costs nothing.
const USUAL_GZIP_RATIO: usize = 8;
/// They are held in memory. Infinite MNIST's 8 million images take 6 GiB.
const MAX_ELEMENTS: u64 = 8 << 30;

/// The shape and the elements of an array of bytes with `RANK` dimensions.
pub fn parse<const RANK: usize>(file: &[u8]) -> Result<([usize; RANK], Vec<u8>)> {
    if file.starts_with(&GZIP_MAGIC) {
        read(
            MultiGzDecoder::new(file),
            [USUAL_GZIP_RATIO, MAX_GZIP_RATIO].map(|it| file.len().saturating_mul(it)),
        )
    } else {
        read(file, [file.len(); 2])
    }
}

fn read<const RANK: usize>(
    mut stream: impl Read,
    [usual_bytes, max_bytes]: [usize; 2],
) -> Result<([usize; RANK], Vec<u8>)> {
    let [0, 0, element_type, rank] = read_word(&mut stream)? else {
        bail!("it is not an IDX file");
    };
    ensure!(
        element_type == UNSIGNED_BYTE,
        "its elements have IDX type {element_type:#04x}, not unsigned bytes ({UNSIGNED_BYTE:#04x})"
    );
    ensure!(
        usize::from(rank) == RANK,
        "it holds {}, not {}",
        contents(rank.into()),
        contents(RANK)
    );
    let mut shape = [0; RANK];
    for size in &mut shape {
        *size = u32::from_be_bytes(read_word(&mut stream)?) as usize;
    }

    let count = shape.into_iter().fold(1, usize::saturating_mul);
    ensure!(count <= max_bytes, "it is cut short: too small for the {shape:?} in its header");
    ensure!(
        count as u64 <= MAX_ELEMENTS,
        "the {shape:?} in its header is over the limit of {} GiB",
        MAX_ELEMENTS >> 30
    );
    let mut elements = vec![0; count.min(usual_bytes)];
    stream.read_exact(&mut elements).map_err(explain)?;
    // Reading on to the end is also what checks gzip's checksum.
    let rest = (count - elements.len()) as u64;
    stream.take(rest + 1).read_to_end(&mut elements).map_err(explain)?;
    ensure!(elements.len() >= count, "it is cut short");
    ensure!(elements.len() == count, "it holds more than the {shape:?} in its header");
    Ok((shape, elements))
}

fn read_word(stream: &mut impl Read) -> Result<[u8; 4]> {
    let mut word = [0; 4];
    stream.read_exact(&mut word).map_err(explain)?;
    Ok(word)
}

fn contents(rank: usize) -> String {
    match rank {
        1 => "labels".into(),
        3 => "images".into(),
        _ => format!("an array of {rank} dimensions"),
    }
}

fn explain(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => anyhow!("it is cut short"),
        _ => anyhow!("it is damaged ({error})"),
    }
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::runtime::seeded_cases;

    pub fn encode(shape: &[u32], elements: &[u8]) -> Vec<u8> {
        let mut file = vec![0, 0, 8, shape.len() as u8];
        file.extend(shape.iter().flat_map(|size| size.to_be_bytes()));
        file.extend(elements);
        file
    }

    pub fn gzip(file: &[u8]) -> Vec<u8> {
        let mut packed = Vec::new();
        flate2::read::GzEncoder::new(file, Default::default()).read_to_end(&mut packed).unwrap();
        packed
    }

    #[test]
    fn each_fault_is_named() {
        let mut bad_checksum = gzip(&encode(&[1, 1, 1], &[7]));
        *bad_checksum.iter_mut().nth_back(5).unwrap() ^= 1;
        for (file, cause) in [
            (vec![], "cut short"),
            (b"<html>404</html>".to_vec(), "not an IDX file"),
            (vec![0, 0, 0x0d, 3], "type 0x0d"),
            (encode(&[1], &[7]), "holds labels, not images"),
            (encode(&[1, 1, 1], &[7, 7]), "more than the [1, 1, 1]"),
            (gzip(&encode(&[u32::MAX; 3], &[7])), "too small for"),
            (gzip(&encode(&[1, 100, 100], &[7; 9_999])), "cut short"),
            (gzip(&encode(&[1, 100, 100], &[7; 10_001])), "more than"),
            (bad_checksum, "damaged"),
        ] {
            let message = parse::<3>(&file).unwrap_err().to_string();
            assert!(message.contains(cause), "{message:?} does not say {cause:?}");
        }
    }

    #[test]
    fn a_file_that_packs_well_is_read_whole() {
        let file = gzip(&encode(&[1, 100, 100], &[7; 10_000]));
        assert_eq!(parse(&file).unwrap(), ([1, 100, 100], vec![7; 10_000]));
    }

    proptest! {
        #![proptest_config(seeded_cases(64))]

        #[test]
        fn a_whole_file_is_read_and_a_cut_one_is_not(
            elements: Vec<u8>,
            gzipped: bool,
            cut: prop::sample::Index,
        ) {
            let plain = encode(&[elements.len() as u32], &elements);
            let file = if gzipped { gzip(&plain) } else { plain };
            prop_assert_eq!(parse(&file).unwrap(), ([elements.len()], elements));
            prop_assert!(parse::<1>(&file[..cut.index(file.len())]).is_err());
        }
    }
}
