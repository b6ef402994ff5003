"""The ways in which ranks communicate."""
