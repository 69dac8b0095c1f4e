# A small byte-level Mixtral, which trains in about two minutes on two cores.
#   build/moiety train examples/demo.yaml data.train=book.txt
model:
  config:
    model_type: mixtral
    vocab_size: 256
    hidden_size: 128
    intermediate_size: 128
    num_hidden_layers: 3
    num_attention_heads: 4
    num_key_value_heads: 2
    num_local_experts: 8
    num_experts_per_tok: 2
    rope_theta: 10000
    sliding_window: 64 # shorter than seq_len, so that generation works beyond seq_len tokens
data:
  train: runs/fortunes.txt
  tokenizer: bytes
  seq_len: 128
train:
  steps: 1700
  global_batch: 16
optimizer:
  lr: 4e-3
  warmup: 60
  min_lr: 1e-4
output:
  dir: runs/demo
