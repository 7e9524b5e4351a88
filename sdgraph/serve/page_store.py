"""The page's jobs and pictures on disk: one SQLite database, and a file for each picture.

A *visitor* is the cookie of one browser. Every lookup names its visitor, so nobody gets another's job or picture.
Several servers may share the folder. Each takes a numbered file lock, and runs only the jobs with its number.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from sdgraph._errors import InputError, SdgraphError
from sdgraph.host.files import write_new

FORMAT = 1
UNDO_SECONDS = 24 * 3600  # a deleted picture's file is removed after this long
_ENDED_JOBS_KEPT = 16  # of one visitor; a job also stays for as long as it has pictures

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT, visitor TEXT NOT NULL, name TEXT NOT NULL, server INTEGER NOT NULL,
    outcome TEXT NOT NULL DEFAULT '', error TEXT, warnings TEXT NOT NULL DEFAULT '[]', made TEXT NOT NULL DEFAULT '[]',
    bytes INTEGER NOT NULL, request TEXT NOT NULL, UNIQUE (visitor, name)
);
CREATE TABLE IF NOT EXISTS pictures (
    id INTEGER PRIMARY KEY AUTOINCREMENT, visitor TEXT NOT NULL, name TEXT NOT NULL UNIQUE, job INTEGER NOT NULL,
    width INTEGER NOT NULL, height INTEGER NOT NULL, bytes INTEGER NOT NULL, deleted REAL, text TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS pictures_by_visitor ON pictures (visitor);
CREATE INDEX IF NOT EXISTS pictures_by_job ON pictures (job);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class PageStore:
    def __init__(self, folder: Path) -> None:
        self.picture_folder, self._folder, self._lock = folder / "pictures", folder, threading.RLock()
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._database = _open_database(folder / "page.sqlite3")
            self.picture_folder.mkdir(0o700, exist_ok=True)
            self._server, self._server_lock = next(
                (number, lock) for number in itertools.count() if (lock := self._try_lock(number))
            )
            self._adopt_jobs()
            self._forget_missing_files()
            self.purge()
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"can't keep the page's pictures in {folder}: {error}; choose a --page_dir") from error

    def close(self) -> None:
        with self._lock:
            self._database.close()
        self._server_lock.release()

    def add_job(self, visitor: str, name: str, request: dict[str, Any]) -> int:
        text = json.dumps(request)
        sql = "INSERT INTO jobs (visitor, name, server, bytes, request) VALUES (?, ?, ?, ?, ?)"
        with self._transaction() as database:
            return database.execute(sql, (visitor, name, self._server, len(text), text)).lastrowid or 0

    def has_job(self, visitor: str, name: str) -> bool:
        return bool(self._run("SELECT id FROM jobs WHERE visitor = ? AND name = ?", visitor, name))

    def open_jobs(self) -> Iterator[dict[str, Any]]:
        """Yield this server's unfinished jobs, oldest first. They are read one by one, since they may hold pictures."""
        for job in self._run("SELECT id FROM jobs WHERE server = ? AND outcome = '' ORDER BY id", self._server):
            [row] = self._run("SELECT id, visitor, name, made, request FROM jobs WHERE id = ?", job["id"])
            yield row | {key: json.loads(row[key]) for key in ("made", "request")}

    def end_job(self, job: int, outcome: str, error: str | None, warnings: list[str]) -> None:
        sql = "UPDATE jobs SET outcome = ?, error = ?, warnings = ? WHERE id = ?"
        self._run(sql, outcome, error and error.encode(errors="replace").decode(), json.dumps(warnings), job)

    def ended_jobs(self, visitor: str) -> list[dict[str, Any]]:
        """Return the visitor's latest ended jobs, oldest first."""
        sql = "SELECT name, outcome, error, warnings FROM jobs WHERE visitor = ? AND outcome != '' ORDER BY id DESC"
        rows = self._run(f"{sql} LIMIT {_ENDED_JOBS_KEPT}", visitor)
        return [row | {"warnings": json.loads(row["warnings"])} for row in reversed(rows)]

    def add_picture(self, job: int, number: int, data: bytes, suffix: str, size: tuple[int, int], text: str) -> None:
        """`number` is the picture's index in its job. The file is written first, so a listed picture is complete."""
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(6)}.{suffix}"
        with self._transaction() as database:
            path = write_new(data, [self.picture_folder / name])
            try:
                database.execute(
                    "INSERT INTO pictures (visitor, job, name, width, height, bytes, text) "
                    "SELECT visitor, id, ?, ?, ?, ?, ? FROM jobs WHERE id = ?",
                    (name, *size, len(data), text, job),
                )
                database.execute("UPDATE jobs SET made = json_insert(made, '$[#]', ?) WHERE id = ?", (number, job))
                database.commit()
            except sqlite3.Error:
                path.unlink()  # the caller tries again, under another name
                raise

    def pictures(self, visitor: str) -> list[dict[str, Any]]:
        """Return the visitor's pictures, oldest first."""
        return self._run(
            "SELECT pictures.name, jobs.name AS job, width, height, text FROM pictures JOIN jobs ON jobs.id = job "
            "WHERE pictures.visitor = ? AND deleted IS NULL ORDER BY pictures.id",
            visitor,
        )

    def picture_names(self, visitor: str) -> list[str]:
        sql = "SELECT name FROM pictures WHERE visitor = ? AND deleted IS NULL ORDER BY id"
        return [row["name"] for row in self._run(sql, visitor)]

    def picture(self, visitor: str, name: str) -> dict[str, Any] | None:
        sql = "SELECT name, text FROM pictures WHERE visitor = ? AND name = ? AND deleted IS NULL"
        return next(iter(self._run(sql, visitor, name)), None)

    def request_for(self, visitor: str, text: str) -> dict[str, Any] | None:
        """Return the request that made the visitor's picture with this parameters text, if there is such a picture."""
        sql = "SELECT request FROM pictures JOIN jobs ON jobs.id = job WHERE pictures.visitor = ? AND text = ? LIMIT 1"
        rows = self._run(sql, visitor, text.encode(errors="replace").decode())
        return json.loads(rows[0]["request"]) if rows else None

    def delete(self, visitor: str, name: str) -> None:
        sql = "UPDATE pictures SET deleted = ? WHERE visitor = ? AND name = ? AND deleted IS NULL"
        self._run(sql, time.time(), visitor, name)

    def undelete(self, visitor: str, name: str) -> None:
        self._run("UPDATE pictures SET deleted = NULL WHERE visitor = ? AND name = ?", visitor, name)

    def deleted_names(self, visitor: str) -> list[str]:
        """Return the pictures that can be brought back, in the order of their deletion."""
        sql = "SELECT name FROM pictures WHERE visitor = ? AND deleted > ? ORDER BY deleted"
        return [row["name"] for row in self._run(sql, visitor, time.time() - UNDO_SECONDS)]

    def used_bytes(self) -> int:
        """Return the size of all visitors' pictures, and of the requests behind them. Deleted pictures don't count."""
        return self._run(
            "SELECT (SELECT total(bytes) FROM pictures WHERE deleted IS NULL) + total(bytes) AS bytes FROM jobs "
            "WHERE outcome = '' OR id IN (SELECT job FROM pictures WHERE deleted IS NULL)"
        )[0]["bytes"]

    def purge(self) -> None:
        """Remove the pictures that were deleted too long ago for an undo, and the jobs that nothing refers to."""
        with self._transaction() as database:
            sql = "SELECT name FROM pictures WHERE deleted <= ?"
            for (name,) in database.execute(sql, (time.time() - UNDO_SECONDS,)).fetchall():
                database.execute("DELETE FROM pictures WHERE name = ?", (name,))
                (self.picture_folder / name).unlink(missing_ok=True)
            unused = "outcome != '' AND id NOT IN (SELECT job FROM pictures)"
            database.execute(f"UPDATE jobs SET request = '{{}}', bytes = 0 WHERE bytes > 0 AND {unused}")
            database.execute(
                f"DELETE FROM jobs WHERE {unused} AND {_ENDED_JOBS_KEPT} <= "
                "(SELECT count(*) FROM jobs AS later WHERE later.visitor = jobs.visitor AND later.id > jobs.id)"
            )

    def _try_lock(self, server: int) -> BaseFileLock | None:
        """Take a server number's lock, unless a running server holds it."""
        lock = FileLock(self._folder / f"server-{server}.lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return None
        return lock

    def _adopt_jobs(self) -> None:
        """Take over the unfinished jobs of every server that has stopped."""
        for row in self._run("SELECT DISTINCT server FROM jobs WHERE outcome = ''"):
            if lock := self._try_lock(row["server"]):
                self._run("UPDATE jobs SET server = ? WHERE server = ? AND outcome = ''", self._server, row["server"])
                lock.release()

    def _forget_missing_files(self) -> None:
        """The server's owner may make room by removing files from the folder."""
        with self._transaction() as database:
            names = database.execute("SELECT name FROM pictures").fetchall()
            missing = [(name,) for (name,) in names if not (self.picture_folder / name).exists()]
            database.executemany("DELETE FROM pictures WHERE name = ?", missing)

    def _run(self, sql: str, *values: Any) -> list[dict[str, Any]]:
        with self._transaction() as database:
            return [dict(row) for row in database.execute(sql, values)]

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._database:
                yield self._database
        except (OSError, sqlite3.Error) as error:
            raise SdgraphError(f"the server can't use its disk: {getattr(error, 'strerror', None) or error}") from error


def _open_database(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=30, check_same_thread=False)
    [version] = database.execute("PRAGMA user_version").fetchone()
    if version > FORMAT:
        database.close()
        raise InputError(f"{path} has format {version}, from a newer sdgraph; upgrade, or choose another --page_dir")
    database.row_factory = sqlite3.Row
    database.execute("PRAGMA secure_delete = ON")  # so that a purged picture's prompt doesn't stay in the file
    database.executescript(_SCHEMA)
    return database
