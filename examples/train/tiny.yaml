# pynccl-lite train --config examples/train/tiny.yaml --strategy zero3 --ranks 2
# On one GPU, add --share-gpu.
model:
  name: builtin
  kwargs: {width: 64, layers: 2, heads: 4}
data:
  train: corpus.txt
  eval: held-out.txt
  seq_len: 64
optimizer:
  lr: 5e-3
  warmup_steps: 10
  weight_decay: 0.1
training:
  steps: 100
  global_batch_size: 16
  eval_every: 50
checkpoint:
  every: 50
  keep_last: 2
