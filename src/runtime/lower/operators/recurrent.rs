//! RNN, GRU and LSTM, unrolled. The inputs of all steps are projected in one product.

use super::activations::{elu, hard_sigmoid, leaky, softplus};
use super::codes::centred;
use super::indexing::reverse_within;
use super::prelude::*;
use super::quantized::quantize_by_range;

pub const RULES: Rules = &[
    ("GRU", |site| recur(site, Kind::Gru, |_, x| Ok(x))),
    ("LSTM", |site| recur(site, Kind::Lstm, |_, x| Ok(x))),
    ("RNN", |site| recur(site, Kind::Plain, |_, x| Ok(x))),
];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    Gru,
    Lstm,
}

type Activation = Box<dyn Fn(Value) -> Formula>;
type Rounding = fn(&mut Builder, Value) -> Result<Value>;

/// One direction of a layer.
struct Cell<'a> {
    kind: Kind,
    /// `[hidden, gates × hidden]`.
    recurrent: Value,
    recurrent_bias: Option<Value>,
    peepholes: Option<[Value; 3]>,
    activations: &'a [Activation],
    clip: Option<f64>,
    /// `linear_before_reset` of a GRU, or `input_forget` of an LSTM.
    is_variant: bool,
    rounded: Rounding,
}

fn activations(site: &mut Site, defaults: &[&str], directions: usize) -> Result<Vec<Activation>> {
    let given = &mut site.attributes;
    let names = given
        .strings("activations")?
        .map_or(defaults.repeat(directions), |it| it.iter().map(String::as_str).collect());
    ensure!(
        names.len() >= defaults.len() * directions,
        "it needs {} activations",
        defaults.len() * directions
    );
    let (mut alphas, mut betas) = (
        given.floats("activation_alpha")?.into_iter().flatten(),
        given.floats("activation_beta")?.into_iter().flatten(),
    );
    let mut alpha = |default| alphas.next().map_or(default, |&it| f64::from(it));
    let mut beta = |default| betas.next().map_or(default, |&it| f64::from(it));
    let activation = |name: &str| {
        let (function, a, b): (fn(Value, f64, f64) -> Formula, _, _) = match &*name.to_lowercase() {
            "sigmoid" => (|x, _, _| sigmoid(x), 0.0, 0.0),
            "tanh" => (|x, _, _| tanh(x), 0.0, 0.0),
            "relu" => (|x, _, _| relu(x), 0.0, 0.0),
            "softsign" => (|x, _, _| x / (abs(x) + 1.0), 0.0, 0.0),
            "softplus" => (|x, _, _| softplus(x), 0.0, 0.0),
            "elu" => (|x, a, _| elu(x, a), alpha(1.0), 0.0),
            "leakyrelu" => (|x, a, _| leaky(x, a), alpha(0.01), 0.0),
            "thresholdedrelu" => (|x, a, _| select(less(a, x), x, 0.0), alpha(1.0), 0.0),
            "affine" => (|x, a, b| x * a + b, alpha(1.0), beta(0.0)),
            "scaledtanh" => (|x, a, b| tanh(x * b) * a, alpha(1.0), beta(1.0)),
            "hardsigmoid" => (hard_sigmoid, alpha(0.2), beta(0.5)),
            _ => bail!("there is no activation {name:?}"),
        };
        Ok(Box::new(move |x| function(x, a, b)) as Activation)
    };
    names.into_iter().map(activation).collect()
}

/// An LSTM that rounds what it multiplies by its weights to bytes.
pub fn lstm_on_bytes(site: &mut Site) -> Result<Value> {
    recur(site, Kind::Lstm, |b, x| {
        let [bytes, scale, zero] = quantize_by_range(b, x)?;
        b.eval(centred(bytes, Some(zero)) * scale)
    })
}

