"""Databases on the PostgreSQL server that .ci/run starts."""

import os
import secrets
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


def files_with(text, folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return [path for path in files if text.encode() in path.read_bytes()]
