"""URLs as hosts hand them out, against servers with and without TLS."""

import pytest
import sqlalchemy as sa

from scheduler import ConfigurationError, StoreUnavailable
from tests.support.servers import MariaDB

ASK_FOR_TLS = ["ssl-mode=REQUIRED", "sslmode=require", "ssl=true", "useSSL=true", "sslaccept=accept_invalid_certs"]
ASK_TO_VERIFY = ["sslaccept=strict", "ssl-mode=VERIFY_IDENTITY", "tls=true", 'ssl={"rejectUnauthorized":true}']


@pytest.fixture(scope="module")
def tls_only(tmp_path_factory):
    """The URL of a server that refuses plain connections, and the CA of its certificate for 127.0.0.1."""
    import trustme  # It does not load under Wine.

    folder, ca = tmp_path_factory.mktemp("tls"), trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca.pem")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := folder / "server.pem")
    with MariaDB(options=[f"--ssl-cert={pem}", f"--ssl-key={pem}", "--require-secure-transport=ON"]) as server:
        yield server.url, folder / "ca.pem"


def works(cron):
    cron.hook("job")(lambda: None)
    cron.schedule("job")
    return cron.run_due().succeeded == 1


@pytest.mark.parametrize("kind", ["mariadb", "postgresql"])
def test_options_for_other_clients_pools_are_ignored(make_cron, make_database, kind):
    options = "reconnect=true&pgbouncer=true&connection_limit=1&pool_timeout=0&ssl=false"
    more = "&schema=public&prepare_threshold=0" if kind == "postgresql" else ""
    assert works(make_cron(f"{make_database(kind)}?{options}{more}"))


def test_the_scheme_of_rails_is_understood(make_cron, make_database):
    assert works(make_cron(make_database("mariadb").replace("mysql+pymysql", "mysql2")))


@pytest.mark.parametrize("option", [*ASK_FOR_TLS, "ssl_disabled=false&ssl=1", "ssl-mode=DISABLED&ssl=true"])
def test_tls_is_used_when_asked_for(make_cron, tls_only, option):
    assert works(make_cron(f"{tls_only[0]}?{option}"))


def test_tls_can_be_declined(make_cron, tls_only):
    with pytest.raises(StoreUnavailable):
        make_cron(f"{tls_only[0]}?ssl-mode=DISABLED").events()


@pytest.mark.parametrize("option", [*ASK_TO_VERIFY, "ssl_verify_cert=true&ssl_verify_identity=true"])
def test_certificate_and_name_are_checked_when_asked_for(make_cron, tls_only, option):
    url, ca = tls_only
    assert works(make_cron(f"{url}?{option}&ssl-ca={ca}"))
    for wrong in (f"{url}?{option}", f"{url.replace('127.0.0.1', 'localhost')}?{option}&ssl-ca={ca}"):
        with pytest.raises(StoreUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
            make_cron(wrong).events()


def test_a_ca_is_checked_without_the_name_on_request(make_cron, tls_only):
    url, ca = tls_only
    misnamed = f"{url.replace('127.0.0.1', 'localhost')}?ssl_ca={ca}"
    for option in ("ssl-mode=VERIFY_CA", "ssl_verify_identity=false"):
        assert works(make_cron(f"{misnamed}&{option}"))
    with pytest.raises(StoreUnavailable, match="mismatch"):
        make_cron(f"{misnamed}&ssl=true").events()


def test_the_name_is_checked_with_the_systems_cas_too(make_cron, tls_only, monkeypatch):
    url, ca = tls_only
    monkeypatch.setenv("SSL_CERT_FILE", str(ca))
    monkeypatch.setattr("scheduler.store.dialects.pymysql._contexts", {})
    assert works(make_cron(f"{url}?sslaccept=strict"))
    misnamed = url.replace("127.0.0.1", "localhost")
    assert works(make_cron(f"{misnamed}?ssl-mode=VERIFY_CA"))
    with pytest.raises(StoreUnavailable, match="mismatch"):
        make_cron(f"{misnamed}?sslaccept=strict").events()


@pytest.mark.parametrize("kind", ["mariadb", "postgresql"])
def test_a_server_without_tls_is_never_used_in_its_place(make_cron, make_database, kind):
    url = make_database(kind)
    for option in (*ASK_FOR_TLS, *ASK_TO_VERIFY):
        with pytest.raises((ConfigurationError, StoreUnavailable), match=r"asks for TLS|SSL was required"):
            make_cron(f"{url}?{option}").events()


def test_mysqlclient_does_not_fall_back_from_tls_either(make_cron, make_database, tls_only):
    pytest.importorskip("MySQLdb", reason="install mysqlclient")
    assert works(make_cron(tls_only[0].replace("pymysql", "mysqldb") + "?ssl-mode=REQUIRED"))
    with pytest.raises((ConfigurationError, StoreUnavailable), match=r"TLS|SSL"):
        make_cron(make_database("mariadb").replace("pymysql", "mysqldb") + "?ssl-mode=REQUIRED").events()


@pytest.mark.parametrize(
    ("kind", "driver", "option", "message"),
    [
        ("mariadb", "mysql+pymysql", "serverTimezone=UTC", "serverTimezone.*leave it out"),
        ("mariadb", "mysql+pymysql", "ssl=maybe", "ssl=.*write ssl-mode=REQUIRED"),
        ("mariadb", "mysql+pymysql", "ssl-ca=missing.pem", "ssl_ca=missing.pem"),
        ("postgresql", "postgresql+psycopg", "serverTimezone=UTC", "serverTimezone.*leave it out"),
        ("postgresql", "postgresql+psycopg2", "serverTimezone=UTC", "serverTimezone.*leave it out"),
        ("postgresql", "postgresql+psycopg", "sslmode=maybe", "sslmode=.*write sslmode=require"),
        ("postgresql", "postgresql+psycopg", "schema=shop", "options=-csearch_path=NAME in place of schema="),
    ],
)
def test_an_option_that_cannot_be_served_is_named(make_cron, make_database, kind, driver, option, message):
    url = sa.make_url(f"{make_database(kind)}?{option}").set(drivername=driver)
    with pytest.raises(ConfigurationError, match=message) as refusal:
        make_cron(url).events()
    assert f":{url.password}@" not in str(refusal.value)
