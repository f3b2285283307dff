"""How a point is committed, on a REST catalog with and without `transactions/commit`."""

import json

import pytest

from bed import readers
from bed.jobs.sink import assert_mentions
from bed.servers.rest import rest_error
from bed.servers.web import Response, forward
from transactions.shop import LINES, ORDERS, POINTS, Shop, whole

ROUTE = "/transactions/commit"


@pytest.fixture
def shop(sink):
    return Shop(sink)


@pytest.fixture
def front(serve, sink, rest, s3, request):
    """Puts layers before a catalog of the test's own. Returns the proxy, and a client that goes round it."""

    def start(*layers):
        proxy, name = serve(forward(rest.url), *layers), f"points{abs(hash(request.node.name))}"
        sink.frazil.warehouse = None
        sink.configure(catalog={"type": "rest", "uri": proxy.url, "warehouse": name, "properties": s3.properties()})
        return proxy, rest.client(name)

    return start


def ids(catalog, point=None):
    def read(name):
        rows = catalog.load_table(name).scan(snapshot_id=point and point[name]).to_arrow()
        return sorted(rows["id"].to_pylist())

    return read(ORDERS), read(LINES)


def newest_point(catalog):
    rows = readers.rows(catalog.load_table(POINTS).scan().to_arrow(), "point")
    return {row["table"]: row["snapshot_id"] for row in rows}


def listing(endpoints):
    def layer(request, onward):
        answer = onward(request)
        if "/v1/config" not in request.path:
            return answer
        config = json.loads(answer.body)
        config.pop("endpoints", None)
        return Response(200, json.dumps(config | endpoints).encode())

    return layer


def test_all_tables_and_the_point_move_in_one_request(sink, shop, front):
    proxy, catalog = front()
    sink.feed(shop.order(1), shop.order(2))
    [commit] = [request.json() for request in proxy.requests() if request.path.endswith(ROUTE)]
    assert sorted(change["identifier"]["name"] for change in commit["table-changes"]) == ["lines", "orders", "points"]
    assert ids(catalog) == ids(catalog, newest_point(catalog)) == whole(1, 2)


@pytest.mark.parametrize("status", [409, 500, 504])
@pytest.mark.parametrize("lands", [True, False])
def test_an_answer_that_hides_the_outcome(sink, shop, front, status, lands):
    failures = [status]

    def once(request, onward):
        if not (request.path.endswith(ROUTE) and failures):
            return onward(request)
        if lands:
            onward(request)
        return Response(failures.pop(), b"{}")

    _, catalog = front(once)
    sink.configure(defaults={"mode": "append"})
    sink.feed(shop.order(1))
    assert not failures
    assert ids(catalog) == ids(catalog, newest_point(catalog)) == whole(1)


@pytest.mark.parametrize("status", [400, 404])
def test_a_catalog_that_lists_no_routes_and_lacks_this_one(sink, shop, front, status):
    def without(request, onward):
        return (
            rest_error(status, "BadRequestException", "No route for request")
            if ROUTE in request.path
            else onward(request)
        )

    _, catalog = front(without, listing({}))
    assert_mentions(sink.feed(shop.order(1)), "one after another")
    assert ids(catalog, newest_point(catalog)) == whole(1)


@pytest.mark.parametrize("refused", ["orders", "points"])
def test_a_point_that_is_left_half_done_is_finished_by_the_next_run(sink, shop, front, refused):
    refusing = []

    def refuse(request, onward):
        is_refused = request.method == "POST" and request.path.rpartition("/")[2] in refusing
        return Response(403, b"{}") if is_refused else onward(request)

    proxy, catalog = front(refuse, listing({"endpoints": ["GET /v1/{prefix}/namespaces"]}))
    sink.feed(shop.order(1))
    assert_mentions(sink.frazil.call("check", "--from-file", sink.dump).stdout, "not atomic")
    refusing.append(refused)
    sink.feed(shop.order(2), shop.order(3)[:-1], status=1)
    assert ids(catalog) == ([1] if refused == "orders" else [1, 2], whole(1, 2)[1])
    assert ids(catalog, newest_point(catalog)) == whole(1)
    newest_ids = f"SELECT (SELECT max(id) FROM {ORDERS}) AS orders, (SELECT max(id) FROM {LINES}) AS lines"
    printed = sink.frazil.call("sql", newest_ids, "--format", "jsonl").stdout
    assert list(json.loads(printed).values()) == [max(own) for own in whole(1)]
    refusing.clear()
    sink.feed()
    assert ids(catalog) == ids(catalog, newest_point(catalog)) == whole(1, 2)
    assert list(catalog.load_table(ORDERS).refs()) == ["main"]
    assert not [request for request in proxy.requests() if ROUTE in request.path]
