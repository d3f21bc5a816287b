use proptest::prelude::*;

use super::blocks::PACKINGS;
use super::*;
use crate::formats::export::Target;
use crate::formats::{Format, parse};
use crate::model::Entry;
use crate::runtime::seeded_cases;
use crate::runtime::tensor::{CodedColumn, Tensor};

/// Two rows of two blocks. No f16 or f32 among them is NaN or infinite, wherever it starts.
fn entry_of(kind: u32, seed: u64) -> Entry {
    let packing = &PACKINGS.iter().find(|it| it.0 == kind).unwrap().1;
    let bytes = (0..4 * packing.size_bytes as u64)
        .map(|at| crate::runtime::random::key(seed, at) as u8 & 0xbf);
    tensors::entry(kind, &[2, 2 * packing.length], &mut Cursor(bytes.collect())).unwrap()
}

fn file_of(entries: impl IntoIterator<Item = (String, Entry)>) -> Vec<u8> {
    let mut keys = Keys::default();
    keys.put("general.architecture", "other");
    keys.put("list", vec![vec!["a", "b"], vec![]]);
    let mut model =
        Stored { entries: entries.into_iter().collect(), gguf_keys: keys.0, ..Stored::default() };
    Target::from(Format::Gguf).fit(&mut model).unwrap();
    let mut file = Vec::new();
    write(&model, &mut file).unwrap();
    file
}

#[test]
fn what_kernels_read_is_what_the_blocks_hold() {
    for (kind, packing) in &PACKINGS {
        let entry = entry_of(*kind, 1);
        let (values, tensor) = (entry.decoded().unwrap().to_vec::<f32>(), entry.tensor().unwrap());
        assert_eq!(tensor.to_vec::<f32>(), values, "{}", packing.name);
        let (coded, mut column) = (tensor.coded().unwrap(), CodedColumn::default());
        coded.matrix(tensor.layout()).unwrap().read(1, &mut column);
        let groups = values[2 * packing.length..]
            .chunks(packing.group)
            .zip(column.codes.chunks(packing.group));
        for ((values, codes), (scale, _)) in groups.zip(column.scales) {
            let has_offsets = ["Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K"].contains(&packing.name);
            let slack = if has_offsets {
                values.iter().fold(0.0, |most, it| it.abs().max(most)) / 253.0
            } else {
                0.0
            };
            let is_near = |(value, &code): (&f32, &u8)| {
                (coded.levels[usize::from(code)] * scale - value).abs() <= slack
            };
            assert!(values.iter().zip(codes).all(is_near), "{}", packing.name);
        }
    }
}

#[test]
fn blocks_are_written_as_they_were_read_and_codes_as_the_same_blocks() {
    let entries =
        || PACKINGS.iter().map(|(kind, packing)| (packing.name.to_owned(), entry_of(*kind, 2)));
    let file = file_of(entries());
    let model = read(file.clone().into()).unwrap();
    assert_eq!(file_of(model.entries.clone()), file);
    for name in ["Q4_0", "Q8_0"] {
        let mut apart = model.entries[name].clone();
        let (_, blocks) = apart.packed.take().unwrap();
        let mut written = Vec::new();
        tensors::write(&apart, &mut written).unwrap();
        assert_eq!(written, blocks);
    }
}

proptest! {
    #![proptest_config(seeded_cases(400))]

    #[test]
    fn a_damaged_file_is_an_error_or_opens_whole(changes in prop::collection::vec((0..260_usize, any::<u8>()), 0..4), kept in 0..900_usize) {
        let plain = Entry::of(Tensor::new(&[3], vec![1.0_f32, 2.0, 3.0]));
        let mut file = file_of([("a".into(), entry_of(2, 0)), ("b".into(), plain)]);
        changes.into_iter().for_each(|(at, byte)| file[at] = byte);
        file.truncate(kept);
        if let Ok(crate::formats::Opened { content: crate::formats::Content::Model(model), .. }) = parse(file.into(), None) {
            for entry in model.entries.values().filter(|it| it.refusal().is_none()) {
                prop_assert_eq!(entry.decoded().unwrap().count(), entry.count());
            }
        }
    }
}
