"""Opening a database."""

import asyncio
import json
import runpy
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations
from openai.types import Batch
from sqlalchemy import MetaData, NullPool, Table, create_engine, text
from sqlalchemy.exc import DBAPIError

from tests.support.keys import add_key, bearer, keys
from tests.support.waiting import wait_until
from tests.unit.gateway.fakes import FakeClient, model
from tests.unit.gateway.test_batches import ids, reached
from triton_vllm_client import TritonVLLMError
from triton_vllm_gateway import app
from triton_vllm_gateway.cli import main
from triton_vllm_gateway.store import engines, migrations
from triton_vllm_gateway.store.database import Database
from triton_vllm_gateway.store.tables import METADATA

FIRST = Path(__file__).with_name("revision_0001")


def test_the_migrations_make_the_tables_that_the_code_expects(database):
    with closing(Database(database)) as opened, opened.transaction(writes=False) as db:
        assert (
            compare_metadata(
                MigrationContext.configure(db, opts={"version_table": migrations.VERSION_TABLE}),
                METADATA,
            )
            == []
        )
        assert migrations.is_current(db)


def test_several_may_open_a_new_database_at_once(database):
    def count_keys(_):
        with closing(Database(database)) as opened, opened.transaction(writes=False) as db:
            return db.scalar(text("SELECT count(*) FROM api_keys"))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_keys, range(4))) == [0] * 4


def test_a_newer_releases_database_is_left_alone(database):
    with closing(Database(database)) as opened, opened.transaction(writes=True) as db:
        db.execute(text(f"UPDATE {migrations.VERSION_TABLE} SET version_num = '9999'"))
    with pytest.raises(SystemExit, match="newer release"):
        add_key(database, "ann")


def test_a_file_that_is_no_database_is_named_and_left_alone(tmp_path):
    (file := tmp_path / "keys.txt").write_text("secret\n" * 100)
    with pytest.raises(SystemExit, match=r"keys\.txt: file is not a database"):
        add_key(file, "ann")
    assert file.read_text() == "secret\n" * 100


@pytest.mark.parametrize("url", ["mysql://a:hunter2@b/c", "postgresql://a:hunter2@b:port/c"])
def test_a_bad_url_is_refused_without_its_password(url, capsys):
    with pytest.raises(SystemExit, match="2"):
        keys(url, "list")
    complaint = capsys.readouterr().err
    assert "--database must be" in complaint and "hunter2" not in complaint


def plainly(database):
    """A transaction that migrates nothing."""
    url = (
        database.replace("postgresql:", "postgresql+psycopg:")
        if "://" in database
        else f"sqlite:///{database}"
    )
    return create_engine(url, poolclass=NullPool).begin()


@pytest.mark.parametrize("version", ["f3a9c1", "0001"])
def test_another_applications_migrations_are_left_alone(database, version):
    with plainly(database) as db:
        db.execute(text("CREATE TABLE alembic_version (version_num VARCHAR(32))"))
        db.execute(text(f"INSERT INTO alembic_version VALUES ('{version}')"))
    add_key(database, "ann")
    assert "ann" in keys(database, "list")
    with plainly(database) as db:
        assert db.scalar(text("SELECT version_num FROM alembic_version")) == version


def test_another_applications_table_is_named(database):
    with plainly(database) as db:
        db.execute(text("CREATE TABLE files (name TEXT)"))
    with pytest.raises(SystemExit, match="'files' is another application's"):
        add_key(database, "ann")


@pytest.mark.extended
def test_a_lost_gateway_holds_a_row_in_postgresql_for_only_seconds(postgres):
    add_key(url := postgres.new_database(), "ann")
    change = text("UPDATE api_keys SET weight = 2")

    def gets_through():
        with (
            suppress(DBAPIError),
            closing(Database(url)) as other,
            other.transaction(writes=True) as db,
        ):
            return db.execute(change).rowcount
        return 0

    ended = pytest.raises(DBAPIError, match="idle-in-transaction")
    with closing(Database(url)) as lost, ended, lost.transaction(writes=True) as held:
        held.execute(change)
        assert not gets_through()
        wait_until(gets_through, "the row")


