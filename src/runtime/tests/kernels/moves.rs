//! Copies and gathers.

use proptest::prelude::*;

use super::any_width;
use crate::runtime::program::{Function, Type};
use crate::runtime::seeded_cases;
use crate::runtime::tensor::{DType, Tensor};
use crate::runtime::tests::case::{Case, program_of, quarters, sessions};

proptest! {
    #![proptest_config(seeded_cases(60))]

    #[test]
    fn copies_between_any_layouts(
        shape in (any_width(), 1..4_usize, any_width()),
        order in Just(vec![0, 1, 2]).prop_shuffle(),
        axis in 0..3_usize,
    ) {
        let shape = <[usize; 3]>::from(shape);
        Case::new(&[&shape, &shape], |b, x| {
            let [first, second] = [b.permute(x[0], &order)?, b.permute(x[1], &order)?];
            let last = b.slice(second, axis, b.shape(second)[axis] - 1, 1)?;
            let joined = b.concat(&[first, last, second], axis)?;
            b.transpose(joined)
        })
        .matches_reference()
        .matches_finite_differences();
    }
}

#[test]
fn gather_takes_repeated_and_negative_indices_but_none_outside() {
    Case::new(&[&[7, 3, 5]], |b, x| {
        let indices = b.constant(Tensor::new(&[2, 3], vec![6_i64, 0, -1, 2, 2, -7]));
        b.gather(x[0], 0, indices)
    })
    .matches_reference()
    .matches_finite_differences();

    let inputs = [quarters(&[7, 2], 0), Tensor::new(&[2], vec![1_i64, 7])];
    for (_, mut session) in sessions() {
        let executable = session
            .compile(program_of(&inputs, |b, x| Ok(vec![b.gather(x[0], 0, x[1])?])))
            .unwrap();
        let error = format!("{:#}", session.run(&executable, &inputs).unwrap_err());
        assert!(error.contains("index 7 is outside a table of 7 rows"), "{error}");
    }
}

#[test]
fn a_stored_table_of_integers_is_added_to_in_place() {
    let inputs = [Tensor::new(&[2], vec![2_i64, 0]), Tensor::new(&[2, 1], vec![5_i64, 7])];
    let program = program_of(&inputs, |b, x| {
        let table = b.stored("table", Type::new(DType::I64, &[3, 1]));
        let added = b.scatter(table, x[0], x[1], Some(Function::Add))?;
        b.update("table", added);
        Ok(vec![])
    });
    for (name, mut session) in sessions() {
        session.store("table", &Tensor::new(&[3, 1], vec![10_i64, 20, 30])).unwrap();
        let executable = session.compile(program.clone()).unwrap();
        session.run(&executable, &inputs).unwrap();
        assert_eq!(session.fetch("table").unwrap().to_vec::<i64>(), [17, 20, 35], "{name}");
    }
}
