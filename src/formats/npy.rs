//! NumPy's files: `.npy` holds one array, and `.npz` is a zip archive of them.

use std::io::{Read, Write};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::archive::Archive;
use super::strided;
use crate::model::{Code, Entries, Entry, Stored};
use crate::runtime::tensor::{DType, Layout};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy starts the data at a multiple of this.
const ALIGNMENT: usize = 64;
/// NumPy itself reads no longer one.
const MAX_HEADER_BYTES: usize = 10_012;
/// What NumPy calls an array that has no name.
const UNNAMED: &str = "arr_0";
const DAMAGED: &str = "it is cut short or damaged; save it again with NumPy";

const TYPE_CODES: [(Code, &str); 14] = [
    (Code::Plain(DType::F64), "f8"),
    (Code::Plain(DType::F32), "f4"),
    (Code::Plain(DType::F16), "f2"),
    (Code::Plain(DType::I8), "i1"),
    (Code::Plain(DType::I16), "i2"),
    (Code::Plain(DType::I32), "i4"),
    (Code::Plain(DType::I64), "i8"),
    (Code::Plain(DType::U8), "u1"),
    (Code::Plain(DType::U16), "u2"),
    (Code::Plain(DType::U32), "u4"),
    (Code::Plain(DType::U64), "u8"),
    (Code::Plain(DType::Bool), "b1"),
    (Code::C64, "c8"),
    (Code::C128, "c16"),
];

pub fn type_code(code: Code) -> Result<&'static str> {
    let own = TYPE_CODES.iter().find(|(own, _)| *own == code).map(|&(_, it)| it);
    own.with_context(|| format!("NumPy has no type {}; write safetensors instead", code.name()))
}

pub fn holds(entry: &Entry) -> bool {
    entry.encoding.scaling.is_none() && type_code(entry.encoding.code).is_ok()
}

/// The tensor shares the file's bytes, if they are little-endian and in C order.
pub fn read(file: Bytes) -> Result<Stored> {
    let whole = file.clone();
    let entry = entry(&file, file.len(), move || Ok(whole.clone()))?;
    Ok(Stored { entries: [(UNNAMED.into(), entry)].into(), ..Stored::default() })
}

pub fn read_archive(archive: &Archive) -> Result<Stored> {
    let mut model = Stored::default();
    for member in archive.names() {
        let name = member.strip_suffix(".npy").map(String::from);
        let name =
            name.context("it is a zip archive, but neither PyTorch's nor NumPy's; unpack it")?;
        let (head, size_bytes, archive) = (
            archive.head(&member, MAX_HEADER_BYTES)?,
            archive.size_bytes(&member)?,
            archive.clone(),
        );
        let entry = entry(&head, size_bytes, move || archive.read(&member))
            .with_context(|| format!("array {name:?}"))?;
        model.entries.insert(name, entry);
    }
    Ok(model)
}

/// Of the npy file that starts with `head`, has `size_bytes` and is given by `read`.
fn entry(
    mut head: &[u8],
    size_bytes: usize,
    read: impl Fn() -> Result<Bytes> + Send + Sync + 'static,
) -> Result<Entry> {
    let length = head.len();
    let header = Header::read(&mut head)?;
    let (start, shape) = (length - head.len(), header.shape.clone());
    let found = size_bytes.checked_sub(start).context(DAMAGED)?;
    let code = match header.code() {
        Ok(code) => code,
        Err(reason) => return Ok(Entry::refused(header.descr, &shape, reason.to_string())),
    };
    let entry =
        Entry::new(code, &shape, move || Ok(header.codes(code, read()?.slice(start..))?.into()))?;
    let expected = entry.file_bytes;
    ensure!(expected == found, "{DAMAGED}: {entry:?} takes {expected} bytes, but has {found}");
    Ok(entry)
}

pub fn write(entry: &Entry, out: &mut dyn Write) -> Result<()> {
    let code = type_code(entry.encoding.code)?;
    let shape: String = entry.shape.iter().map(|size| format!("{size},")).collect();
    let header = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({shape})}}");
    // Before the header come the magic, two bytes of version and two of length.
    let start = MAGIC.len() + 4;
    let width = (start + header.len() + 1).next_multiple_of(ALIGNMENT) - start - 1;
    out.write_all(&[MAGIC, &[1, 0], &(width as u16 + 1).to_le_bytes()].concat())?;
    writeln!(out, "{header:width$}")?;
    entry.write_codes(out)
}

pub fn write_archive(entries: &Entries, out: &mut dyn Write) -> Result<()> {
    let mut archive = ZipWriter::new_stream(out);
    for (name, entry) in entries {
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::Stored)
            .large_file(entry.codes_bytes() > i32::MAX as usize);
        archive.start_file(format!("{name}.npy"), options)?;
        write(entry, &mut archive).with_context(|| format!("tensor {name:?}"))?;
    }
    archive.finish()?;
    Ok(())
}

