// ResNet, as transformers names its tensors.
@model { types: ["resnet"]; spare: ["*.num_batches_tracked"]; }

@config {
    head: "";
    num_labels: 2;
    num_channels: 3;
    embedding_size: 64;
    hidden_sizes: [256, 512, 1024, 2048];
    depths: [3, 4, 6, 3];
    layer_type: "bottleneck";
    hidden_act: "relu";
    downsample_in_first_stage: false;
    downsample_in_bottleneck: false;

    classifies: head == "ImageClassification";
    image_processor_type: "ConvNextImageProcessor";
}

@graph Conv(x: Tensor<[N, C, H, W], f32>, filters: ?, side: ?, stride: ?) {
    param weight: Tensor<[filters, C, side, side], f32> { key: "convolution.weight"; };
    output y: batch_norm(conv2d(x, weight, stride: stride, padding: side / 2), scope: "normalization");
}

// The activations within a block are ReLU, whatever hidden_act says.
@graph Basic(x: ?, filters: ?, stride: ?) {
    output y: Conv(relu(Conv(x, filters, 3, stride, scope: "0")), filters, 3, 1, scope: "1");
}

@graph Bottleneck(x: ?, filters: ?, stride: ?) {
    node narrow { op: relu(Conv(x, filters / 4, 1, if downsample_in_bottleneck { stride } else { 1 }, scope: "0")); };
    node mixed { op: relu(Conv(narrow, filters / 4, 3, if downsample_in_bottleneck { 1 } else { stride }, scope: "1")); };
    output y: Conv(mixed, filters, 1, 1, scope: "2");
}

@graph Block(x: Tensor<[N, C, H, W], f32>, filters: ?, first_stride: ?) {
    node stride { op: if round == 0 { first_stride } else { 1 }; };
    node shortcut { op: if C == filters && stride == 1 { x } else { Conv(x, filters, 1, stride, scope: "shortcut") }; };
    node change {
        op: if layer_type == "basic" { Basic(x, filters, stride, scope: "layer") } else { Bottleneck(x, filters, stride, scope: "layer") };
    };
    output y: activation(change + shortcut, name: hidden_act);
}

@graph Stage(x: ?) {
    node stride { op: if round > 0 || downsample_in_first_stage { 2 } else { 1 }; };
    output y: repeat(item(depths, round)) { Block(x, item(hidden_sizes, round), stride, scope: "layers.{i}") };
}

@graph Classes(x: Tensor<[N, C], f32>) {
    param weight: Tensor<[num_labels, C], f32> { key: "classifier.1.weight"; };
    param bias: Tensor<[num_labels], f32> { key: "classifier.1.bias"; };
    output scores: linear(x, weight, bias);
}

@graph Forward(pixel_values: Tensor<[batch, num_channels, height, width], f32>) {
    @assert head == "" || classifies, "architectures must name ResNetModel or ResNetForImageClassification";
    @assert layer_type == "basic" || layer_type == "bottleneck", "layer_type must be basic or bottleneck";
    node stem { op: activation(Conv(pixel_values, embedding_size, 7, 2, scope: "resnet.embedder.embedder"), name: hidden_act); };
    node pooled { op: maxpool2d(stem, kernel: 3, stride: 2, padding: 1); };
    node maps { op: repeat(length(depths)) { Stage(pooled, scope: "resnet.encoder.stages.{i}") }; };
    node means { op: flatten(global_avgpool(maps)); };
    output logits: if classifies { Classes(means) } else { null };
    output embedding: if classifies { null } else { means };
}
