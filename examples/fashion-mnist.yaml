# A small MoE vision transformer, trained on the images of Debian's dataset-fashion-mnist:
#
#   sudo apt-get install dataset-fashion-mnist
#   build/moiety train examples/fashion-mnist.yaml
#
# Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando Research, 2017).
model:
  stack:
    block_type: encoder
    num_layers: 4
    dim_model: 64
    residual_norm_style: pre
    # This splits each image into 16 overlapping patches.
    patch_embedding_config: {in_channels: 1, kernel_size: 11, stride: 7, padding: 2}
    position_encoding_config: {name: learnable, seq_len: 16}
    multi_head_config:
      num_heads: 4
      residual_dropout: 0.1
      attention: {name: scaled_dot_product}
    feedforward_config:
      name: MixtureOfExperts
      number_of_experts: 4
      gate: top_2
      activation: gelu
      hidden_layer_multiplier: 2
      dropout: 0.1
  config: {image_size: 28, num_channels: 1, num_labels: 10, image_mean: 0.286, image_std: 0.353}
data:
  train: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
  valid: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
train:
  epochs: 6
  global_batch: 128
  micro_batch: 64
  eval_every: 469
optimizer:
  lr: 3e-3
  warmup: 200
  weight_decay: 0.05
  ema: 0.995
output:
  dir: runs/fashion-mnist
