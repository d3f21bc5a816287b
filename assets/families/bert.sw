// BERT: embeddings, classes of texts or of tokens, and masked words.
@model { types: ["bert"]; spare: ["*pooler.*", "cls.*", "*.position_ids", "*.token_type_ids"]; }

@config {
    head: "";
    num_labels: 2;
    vocab_size: 30522;
    hidden_size: 768;
    intermediate_size: 3072;
    num_hidden_layers: 12;
    num_attention_heads: 12;
    max_position_embeddings: 512;
    type_vocab_size: 2;
    hidden_act: "gelu";
    layer_norm_eps: 1e-12;
    position_embedding_type: "absolute";
    is_decoder: false;
    tie_word_embeddings: true;
    // From sentence-transformers' files.
    pooling_mode: "mean";
    normalizes: false;
    truncate_dim: hidden_size;

    fills_masks: head == "MaskedLM" || head == "PreTraining";
    purpose: if head == "SequenceClassification" { "classes" } else { if head == "TokenClassification" { "tags" } else { "embedding" } };
    context: max_position_embeddings;
}

@graph Dense(x: ?, inputs: ?, outputs: ?) {
    param weight: Tensor<[outputs, inputs], f32> { key: "weight"; };
    param bias: Tensor<[outputs], f32> { key: "bias"; };
    output y: linear(x, weight, bias);
}

@graph Norm(x: ?) {
    param weight: Tensor<[hidden_size], f32> { key: "LayerNorm.weight"; };
    param bias: Tensor<[hidden_size], f32> { key: "LayerNorm.bias"; };
    output y: layer_norm(x, weight, bias, eps: layer_norm_eps);
}

@graph Output(x: Tensor<[N, T, I], f32>, residual: ?) {
    output y: Norm(Dense(x, I, hidden_size, scope: "dense") + residual);
}

@graph Layer(x: ?, mask: ?) {
    node queries { op: Dense(x, hidden_size, hidden_size, scope: "attention.self.query"); };
    node keys { op: Dense(x, hidden_size, hidden_size, scope: "attention.self.key"); };
    node values { op: Dense(x, hidden_size, hidden_size, scope: "attention.self.value"); };
    node mixed { op: attention(queries, keys, values, mask, n_heads: num_attention_heads); };
    node attended { op: Output(mixed, x, scope: "attention.output"); };
    node inner { op: activation(Dense(attended, hidden_size, intermediate_size, scope: "intermediate.dense"), name: hidden_act); };
    output y: Output(inner, attended, scope: "output");
}

@graph First(states: ?) {
    output first: flatten(slice(states, dim: 1, size: 1));
}

@graph Pool(states: Tensor<[N, T, hidden_size], f32>, mask: ?) {
    @assert pooling_mode == "cls" || pooling_mode == "max" || pooling_mode == "mean" || pooling_mode == "mean_sqrt_len_tokens",
        "pooling_mode must be one of cls, max, mean and mean_sqrt_len_tokens";
    node weights { op: reshape(onnx("Cast", mask, to: 1), shape: [N, T, 1]); };
    node count { op: onnx("Max", sum(weights, dim: 1), 1e-9); };
    node mean { op: sum(states * weights, dim: 1) / if pooling_mode == "mean" { count } else { sqrt(count) }; };
    node pooled {
        op: if pooling_mode == "cls" { First(states) } else {
            if pooling_mode == "max" { max(states + (weights - 1) * 1e9, dim: 1) } else { mean }
        };
    };
    node whole { op: if normalizes { onnx("LpNormalization", pooled) } else { pooled }; };
    output y: if truncate_dim < hidden_size { slice(whole, size: truncate_dim) } else { whole };
}

@graph Classes(states: ?) {
    node pooled { op: tanh(Dense(First(states), hidden_size, hidden_size, scope: "bert.pooler.dense")); };
    output scores: Dense(pooled, hidden_size, num_labels, scope: "classifier");
}

@graph Words(states: ?, table: ?) {
    param own_table: Tensor<[vocab_size, hidden_size], f32> { key: "decoder.weight"; when: !tie_word_embeddings; };
    param bias: Tensor<[vocab_size], f32> { key: if tie_word_embeddings { "bias" } else { "decoder.bias" }; };
    node turned { op: activation(Dense(states, hidden_size, hidden_size, scope: "transform.dense"), name: hidden_act); };
    output scores: linear(Norm(turned, scope: "transform"), if tie_word_embeddings { table } else { own_table }, bias);
}

@graph Forward(
    input_ids: Tensor<[batch, sequence], i64>,
    attention_mask: Tensor<[batch, sequence], i64>,
    token_type_ids: Tensor<[batch, sequence], i64>
) {
    @assert head == "" || fills_masks || purpose != "embedding",
        "architectures must name BertModel, or one for SequenceClassification, TokenClassification or MaskedLM";
    @assert position_embedding_type == "absolute", "position_embedding_type must be absolute";
    @assert !is_decoder, "is_decoder is not supported";
    param table: Tensor<[vocab_size, hidden_size], f32> { key: "bert.embeddings.word_embeddings.weight"; };
    param positions: Tensor<[max_position_embeddings, hidden_size], f32> { key: "bert.embeddings.position_embeddings.weight"; };
    param kinds: Tensor<[type_vocab_size, hidden_size], f32> { key: "bert.embeddings.token_type_embeddings.weight"; };

    node summed { op: embedding(input_ids, table) + embedding(token_type_ids, kinds) + embedding(range(sequence), positions); };
    node embedded { op: Norm(summed, scope: "bert.embeddings"); };
    node states { op: repeat(num_hidden_layers) { Layer(embedded, attention_mask, scope: "bert.encoder.layer.{i}") }; };
    output embedding: if purpose == "embedding" { Pool(states, attention_mask) } else { null };
    output last_hidden_state: if purpose == "embedding" { states } else { null };
    output logits: if purpose == "classes" { Classes(states) } else {
        if purpose == "tags" { Dense(states, hidden_size, num_labels, scope: "classifier") } else {
            if fills_masks { Words(states, table, scope: "cls.predictions") } else { null }
        }
    };
}
