# The GPT of shakespeare.yaml, with its 2,000 updates, under settings near the best of shakespeare_search.yaml.
# With a local copy of the text, add: --config 'data={train: path/to/input.txt}'

model:
  factory: ortsweep.models.gpt:gpt
  args: {layers: 4, heads: 4, width: 128, bias: false}

data:
  # Tiny Shakespeare, from Andrej Karpathy's char-rnn (MIT licence).
  train: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  sha256: 86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
  context: 64
  stride: 16 # overlapping windows, as nanoGPT starts them anywhere
  test_fraction: 0.1

batch_size: 12
num_updates: 2000

training_optimizer_name: Adam
optimizer: {alpha: 0.8, beta: 0.99, lambda: 0.1}
lr_params: {initial_lr: 5e-3, warmup_mode: Linear, warmup_ratio: 0.05}

evaluation_period: 500
output_dir: results/shakespeare_tuned