struct Header {
    /// The type, such as `<f4`.
    descr: String,
    is_column_major: bool,
    shape: Vec<usize>,
}

impl Header {
    fn read(stream: &mut impl Read) -> Result<Self> {
        let mut next = |count: usize| {
            let mut bytes = Vec::new();
            let found = stream.by_ref().take(count as u64).read_to_end(&mut bytes).ok();
            (found == Some(count)).then_some(bytes).context(DAMAGED)
        };
        ensure!(next(MAGIC.len())? == MAGIC, DAMAGED);
        let length = match next(2)?[0] {
            1 => next(2)?,
            2 | 3 => next(4)?,
            version => bail!("it is in NumPy's format {version}, and shrew reads 1 to 3"),
        };
        let length = length.iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte));
        Self::parse(&String::from_utf8_lossy(&next(length)?))
    }

    /// `text` is a Python dictionary: `{'descr': '<f4', 'fortran_order': False, 'shape': (2,)}`.
    fn parse(text: &str) -> Result<Self> {
        let text = text.replace('"', "'").replace(char::is_whitespace, "");
        let after = |key| Some(text.split_once(&format!("'{key}':"))?.1);
        let between = |key, open, close| Some(after(key)?.strip_prefix(open)?.split_once(close)?.0);
        let is_record = after("descr").context(DAMAGED)?.starts_with('[');
        let descr =
            if is_record { "record" } else { between("descr", '\'', '\'').context(DAMAGED)? };
        let sizes = between("shape", '(', ')').context(DAMAGED)?.split_terminator(',');
        // Python 2 marked long integers.
        let sizes = sizes.map(|size| size.trim_end_matches('L').parse().ok().context(DAMAGED));
        Ok(Self {
            descr: descr.into(),
            is_column_major: after("fortran_order").context(DAMAGED)?.starts_with("True"),
            shape: sizes.collect::<Result<_>>()?,
        })
    }

    fn code(&self) -> Result<Code> {
        let (descr, code) = (&self.descr, self.descr.trim_start_matches(['<', '>', '|', '=']));
        ensure!(descr != "record", "it holds records; save each field as an array of its own");
        ensure!(
            !code.starts_with('O'),
            "it holds pickled Python objects, which shrew does not read; save an array of numbers"
        );
        let found = TYPE_CODES.iter().find(|(_, own)| *own == code).map(|it| it.0);
        found.with_context(|| {
            format!("shrew cannot read the type {descr:?}; save floats, integers or booleans")
        })
    }

    fn codes(&self, code: Code, mut data: Bytes) -> Result<Bytes> {
        if self.descr.starts_with('>') {
            data = data
                .chunks(code.dtype().size_bytes())
                .flat_map(|bytes| bytes.iter().rev().copied())
                .collect();
        }
        let mut order = Vec::from_iter(0..self.shape.len());
        self.is_column_major.then(|| order.reverse());
        strided::read(code, &self.shape, &Layout::dense(&self.shape, &order).strides, &data, 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::tensor::Tensor;

    fn read(file: Bytes) -> Result<Tensor> {
        super::read(file)?.entries[UNNAMED].tensor()
    }

    fn file(header: &str, data: &[u8]) -> Bytes {
        [MAGIC, &[2, 0], &(header.len() as u32).to_le_bytes(), header.as_bytes(), data]
            .concat()
            .into()
    }

    const COLUMNS: &str = "{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }\n";
    const DATA: [u8; 12] = [0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 1, 0];

    #[test]
    fn big_endian_columns_are_read_as_rows() {
        let expected = Tensor::new(&[2, 3], vec![1_i16, 2, 3, 4, 5, 256]);
        assert_eq!(read(file(COLUMNS, &DATA)).unwrap(), expected);
    }

    #[test]
    fn an_archive_cannot_claim_less_than_a_header() {
        let head = file(&COLUMNS.replace("2, 3", "0, 3"), &[]);
        assert!(entry(&head, 5, || Ok(Bytes::new())).unwrap_err().to_string().contains("damaged"));
    }

    #[test]
    fn what_is_not_an_array_of_numbers_says_why() {
        for (good, bad, cause) in [
            (">i2", "|O", "pickled"),
            (">i2", "<U3", "\"<U3\""),
            ("'>i2'", "[('a', '<i2')]", "records"),
            ("2, 3", "2, 4", "takes 16 bytes"),
            ("2, 3", "-2, 3", "damaged"),
            ("2, 3", "99999999999, 99999999999", "2^36"),
        ] {
            let error = read(file(&COLUMNS.replace(good, bad), &DATA)).unwrap_err();
            assert!(format!("{error:#}").contains(cause), "{cause}: {error:#}");
        }
        let whole = file(COLUMNS, &DATA);
        assert!((0..whole.len()).all(|length| read(whole.slice(..length)).is_err()));
    }
}
