"""LoRA. `ir.adapters.Adapters` is what a program records of it, and each module here is one step of its life.

choosing    which layers get an adapter, and what else trains
inserting   their first values, and their nodes in a graph
judging     their gradients, from a PyTorch module that knows nothing of them
starting    whether a trial can go on from a checkpoint's
peft        a trained one in PEFT's format
embedded    one that a pretrained model's folder brings along
"""
