//! Tables as people save them, from their text to a model's input.

use proptest::prelude::*;

use super::*;
use crate::data::text_file;
use crate::runtime::seeded_cases;

const CLEAN: &str = "size,colour,kind\n1.5,red,a\n,blue,b\n2.5,red,a\n2,,b\n";

/// With the last column as the target, and all that was said.
fn fitted(text: &str) -> Result<(TableEncoding, Vec<f32>, Vec<String>)> {
    let (sheet, mut said) = (Sheet::parse(&text_file::decode(text.as_bytes())?)?, Vec::new());
    let wishes = Wishes { targets: &[], ignored: &[], categorical: &[], wants_numbers: None };
    let mut target = target(&sheet, &wishes, &mut said)?;
    let rows = sheet.answered(&target)?;
    measure_target(&sheet, &mut target, &rows)?;
    let features = features(&sheet, &target, &rows, &wishes, &mut said)?;
    let encoding = TableEncoding { features, target };
    let values = Column::of(encode(&sheet, &encoding, &mut said)?.values).take(&rows)?.to_vec();
    Ok((encoding, values, said))
}

#[test]
fn numbers_are_scaled_and_words_get_a_place_each() {
    let (encoding, values, _) = fitted(CLEAN).unwrap();
    let unit = 1.5_f32.sqrt();
    assert_eq!(encoding.target, TableTarget::Class("kind".into()));
    assert_eq!(values, [[-unit, 0., 1.], [0., 1., 0.], [unit, 0., 1.], [0., 0., 0.]].concat());
}

#[test]
fn every_way_of_saving_a_table_reads_the_same() {
    let (encoding, values, _) = fitted(CLEAN).unwrap();
    let german = CLEAN.replace(',', ";").replace('.', ",");
    for text in [
        format!("\u{feff}{}", german.replace('\n', "\r\n")),
        format!("sep=;\n{german}"),
        format!("Survey, of May;;\n;;\n{german};;\n"),
        format!("Survey\n\n{}", CLEAN.replace(',', "\t")),
        format!("{CLEAN}Total,,\n"),
        format!("{CLEAN}Total,6,b\n"),
        format!("Survey,2024,Spring\n\n{CLEAN}"),
        CLEAN.replace("\n,", "\nNone,"),
        "size,colour,kind\n1,1.5,red,a\n2,,blue,b\n3,2.5,red,a\n4,2,,b\n".into(),
        CLEAN.replace('\n', ",,\n"),
        CLEAN.replace('\n', "\r").replace(',', " , "),
        CLEAN
            .replace("1.5", "\"1,5\"")
            .replace("2.5", "\"2,5\"")
            .replace("\n,", "\n#N/A,")
            .replacen("red", "Red", 1),
        ",size,colour,kind\n0,1.5,red,a\n1,,blue,b\n2,2.5,red,a\n3,2,,b\n".into(),
    ] {
        let found = fitted(&text).unwrap_or_else(|cause| panic!("{text:?}: {cause}"));
        assert_eq!((&found.0, &found.1), (&encoding, &values), "{text:?}");
    }
}

#[test]
fn a_table_without_a_header_loses_no_row() {
    let (encoding, values, _) = fitted("1.5,7,a\n2.5,8,b\n3.5,9,a\n4,1,b\n").unwrap();
    assert_eq!((encoding.target.columns(), values.len()), (vec!["column 3"], 8));
    for text in ["9,,1\n1,1,1\n9,9,9\n2,2,2\n", "9,9,hi\n1,1,lo\n1,2,lo\n1,3,lo\n"] {
        assert_eq!(Sheet::parse(text).unwrap().lines, [1, 2, 3, 4]);
    }
}

