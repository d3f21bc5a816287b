//! What holds for every format.

use std::fs;

use proptest::prelude::*;

use super::export::Target;
use super::hurray::Arrangement;
use super::*;
use crate::model::{Code, Encoded, Encoding, Entries, Entry, Scaling, Scheme};
use crate::runtime::graph::{Graph, Node, ValueInfo};
use crate::runtime::seeded_cases;
use crate::runtime::tensor::{DType, Tensor};

const WRITTEN: [Format; 7] = [
    Format::Safetensors,
    Format::Onnx,
    Format::Hurray,
    Format::HurrayStream,
    Format::Checkpoint,
    Format::Npy,
    Format::Npz,
];
const ARRANGEMENTS: [Arrangement; 7] = {
    use Arrangement::*;
    [RowMajor, ColumnMajor, Tiled, Coo, Csr, Csc, Csf]
};
const CHECKPOINTS: [&[u8]; 2] = [
    include_bytes!("../../tests/fixtures/zip.pt"),
    include_bytes!("../../tests/fixtures/legacy.pt"),
];
/// The three pickles that come before an old checkpoint's own.
const LEGACY_START: &[u8] = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.K\x01.}.";

pub fn model_in(file: impl Into<Bytes>) -> Result<Stored> {
    let Content::Model(model) = parse(file.into(), None)?.content else {
        anyhow::bail!("it is text")
    };
    Ok(*model)
}

pub fn written(mut model: Stored, target: Target) -> Vec<u8> {
    let mut file = Vec::new();
    target.fit(&mut model).unwrap();
    (target.outputs(&model, "model").unwrap().remove(0).fill)(&mut file).unwrap();
    file
}

/// Each fourth byte or so is zero, and spare bits are.
fn any_codes(code: Code, count: usize, seed: u8) -> Bytes {
    let byte = |at: usize| {
        (at as u8 ^ seed).wrapping_mul(73) & if (at + seed as usize) % 11 < 5 { 0 } else { 0x3f }
    };
    let mut codes = Vec::from_iter((0..code.size_bytes(count)).map(byte));
    for bit in (0..8 * codes.len())
        .filter(|&bit| bit >= count * code.bits() || (code == DType::Bool.into() && bit % 8 > 0))
    {
        codes[bit / 8] &= !(1 << (bit % 8));
    }
    codes.into()
}

fn any_entry() -> impl Strategy<Value = Entry> {
    let plain = (
        prop::sample::select(Vec::from_iter(Code::all())),
        prop::collection::vec(0..6_usize, 0..4),
        any::<u8>(),
    );
    let plain = plain.prop_map(|(code, shape, seed)| {
        Entry::of_bytes(code, &shape, any_codes(code, shape.iter().product(), seed)).unwrap()
    });
    let schemes = vec![
        (Code::I2, Scheme::Tensor),
        (DType::U8.into(), Scheme::Channel { axis: 1 }),
        (Code::I4, Scheme::Block { axis: 0, size: 4 }),
        (Code::U4, Scheme::Nf4 { axis: 1, size: 8 }),
        (DType::F8E4M3.into(), Scheme::Tiles(vec![2, 4])),
    ];
    let scaled = (prop::sample::select(schemes), [1..12_usize, 1..20], any::<bool>(), any::<u8>());
    let scaled = scaled.prop_map(|((code, scheme), shape, has_zero_points, seed)| {
        let count = scheme.scale_count(&shape);
        let encoded = Encoded {
            codes: any_codes(code, shape[0] * shape[1], seed),
            scales: Tensor::new(&[count], (1..=count).map(|it| it as f32 / 8.0).collect()).bytes(),
            zero_points: (0..count * usize::from(has_zero_points))
                .flat_map(|it| (it as i32 % 2).to_le_bytes())
                .collect(),
        };
        let scaling = Some(Scaling { scheme, scale: DType::F32.into(), has_zero_points });
        Entry::new(Encoding { code, scaling }, &shape, move || Ok(encoded.clone())).unwrap()
    });
    prop_oneof![3 => plain, 1 => scaled]
}

fn any_file() -> impl Strategy<Value = (Entries, Format, Vec<u8>)> {
    let target = (prop::sample::select(&WRITTEN[..]), prop::sample::select(&ARRANGEMENTS[..]));
    (prop::collection::vec(any_entry(), 1..4), target).prop_map(
        |(mut entries, (format, arrangement))| {
            entries.truncate(if format == Format::Npy { 1 } else { 3 });
            let entries =
                Entries::from_iter((0..).zip(entries).map(|(at, it)| (format!("w.{at}"), it)));
            let port =
                |name: &str| vec![ValueInfo { name: name.into(), dtype: DType::F32, shape: None }];
            let node = Node {
                op_type: "Relu".into(),
                inputs: vec!["x".into()],
                outputs: vec!["y".into()],
                ..Node::default()
            };
            let graph = Graph {
                inputs: port("x"),
                outputs: port("y"),
                nodes: vec![node],
                ..Graph::default()
            };
            let model = Stored {
                graph: (entries.len() > 1 || format == Format::Onnx).then_some(graph),
                entries: entries.clone(),
                ..Stored::default()
            };
            let target =
                Target { arrangement, version: Some(entries.len().min(2) as u32), ..format.into() };
            (entries, format, written(model, target))
        },
    )
}

