"""Example factories: `mlp`, `cnn`, `vit` and `gpt`. Name one as, for example, `ortsweep.models.vit:vit`."""
