# The demo's model with LAMB, in float32, in float16 with a dynamic loss scale, and in bfloat16.

model:
  factory: ortsweep.models.vit:vit
  args: {patch: 4, width: 64, layers: 2, heads: 4, dropout: 0.1}

data:
  train: sklearn:digits
  test_fraction: 0.2

batch_size: 64
num_updates: 1200

training_optimizer_name: Lamb
optimizer: {lambda: 0.01}
lr_params: {initial_lr: 1e-2, warmup_mode: Cosine, warmup_ratio: 0.1}

output_dir: results/mixed_precision

sweep:
  trials:
    - {use_mixed_precision: false}
    - {use_mixed_precision: true, loss_scale: 0}
    - {use_mixed_precision: true, use_bfloat16: true}
  metric: accuracy
