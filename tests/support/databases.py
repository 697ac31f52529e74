"""Databases to test with: SQLite files, and ones on the PostgreSQL server that .ci/run starts."""

import os
import secrets
import socket
import sqlite3
import threading
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest


def new_database(*, by_socket=False):
    """Its URL. A Unix socket also reaches it from another network namespace."""
    import psycopg

    server = os.environ.get("TPUEXP_TEST_POSTGRES")
    if not server:
        pytest.skip("TPUEXP_TEST_POSTGRES does not name a server")
    name, parts = f"test_{secrets.token_hex(4)}", urlsplit(server)
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        if not by_socket:
            return parts._replace(path=f"/{name}").geturl()
        (folders,) = connection.execute("SHOW unix_socket_directories").fetchone()
    place = f"host={folders.split(',')[0]}&port={parts.port or 5432}"
    return f"postgresql://{parts.username}:{parts.password}@/{name}?{place}"


def run_sql(url, *statements):
    """Run them in PostgreSQL, and return the rows of the last."""
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def sqlite_table(file, columns, rows):
    """Write the rows to a new table `t`, and return the file's URL."""
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("DROP TABLE IF EXISTS t")
        connection.execute(f"CREATE TABLE t ({columns})")
        connection.executemany(f"INSERT INTO t VALUES ({', '.join('?' * len(rows[0]))})", rows)
    return f"sqlite:///{file}"


@contextmanager
def cutting_proxy(url, *, after, times):
    """Yield a URL of the same database, which cuts the first connections to pass `after` bytes."""
    parts, cuts = urlsplit(url), iter([True] * times)

    def copy(source, target):
        sent = 0
        with suppress(OSError):
            while (sent < after or not next(cuts, False)) and (content := source.recv(65536)):
                target.sendall(content)
                sent += len(content)
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()

    def accept():
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                server = socket.create_connection((parts.hostname, parts.port))
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=copy, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield url.replace(f":{parts.port}/", f":{listener.getsockname()[1]}/")
        listener.shutdown(socket.SHUT_RDWR)


def files_with(text, folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return [path for path in files if text.encode() in path.read_bytes()]
