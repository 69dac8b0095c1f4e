model:
  config: {model_type: mixtral, vocab_size: 256, hidden_size: 4, intermediate_size: 6, num_hidden_layers: 1,
           num_attention_heads: 2, num_key_value_heads: 1, num_local_experts: 2, num_experts_per_tok: 1}
data: {train: text.txt, valid: text.txt, seq_len: 8}
train: {steps: 5, global_batch: 4, micro_batch: 2, seed: 7}
optimizer: {name: muon, lr: 0.05, warmup: 3, ema: 0.5}
output: {dir: out}
