//! The eigenvalues and eigenvectors of a symmetric matrix, by Jacobi's rotations.

/// It takes about ten. Only NaN keeps a matrix from settling.
pub const MAX_SWEEPS: usize = 50;

/// The cosine and sine of the smaller turn that clears `pq`.
pub fn rotation(pp: f64, pq: f64, qq: f64) -> [f64; 2] {
    if pq == 0.0 {
        return [1.0, 0.0];
    }
    let cotangent = (qq - pp) / (2.0 * pq);
    let tangent = (cotangent.abs() + cotangent.hypot(1.0)).recip().copysign(cotangent);
    let cos = tangent.hypot(1.0).recip();
    [cos, tangent * cos]
}

/// As nearly as rounding allows.
pub fn is_diagonal(matrix: &[f64], n: usize) -> bool {
    let largest = matrix.iter().step_by(n + 1).fold(0.0, |most, it| it.abs().max(most));
    matrix
        .iter()
        .enumerate()
        .all(|(at, it)| it.abs() <= 4.0 * f64::EPSILON * largest || at % (n + 1) == 0)
}

/// The diagonal, largest first, and then its vectors. Each has its largest element positive.
pub fn in_order(matrix: &[f64], vectors: &[f64], n: usize) -> Vec<f64> {
    let mut pairs = Vec::from_iter(matrix.iter().step_by(n + 1).zip(vectors.chunks(n)));
    pairs.sort_by(|a, b| b.0.total_cmp(a.0));
    let signed = pairs.iter().flat_map(|(_, vector)| {
        let largest =
            vector.iter().fold(0.0_f64, |most, &it| if it.abs() > most.abs() { it } else { most });
        vector.iter().map(move |it| it * largest.signum())
    });
    pairs.iter().map(|(value, _)| **value).chain(signed).collect()
}

pub fn decompose(mut matrix: Vec<f64>, n: usize) -> Vec<f64> {
    let mut vectors = Vec::from_iter((0..n * n).map(|at| f64::from(at % (n + 1) == 0)));
    for _ in 0..MAX_SWEEPS {
        if is_diagonal(&matrix, n) {
            break;
        }
        for (p, q) in (0..n).flat_map(|p| (p + 1..n).map(move |q| (p, q))) {
            let [cos, sin] = rotation(matrix[p * n + p], matrix[p * n + q], matrix[q * n + q]);
            let turn = |values: &mut [f64], p: usize, q: usize| {
                (values[p], values[q]) =
                    (cos * values[p] - sin * values[q], sin * values[p] + cos * values[q]);
            };
            (0..n).for_each(|at| turn(&mut matrix, p * n + at, q * n + at));
            (0..n).for_each(|at| turn(&mut matrix, at * n + p, at * n + q));
            (0..n).for_each(|at| turn(&mut vectors, p * n + at, q * n + at));
        }
    }
    in_order(&matrix, &vectors, n)
}
