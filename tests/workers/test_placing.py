"""Which worker takes a job."""

from ortsweep.jobs.workers.needs import RECORDS, Needs
from ortsweep.jobs.workers.placing import Choice, Place, on_a_gpu, on_the_cpu
from ortsweep.jobs.workers.seating import Seat

TRAINING, EVALUATION, APART = Needs("a", trains=True), Needs("a"), Needs()


def worker(*jobs, family="a", gpu=None, warm_lanes=1):
    return Place(family, gpu, [Seat(each, 0, 1) for each in jobs], warm_lanes)


def test_on_a_cpu_no_more_workers_keep_a_trials_memory_than_trials_run():
    warm, cold, evaluating, training = worker(), worker(warm_lanes=0), worker(EVALUATION), worker(TRAINING)
    other, clerk = worker(family="b"), worker(family=RECORDS.family, warm_lanes=0)
    assert on_the_cpu(TRAINING, [cold, warm, other], 1) == Choice(warm)
    assert on_the_cpu(EVALUATION, [warm, cold, other], 0) == Choice(cold)
    assert on_the_cpu(TRAINING, [cold, evaluating], 1) == Choice()
    assert on_the_cpu(TRAINING, [cold, evaluating, other], 2) == Choice(cold, to_end=[other])
    assert on_the_cpu(TRAINING, [training, clerk, other], 1) == Choice(starts_one=True, to_end=[other])
    assert on_the_cpu(RECORDS, [warm, other], 0) == Choice(starts_one=True)
    assert on_the_cpu(APART, [warm, training, clerk, other], 0) == Choice(starts_one=True, to_end=[warm, other])


def test_trials_share_a_gpu_only_when_none_is_empty():
    needs, alone = Needs("a", on_gpu=True, trains=True), Needs(on_gpu=True, trains=True)
    one, two, other = worker(needs, gpu="0"), worker(needs, needs, gpu="1"), worker(family="b", gpu="1")

    def choice(needs, *workers, admits=True):
        return on_a_gpu(needs, workers, ["0", "1"], lambda _: admits)

    assert choice(needs, one, worker()) == Choice(starts_one=True, free_gpus=["1"])
    assert choice(needs, one, other) == Choice(to_end=[other])
    assert choice(needs, two, one) == Choice(one)
    assert choice(needs, two, one, admits=False) == choice(alone, two, one) == Choice()
    idle = worker(gpu="1")
    assert (choice(needs, one, idle), choice(alone, one, idle)) == (Choice(idle), Choice(to_end=[idle]))
