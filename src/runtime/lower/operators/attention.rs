//! Attention and rotary embeddings. *Heads* are `[batch, head, position, size]`.

use super::prelude::*;
use super::shapes::repeat;
use super::sources::above_diagonal;
use crate::runtime::program::{Reducer, Scale, Type};
use crate::runtime::tensor::element_count;

pub const RULES: Rules = &[
    ("Attention", attention),
    ("LinearAttention", linear_attention),
    ("RotaryEmbedding", |site| {
        let ([x, cos, sin], positions) = (site.inputs()?, site.optional(3));
        let [cos, sin] = [cos, sin]
            .map(|it| positions.map_or(Ok(it), |positions| site.gather(it, 0, positions)));
        rotary(site, x, [cos?, sin?])
    }),
];

pub const SHREW_RULES: Rules = &[("CachedAttention", cached_attention)];

/// From `[batch, position, heads × size]`, unless `x` has heads already.
pub fn split_heads(b: &mut Builder, x: Value, heads: usize) -> Result<Value> {
    match b.shape(x)[..] {
        [_, _, _, _] => Ok(x),
        [_, _, width] if heads > 0 => {
            b.regroup(x, 2..3, &[heads, width / heads]).and_then(|it| b.swap_axes(it, 1, 2))
        }
        _ => bail!("cannot split {:?} into {heads} heads", b.shape(x)),
    }
}

pub fn join_heads(b: &mut Builder, x: Value) -> Result<Value> {
    b.swap_axes(x, 1, 2).and_then(|it| b.merge(it, 2..4))
}

/// `x × other`, where neighbouring heads of `x` share each of the fewer heads of `other`.
fn grouped_product(b: &mut Builder, x: Value, other: Value) -> Result<Value> {
    let (heads, shared) = (b.shape(x)[1], b.shape(other)[1].max(1));
    if heads == shared {
        return b.matmul(x, other);
    }
    let (x, other) = (b.regroup(x, 1..2, &[shared, heads / shared])?, b.merge(other, 2..2)?);
    b.matmul(x, other).and_then(|product| b.merge(product, 1..3))
}

/// Scaled by `scale`, or if that is 0 by the usual `1 / sqrt(size)`.
pub fn scores(b: &mut Builder, query: Value, key: Value, scale: f64) -> Result<Value> {
    let scale = if scale == 0.0 { (b.shape(query)[3] as f64).sqrt().recip() } else { scale };
    let products = b.transpose(key).and_then(|key| grouped_product(b, query, key))?;
    b.scale(products, scale)
}

/// Weighs `values` by the softmax of `scores`.
pub fn attend(b: &mut Builder, scores: Value, values: Value) -> Result<Value> {
    b.softmax(Scale::Probability, scores).and_then(|weights| grouped_product(b, weights, values))
}

/// How far each key lies after each query, when the first query is at `offset`.
pub fn lead(b: &mut Builder, scores: Value, offset: impl Into<Formula>) -> Result<Value> {
    let shape = b.shape(scores);
    let above = above_diagonal(b, shape[2], shape[3])?;
    b.eval(above - cast(offset, b.dtype(above)))
}

pub fn hide(b: &mut Builder, scores: Value, is_seen: Formula) -> Result<Value> {
    b.eval(select(is_seen, scores, f64::NEG_INFINITY))
}

/// A vector with a number for each sequence, shaped to broadcast over scores.
pub fn per_sequence(b: &mut Builder, lengths: Value) -> Result<Value> {
    b.reshape(lengths, &[b.type_of(lengths).count(), 1, 1, 1]).and_then(|it| b.cast(it, DType::F32))
}

/// Puts the heads that share their keys and values on an axis of their own. A product with those is
/// then no reshape away from its softmax, which the planner needs in order to join them.
#[derive(Clone, Copy)]
struct Groups {
    heads: usize,
    shared: usize,
}

impl Groups {
    fn of(b: &Builder, query: Value, key: Value) -> Self {
        Self { heads: b.shape(query)[1], shared: b.shape(key)[1].max(1) }
    }

    /// `x` broadcasts against `[batch, head, query, key]`.
    fn apart(self, b: &mut Builder, x: Value) -> Result<Value> {
        match b.rank(x).checked_sub(3) {
            Some(axis) if self.heads != self.shared => {
                let own = b.shape(x)[axis];
                let sizes =
                    if own == self.heads { [self.shared, own / self.shared] } else { [own, 1] };
                b.regroup(x, axis..axis + 1, &sizes)
            }
            _ => Ok(x),
        }
    }

