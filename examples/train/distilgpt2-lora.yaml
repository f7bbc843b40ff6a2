# pynccl-lite train --config examples/train/distilgpt2-lora.yaml
# pynccl-lite export runs/distilgpt2-lora/latest tuned --merge
# It needs the extra "hf", and downloads 350 MB.
model:
  name: distilbert/distilgpt2
  kwargs: {attn_implementation: sdpa}
  lora: {r: 16, alpha: 32, target_modules: [c_attn, c_fc]}
data:
  train: answers.jsonl
  seq_len: 32
optimizer:
  lr: 3e-3
  warmup_steps: 2
training:
  epochs: 3
  global_batch_size: 4
  log_every: 4
distributed:
  stage: 3