fn recur(site: &mut Site, kind: Kind, rounded: Rounding) -> Result<Value> {
    let ([x, weights, recurrent], biases, lengths) =
        (site.inputs()?, site.optional(3), site.optional(4));
    let (defaults, variant, state_count): (&[&str], _, _) = match kind {
        Kind::Plain => (&["Tanh"], "", 1),
        Kind::Gru => (&["Sigmoid", "Tanh"], "linear_before_reset", 1),
        Kind::Lstm => (&["Sigmoid", "Tanh", "Tanh"], "input_forget", 2),
    };
    let time_axis = usize::from(site.attributes.flag("layout", false)?);
    let x = site.swap_axes(x, 0, time_axis).and_then(|it| rounded(site, it))?;
    let ([steps, batch, _], [directions, _, hidden], dtype) =
        (site.dims(x)?, site.dims(recurrent)?, site.dtype(x));
    let direction =
        site.attributes.choice("direction", &["forward", "reverse", "bidirectional"])?;
    let fits = directions == 1 + usize::from(direction == "bidirectional")
        && site.attributes.count("hidden_size", Some(hidden))? == hidden;
    ensure!(fits, "its weights do not fit its direction and hidden size");
    ensure!(steps > 0, "its sequences are empty");
    check_unrolled(steps, "time steps")?;
    let (activations, clip) =
        (activations(site, defaults, directions)?, site.attributes.optional_float("clip")?);
    let is_variant = site.attributes.flag(variant, false)?;
    let lengths = lengths.map(|it| site.reshape(it, &[batch])).transpose()?;

    let mut results = vec![Vec::new(); 1 + state_count];
    for way in 0..directions {
        let own = |site: &mut Site, it: Value| site.pick(it, 0, way);
        let mut states = Vec::new();
        for index in 5..5 + state_count {
            states.push(match site.optional(index) {
                Some(start) => site.swap_axes(start, 0, time_axis).and_then(|it| own(site, it))?,
                None => site.filled(dtype, &[batch, hidden], 0.0)?,
            });
        }
        let peepholes = if kind == Kind::Lstm { site.optional(7) } else { None };
        let mut projected = own(site, weights)
            .and_then(|it| site.transpose(it))
            .and_then(|it| site.matmul(x, it))?;
        let mut cell = Cell {
            kind,
            recurrent: own(site, recurrent).and_then(|it| site.transpose(it))?,
            recurrent_bias: None,
            peepholes: peepholes
                .map(|it| own(site, it).and_then(|it| site.split(it, 0)))
                .transpose()?,
            activations: &activations[way * defaults.len()..],
            clip,
            is_variant,
            rounded,
        };
        if let Some(biases) = biases {
            let [input_bias, recurrent_bias] =
                own(site, biases).and_then(|it| site.split(it, 0))?;
            cell.recurrent_bias = Some(recurrent_bias).filter(|_| kind == Kind::Gru && is_variant);
            projected = site.eval(
                projected
                    + cell
                        .recurrent_bias
                        .map_or(input_bias + recurrent_bias, |_| input_bias.into()),
            )?;
        }
        let outputs =
            cell.unroll(site, projected, &mut states, lengths, direction == "reverse" || way == 1)?;
        results
            .iter_mut()
            .zip([outputs].into_iter().chain(states))
            .for_each(|(all, one)| all.push(one));
    }
    let outputs = site
        .stack(&results[0], 1)
        .and_then(|it| site.move_axis(it, 2, if time_axis == 0 { 2 } else { 0 }))?;
    for (index, states) in results.iter().enumerate().skip(1) {
        let states = site.stack(states, time_axis)?;
        site.set_output(index, states);
    }
    Ok(outputs)
}