    fn together(self, b: &mut Builder, x: Value) -> Result<Value> {
        if self.heads == self.shared { Ok(x) } else { b.merge(x, 1..3) }
    }

    /// The scores, those capped, the weights, and the mixed values: all apart.
    fn attend(
        self,
        b: &mut Builder,
        heads: [Value; 3],
        bias: Value,
        [scale, cap]: [f64; 2],
    ) -> Result<[Value; 4]> {
        let scale = if scale == 0.0 { (b.shape(heads[0])[3] as f64).sqrt().recip() } else { scale };
        let [query, key, value, bias] =
            [heads[0], heads[1], heads[2], bias].map(|it| self.apart(b, it));
        let products = b.transpose(key?).and_then(|key| b.matmul(query?, key))?;
        let raw = b.scale(products, scale)?;
        let capped = if cap == 0.0 { raw } else { b.eval(tanh(raw / cap) * cap)? };
        let masked = b.add(capped, bias?)?;
        let weights = b.softmax(Scale::Probability, masked)?;
        Ok([raw, capped, weights, b.matmul(weights, value?)?])
    }
}

/// All that hides keys from queries. It is the same for every head, and mostly for every layer.
#[derive(Clone, Copy, Debug)]
struct Sight {
    mask: Option<Value>,
    lengths: Option<Value>,
    /// How many queries there are, how many keys, and how many of those are from the past.
    sizes: [usize; 3],
    /// How far behind and ahead a query sees.
    reach: [Option<i64>; 2],
    dtype: DType,
}

impl Sight {
    fn bias(self, b: &mut Builder) -> Result<Value> {
        let ([queries, keys, past], mut bias) = (self.sizes, b.filled(self.dtype, &[], 0.0)?);
        let mut offset = Formula::from(past as f64);
        if let Some(mask) = self.mask {
            bias = match b.dtype(mask) {
                DType::Bool => hide(b, bias, mask.into())?,
                _ => b.cast(mask, self.dtype)?,
            };
            if let Some(&width @ 2..) = b.shape(bias).last() {
                let last = b.rank(bias) - 1;
                bias = b.pad(bias, last, [0, keys.saturating_sub(width)], f64::NEG_INFINITY)?;
            }
        }
        if let Some(lengths) = self.lengths {
            let (length, position) = (per_sequence(b, lengths)?, b.count_up(DType::F32, keys, 0)?);
            (bias, offset) = (hide(b, bias, less(position, length))?, length - queries as f64);
        }
        let above = above_diagonal(b, queries, keys)?;
        let (lead, [behind, ahead]) = (b.eval(above - cast(offset, b.dtype(above)))?, self.reach);
        let limits =
            [behind.map(|it| at_most(-lead, it as f64)), ahead.map(|it| at_most(lead, it as f64))];
        limits.into_iter().flatten().try_fold(bias, |bias, is_seen| hide(b, bias, is_seen))
    }
}

fn attention(site: &mut Site) -> Result<Value> {
    let ([query, key, value], mask, lengths) = (site.inputs()?, site.optional(3), site.optional(6));
    let (heads, shared) = (
        site.attributes.size("q_num_heads")?.unwrap_or(0),
        site.attributes.size("kv_num_heads")?.unwrap_or(0),
    );
    let (is_joined, dtype, query) =
        (site.rank(query) == 3, site.dtype(query), split_heads(site, query, heads)?);
    let mut cached = [split_heads(site, key, shared)?, split_heads(site, value, shared)?];
    let fresh = site.shape(cached[0])[2];
    for (index, it) in cached.iter_mut().enumerate() {
        *it = site.optional(4 + index).map_or(Ok(*it), |past| site.concat(&[past, *it], 2))?;
    }
    site.attributes.accept("softmax_precision");
    let [behind, ahead] = ["left_window_size", "right_window_size"]
        .map(|name| site.attributes.int(name).map(|it| it.filter(|&it| it >= 0)));
    let ahead = if site.attributes.flag("is_causal", false)? { Some(0) } else { ahead? };
    let (keys, wide) = (site.shape(cached[0])[2], dtype.widened());
    let sizes = [site.shape(query)[2], keys, keys - fresh];
    let sight = Sight { mask, lengths, sizes, reach: [behind?, ahead], dtype: wide };
    let bias = site.shared(format!("bias {sight:?}"), |b| sight.bias(b))?;

    // A query that may see nothing gives zeros, not NaN.
    let last = site.rank(bias).checked_sub(1).filter(|_| mask.or(lengths).is_some());
    let is_blind = last.map(|last| {
        site.shared(format!("blind {sight:?}"), |b| {
            b.reduce(Reducer::Max, bias, &[last])
                .and_then(|it| b.eval(equal(it, f64::NEG_INFINITY)))
        })
    });
    let is_blind = is_blind.transpose()?;
    let guarded =
        |b: &mut Builder, x: Value| is_blind.map_or(Ok(x), |it| b.eval(select(it, 0.0, x)));
    let open = site.shared(format!("open {sight:?}"), |b| guarded(b, bias))?;

    let [query, key, value] = [query, cached[0], cached[1]].map(|it| site.cast(it, wide));
    let (heads, numbers) =
        ([query?, key?, value?], ["scale", "softcap"].map(|it| site.attributes.float(it, 0.0)));
    let ([scale, cap], groups) = (numbers, Groups::of(site, heads[0], heads[1]));
    let stages = groups.attend(site, heads, open, [scale?, cap?])?;
    let [raw, capped, weights, mixed] = stages.map(|it| groups.together(site, it));
    let shown = match site.attributes.size("qk_matmul_output_mode")?.unwrap_or(0) {
        0 => raw?,
        1 => capped?,
        2 => site.add(capped?, bias)?,
        3 => guarded(site, weights?)?,
        _ => bail!("there is no such qk_matmul_output_mode"),
    };
    let mixed = guarded(site, mixed?).and_then(|it| site.cast(it, dtype))?;
    let outputs = [
        if is_joined { join_heads(site, mixed)? } else { mixed },
        cached[0],
        cached[1],
        site.cast(shown, dtype)?,
    ];
    site.give(outputs)
}

