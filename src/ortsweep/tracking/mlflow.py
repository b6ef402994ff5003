"""Tracking in MLflow."""

import itertools
import os
import time
from collections.abc import Mapping
from typing import Any

from ortsweep.tracking.tracker import IMPORTING, SECONDS_FOR_AN_ANSWER, Curves, Ending, Rows


class Mlflow:
    """An experiment in an MLflow store or server."""

    def __init__(self, uri: str, project: str) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # we try again ourselves, later
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", str(SECONDS_FOR_AN_ANSWER))
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        with IMPORTING:
            import mlflow

        self._library, self._client, self._project = mlflow, mlflow.MlflowClient(uri), project

    def check(self) -> None:
        self._client.get_experiment_by_name(self._project)

    def start(self, name: str) -> str:
        return str(self._client.create_run(self._experiment(), run_name=name).info.run_id)

    def _experiment(self) -> str:
        """A deleted experiment takes no runs, but keeps its name. Restoring it would bring its old runs back."""
        name, numbers = self._project, itertools.count(2)
        while (found := self._client.get_experiment_by_name(name)) and found.lifecycle_stage != "active":
            name = f"{self._project} ({next(numbers)})"
        return str(found.experiment_id if found else self._client.create_experiment(name))

    def resume(self, run: str, name: str) -> bool:
        try:
            info = self._client.get_run(run).info
            return info.lifecycle_stage == self._client.get_experiment(info.experiment_id).lifecycle_stage == "active"
        except self._library.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def log(self, run: str, settings: Mapping[str, Any], curves: Curves) -> None:
        stored = self._client.get_run(run).data
        new = {key: str(value) for key, value in settings.items() if key not in stored.params}
        latest = {each.key: each.step for each in stored.to_proto().metrics}
        self._write(run, [*curves.updates, *curves.evaluations], latest, new)

    def settle(self, run: str, ending: Ending | None) -> bool:
        if ending:
            self._write(run, [{"update": 0, **ending.figures}], {}, {})
            self._client.set_tag(run, "status", ending.status, synchronous=True)
            status = {"completed": "FINISHED", "stopped": "KILLED"}.get(ending.status, "FAILED")
            self._client.set_terminated(run, status)
        return True

    def _write(self, run: str, rows: Rows, latest: Mapping[str, int], settings: Mapping[str, str]) -> None:
        """Leaves out each figure up to its `latest` update."""
        entities, now = self._library.entities, round(1000 * time.time())
        metrics = [
            entities.Metric(key, value, now, int(row["update"]))
            for row in rows
            for key, value in row.items()
            if key != "update" and row["update"] > latest.get(key, -1)
        ]
        # An environment variable would otherwise have MLflow queue them, and only log a failure.
        self._client.log_batch(run, metrics, [entities.Param(*each) for each in settings.items()], synchronous=True)