async def test_a_backup_has_what_a_serving_gateway_has_written(tmp_path, start, database):
    gateway, copy = await start(), tmp_path / "copy.db"
    file = (await gateway.upload(b"content")).json()["id"]
    await gateway.ask("/generate", prompt="a")
    usage = (await gateway.get("/usage")).json()
    line = ["backup", str(copy), "--database", database]
    if "://" in database:
        with pytest.raises(SystemExit, match="pg_dump"):
            main(line)
        return
    main(line)
    with pytest.raises(SystemExit, match="exists"):
        main(line)
    assert copy.stat().st_mode & 0o777 == 0o600
    restored = await start("--database", copy)
    assert (await restored.get(f"/v1/files/{file}/content")).content == b"content"
    assert (await restored.get("/usage")).json() == usage and usage["data"]


async def test_a_stop_waits_for_its_usage_or_says_that_it_is_lost(tmp_path, start, monkeypatch):
    monkeypatch.setattr(engines, "_WAIT_SECONDS", 0.05)
    key = bearer(add_key(file := tmp_path / "locked.db", "ann"))
    with closing(sqlite3.connect(file, isolation_level=None)) as lock:
        patient, unlucky = await start("--database", file), await start("--database", file)
        lock.execute("BEGIN IMMEDIATE")
        for gateway in (patient, unlucky):
            await gateway.post("/generate", json={"prompt": "a"}, headers=key)
        with (
            monkeypatch.context() as hurried,
            pytest.raises(TritonVLLMError, match="usage is lost"),
        ):
            hurried.setattr(app, "LAST_WRITES_SECONDS", 0.2)
            await unlucky.stop()
        asyncio.get_running_loop().call_later(0.3, lock.rollback)
        await patient.stop()
        assert lock.execute("SELECT sum(requests) FROM usage").fetchone() == (1,)


async def test_a_database_of_revision_0001_opens_whole(start, database, monkeypatch):
    """`revision_0001` has one that was written then, and what its gateway showed of it."""
    shown = json.loads((FIRST / "shown.json").read_text())
    copy_first_revision(database)
    clock, age = time.time, time.time() - shown["time"]
    monkeypatch.setattr(time, "time", lambda: clock() - age)
    gateway = await start(sdk=FakeClient(model("tiny"), model("vllm_model")))
    gateway.sdk.script = [(go_on := asyncio.Event()).wait, "answer"]
    gateway.headers.update(bearer(shown["key"]))
    assert {path: (await gateway.get(path)).text for path in shown["replies"]} == shown["replies"]

    go_on.set()
    batch = Batch.model_validate((await gateway.get(f"/v1/batches/{shown['unfinished']}")).json())
    batch = await reached(gateway, batch)
    assert await ids(gateway, batch.output_file_id) == [0, 1, 2]

    last = json.loads(shown["replies"][f"/v1/responses/{shown['response']}"])
    await gateway.ask("/v1/responses", input=[], previous_response_id=last["id"])
    await gateway.ask("/v1/responses", input=[{"id": last["output"][0]["id"]}])
    by_id, by_reference = (call["prompt"].messages for call in gateway.sdk.calls[-2:])
    assert (len(by_id), by_id[-1:]) == (4, by_reference) and by_reference == [
        {"role": "assistant", "content": last["output"][0]["content"][0]["text"]}
    ]


def copy_first_revision(database):
    if "://" not in database:
        return shutil.copyfile(FIRST / "gateway.db", database)
    first = create_engine(
        f"sqlite:///file:{FIRST / 'gateway.db'}?immutable=1&uri=true", poolclass=NullPool
    )
    tables = MetaData()
    tables.reflect(first)
    with first.connect() as source, plainly(database) as db:
        revision = runpy.run_path(
            Path(migrations.__file__).parent / "versions/0001_first_tables.py"
        )
        with Operations.context(MigrationContext.configure(db)):
            revision["upgrade"]()
        db.execute(text("CREATE TABLE alembic_version (version_num VARCHAR(32))"))
        for table in tables.sorted_tables:
            for row in source.execute(table.select()):
                db.execute(Table(table.name, MetaData(), autoload_with=db).insert(), row._asdict())
    return None
