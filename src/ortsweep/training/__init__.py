"""Training one rank. Start at trainer.py for the loop, and at learner.py for one update."""
