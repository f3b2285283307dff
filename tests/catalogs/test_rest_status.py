"""What Frazil makes of each status code that the REST specification lists."""

import pytest

from bed.servers.faults import Rival, always, first_attempts
from bed.servers.rest import adds_snapshot, current_snapshot_only, is_commit, is_creation, rest_error
from bed.servers.web import HANG_UP, Response
from bed.sources.orders import assert_same_rows

REFUSALS = {
    "409": rest_error(409, "CommitFailedException"),
    "429": rest_error(429, "TooManyRequestsException", retry_after="0"),
    "500": rest_error(500, "CommitStateUnknownException"),
    "503": rest_error(503, "SlowDownException"),
}
UNKNOWN_OUTCOMES = {
    "500": rest_error(500, "CommitStateUnknownException"),
    "502": Response(502, b"<html>Bad Gateway</html>"),
    # The specification lets a client assume that nothing happened only if a 503 comes with Retry-After.
    "503": rest_error(503, "SlowDownException"),
    "504": rest_error(504, "CommitStateUnknownException"),
    "no answer": HANG_UP,
}


def assert_survives(shop, proxy, fault):
    shop.sync(2)
    assert any(response is fault for _, response in proxy.log)
    shop.assert_exact()
    shop.assert_logged_once()


@pytest.mark.parametrize("fault", REFUSALS.values(), ids=REFUSALS)
def test_a_commit_that_did_not_land_is_made_again(shop, front, fault):
    assert_survives(shop, front(first_attempts(is_commit, fault)), fault)


@pytest.mark.parametrize("fault", UNKNOWN_OUTCOMES.values(), ids=UNKNOWN_OUTCOMES)
def test_a_commit_that_landed_unconfirmed_keeps_its_files_and_is_not_repeated(shop, front, fault):
    assert_survives(shop, front(first_attempts(adds_snapshot, fault, lands=True)), fault)


def test_an_append_that_landed_but_answered_504_is_not_repeated(shop, front):
    proxy = front(first_attempts(adds_snapshot, UNKNOWN_OUTCOMES["504"], lands=True))
    shop.frazil.configure(defaults={"mode": "append"})
    shop.sync(3)
    assert proxy.requests(504)
    assert len(shop.load().scan().to_arrow()) == sum(bool(envelope) for log in shop.events for _, envelope in log)


def test_a_commit_that_lands_after_its_504_is_not_repeated(shop, front):
    held = []

    def land_late(request, onward):
        if adds_snapshot(request) and not held:
            held.append(request)
            return UNKNOWN_OUTCOMES["504"]
        if adds_snapshot(request) and len(held) == 1:
            held.append(onward(held[0]))
        return onward(request)

    front(land_late)
    shop.frazil.configure(defaults={"mode": "append"})
    shop.sync()
    assert held[1].status == 200
    assert len(shop.load().scan().to_arrow()) == sum(shop.ends().values())


@pytest.mark.parametrize("status", ["429", "503"])
def test_reads_are_retried(shop, front, status):
    fault = REFUSALS[status]
    assert_survives(shop, front(first_attempts(lambda request: request.method == "GET", fault)), fault)


@pytest.mark.parametrize(
    "fault", [rest_error(409, "AlreadyExistsException"), UNKNOWN_OUTCOMES["504"]], ids=["409", "504"]
)
def test_a_table_that_turns_out_to_exist_is_loaded(shop, front, fault):
    assert_survives(shop, front(first_attempts(is_creation, fault, lands=True)), fault)


def test_a_real_conflict_keeps_the_other_writers_row(shop, front):
    proxy = front()
    shop.sync()
    rival = Rival(shop, lambda request: adds_snapshot(request) and request.path.endswith("/tables/orders"))
    proxy.layers.append(rival)
    shop.sync()

    assert any(b"Requirement failed" in response.body for _, response in proxy.log)
    assert_same_rows(shop.load().scan().to_arrow(), rival.expected())


def test_every_snapshot_asserts_the_table_and_its_parent(shop, front):
    proxy = front()
    shop.sync(2)
    commits = [request.json() for request in proxy.requests() if adds_snapshot(request)]
    assert commits
    for commit in commits:
        assert {"assert-table-uuid", "assert-ref-snapshot-id"} <= {check["type"] for check in commit["requirements"]}


@pytest.mark.parametrize("status", [400, 401, 403])
def test_a_final_refusal_stops_the_run_with_the_catalogs_words(shop, front, status):
    proxy = front(always(adds_snapshot, rest_error(status, "Refusal", "the catalog's own explanation")))
    shop.change()
    assert "the catalog's own explanation" in shop.run(status=1)

    proxy.layers.clear()
    shop.run()
    shop.assert_exact()


def test_a_catalog_that_shows_only_the_current_snapshot(shop, front):
    proxy = front(current_snapshot_only)
    shop.sync(2)
    proxy.layers.append(
        rival := Rival(shop, lambda request: adds_snapshot(request) and request.path.endswith("/orders"))
    )
    shop.sync(2)
    assert_same_rows(shop.load().scan().to_arrow(), rival.expected())
    shop.assert_logged_once()
