// GPT-2. Its matrices are [inputs, outputs].
@model { types: ["gpt2"]; spare: ["lm_head.weight", "*.attn.bias", "*.attn.masked_bias"]; }

@config {
    head: "";
    vocab_size: 50257;
    n_positions: 1024;
    n_embd: 768;
    n_inner: 4 * n_embd;
    n_layer: 12;
    num_attention_heads: 12;
    n_head: num_attention_heads;
    activation_function: "gelu_new";
    layer_norm_epsilon: 1e-5;
    scale_attn_weights: true;
    scale_attn_by_inverse_layer_idx: false;
    add_cross_attention: false;
    is_causal: true;
    tie_word_embeddings: true;

    purpose: "generation";
    context: n_positions;
}

@graph Dense(x: Tensor<[N, T, I], f32>, outputs: ?) {
    param weight: Tensor<[I, outputs], f32> { key: "weight"; };
    param bias: Tensor<[outputs], f32> { key: "bias"; };
    output y: x @ weight + bias;
}

@graph Norm(x: ?) {
    param weight: Tensor<[n_embd], f32> { key: "weight"; };
    param bias: Tensor<[n_embd], f32> { key: "bias"; };
    output y: layer_norm(x, weight, bias, eps: layer_norm_epsilon);
}

@graph SelfAttention(x: ?) {
    node all { op: Dense(x, 3 * n_embd, scope: "c_attn"); };
    node by_size { op: if scale_attn_weights { 1 / sqrt(n_embd / n_head) } else { 1.0 }; };
    node mixed {
        op: attention(
            slice(all, size: n_embd), slice(all, start: n_embd, size: n_embd), slice(all, start: 2 * n_embd, size: n_embd),
            n_heads: n_head, causal: true, scale: if scale_attn_by_inverse_layer_idx { by_size / (round + 1) } else { by_size }
        );
    };
    output y: Dense(mixed, n_embd, scope: "c_proj");
}

@graph Block(x: ?) {
    node attended { op: x + SelfAttention(Norm(x, scope: "ln_1"), scope: "attn"); };
    node inner { op: activation(Dense(Norm(attended, scope: "ln_2"), n_inner, scope: "mlp.c_fc"), name: activation_function); };
    output y: attended + Dense(inner, n_embd, scope: "mlp.c_proj");
}

@graph Forward(input_ids: Tensor<[batch, sequence], i64>) {
    @assert head == "" || head == "CausalLM", "architectures must name GPT2LMHeadModel";
    @assert !add_cross_attention, "add_cross_attention is not supported";
    @assert is_causal, "is_causal must be true";
    param table: Tensor<[vocab_size, n_embd], f32> { key: "transformer.wte.weight"; };
    param positions: Tensor<[n_positions, n_embd], f32> { key: "transformer.wpe.weight"; };
    param own_head: Tensor<[vocab_size, n_embd], f32> { key: "lm_head.weight"; when: !tie_word_embeddings; };

    node embedded { op: embedding(input_ids, table) + embedding(range(sequence), positions); };
    node blocks { op: repeat(n_layer) { Block(embedded, scope: "transformer.h.{i}") }; };
    output logits: linear(Norm(blocks, scope: "transformer.ln_f"), if tie_word_embeddings { table } else { own_head });
}
