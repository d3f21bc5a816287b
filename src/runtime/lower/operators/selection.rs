//! The operators whose output's shape depends on data, and the few that no primitive suits. They
//! are worked out on the host, between the static parts of a model.

use std::collections::HashMap;

use super::prelude::*;
use crate::runtime::program::reference::compare;
use crate::runtime::tensor::{Layout, Scalar};

pub const RULES: Rules = &[
    ("Compress", compress),
    ("Det", determinant),
    ("NonMaxSuppression", suppress_overlaps),
    ("NonZero", non_zero),
    ("TfIdfVectorizer", count_n_grams),
    ("Unique", unique),
];

fn true_places(tensor: &Tensor) -> Vec<usize> {
    tensor.scalars().enumerate().filter(|(_, it)| it.is_true()).map(|(place, _)| place).collect()
}

fn vector(b: &mut Builder, values: &[usize]) -> Value {
    b.constant(Tensor::new(&[values.len()], values.iter().map(|&it| it as i64).collect()))
}

/// `x` and the attribute `axis`, or without one, all the elements as a vector.
fn along_axis_or_flat(site: &mut Site, x: Value) -> Result<(Value, usize)> {
    let rank = site.rank(x);
    match site.attributes.int("axis")? {
        Some(axis) => Ok((x, resolve_axis(axis, rank)?)),
        None => Ok((site.merge(x, 0..rank)?, 0)),
    }
}

fn compress(site: &mut Site) -> Result<Value> {
    let (x, kept) = (site.input(0)?, true_places(&site.data(1)?));
    let (x, axis) = along_axis_or_flat(site, x)?;
    site.take(x, axis, kept.into_iter())
}

fn non_zero(site: &mut Site) -> Result<Value> {
    let x = site.data(0)?;
    let (places, layout) = (true_places(&x), Layout::row_major(x.shape()));
    let coordinates = layout
        .axes()
        .flat_map(|(size, stride)| places.iter().map(move |it| (it / stride % size) as i64));
    Ok(site.constant(Tensor::new(&[x.shape().len(), places.len()], coordinates.collect())))
}

fn unique(site: &mut Site) -> Result<Value> {
    site.data(0)?;
    let (x, axis) = site.input(0).and_then(|x| along_axis_or_flat(site, x))?;
    let (count, rows) = (site.shape(x)[axis], site.move_axis(x, axis, 0)?);
    let values: Vec<Scalar> = site.work_out(rows)?.iter().flat_map(Tensor::scalars).collect();
    let row = |at: usize| &values[at * (values.len() / count)..][..values.len() / count];
    let order_of = |&a: &usize, &b: &usize| {
        let mut pairs = row(a).iter().zip(row(b)).map(|(&x, &y)| compare(x, y));
        pairs.find(|order| order.is_ne()).unwrap_or(std::cmp::Ordering::Equal)
    };
    let mut order: Vec<usize> = (0..count).collect();
    order.sort_by(order_of);
    let mut groups: Vec<&[usize]> = order.chunk_by(|a, b| order_of(a, b).is_eq()).collect();
    if !site.attributes.flag("sorted", true)? {
        groups.sort_by_key(|group| group[0]);
    }
    let mut group_of = vec![0; count];
    for (index, group) in groups.iter().enumerate() {
        group.iter().for_each(|&member| group_of[member] = index);
    }
    let (firsts, sizes): (Vec<_>, Vec<_>) = groups.iter().map(|it| (it[0], it.len())).unzip();
    let values = site.take(x, axis, firsts.iter().copied())?;
    let [firsts, group_of, sizes] = [firsts, group_of, sizes].map(|it| vector(site, &it));
    site.give([values, firsts, group_of, sizes])
}

fn suppress_overlaps(site: &mut Site) -> Result<Value> {
    let (boxes, scores) = (site.data(0)?, site.data(1)?);
    let (&[batch, count, 4], &[scored_batch, classes, scored]) = (boxes.shape(), scores.shape())
    else {
        bail!("it needs boxes [batch, count, 4] and scores [batch, classes, count]");
    };
    ensure!([batch, count] == [scored_batch, scored], "the boxes and the scores differ in number");
    let (most, overlap) = (
        site.known_number(2)?.unwrap_or(0.0) as usize,
        site.known_number(3)?.unwrap_or(0.0) as f32,
    );
    let (floor, is_centred) =
        (site.known_number(4)?, site.attributes.flag("center_point_box", false)?);
    let spans = |it: &[f32]| {
        [0, 1].map(|axis| match (it[axis], it[axis + 2]) {
            (centre, size) if is_centred => [centre - size / 2.0, centre + size / 2.0],
            (a, b) => [a.min(b), a.max(b)],
        })
    };
    let boxes: Vec<[[f32; 2]; 2]> = boxes.to_vec::<f32>().chunks(4).map(spans).collect();
    let area =
        |it: [[f32; 2]; 2]| it.map(|[low, high]| (high - low).max(0.0)).iter().product::<f32>();
    let overlaps = |a: [[f32; 2]; 2], b: [[f32; 2]; 2]| {
        let shared =
            area([0, 1].map(|axis| [a[axis][0].max(b[axis][0]), a[axis][1].min(b[axis][1])]));
        shared / (area(a) + area(b) - shared) > overlap
    };
    let mut chosen = Vec::new();
    for (index, scores) in scores.to_vec::<f32>().chunks(count.max(1)).enumerate() {
        let (boxes, mut kept) = (&boxes[index / classes * count..], Vec::<usize>::new());
        let mut order: Vec<usize> = (0..count)
            .filter(|&it| floor.is_none_or(|floor| f64::from(scores[it]) > floor))
            .collect();
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        for next in order {
            if kept.len() < most && !kept.iter().any(|&it| overlaps(boxes[it], boxes[next])) {
                kept.push(next);
            }
        }
        chosen.extend(kept.into_iter().flat_map(|it| [index / classes, index % classes, it]));
    }
    let flat = vector(site, &chosen);
    site.reshape(flat, &[chosen.len() / 3, 3])
}

