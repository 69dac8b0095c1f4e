# Fine-tunes an upcycled model on conversations; docs/fine-tuning.md explains each step.
model:
  from: models/smol-4x
  freeze: ["*embed_tokens*"]
data:
  train: train.jsonl
  valid: valid.jsonl
  seq_len: 128
train:
  epochs: 1
  global_batch: 16
  micro_batch: 8
  eval_every: 6
optimizer:
  lr: 1e-4
  warmup: 3
output:
  dir: runs/sayings
