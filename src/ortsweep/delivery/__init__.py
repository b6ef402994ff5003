"""Trained weights, back in the forms of transformers and PEFT."""