/// Causal attention for the tokens at `positions`, whose keys and values join those that earlier runs
/// left in the session. A query sees the latest `window` positions, its own among them.
fn cached_attention(site: &mut Site) -> Result<Value> {
    let ([query, key, value, positions], given) = (site.inputs()?, &mut site.attributes);
    let (heads, shared) = (given.count("q_num_heads", None)?, given.count("kv_num_heads", None)?);
    let (capacity, number) = (given.count("capacity", None)?, given.count("number", None)?);
    let (window, scale) = (given.count("window", Some(capacity))?, given.float("scale", 0.0)?);
    let (query, dtype) = (split_heads(site, query, heads)?, site.dtype(query));
    let batch = site.shape(query)[0];
    element_count(&[batch, shared, capacity])?;
    // Each head's positions lie side by side, so that it reads them in one run.
    let rows = site.shared(format!("rows {:?}", (positions, batch, shared, capacity)), |b| {
        let firsts = b.count_up(DType::I64, batch * shared, 1)?;
        let rows = b.eval(firsts * capacity as f64 + positions)?;
        b.regroup(rows, 0..1, &[batch, shared])
    })?;
    let mut cached = |kind: &str, fresh: Value| {
        let fresh = split_heads(site, fresh, shared)?;
        let shape = [batch, shared, capacity, site.shape(fresh)[3]];
        element_count(&shape)?;
        let name = format!("{kind} {number} {dtype} {shape:?}");
        let old = site.stored(&name, Type::new(dtype, &[batch * shared * capacity, shape[3]]));
        let new = site.scatter(old, rows, fresh, None)?;
        site.update(&name, new);
        site.reshape(new, &shape)
    };
    let heads = [query, cached("keys", key)?, cached("values", value)?];
    let bias = site.shared(format!("bias {:?}", (positions, capacity, window, dtype)), |b| {
        let own = b.merge(positions, 1..1).and_then(|it| b.cast(it, DType::F32))?;
        let (others, zero) = (b.count_up(DType::F32, capacity, 0)?, b.filled(dtype, &[], 0.0)?);
        let near = select(less(own - others, window as f64), zero, f64::NEG_INFINITY);
        b.eval(select(at_most(others, own), near, f64::NEG_INFINITY))
    })?;
    let groups = Groups::of(site, query, heads[1]);
    let [.., mixed] = groups.attend(site, heads, bias, [scale, 0.0])?;
    groups.together(site, mixed).and_then(|it| join_heads(site, it))
}

/// The angles' cosines and sines are `[batch, position, pairs]`.
pub fn rotary(site: &mut Site, input: Value, angles: [Value; 2]) -> Result<Value> {
    let [_, _, pairs] = site.dims(angles[0])?;
    let stated = site.attributes.size("rotary_embedding_dim")?.filter(|&it| it > 0);
    let heads = site.attributes.size("num_heads")?.filter(|&it| it > 0);
    let heads = heads.unwrap_or(site.shape(input).last().unwrap_or(&0) / (2 * pairs).max(1));
    let (x, is_interleaved) =
        (split_heads(site, input, heads)?, site.attributes.flag("interleaved", false)?);
    let turned = rotate(site, x, angles, stated.map_or(pairs, |it| it / 2), is_interleaved)?;
    if site.rank(input) == 3 { join_heads(site, turned) } else { Ok(turned) }
}