impl Cell<'_> {
    /// Leaves the last of each state in `states`, and returns the first state of every step.
    fn unroll(
        &self,
        b: &mut Builder,
        projected: Value,
        states: &mut [Value],
        lengths: Option<Value>,
        is_reversed: bool,
    ) -> Result<Value> {
        let turned = |b: &mut Builder, x: Value| match lengths {
            _ if !is_reversed => Ok(x),
            Some(lengths) => reverse_within(b, x, lengths),
            None => b.flip(x, 0),
        };
        let (projected, mut outputs) = (turned(b, projected)?, Vec::new());
        let lengths = lengths
            .map(|it| b.merge(it, 1..1).and_then(|it| b.cast(it, DType::F32)))
            .transpose()?;
        for step in 0..b.shape(projected)[0] {
            let next = b.pick(projected, 0, step).and_then(|input| self.step(b, input, states))?;
            let is_live = lengths.map(|lengths| b.eval(less(step as f64, lengths))).transpose()?;
            outputs.push(is_live.map_or(Ok(next[0]), |is_live| b.mask(is_live, next[0]))?);
            for (state, next) in states.iter_mut().zip(next) {
                *state =
                    is_live.map_or(Ok(next), |is_live| b.eval(select(is_live, next, *state)))?;
            }
        }
        b.stack(&outputs, 0).and_then(|outputs| turned(b, outputs))
    }

    fn activate(&self, b: &mut Builder, which: usize, x: impl Into<Formula>) -> Result<Value> {
        let x = b
            .eval(x)
            .and_then(|x| self.clip.map_or(Ok(x), |limit| b.eval(clamp(x, -limit, limit))))?;
        b.eval(self.activations[which](x))
    }

    fn step(&self, b: &mut Builder, input: Value, states: &[Value]) -> Result<Vec<Value>> {
        if self.kind == Kind::Gru {
            return Ok(vec![self.gru_step(b, input, states[0])?]);
        }
        let state = (self.rounded)(b, states[0])?;
        let sums = b.matmul(state, self.recurrent).and_then(|product| b.add(product, input))?;
        let &[_, memory] = states else { return Ok(vec![self.activate(b, 0, sums)?]) };
        let [input, output, forget, candidate] = b.split(sums, 1)?;
        let peeping = |gate: Value, which: usize, at: Value| {
            self.peepholes.map_or(gate.into(), |it| it[which] * at + gate)
        };
        let input = self.activate(b, 0, peeping(input, 0, memory))?;
        let forget = if self.is_variant {
            b.eval(1.0 - input)?
        } else {
            self.activate(b, 0, peeping(forget, 2, memory))?
        };
        let memory = self
            .activate(b, 1, candidate)
            .and_then(|candidate| b.eval(forget * memory + input * candidate))?;
        let output = self.activate(b, 0, peeping(output, 1, memory))?;
        Ok(vec![b.eval(self.activations[2](memory) * output)?, memory])
    }

    fn gru_step(&self, b: &mut Builder, input: Value, state: Value) -> Result<Value> {
        let ([update, reset, candidate], hidden) = (b.split(input, 1)?, b.shape(self.recurrent)[0]);
        let weights =
            b.slice(self.recurrent, 1, 0, hidden * if self.is_variant { 3 } else { 2 })?;
        let recalled = b
            .matmul(state, weights)
            .and_then(|it| self.recurrent_bias.map_or(Ok(it), |bias| b.add(it, bias)))?;
        let [for_update, for_reset] =
            [b.slice(recalled, 1, 0, hidden)?, b.slice(recalled, 1, hidden, hidden)?];
        let for_candidate = b.slice(
            if self.is_variant { recalled } else { self.recurrent },
            1,
            2 * hidden,
            hidden,
        )?;
        let (update, reset) =
            (self.activate(b, 0, update + for_update)?, self.activate(b, 0, reset + for_reset)?);
        let recalled = match self.is_variant {
            true => b.mul(reset, for_candidate)?,
            false => b.mul(reset, state).and_then(|it| b.matmul(it, for_candidate))?,
        };
        let candidate = self.activate(b, 1, recalled + candidate)?;
        b.eval((state - candidate) * update + candidate)
    }
}
