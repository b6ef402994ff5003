"""The subcommands of `ortsweep`."""
