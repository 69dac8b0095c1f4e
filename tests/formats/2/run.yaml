model: {from: base, quantize: nf4}
lora: {rank: 2, expert_rank: 1, alpha: 3, also_train: [model.norm]}
data: {train: text.txt, valid: text.txt, seq_len: 8}
train: {steps: 5, global_batch: 4, micro_batch: 2, seed: 7}
optimizer: {lr: 0.05, warmup: 3, ema: 0.5}
output: {dir: out}