fn values(entry: &Entry) -> Vec<u64> {
    let bits = |it: f64| if it.is_nan() { 1 } else { it.to_bits() };
    entry.decoded().unwrap().to_vec::<f64>().into_iter().map(bits).collect()
}

fn read_everything(file: Vec<u8>) -> Result<()> {
    let model = model_in(file)?;
    model
        .entries
        .values()
        .filter(|it| it.count() < 1 << 20)
        .try_for_each(|it| it.tensor().map(drop))
}

proptest! {
    #![proptest_config(seeded_cases(1500))]

    #[test]
    fn every_format_gives_back_the_values((entries, format, file) in any_file()) {
        let opened = model_in(file).unwrap();
        prop_assert_eq!(opened.entries.len(), entries.len());
        for ((name, found), (own_name, entry)) in opened.entries.iter().zip(&entries) {
            prop_assert!(name == own_name || matches!(format, Format::Npy | Format::HurrayStream));
            prop_assert_eq!(values(found), values(entry));
            prop_assert_eq!(found.encoding.code.decoded_shape(&found.shape), entry.encoding.code.decoded_shape(&entry.shape));
            if entry.encoding.scaling.is_some() && matches!(format, Format::Safetensors | Format::Hurray) {
                prop_assert_eq!(found.encoded().unwrap().codes, entry.encoded().unwrap().codes);
            }
        }
    }

    #[test]
    fn a_cut_file_says_so((_, format, file) in any_file(), cut: prop::sample::Index) {
        let outcome = model_in(file[..1 + cut.index(file.len() - 1)].to_vec());
        // A stream has no end marker, and one byte can be text.
        prop_assume!(cut.index(file.len() - 1) > 0 && (format != Format::HurrayStream || outcome.is_err()));
        let error = format!("{:#}", outcome.unwrap_err());
        prop_assert!(error.contains("cut short"), "{}", error);
    }

    #[test]
    fn no_changed_file_panics(
        mut file in prop_oneof![3 => any_file().prop_map(|it| it.2), 1 => (0..2_usize).prop_map(|at| CHECKPOINTS[at].to_vec())],
        changes in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![any::<u8>(), 0..4_u8, Just(255)]), 1..4),
    ) {
        // Most of a Hurray file is padding.
        let near_content = Vec::from_iter((0..file.len()).filter(|&at| file[at.saturating_sub(8)..=at].iter().any(|&it| it != 0)));
        changes.into_iter().for_each(|(place, byte)| file[*place.get(&near_content)] = byte);
        let _ = read_everything(file);
    }
}

#[test]
fn a_pytorch_checkpoint_gives_its_views_and_lists_what_it_skips() {
    for file in CHECKPOINTS {
        let model = model_in(file).unwrap();
        let values = |name: &str| model.entries[name].tensor().unwrap().to_vec::<f32>();
        assert_eq!(values("model.whole"), Vec::from_iter((0..12).map(|it| it as f32)));
        assert_eq!(values("model.transposed")[..4], [0.0, 4.0, 8.0, 1.0]);
        assert_eq!(values("model.corner"), [4.0, 6.0, 8.0, 10.0]);
        assert_eq!(values("model.repeated"), [1.0; 3]);
        assert_eq!(
            (values("model.half")[3], model.entries["model.half"].dtype),
            (3.0, DType::BF16)
        );
        assert_eq!([values("history.0"), values("history.1.0")], [&[7.0][..], &[1.0, 0.0]]);
        assert_eq!(
            [&model.card.metadata["epoch"], &model.card.metadata["betas"]],
            ["3", "[0.9,0.99]"]
        );
        assert!(
            model.warnings[0].ends_with("args (argparse.Namespace), trap (posix.system)"),
            "{:?}",
            model.warnings
        );
        for length in 2..file.len() {
            assert!(
                format!("{:#}", model_in(&file[..length]).unwrap_err()).contains("cut short"),
                "at {length}"
            );
        }
    }
}

#[test]
fn a_pickle_of_shared_lists_is_refused_before_it_unfolds() {
    let doubling = [&b"}"[..], &b"2\x86".repeat(60), b".]."].concat();
    assert!(
        model_in([LEGACY_START, &doubling].concat()).unwrap_err().to_string().contains("unfold")
    );
}

#[test]
fn tensors_that_wrap_each_other_are_skipped() {
    let plain = "ctorch._tensor\n_rebuild_from_type_v2\n";
    let prefixed = "ctorch._utils._rebuild_torch._tensor\n_rebuild_from_type_v2\n";
    // The arguments are `a = [prefixed, None, [plain, None, a]]`.
    let call = format!("{plain}]q\0({prefixed}N({plain}Nh\0leR.].");
    let model = model_in([LEGACY_START, call.as_bytes()].concat()).unwrap();
    assert!(model.entries.is_empty() && model.warnings[0].starts_with("skipped"));
}

