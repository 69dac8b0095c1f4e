# Trains a LoRA adapter for a pretrained MoE on conversations; docs/lora.md explains the keys.
model:
  from: ibm-granite/granite-3.1-1b-a400m-instruct
lora:
  rank: 16
  expert_rank: 4
data:
  train: examples/pirate.jsonl
  seq_len: 512
train:
  epochs: 3
  global_batch: 4
optimizer:
  lr: 1e-3
  warmup: 3
output:
  dir: runs/lora
