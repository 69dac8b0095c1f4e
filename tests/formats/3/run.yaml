model: {from: start}
data: {train: text.txt, valid: text.txt, seq_len: 8}
train: {steps: 5, global_batch: 4, micro_batch: 2, seed: 7}
optimizer: {lr: 0.05, warmup: 3, ema: 0.5}
output: {dir: out}