/// By Gaussian elimination with partial pivoting.
fn determinant(site: &mut Site) -> Result<Value> {
    let x = site.data(0)?;
    let (batch, &[n, _]) = x
        .shape()
        .split_last_chunk()
        .filter(|(_, [m, n])| m == n && *n > 0)
        .context("it needs square matrices")?;
    let of = |matrix: &mut [f64]| {
        let mut product = 1.0;
        for k in 0..n {
            let pivot = (k..n)
                .max_by(|&a, &b| matrix[a * n + k].abs().total_cmp(&matrix[b * n + k].abs()))
                .unwrap_or(k);
            (0..n).for_each(|column| matrix.swap(k * n + column, pivot * n + column));
            product *= matrix[k * n + k] * if pivot == k { 1.0 } else { -1.0 };
            for row in (k + 1..n).filter(|_| product != 0.0) {
                let factor = matrix[row * n + k] / matrix[k * n + k];
                (k..n)
                    .for_each(|column| matrix[row * n + column] -= factor * matrix[k * n + column]);
            }
        }
        Scalar::Float(product)
    };
    Ok(site.constant(Tensor::from_scalars(
        x.dtype(),
        batch,
        x.to_vec::<f64>().chunks_mut(n * n).map(of),
    )))
}

fn count_n_grams(site: &mut Site) -> Result<Value> {
    let (tokens, given) = (site.data(0)?, &mut site.attributes);
    let pool = given
        .ints("pool_int64s")?
        .context(Unsupported("only tokens that are integers are supported".into()))?;
    let [starts, columns] = ["ngram_counts", "ngram_indexes"]
        .map(|name| given.sizes(name)?.with_context(|| missing(name)));
    let (starts, columns) = (starts?, columns?);
    let lengths = given.count("min_gram_length", None)?
        ..=given.count("max_gram_length", None)?.min(starts.len());
    let (most_skipped, weights) =
        (given.size("max_skip_count")?.unwrap_or(0), given.floats("weights")?);
    let mode = given.choice("mode", &["TF", "IDF", "TFIDF"])?;

    let ends = starts.iter().skip(1).copied().chain([pool.len()]);
    let grams = starts
        .iter()
        .zip(ends)
        .zip(1..)
        .flat_map(|((&start, end), n)| pool.get(start..end).unwrap_or_default().chunks(n));
    let column_of: HashMap<&[i64], usize> = grams.zip(columns.iter().copied()).collect();
    let (&steps, batch) = tokens.shape().split_last().context("it needs a sequence")?;
    let shape = [batch, &[columns.iter().max().map_or(0, |last| last + 1)]].concat();
    let (mut counts, width) = (vec![0.0; table_length(&shape)?], shape[batch.len()]);
    for (row, counts) in
        tokens.to_vec::<i64>().chunks(steps.max(1)).zip(counts.chunks_mut(width.max(1)))
    {
        for (n, start) in lengths.clone().flat_map(|n| (0..steps).map(move |start| (n, start))) {
            for gap in 1..=if n == 1 { 1 } else { most_skipped.min(steps) + 1 } {
                let gram: Vec<i64> = row[start..].iter().copied().step_by(gap).take(n).collect();
                column_of
                    .get(&gram[..])
                    .filter(|_| gram.len() == n)
                    .inspect(|&&column| counts[column] += 1.0);
            }
        }
        for (column, count) in counts.iter_mut().enumerate().filter(|_| mode != "TF") {
            let weight = weights.and_then(|it| it.get(column).copied()).unwrap_or(1.0);
            *count = weight * if mode == "IDF" { f32::min(*count, 1.0) } else { *count };
        }
    }
    Ok(site.constant(Tensor::new(&shape, counts)))
}