#[test]
fn scales_that_cannot_be_read_are_left_alone() {
    let codes = Entry::of(Tensor::filled(DType::F8E4M3, &[2, 2], 1.0));
    let open = Entry::refused("f32", &[crate::model::DYNAMIC; 2], "its size is open");
    let model = scales::weights_alone([("w".into(), codes), ("w_scale".into(), open)].into());
    assert_eq!((model.entries.len(), model.warnings.len()), (2, 1));
}

#[test]
fn eight_bit_floats_keep_the_scales_that_other_tools_gave_them() {
    let codes = Tensor::filled(DType::F8E4M3, &[3, 130], 2.0);
    for (name, grid, last) in
        [("w_scale", vec![], 2.0), ("w_scale", vec![3, 1], 6.0), ("w_scale_inv", vec![1, 2], 4.0)]
    {
        let scales =
            Tensor::new(&grid, (1..=grid.iter().product()).map(|it: usize| it as f32).collect());
        let entries =
            [("w".into(), Entry::of(codes.clone())), (name.into(), Entry::of(scales))].into();
        let file = written(Stored { entries, ..Stored::default() }, Format::Safetensors.into());
        let model = model_in(file.clone()).unwrap();
        let values: Vec<f32> = model.entries["w"].tensor().unwrap().to_vec();
        assert_eq!((model.entries.len(), values[127], values[389]), (1, 2.0, last));
        let through_hurray = model_in(written(model, Format::Hurray.into())).unwrap();
        assert_eq!(written(through_hurray, Format::Safetensors.into()), file);
    }
}

#[test]
fn a_large_onnx_model_keeps_its_data_beside_it() {
    let weights = Tensor::new(&[600], (0..600).map(|it| it as f32).collect());
    let entries = ["a", "b"].map(|name| (name.into(), Entry::of(weights.clone()))).into();
    let (model, folder) = (
        Stored { graph: Some(Graph::default()), entries, ..Stored::default() },
        tempfile::tempdir().unwrap(),
    );
    for output in onnx::outputs(&model, "m.onnx", 4000).unwrap() {
        (output.fill)(&mut File::create(folder.path().join(output.file_name)).unwrap()).unwrap();
    }
    let Content::Model(opened) = open(&folder.path().join("m.onnx")).unwrap().content else {
        panic!()
    };
    assert_eq!(opened.further_files, [folder.path().join("m.onnx.data")]);
    assert_eq!(opened.entries["b"].tensor().unwrap(), weights);
}

#[test]
fn content_decides_the_format_and_errors_name_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let (path, error_of) = (folder.path().join("net.safetensors"), |path: &Path| {
        format!("{:#}", open(path).unwrap_err())
    });
    assert!(error_of(folder.path()).contains(": it is a folder with no model"));
    assert!(error_of(&path).ends_with("net.safetensors: there is no such file"));
    fs::write(&path, "@model { }\n").unwrap();
    assert_eq!(open(&path).unwrap().format, Format::Program);
}

#[test]
fn a_stream_is_read_whole_unless_it_is_foreign() {
    for length in [3 * HEAD_BYTES + 1, 2 * MAX_HELD_BYTES as usize] {
        let long = vec![b'a'; length];
        assert!(read_stream(&long[..], identify).unwrap() == long);
    }
    assert!(read_stream(io::repeat(0), identify).is_err());
}

#[test]
fn a_tensor_is_dequantized_the_same_whole_and_in_pieces() {
    let shape = [701, 750];
    let (scheme, codes) = (Scheme::Block { axis: 1, size: 32 }, any_codes(Code::I4, 701 * 750, 1));
    let scales = Tensor::new(&[701 * 24], (0..701 * 24).map(|it| it as f32).collect()).bytes();
    let scaling = Some(Scaling { scheme, scale: DType::F32.into(), has_zero_points: false });
    let read = move || {
        Ok(Encoded { codes: codes.clone(), scales: scales.clone(), zero_points: Bytes::new() })
    };
    let entry = Entry::new(Encoding { code: Code::I4, scaling }, &shape, read).unwrap();
    assert!(entry.converted(DType::F32).decoded().unwrap() == entry.decoded().unwrap());
}

#[test]
fn a_member_of_an_archive_is_extracted_once_for_all_its_views() {
    let mut zip = zip::ZipWriter::new(io::Cursor::new(Vec::new()));
    zip.start_file("storage", zip::write::SimpleFileOptions::default()).unwrap();
    zip.write_all(&[7; 999]).unwrap();
    let archive = Archive::open(zip.finish().unwrap().into_inner().into()).unwrap();
    let [first, second] = [(); 2].map(|()| archive.read("storage").unwrap());
    assert_eq!(first.as_ptr(), second.as_ptr());
}
