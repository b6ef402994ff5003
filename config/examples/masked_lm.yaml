# Pretrains a small BERT from scratch on Tiny Shakespeare, with LAMB. It needs the extra `huggingface`.
# With a local copy of the text, add: --config 'data={train: path/to/input.txt}'

model:
  huggingface: google-bert/bert-base-uncased # only its config and its tokenizer
  task: masked_lm
  fresh_weights: true
  args: {num_hidden_layers: 2, hidden_size: 128, num_attention_heads: 2, intermediate_size: 512}

data:
  # Tiny Shakespeare, from Andrej Karpathy's char-rnn (MIT licence).
  train: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  sha256: 86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
  context: 64

batch_size: 32
num_updates: 300

training_optimizer_name: Lamb
lr_params: {initial_lr: 1e-2, warmup_mode: Linear, warmup_ratio: 0.1}

output_dir: results/masked_lm
