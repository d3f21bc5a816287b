// The Vision Transformer.
@model { types: ["vit"]; spare: ["*pooler.*", "*.mask_token"]; }

@config {
    head: "";
    num_labels: 2;
    hidden_size: 768;
    intermediate_size: 3072;
    num_hidden_layers: 12;
    num_attention_heads: 12;
    hidden_act: "gelu";
    layer_norm_eps: 1e-12;
    image_size: 224;
    patch_size: 16;
    num_channels: 3;
    qkv_bias: true;

    classifies: head == "ImageClassification";
    patches: (image_size / patch_size) ** 2;
    image_processor_type: "ViTImageProcessor";
}

@graph Dense(x: ?, inputs: ?, outputs: ?, has_bias: ?) {
    param weight: Tensor<[outputs, inputs], f32> { key: "weight"; };
    param bias: Tensor<[outputs], f32> { key: "bias"; when: has_bias; };
    output y: linear(x, weight, bias);
}

@graph Norm(x: ?) {
    param weight: Tensor<[hidden_size], f32> { key: "weight"; };
    param bias: Tensor<[hidden_size], f32> { key: "bias"; };
    output y: layer_norm(x, weight, bias, eps: layer_norm_eps);
}

@graph SelfAttention(x: ?) {
    node queries { op: Dense(x, hidden_size, hidden_size, qkv_bias, scope: "attention.query"); };
    node keys { op: Dense(x, hidden_size, hidden_size, qkv_bias, scope: "attention.key"); };
    node values { op: Dense(x, hidden_size, hidden_size, qkv_bias, scope: "attention.value"); };
    node mixed { op: attention(queries, keys, values, n_heads: num_attention_heads); };
    output y: Dense(mixed, hidden_size, hidden_size, true, scope: "output.dense");
}

@graph Layer(x: ?) {
    node attended { op: x + SelfAttention(Norm(x, scope: "layernorm_before"), scope: "attention"); };
    node inner { op: Dense(Norm(attended, scope: "layernorm_after"), hidden_size, intermediate_size, true, scope: "intermediate.dense"); };
    output y: attended + Dense(activation(inner, name: hidden_act), intermediate_size, hidden_size, true, scope: "output.dense");
}

@graph Embeddings(images: ?) {
    param filters: Tensor<[hidden_size, num_channels, patch_size, patch_size], f32> { key: "patch_embeddings.projection.weight"; };
    param bias: Tensor<[hidden_size], f32> { key: "patch_embeddings.projection.bias"; };
    param first: Tensor<[1, 1, hidden_size], f32> { key: "cls_token"; };
    param positions: Tensor<[1, 1 + patches, hidden_size], f32> { key: "position_embeddings"; };
    node tokens { op: transpose(flatten(conv2d(images, filters, bias, stride: patch_size), dim: 2)); };
    output y: concat(broadcast(first, shape: [batch, 1, hidden_size]), tokens, dim: 1) + positions;
}

@graph Forward(pixel_values: Tensor<[batch, num_channels, image_size, image_size], f32>) {
    @assert head == "" || classifies, "architectures must name ViTModel or ViTForImageClassification";
    node embedded { op: Embeddings(pixel_values, scope: "vit.embeddings"); };
    node layers { op: repeat(num_hidden_layers) { Layer(embedded, scope: "vit.encoder.layer.{i}") }; };
    node states { op: Norm(layers, scope: "vit.layernorm"); };
    node first { op: flatten(slice(states, dim: 1, size: 1)); };
    output logits: if classifies { Dense(first, hidden_size, num_labels, true, scope: "classifier") } else { null };
    output embedding: if classifies { null } else { first };
    output last_hidden_state: if classifies { null } else { states };
}
