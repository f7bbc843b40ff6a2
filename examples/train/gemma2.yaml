# pynccl-lite train --config examples/train/gemma2.yaml --accelerate-config examples/train/accelerate.yaml
# On one GPU, add --share-gpu. For the real model, name google/gemma-2-2b, and drop the next two keys.
model:
  name: ./tiny-gemma2
  pretrained: false
  tokenizer: bytes
  kwargs: {attn_implementation: eager}
data:
  train: corpus.txt
  seq_len: 64
optimizer:
  lr: 5e-3
  warmup_steps: 5
training:
  steps: 30
  global_batch_size: 8