/// Turns the first `pairs` pairs of each head: neighbours, or else one from each half.
pub fn rotate(
    b: &mut Builder,
    x: Value,
    angles: [Value; 2],
    pairs: usize,
    is_interleaved: bool,
) -> Result<Value> {
    let [cos, sin] = angles.map(|it| b.slice(it, 2, 0, pairs).and_then(|it| b.merge(it, 1..1)));
    let (cos, sin, (second, step)) = (cos?, sin?, if is_interleaved { (1, 2) } else { (pairs, 1) });
    let (re, im) = (b.slice_by(x, 3, 0, pairs, step)?, b.slice_by(x, 3, second, pairs, step)?);
    let parts = [b.eval(re * cos - im * sin)?, b.eval(re * sin + im * cos)?];
    let turned =
        b.stack(&parts, 3 + usize::from(is_interleaved)).and_then(|it| b.merge(it, 3..5))?;
    let rest = b.slice(x, 3, 2 * pairs, b.shape(x)[3] - 2 * pairs)?;
    b.concat(&[turned, rest], 3)
}

fn linear_attention(site: &mut Site) -> Result<Value> {
    let ([query, key, value], past, given) =
        (site.inputs()?, site.optional(3), &mut site.attributes);
    let (query_heads, key_heads) =
        (given.count("q_num_heads", None)?, given.count("kv_num_heads", None)?);
    let heads = given.size("v_num_heads")?.filter(|&it| it > 0).unwrap_or(key_heads);
    let (rule, scale) = (
        given.choice("update_rule", &["gated_delta", "linear", "gated", "delta"])?,
        given.float("scale", 0.0)?,
    );
    given.accept("chunk_size");
    let (dtype, state_dtype) = (site.dtype(query), site.dtype(past.unwrap_or(query)));
    let as_heads = |b: &mut Builder, x: Value, count: usize| {
        let x = b.cast(x, DType::F32).and_then(|x| split_heads(b, x, count))?;
        repeat(b, x, 1, (heads / count).max(1))
    };
    let (query, key, value) = (
        as_heads(site, query, query_heads)?,
        as_heads(site, key, key_heads)?,
        as_heads(site, value, heads)?,
    );
    let ([batch, _, steps, key_size], [_, _, _, value_size]) = (site.dims(key)?, site.dims(value)?);
    let mut gate = |index, is_used: bool| {
        let gate = if is_used { Some(site.input(index)?) } else { site.optional(index).and(None) };
        gate.map(|gate| {
            site.dims(gate).and_then(|[_, _, width]| as_heads(site, gate, heads.min(width).max(1)))
        })
        .transpose()
    };
    let (decay, rate) = (gate(4, rule.starts_with("gated"))?, gate(5, rule.ends_with("delta"))?);
    let mut state = match past {
        Some(past) => site.cast(past, DType::F32)?,
        None => site.filled(DType::F32, &[batch, heads, key_size, value_size], 0.0)?,
    };
    let (mut outputs, mut states) = (Vec::new(), Vec::new());
    site.dims::<4>(state)?;
    check_unrolled(steps, "time steps")?;
    for step in 0..steps {
        let (q, k, mut v) = (
            site.slice(query, 2, step, 1)?,
            site.slice(key, 2, step, 1)?,
            site.slice(value, 2, step, 1)?,
        );
        if let Some(decay) = decay {
            let decay = site.slice(decay, 2, step, 1).and_then(|it| site.transpose(it))?;
            state = site.eval(state * exp(decay))?;
        }
        if let Some(rate) = rate {
            let (recalled, rate) = (site.matmul(k, state)?, site.slice(rate, 2, step, 1)?);
            v = site.eval((v - recalled) * rate)?;
        }
        state = site.transpose(k).and_then(|k| site.eval(k * v + state))?;
        outputs.push(grouped_product(site, q, state)?);
        states.push(state);
    }
    let scale = if scale == 0.0 { (key_size as f64).sqrt().recip() } else { scale };
    let (output, states) =
        (site.concat(&outputs, 2).and_then(|it| join_heads(site, it))?, site.stack(&states, 1)?);
    let results = [
        site.eval(cast(output * scale, dtype))?,
        site.cast(state, state_dtype)?,
        site.cast(states, state_dtype)?,
    ];
    site.give(results)
}
