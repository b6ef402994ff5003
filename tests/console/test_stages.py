from ortsweep import stages
from ortsweep.console.lines import bar_of
from ortsweep.jobs.guard import guard
from support import project


def test_a_stage_has_a_bar_while_it_runs(tmp_path, monkeypatch):
    monkeypatch.setenv(stages.FOLDER_VARIABLE, str(tmp_path))
    with stages.stage("Compiling"), stages.stage("Quantizing"):
        stages.reached(1, 4)
        shown = [*map(bar_of, stages.stages_in(tmp_path))]
    assert shown == ["Compiling", "Quantizing  [######------------------] 25%"]
    assert not stages.stages_in(tmp_path)


def test_each_job_before_training_names_itself(workdir, monkeypatch):
    project.write_data()
    monkeypatch.setenv(stages.FOLDER_VARIABLE, str(workdir))
    noted = {}
    monkeypatch.setattr(stages._Noted, "note", lambda self, done, total: noted.update({self._title: total}))
    guard(project.prepare())
    assert noted == {"Capturing the model": 0, "Compiling the model": 0, "Checking the compiled model": 4}
