// timm's plain ResNets, ResNeXts and wide ResNets, whose names give their sizes.
@model {
    types: [
        "resnet18", "resnet26", "resnet34", "resnet50", "resnet101", "resnet152", "resnet200", "wide_resnet50_2", "wide_resnet101_2",
        "resnext50_32x4d", "resnext101_32x4d", "resnext101_32x8d", "resnext101_32x16d", "resnext101_64x4d"
    ];
    spare: ["*.num_batches_tracked"];
}

@config {
    model_type: "resnet50";
    num_labels: 1000;
    num_channels: 3;
    global_pool: "avg";
    model_args: null;

    is_basic: model_type == "resnet18" || model_type == "resnet34";
    depths: if contains(model_type, "18") || contains(model_type, "26") { [2, 2, 2, 2] } else {
        if contains(model_type, "101") { [3, 4, 23, 3] } else {
            if contains(model_type, "152") { [3, 8, 36, 3] } else { if contains(model_type, "200") { [3, 24, 36, 3] } else { [3, 4, 6, 3] } }
        }
    };
    groups: if contains(model_type, "_32x") { 32 } else { if contains(model_type, "_64x") { 64 } else { 1 } };
    // The filters of a group, in the first stage.
    group_width: if contains(model_type, "x4d") { 4 } else {
        if contains(model_type, "x8d") { 8 } else {
            if contains(model_type, "x16d") { 16 } else { if contains(model_type, "wide") { 128 } else { 64 } }
        }
    };
}

@graph Conv(x: Tensor<[N, C, H, W], f32>, filters: ?, side: ?, stride: ?, parts: ?) {
    param weight: Tensor<[filters, C / parts, side, side], f32> { key: "weight"; };
    output y: conv2d(x, weight, stride: stride, padding: side / 2, groups: parts);
}

@graph Basic(x: ?, filters: ?, stride: ?) {
    node first { op: relu(batch_norm(Conv(x, filters, 3, stride, 1, scope: "conv1"), scope: "bn1")); };
    output y: batch_norm(Conv(first, filters, 3, 1, 1, scope: "conv2"), scope: "bn2");
}

@graph Bottleneck(x: ?, filters: ?, stride: ?) {
    node width { op: filters / 256 * group_width * groups; };
    node narrow { op: relu(batch_norm(Conv(x, width, 1, 1, 1, scope: "conv1"), scope: "bn1")); };
    node mixed { op: relu(batch_norm(Conv(narrow, width, 3, stride, groups, scope: "conv2"), scope: "bn2")); };
    output y: batch_norm(Conv(mixed, filters, 1, 1, 1, scope: "conv3"), scope: "bn3");
}

@graph Block(x: Tensor<[N, C, H, W], f32>, stage: ?) {
    node filters { op: 2 ** stage * if is_basic { 64 } else { 256 }; };
    node stride { op: if round == 0 && stage > 0 { 2 } else { 1 }; };
    node shortcut {
        op: if C == filters { x } else { batch_norm(Conv(x, filters, 1, stride, 1, scope: "downsample.0"), scope: "downsample.1") };
    };
    output y: relu(if is_basic { Basic(x, filters, stride) } else { Bottleneck(x, filters, stride) } + shortcut);
}

@graph Stage(x: ?, stage: ?) {
    output y: repeat(item(depths, stage)) { Block(x, stage, scope: "{i}") };
}

@graph Classes(x: Tensor<[N, C], f32>) {
    param weight: Tensor<[num_labels, C], f32> { key: "fc.weight"; };
    param bias: Tensor<[num_labels], f32> { key: "fc.bias"; };
    output scores: linear(x, weight, bias);
}

@graph Forward(pixel_values: Tensor<[batch, num_channels, height, width], f32>) {
    @assert global_pool == "avg", "global_pool must be avg";
    @assert model_args == null, "model_args is not supported";
    node stem { op: relu(batch_norm(Conv(pixel_values, 64, 7, 2, 1, scope: "conv1"), scope: "bn1")); };
    node early { op: Stage(Stage(maxpool2d(stem, kernel: 3, stride: 2, padding: 1), 0, scope: "layer1"), 1, scope: "layer2"); };
    node maps { op: Stage(Stage(early, 2, scope: "layer3"), 3, scope: "layer4"); };
    node means { op: flatten(global_avgpool(maps)); };
    output logits: if num_labels > 0 { Classes(means) } else { null };
    output embedding: if num_labels > 0 { null } else { means };
}
