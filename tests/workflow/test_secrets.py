"""A URL's password or token reaches its server, and nothing that is stored or shown."""

import base64
import http.server
import threading
import zipfile
from pathlib import Path

import pytest
import yaml

from ortsweep.config.secrets import without_secrets
from ortsweep.data.download import download
from ortsweep.errors import UserError
from ortsweep.files import sha256_of
from support.editable import Project, contents
from support.forked import run

LOGIN = "Basic " + base64.b64encode(b"me:s3cret/word").decode()


@pytest.fixture
def server(tmp_path):
    """Serves train.csv to those with the login and a token. /away leads to another port, which notes their login."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.headers["Authorization"]))
            is_allowed = self.headers["Authorization"] == LOGIN and "token=s3cret" in self.path
            self.send_response(302 if self.path == "/away" else 200 if is_allowed else 403)
            self.send_header("Location", f"http://127.0.0.1:{other.server_port}/there")
            self.end_headers()
            self.wfile.write((tmp_path / "train.csv").read_bytes() if is_allowed else b"")

    requests = []
    with (
        http.server.HTTPServer(("127.0.0.1", 0), Handler) as own,
        http.server.HTTPServer(("127.0.0.1", 0), Handler) as other,
    ):
        for each in (own, other):
            threading.Thread(target=each.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://me:s3cret%2Fword@127.0.0.1:{own.server_port}", requests
        own.shutdown()
        other.shutdown()


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("https://me:word@example.org/a.csv", "https://***@example.org/a.csv"),
        ("https://word@example.org/a@b.csv", "https://***@example.org/a@b.csv"),
        ("https://example.org/a.csv?sig=word&X-Key=word#word", "https://example.org/a.csv?sig=***&X-Key=***#***"),
        ("https://example.org/a.csv?word", "https://example.org/a.csv?***"),
        ("postgresql+psycopg://me:w@rd@db/runs?sslmode=require", "postgresql+psycopg://***@db/runs?sslmode=require"),
        ("https://me:ab/c#d@example.org/a.csv", "https://***@example.org/a.csv"),
        (
            "https://example.org/a.csv?v=1;key=word&download=a_very_long_word",
            "https://example.org/a.csv?v=1;key=***&download=***",
        ),
        ("https://example.org:8080/a@b.csv?download=true", None),
        ("sqlite:///mlflow.db", None),
        ("what?.csv", None),
    ],
)
def test_what_is_hidden(given, stored):
    assert without_secrets(given) == without_secrets(without_secrets(given)) == (stored or given)


def test_a_login_follows_no_redirect_and_is_in_no_message(server, tmp_path):
    site, requests = server
    for original in (f"{site}/away", f"{site}/a b.csv?token=s3cret", "http://[s3cret"):
        with pytest.raises(UserError, match="shown could not be downloaded") as caught:
            download("shown", [original], "0" * 64, tmp_path / "got")
        assert "s3cret" not in str(caught.value)
    assert requests == [("/away", LOGIN), ("/there", None)]
    with pytest.raises(UserError, match="keeps no password or token"):
        download("shown", [], "0" * 64, tmp_path / "got")


@pytest.mark.slow
def test_no_result_holds_the_secret_and_a_new_one_repeats_nothing(server, tmp_path):
    def run_with(token, *arguments):
        config["data"] |= {"train": f"{site}/train.csv?token={token}", "sha256": sha256_of(tmp_path / "train.csv")}
        (tmp_path / "my.yaml").write_text(yaml.safe_dump(config))
        return run(tmp_path, *arguments)

    (site, requests), config = server, Project(tmp_path, rates=(0.1,)).write().config()
    config["model"] = {"factory": "remote.py:net", "args": {"url": "https://example.org/w?id=3&token=s3cret"}}
    (tmp_path / "remote.py").write_text(
        "import torch\ndef net(url):\n"
        "    assert url.endswith('id=3&token=s3' + 'cret')\n    return torch.nn.Linear(4, 2)\n"
    )
    said = run_with("s3cret1", "--skip-script-cleanup").output + run(tmp_path, "--report", "report.zip").output
    stored = contents(tmp_path) | {"the console": said.encode()}
    with zipfile.ZipFile(tmp_path / "report.zip") as report:
        stored |= {name: report.read(name) for name in report.namelist()}
    # Only the download's own script holds it, and Snakemake deletes that unless it is told not to.
    assert sorted(Path(name).name.split(".")[-2] for name, x in stored.items() if b"s3cret" in x) == ["download", "my"]

    assert run_with("s3cret2").jobs == []
    from_stored = ["--configfile", "results/best/config.yaml", "--forcerun", "download", "--until", "download"]
    assert run(tmp_path, *from_stored).jobs == ["download"]
    assert requests == [("/train.csv?token=s3cret1", LOGIN)]
