//! Whether a model's first output scores classes, and whether those scores are probabilities already.

use super::Prediction;
use crate::model::{Loss, Model, Purpose};
use crate::runtime::graph::{Graph, Node};

/// Operators that leave a probability a probability.
const PASSING: [&str; 18] = [
    "Cast",
    "Clip",
    "Expand",
    "Gather",
    "Max",
    "Min",
    "ReduceMean",
    "Slice",
    "Split",
    "DequantizeLinear",
    "Dropout",
    "Flatten",
    "Identity",
    "QuantizeLinear",
    "Reshape",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
];
/// An embedding has the shape of class scores, so only its name or a last norm can tell it apart.
const EMBEDDING_WORDS: [&str; 4] = ["embed", "feature", "hidden", "pooler"];

pub struct ClassScores<'a> {
    /// Or other numbers that are not scores.
    is_embedding: bool,
    is_logits: bool,
    /// That which it was trained by.
    loss: Option<Loss>,
    has_two_classes: bool,
    /// The operator that computes them.
    last_operator: &'a str,
}

impl<'a> ClassScores<'a> {
    pub fn of(model: &'a Model) -> Self {
        let output = model.graph.as_ref().and_then(|it| it.outputs.first());
        let name = output.map(|it| it.name.to_lowercase()).unwrap_or_default();
        let graph = model.graph.as_ref();
        let last = graph.zip(output).and_then(|(graph, it)| last_node(graph, &it.name));
        let last_operator = last.map_or("", |it| &it.op_type);
        let divisor = last
            .filter(|_| last_operator == "Div")
            .and_then(|it| last_node(graph?, it.inputs.get(1)?));
        let is_normed = ["LayerNormalization", "LpNormalization"].contains(&last_operator)
            || divisor.is_some_and(|it| it.op_type == "ReduceL2");
        let takes_tokens =
            graph.and_then(|it| it.inputs.first()).is_some_and(|it| !it.dtype.is_float());
        let loss = match model.card.language.as_ref().map(|it| it.purpose) {
            Some(Purpose::Answers) => Some(Loss::BceWithLogits),
            _ => model.card.training.as_ref().and_then(|it| it.loss),
        };
        let gives_numbers =
            model.card.language.as_ref().is_some_and(|it| it.purpose == Purpose::Numbers);
        Self {
            loss,
            has_two_classes: model.card.labels.len() == 2,
            is_embedding: gives_numbers
                || model.card.labels.is_empty()
                    && (is_normed
                        || loss.is_some_and(Loss::is_distance)
                        || EMBEDDING_WORDS.iter().any(|word| name.contains(word))),
            is_logits: name.contains("logits")
                || (takes_tokens && ["Gemm", "MatMul"].contains(&last_operator)),
            last_operator,
        }
    }

    /// Whether floats of `shape` are the scores of one sample.
    pub fn fit_one(&self, shape: &[usize]) -> bool {
        let count = shape.iter().product();
        !self.is_embedding
            && if count == 1 { self.has_two_classes } else { shape.contains(&count) && count > 0 }
    }

    pub fn last_operator(&self) -> &str {
        self.last_operator
    }

    pub fn ends_in_sigmoid(&self) -> bool {
        self.last_operator == "Sigmoid"
    }

    /// How many classes floats of `shape` score, for each sample of a batch or each token of a text.
    pub fn classes_in(&self, shape: &[usize]) -> Option<usize> {
        let own = if self.is_logits && shape.len() == 3 {
            &shape[2..]
        } else {
            &shape[shape.len().min(2).saturating_sub(1)..]
        };
        Some(own.iter().product()).filter(|&it| it > 1 && self.fit_one(own))
    }

    pub fn prediction(&self, scores: &[f32]) -> Prediction {
        let are_probabilities = match self.last_operator {
            "Softmax" | "Sigmoid" => true,
            // A softmax may be spelt out, chosen by a branch, or averaged over several models.
            "Add" | "Div" | "Exp" | "If" | "Mean" | "Mul" | "Sum" => {
                scores.iter().all(|&it| it >= 0.0)
                    && (scores.iter().sum::<f32>() - 1.0).abs() < 1e-3
            }
            _ => false,
        };
        let mut probabilities = match self.loss {
            _ if are_probabilities => scores.to_vec(),
            Some(loss) if loss == Loss::Bce || loss.is_distance() => scores.to_vec(),
            loss if loss == Some(Loss::BceWithLogits) || scores.len() == 1 => {
                scores.iter().map(|it| 1.0 / (1.0 + (-it).exp())).collect()
            }
            _ => return Prediction::from_logits(scores),
        };
        // One score is for the second of two classes.
        if let [yes] = probabilities[..] {
            probabilities.insert(0, 1.0 - yes);
        }
        Prediction::from_probabilities(&probabilities)
    }
}

fn last_node<'a>(graph: &'a Graph, mut name: &'a String) -> Option<&'a Node> {
    for node in graph.nodes.iter().rev() {
        match (node.outputs.contains(name), PASSING.contains(&&*node.op_type)) {
            (false, _) => {}
            (true, true) => name = node.inputs.first()?,
            (true, false) => return Some(node),
        }
    }
    None
}
