"""GET_LOCK answers 1 for a grant, 0 for a refusal, and NULL after an error."""

import contextlib

from tests.support.proxy import Proxy


class _SpoilingProxy(Proxy):
    """Gives GET_LOCK a negative timeout, to which MariaDB answers NULL."""

    spoiling = True
    spoiled = 0

    def _pass_requests(self, link):
        with contextlib.suppress(OSError):
            while packet := link.client.recv(65536):
                if self.spoiling and b"GET_LOCK(" in packet:
                    packet = packet.replace(b"', 0)", b"',-1)")
                    self.spoiled += 1
                link.server.sendall(packet)
        link.sever()


def test_null_from_get_lock_is_no_grant(make_cron, make_database, mariadb):
    url, ran = make_database("mariadb"), []
    with _SpoilingProxy(mariadb.port) as proxy:
        cron = make_cron(proxy.url_for(url))
        cron.hook("job")(ran.append)
        cron.schedule("job", [1])

        assert cron.run_due().busy == ("job",)
        assert proxy.spoiled
        assert not ran
        proxy.spoiling = False
        cron.run_due()
        assert ran == [1]
        cron.close()
