// Llama, with Mistral (a sliding window) and Qwen2 (biases, and a window in its later layers).
@model { types: ["llama", "mistral", "qwen2"]; spare: ["lm_head.weight", "*.inv_freq"]; }

@config {
    model_type: "llama";
    head: "";
    vocab_size: 32000;
    hidden_size: 4096;
    intermediate_size: 11008;
    num_hidden_layers: 32;
    num_attention_heads: 32;
    num_key_value_heads: num_attention_heads;
    head_dim: hidden_size / num_attention_heads;
    hidden_act: "silu";
    rms_norm_eps: 1e-6;
    tie_word_embeddings: false;
    attention_bias: false;
    mlp_bias: false;
    max_position_embeddings: 2048;
    is_causal: true;

    sliding_window: 4096;
    use_sliding_window: false;
    has_window: sliding_window > 0 && (model_type == "mistral" || (model_type == "qwen2" && use_sliding_window));
    max_window_layers: if model_type == "qwen2" { 28 } else { 0 };
    layer_types: null;

    rope_theta: 10000.0;
    rope_type: "default";
    partial_rotary_factor: 1.0;
    original_max_position_embeddings: max_position_embeddings;
    factor: 1.0 * max_position_embeddings / original_max_position_embeddings;
    low_freq_factor: 1.0;
    high_freq_factor: 4.0;
    beta_fast: 32.0;
    beta_slow: 1.0;
    truncate: true;
    mscale: null;
    attention_factor: if rope_type == "yarn" && factor > 1 { 1 + 0.1 * log(factor) } else { 1.0 };
    // GGUF files order the rows of queries and keys so, and store Llama 3's scaling as a tensor.
    pairs_are_neighbours: false;
    has_divisors: false;

    qkv_bias: model_type == "qwen2" || attention_bias;
    turn: 6.283185307179586;
    purpose: "generation";
    stretched: if rope_type == "yarn" { factor * original_max_position_embeddings } else { 0 };
    context: if stretched > max_position_embeddings { stretched } else { max_position_embeddings };
}

@graph Dense(x: Tensor<[N, T, I], f32>, outputs: ?, has_bias: ?) {
    param weight: Tensor<[outputs, I], f32> { key: "weight"; };
    param bias: Tensor<[outputs], f32> { key: "bias"; when: has_bias; };
    output y: linear(x, weight, bias);
}

@graph Norm(x: Tensor<[N, T, hidden_size], f32>) {
    param weight: Tensor<[hidden_size], f32> { key: "weight"; };
    output y: rms_norm(x, weight, eps: rms_norm_eps);
}

// The share of each frequency that is left unscaled: all of the fast ones, and none of the slow.
@graph Llama3Share(frequencies: ?) {
    node turns { op: frequencies * (original_max_position_embeddings / turn); };
    output share: onnx("Clip", (turns - low_freq_factor) / (high_freq_factor - low_freq_factor), 0.0, 1.0);
}

// The number of the pair that makes this many turns over the original context.
@graph PairThatMakes(turns: ?) {
    output pair: head_dim * log(original_max_position_embeddings / (turns * turn)) / (2 * log(rope_theta));
}

@graph YarnShare(pairs: ?) {
    node fast { op: PairThatMakes(beta_fast); };
    node slow { op: PairThatMakes(beta_slow); };
    node down { op: if truncate { fast - fast % 1 } else { fast }; };
    node up { op: if truncate { slow + (0 - slow) % 1 } else { slow }; };
    node first { op: relu(down); };
    node last { op: if up < head_dim - 1 { up } else { head_dim - 1 }; };
    output share: 1 - onnx("Clip", (pairs - first) / if first == last { 0.001 } else { last - first }, 0.0, 1.0);
}

