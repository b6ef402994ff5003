"""Runs one function on several ranks, passes on their logs and signals, and finds what made them fail.

Ranks that are processes work alike however they are started. The launcher writes a `Call` (call.py) into a folder, each
rank runs it in `run_rank` (rank.py), and `Reports` (reports.py) turns what the ranks say into results or one error.
Only a rank's `Link` to the launcher differs:

    started by    in               link
    fork          starter.py       SocketLink
    mpiexec       mpiexec.py       MpiLink, a SocketLink that asks MPI for its rank
    srun          slurm/step.py    SrunLink, through files, since the ranks are on other nodes

`launch` (local.py) is the entry for one machine. It runs the ranks of the in_memory backend as threads (threads.py).
"""
