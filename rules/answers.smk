# Whether the report has sample answers, and which rule generates them.
from ortsweep.report import answers

ANSWERED, ANSWERED_IN_A_JOB = OUTPUT / "plans/answered", OUTPUT / "plans/answered_in_a_job"


def answerers():
    return [trial for trial in TRIALS.values() if answers.has_answers(trial)]


def answered(wildcards):
    """Only the converted data tells whether there are answers, and only the compiled model how large a job they are."""
    candidates = {x.inputs.artifacts: x for x in TRIALS.values() if answers.may_have_answers(x)}.values()
    if awaited := [path for trial in candidates for path in pending_layout(trial)]:
        return awaited
    if not (trials := answerers()):
        return []
    needs_a_job = SITE and any(answers.is_worth_a_job(trial, wants_gpu(trial)) for trial in trials)
    marker = ANSWERED_IN_A_JOB if needs_a_job else ANSWERED
    # Answers that have failed are tried again with each new report.
    return [
        marker,
        *run_if(lambda: (PLAN.product("report").fault() and answers.lacks_answers(PLAN) and NOT_MADE, marker)),
    ]


def largest_answerer(wildcards):
    """A job is described before the winner is known."""
    return max(answerers(), key=lambda trial: (wants_gpu(trial), answers.weights_of(trial)))
