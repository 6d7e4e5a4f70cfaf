"""Callers that race for a key, which deadlock on MySQL unless the index of keys comes before the others."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from tests.support.waiting import wait_until
from tests.upgrades.releases import LAST


@pytest.mark.parametrize("server_url", ["mysql"], indirect=True)
@pytest.mark.parametrize("number", [None, LAST])
def test_callers_that_replace_a_new_key_do_not_deadlock(release, number, make_cron, server_url, database_server):
    cron = make_cron(release(number).create_store(server_url) if number else server_url)
    cron.events()
    engine = sa.create_engine(server_url, poolclass=sa.NullPool)

    def save(connection, hours):
        cron.schedule("job", [hours], delay=f"{hours}h", key="k", if_exists="replace", connection=connection)

    def waits():
        """So far. MySQL's count of the current ones can drift."""
        return database_server.admin("SHOW STATUS LIKE 'Innodb_row_lock_waits'")

    before = waits()
    with engine.connect() as slow, ThreadPoolExecutor(1) as pool, engine.connect() as quick:

        @sa.event.listens_for(slow, "before_cursor_execute")
        def overtake(connection, cursor, statement, *rest):
            if statement.startswith("INSERT"):  # The slow caller has found the key free.
                cron.schedule("job", [1], delay="1h", key="k")
                cron.schedule("job", key="k", connection=quick)

        saving = pool.submit(save, slow, 3)
        wait_until(lambda: waits() != before)
        save(quick, 2)
        quick.commit()
        saving.result()
        slow.commit()
    assert [event.args for event in cron.events()] == [[3]]
