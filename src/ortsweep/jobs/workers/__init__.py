"""Runs the workflow's jobs in workers: processes that stay warm from one trial to the next.

    Snakemake, or a SLURM job that trials share
        \\-- pool.py, which takes each job to where placing.py and seating.py say
              \\-- nursery.py, which imports torch and ONNX Runtime once
                    \\-- worker.py, a fork of it

A GPU has one worker, whose threads run trials side by side. On a CPU Python's lock would slow those, so each trial that
runs at the same time has a worker.
"""
