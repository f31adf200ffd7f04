"""Opening a database."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from tests.support.keys import add_key, keys
from triton_vllm_gateway.store import migrations
from triton_vllm_gateway.store.database import Database
from triton_vllm_gateway.store.tables import METADATA


def test_the_migrations_make_the_tables_that_the_code_expects(database):
    with closing(Database(database)) as opened, opened.transaction(writes=False) as db:
        assert compare_metadata(MigrationContext.configure(db), METADATA) == []
        assert migrations.is_current(db)


def test_several_may_open_a_new_database_at_once(database):
    def count_keys(_):
        with closing(Database(database)) as opened, opened.transaction(writes=False) as db:
            return db.scalar(text("SELECT count(*) FROM api_keys"))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_keys, range(4))) == [0] * 4


def test_a_newer_releases_database_is_left_alone(database):
    with closing(Database(database)) as opened, opened.transaction(writes=True) as db:
        db.execute(text("UPDATE alembic_version SET version_num = '9999'"))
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