#[test]
fn a_remark_beside_the_table_or_over_two_lines_moves_no_cell() {
    let (encoding, ..) = fitted("x,y\n1.5,a,\n2.5,b,check\n3.5,a,\n4.5,b,\n").unwrap();
    assert_eq!((encoding.features[0].column(), encoding.target.columns()), ("x", vec!["y"]));
    let sheet = Sheet::parse("x,place\n1,\"Flat 2, Elm St\nYork, UK\"\n2,Hull\n").unwrap();
    assert_eq!((sheet.cell(0, 1), sheet.cell(1, 0)), ("Flat 2, Elm St\nYork, UK", "2"));
}

#[test]
fn a_tick_differs_from_none_and_a_missing_class_is_no_class() {
    let (_, values, _) = fitted("fever,ill\n1,1\n,0\n1,NA\n1,1\n,0\n1,1\n").unwrap();
    assert_eq!(values, [1.0, 0.0, 1.0, 0.0, 1.0]);
}

#[test]
fn a_doubtful_number_is_read_at_the_size_that_the_model_knows() {
    for (mean, cell, expected) in
        [(4000.0, "5,500", 1500.0), (4.0, "5,500", 1.5), (4000.0, "5.500", 1500.0)]
    {
        let feature = Feature::Number(Scaled { column: "x".into(), mean, std: 1.0 });
        let encoding =
            TableEncoding { features: vec![feature], target: TableTarget::Class("y".into()) };
        let (sheet, mut said) = (Sheet::parse(&format!("x;z\n{cell};1\n")).unwrap(), Vec::new());
        assert_eq!(
            encode(&sheet, &encoding, &mut said).unwrap().values.to_vec::<f32>(),
            [expected]
        );
        assert!(said[0].contains("two ways"));
    }
}

#[test]
fn columns_that_name_the_rows_are_left_out() {
    let rows = (0..30).map(|it| format!("{it},person {it},{},{}.5\n", it % 7, it % 5));
    let (encoding, _, said) =
        fitted(&format!("PassengerId,name,age,fare\n{}", String::from_iter(rows))).unwrap();
    assert!(encoding.features.iter().map(Feature::column).eq(["age"]), "{said:?}");
    assert_eq!(encoding.target.scales()[0].mean, 2.5);
}

#[test]
fn what_is_doubtful_is_refused_with_its_place() {
    for (text, cause) in [
        (
            "x,y\n1,a\n2,b\n3,a\n4,b\n5,a\n\nsix,b\n",
            "line 8, column \"x\": \"six\" is not a number",
        ),
        ("x;y\n1.234;a\n2.345;b\n", "may have a decimal mark"),
        ("x,y\n1,a\n2,b\n3,a,c\n", "line 4 has 3 cells"),
        ("x,y\n1,a\n2,b\n3,\"a\n4,b\n5,a\n", "line 4 opens a quote"),
        ("x,x,y\n1,2,a\n2,3,b\n", "several columns named"),
        ("x,y\n", "no rows"),
    ] {
        let error = fitted(text).map(drop).unwrap_err().to_string();
        assert!(error.contains(cause), "{text:?}: {error}");
    }
}

#[test]
fn a_column_is_found_by_its_exact_name_first() {
    let sheet = Sheet::parse("age,Age,Größe\n1,2,3\n").unwrap();
    let found = ["age", " Age", "AGE", "GRÖßE", "size"].map(|it| sheet.position(it));
    assert_eq!(found, [Some(0), Some(1), None, Some(2), None]);
}

#[test]
fn short_rows_are_not_filled_without_end() {
    let text = format!("x,y{}\n{}", ",z".repeat(100), "1,2\n".repeat(100));
    let error = Sheet::parse(&text).map(drop).unwrap_err().to_string();
    assert!(error.contains("by line 42 its rows lack"), "{error}");
}

proptest! {
    #![proptest_config(seeded_cases(2000))]

    #[test]
    fn no_text_makes_it_panic(text in "(sep=.\n)?[0-9ab,;.\"\t\n é%-]{0,40}") {
        let _ = fitted(&text);
    }
}
