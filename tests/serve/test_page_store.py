"""The page's store on disk: its format, what it removes and when, and two servers on one folder."""

import contextlib
import io
import shutil
import sqlite3
from pathlib import Path

import pytest
from PIL import Image

from sdgraph._errors import InputError
from sdgraph.serve import page_store
from sdgraph.serve.page_store import PageStore
from tests.doubles.painter import seed_of
from tests.serving import painted_server, until

SAMPLE = Path(__file__).parents[1] / "data/formats/page-1"
SAMPLE_VISITOR = "0" * 32


def opened(folder):
    return contextlib.closing(PageStore(folder))


def add_picture(store, name):
    job = store.add_job("me", name, {"prompt": f"secret {name}"})
    store.add_picture(job, 0, b"data", "png", (1, 1), f"secret {name}")
    store.end_job(job, "done", None, [])
    return store.picture_names("me")[-1]


def test_format_1_opens_and_its_jobs_go_on(tmp_path):
    """The sample has one of three pictures of a job, and a waiting job for a model that this server lacks."""
    shutil.copytree(SAMPLE, tmp_path / "page", ignore=shutil.ignore_patterns("*.sql"))
    with contextlib.closing(sqlite3.connect(tmp_path / "page/page.sqlite3")) as database:
        database.executescript((SAMPLE / "page.sql").read_text())
    with painted_server(page_dir=tmp_path / "page") as server:
        server.http.cookies["sdgraph_visitor"] = SAMPLE_VISITOR
        server.jobs.resume()
        until(lambda: all(job["outcome"] for job in server.jobs.statuses(SAMPLE_VISITOR)))
        state = server.http.get("/page/state").json()
        files = [server.http.get(f"/page/pictures/{picture['name']}").content for picture in state["pictures"]]
    assert [seed_of(Image.open(io.BytesIO(file))) for file in files] == [5, 6, 7]
    assert [job["outcome"] for job in state["jobs"]] == ["done", "failed"]
    assert "can't go on" in state["jobs"][1]["error"] and "no model named 'gone'" in state["jobs"][1]["error"]


def test_a_newer_or_damaged_store_is_refused_and_left_alone(tmp_path):
    with contextlib.closing(sqlite3.connect(file := tmp_path / "page.sqlite3")) as database:
        database.execute("PRAGMA user_version = 2")
    for content, words in ((file.read_bytes(), "format 2, from a newer sdgraph"), (b"damaged" * 99, "--page_dir")):
        file.write_bytes(content)
        with pytest.raises(InputError, match=words):
            PageStore(tmp_path)
        assert file.read_bytes() == content


def test_a_deleted_picture_and_its_prompt_go_after_the_time_for_an_undo(tmp_path, monkeypatch):
    with opened(tmp_path) as store:
        kept, deleted = add_picture(store, "kept"), add_picture(store, "deleted")
        store.delete("me", deleted)
        store.purge()
        assert (store.picture_folder / deleted).exists()
        monkeypatch.setattr(page_store, "UNDO_SECONDS", -1)
        for number in range(20):
            store.end_job(store.add_job("me", str(number), {}), "cancelled", None, [])
        store.purge()
        assert [file.name for file in store.picture_folder.iterdir()] == [kept]
        assert store.request_for("me", "secret kept") == {"prompt": "secret kept"}
        assert store.request_for("another", "secret kept") is None and not store.has_job("me", "0")
    assert b"secret deleted" not in (tmp_path / "page.sqlite3").read_bytes()


def test_a_file_that_the_owner_removed_is_no_longer_listed(tmp_path):
    with opened(tmp_path) as store:
        (store.picture_folder / add_picture(store, "a")).unlink()
    with opened(tmp_path) as store:
        assert store.pictures("me") == [] and store.used_bytes() == 0


def test_a_server_takes_over_only_the_jobs_of_servers_that_have_stopped(tmp_path):
    with opened(tmp_path) as first:
        first.add_job("me", "a", {})
        with opened(tmp_path) as second:
            assert list(second.open_jobs()) == []
            second.add_job("me", "b", {})
    with opened(tmp_path) as third:
        assert [job["name"] for job in third.open_jobs()] == ["a", "b"]
