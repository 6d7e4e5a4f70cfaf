"""Real servers, behind a proxy that makes them answer as some hosted ones do."""

import re

import pytest
import sqlalchemy as sa

from scheduler import ConfigurationError, StoreUnavailable


@pytest.fixture
def behind_made_up_pids(make_database, make_proxy):
    """Returns the URL for a host's name. With hostaddr=, the driver connects to loopback and looks no name up."""
    url = make_database("postgresql")
    proxy = make_proxy(url)
    proxy.rewrite = lambda answer: re.sub(rb"(?s)(K\0\0\0\x0c)....", b"\\1\x7f\x01\x02\x03", answer)
    options = {"hostaddr": "127.0.0.1", "sslmode": "disable", "gssencmode": "disable"}
    return lambda host: sa.make_url(proxy.url_for(url)).set(host=host).update_query_dict(options)


def runs(cron):
    cron.hook("job")(lambda: None)
    cron.schedule("job", key="one")
    return cron.run_due().succeeded == 1


@pytest.mark.slow
def test_neons_direct_endpoint_needs_no_setting(behind_made_up_pids, make_cron):
    assert runs(make_cron(behind_made_up_pids("ep-shop-1.eu-central-1.aws.neon.tech")))


@pytest.mark.slow
@pytest.mark.parametrize("host", ["ep-shop-1-pooler.eu-central-1.aws.neon.tech", "127.0.0.1"])
def test_behind_any_other_proxy_the_only_advice_is_one_that_works(behind_made_up_pids, make_cron, host):
    with pytest.raises(ConfigurationError, match='set lock="lease"') as refusal:
        runs(make_cron(behind_made_up_pids(host)))
    assert "direct URL" not in str(refusal.value)
    assert runs(make_cron(behind_made_up_pids(host), lock="lease"))


def test_tidb_is_refused_by_name_before_any_table_is_made(make_database, make_proxy, make_cron):
    url = make_database("mariadb")
    proxy = make_proxy(url)
    proxy.rewrite = lambda answer: re.sub(rb"-MariaDB-....", b"-MariaDB-TiDB", answer)
    with pytest.raises(ConfigurationError, match="TiDB"):
        make_cron(proxy.url_for(url), lock="lease").schedule("job")
    assert sa.inspect(sa.create_engine(url, poolclass=sa.NullPool)).get_table_names() == []


@pytest.mark.parametrize("warm", [False, True], ids=["a new connection", "one in use"])
def test_a_connection_that_answers_nonsense_is_dropped(make_database, make_proxy, make_cron, warm):
    url = make_database("mariadb")
    proxy = make_proxy(url)
    cron = make_cron(proxy.url_for(url))
    if warm:
        cron.schedule("job")
    proxy.rewrite = lambda answer: re.sub(rb"(?s)\x03def..", b"\xfb" * 6, answer)  # Each column's description.
    with pytest.raises(StoreUnavailable, match="its answer could not be read"):
        cron.events()
    proxy.rewrite = lambda answer: answer
    assert len(cron.events()) == warm
