# Teaches DINOv2 to tell triangles, squares and circles apart, through LoRA. It needs the extra `huggingface`.
# For your own images, in a folder for each class, add: --config 'data={train: path/to/folder}'

model:
  huggingface: facebook/dinov2-small
  task: image_classification

data:
  train: config/examples/shapes.parquet # 150 generated drawings
  test_fraction: 0.2
  augment: {crop: 0.7, flip: true, color_jitter: 0.4, mixup: 0.2}

lora: {rank: 8}
lr_params: {initial_lr: 1e-3, warmup_mode: Linear, warmup_ratio: 0.1}

output_dir: results/shapes
