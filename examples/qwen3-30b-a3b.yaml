# Pre-training at Qwen3-30B-A3B's size, for `moiety plan`; docs/parallel.md has its answer.
model:
  config:
    model_type: qwen3_moe
    vocab_size: 151936
    hidden_size: 2048
    moe_intermediate_size: 768
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    num_experts: 128
    num_experts_per_tok: 8
    norm_topk_prob: true
data:
  train: tokens/*.npy
  seq_len: 4096
train:
  steps: 100000
  global_batch: 512
  micro_batch: 2
  device: cuda
  precision: bf16
optimizer:
  lr: 3e-4
  warmup: 2000
output:
  dir: runs/qwen3-30b-a3b