@graph Frequencies {
    // "dynamic" changes nothing within the context.
    @assert rope_type == "default" || rope_type == "dynamic" || rope_type == "linear" || rope_type == "llama3" || rope_type == "yarn",
        "rope_type must be default, dynamic, linear, llama3 or yarn";
    @assert partial_rotary_factor == 1, "partial_rotary_factor must be 1";
    @assert mscale == null, "mscale is not supported";
    param divisors: Tensor<[head_dim / 2], f32> { key: "rope_freqs.weight"; frozen: true; when: has_divisors; };

    node pairs { op: onnx("Cast", range(head_dim / 2), to: 1); };
    node plain { op: 1 / rope_theta ** (2 * pairs / head_dim); };
    node share {
        op: if rope_type == "llama3" { Llama3Share(plain) } else { if rope_type == "yarn" { YarnShare(pairs) } else { 0.0 } };
    };
    node scaled {
        op: if rope_type == "default" || rope_type == "dynamic" { plain } else { plain * share + plain / factor * (1 - share) };
    };
    output frequencies: if has_divisors { scaled / divisors } else { scaled };
}

@graph SelfAttention(x: Tensor<[N, T, hidden_size], f32>, cos: ?, sin: ?) {
    node slides {
        op: if layer_types == null { round >= max_window_layers } else { item(layer_types, round) == "sliding_attention" };
    };
    node window { op: if has_window && slides { sliding_window } else { null }; };
    node queries { op: Dense(x, num_attention_heads * head_dim, qkv_bias, scope: "q_proj"); };
    node keys { op: Dense(x, num_key_value_heads * head_dim, qkv_bias, scope: "k_proj"); };
    node values { op: Dense(x, num_key_value_heads * head_dim, qkv_bias, scope: "v_proj"); };
    node mixed {
        op: attention(
            rotary(queries, cos, sin, interleaved: pairs_are_neighbours),
            rotary(keys, cos, sin, interleaved: pairs_are_neighbours),
            values, n_heads: num_attention_heads, causal: true, window: window
        );
    };
    output y: Dense(mixed, hidden_size, attention_bias && model_type != "qwen2", scope: "o_proj");
}

@graph Mlp(x: ?) {
    node gate { op: activation(Dense(x, intermediate_size, mlp_bias, scope: "gate_proj"), name: hidden_act); };
    node gated { op: gate * Dense(x, intermediate_size, mlp_bias, scope: "up_proj"); };
    output y: Dense(gated, hidden_size, mlp_bias, scope: "down_proj");
}

@graph Layer(x: ?, cos: ?, sin: ?) {
    node attended { op: x + SelfAttention(Norm(x, scope: "input_layernorm"), cos, sin, scope: "self_attn"); };
    output y: attended + Mlp(Norm(attended, scope: "post_attention_layernorm"), scope: "mlp");
}

@graph Forward(input_ids: Tensor<[batch, sequence], i64>) {
    @assert head == "" || head == "CausalLM", "architectures must name a model for CausalLM";
    @assert is_causal, "is_causal must be true";
    @assert rope_type != "dynamic" || sequence <= max_position_embeddings, "dynamic RoPE is not supported past max_position_embeddings";
    param table: Tensor<[vocab_size, hidden_size], f32> { key: "model.embed_tokens.weight"; };
    param own_head: Tensor<[vocab_size, hidden_size], f32> { key: "lm_head.weight"; when: !tie_word_embeddings; };

    node positions { op: reshape(onnx("Cast", range(sequence), to: 1), shape: [sequence, 1]); };
    node angles { op: positions * Frequencies(); };
    node cos { op: onnx("Cos", angles) * attention_factor; };
    node sin { op: onnx("Sin", angles) * attention_factor; };
    node embedded { op: embedding(input_ids, table); };
    node layers { op: repeat(num_hidden_layers) { Layer(embedded, cos, sin, scope: "model.layers.{i}") }; };
    output logits: linear(Norm(layers, scope: "model.norm"), if tie_word_embeddings { table } else { own_head });
}
