"""Who may read and change things, what a posted configuration may read, and what is never shown."""

import json
import stat

import pytest

from bed.api import EVERY_ADDRESS, SINK
from bed.servers.web import basic

TOKEN = "a-token-of-some-length"
VALIDATE = f"/connector-plugins/{SINK}/config/validate"
READINGS = ("/", "/connectors", "/connector-plugins", "/status", "/ui", "/ui/page.js")
PROBES = ("/healthz", "/readyz", "/health", "/metrics")
CAUSE = b"the connectors' topic"
CLOSED = pytest.mark.parametrize(
    "options", [{"host": EVERY_ADDRESS}, {"token": TOKEN}], ids=["beyond loopback", "with a token set"]
)


def errors(worker, config):
    verdict = worker.call("PUT", VALIDATE, {"name": "checked", **config})
    return {entry["value"]["name"] for entry in verdict["configs"] if entry["value"]["errors"]}


def assert_asks_for_the_token(worker, requests, body=None):
    for method, path in requests:
        response = worker.ask_without_token(method, path, body)
        assert response.status == 401, (method, path)
        assert response.headers["www-authenticate"].startswith("Basic ")


def test_by_default_every_change_needs_the_token_and_reading_on_loopback_does_not(serve, clicks):
    worker, path = serve(), f"/connectors/{clicks.name}"
    worker.call("PUT", f"{path}/config", clicks.config)
    worker.wait_for_states(clicks.name, "RUNNING", "RUNNING")
    changes = [("POST", "/connectors"), ("PUT", VALIDATE), ("DELETE", path), ("PATCH", f"{path}/config")]
    changes += [("PUT", f"{path}/{end}") for end in ("config", "pause", "pause/", "resume", "stop", "topics/reset")]
    changes += [("POST", f"{path}/restart"), ("POST", f"{path}/tasks/0/restart"), ("DELETE", f"{path}/offsets")]
    assert_asks_for_the_token(worker, changes, clicks.config)
    assert worker.states(clicks.name) == ["RUNNING", "RUNNING"]
    assert {worker.ask_without_token("GET", each).status for each in (*READINGS, f"{path}/status")} == {200}


def test_a_run_cannot_be_stopped_without_the_token(feed, start):
    worker, path = start("run"), f"/connectors/{feed.group}/stop"
    assert_asks_for_the_token(worker, [("PUT", path)])
    worker.wait_for_states(feed.group, "RUNNING", "RUNNING")
    worker.call("PUT", path)
    worker.wait_for_states(feed.group, "STOPPED")


@pytest.mark.parametrize("api", [{}, {"token": TOKEN}], ids=["made", "set"])
def test_the_token_counts_as_bearer_or_as_any_users_password(serve, clicks, api):
    worker = serve(**api)

    def put(authorization):
        headers = {"authorization": authorization}
        return worker.ask_without_token("PUT", f"/connectors/{clicks.name}/config", clicks.config, headers).status

    token = worker.token()
    assert {put(wrong) for wrong in ("", "Bearer ", "Bearer wrong", basic(token, "wrong"), basic("", ""))} == {401}
    assert worker.call("GET", "/connectors") == []
    assert [put(right) for right in (f"Bearer {token}", basic("anyone", token), basic("", token))] == [201, 200, 200]
    assert worker.token_file.exists() == (not api)


def test_the_token_is_made_for_its_owner_alone_and_outlives_a_restart(serve):
    first = serve()
    [token] = first.token_file.read_text().splitlines()
    assert len(token) >= 16
    assert stat.S_IMODE(first.token_file.stat().st_mode) == 0o600
    assert str(first.token_file) in first.process.output()
    assert first.process.stop() == 0

    second = serve()
    assert second.token() == token
    assert second.ask("DELETE", "/connectors/none").status == 404
    assert token not in first.process.output() + second.process.output()


def test_a_token_that_others_may_read_is_replaced(serve, frazil):
    frazil.state_dir.mkdir()
    (frazil.state_dir / "api-token").write_text(f"{TOKEN}\n")
    (frazil.state_dir / "api-token").chmod(0o644)
    worker = serve()
    assert worker.ask("DELETE", "/connectors/none", None, {"authorization": f"Bearer {TOKEN}"}).status == 401
    assert worker.ask("DELETE", "/connectors/none").status == 404
    assert stat.S_IMODE(worker.token_file.stat().st_mode) == 0o600


def test_without_a_place_for_the_token_serve_fails(frazil, dead_address):
    frazil.state_dir.write_text("not a directory")
    done = frazil.call("serve", "--brokers", dead_address, "--listen", "0", status=None, timeout=60)
    assert done.returncode != 0
    assert str(frazil.state_dir) in done.stderr


def test_without_a_place_for_the_token_a_run_goes_on_and_takes_no_orders(feed, frazil, start):
    frazil.state_dir.write_text("not a directory")
    feed.send(feed.orders.snapshot(5))
    worker = start("run")
    worker.wait_for_offsets(feed.group, feed.ends())
    for headers in ({}, {"authorization": "Bearer "}, {"authorization": basic("", "")}):
        assert worker.ask_without_token("PUT", f"/connectors/{feed.group}/stop", None, headers).status == 401


def test_no_setting_turns_the_token_off(frazil):
    assert "unauthenticated" in frazil.call("status", "--set", "api.unauthenticated=true", status=2).stderr


@CLOSED
def test_reading_needs_the_token_apart_from_probes_and_metrics(serve, options):
    worker = serve(**options)
    assert_asks_for_the_token(worker, [(method, path) for method in ("GET", "HEAD") for path in READINGS])
    assert {worker.ask("GET", path).status for path in READINGS} == {200}
    assert {worker.ask_without_token("GET", path).status for path in PROBES} == {200}


@CLOSED
def test_the_probes_give_causes_only_to_the_tokens_holder(frazil, start, dead_address, options):
    if "token" in options:
        frazil.configure(api=options)
    worker = start("serve", "--brokers", dead_address, **options)
    for path in ("/readyz", "/health"):
        worker.process.wait_until(lambda path=path: CAUSE in worker.ask("GET", path).body, "the cause")
        bare = worker.ask_without_token("GET", path)
        assert bare.status == 503
        assert CAUSE not in bare.body
        assert dead_address.encode() not in bare.body


def test_other_sites_and_other_names_are_refused(serve, clicks):
    worker = serve(hosts=["lake.example"])
    body = {"name": clicks.name, "config": clicks.config}
    for headers in ({"origin": "https://other.example"}, {"sec-fetch-site": "cross-site"}, {"host": "other.example"}):
        assert worker.ask("POST", "/connectors", body, headers).status == 403
        assert worker.ask("GET", "/connectors", None, headers).status == 403
    assert worker.ask("GET", "/connectors", None, {"host": "lake.example:8083"}).json() == []


def test_bad_bodies_get_errors_in_connects_form(serve, clicks):
    worker = serve()
    bodies = [
        (b"{", 400),
        ([], 400),
        ({"name": "a", "config": {"topics": ["t"]}}, 400),
        ({"name": "a\nb", "config": clicks.config}, 400),
        ({"name": "a", "config": clicks.config, "initial_state": "ASLEEP"}, 400),
        ({"name": "a", "config": {"topics": "t" * (256 << 10)}}, 413),
    ]
    for body, status in bodies:
        response = worker.ask("POST", "/connectors", body)
        assert (response.status, response.json()["error_code"]) == (status, status)
    assert worker.ask("PUT", "/connectors/%20a/config", clicks.config).status == 400
    assert errors(worker, {**clicks.config, "iceberg.tabels": "a.b"}) == {"iceberg.tabels"}
    assert worker.call("GET", "/connectors") == []


def test_a_posted_configuration_reads_only_what_is_allowed(serve, clicks, frazil, tmp_path):
    allowed = tmp_path / "allowed"
    allowed.mkdir()
    for directory in (allowed, tmp_path):
        (directory / "values").write_text("topic=t\n")
    (allowed / "link").symlink_to(tmp_path / "values")
    frazil.env |= {"SHOP_TOPIC": "t", "OTHER_TOPIC": "t"}
    worker = serve(allow_env=["SHOP_*"], allow_files=[allowed])

    for reference in ("env:SHOP_TOPIC", f"file:{allowed}/values:topic"):
        assert errors(worker, {**clicks.config, "topics": f"${{{reference}}}"}) == set()
    for reference in ("env:OTHER_TOPIC", *(f"file:{allowed}/{name}:topic" for name in ("../values", "link"))):
        config = {**clicks.config, "topics": f"${{{reference}}}"}
        assert "topics" in errors(worker, config)
        assert worker.ask("PUT", "/connectors/refused/config", config).status == 400


def test_no_route_shows_a_secret_and_an_edit_keeps_it(serve, clicks, frazil, kafka, config_topic, dead_address):
    frazil.env["SHOP_KEY"] = "from-the-environment"
    secrets = {
        "iceberg.catalog.s3.access-key-id": "${env:SHOP_KEY}",
        "iceberg.catalog.s3.secret-access-key": "written-in-place",
        "iceberg.catalog.uri": f"postgres://lake:inside-a-url@{dead_address}/lake",
    }
    worker, path = serve(allow_env=["SHOP_KEY"]), f"/connectors/{clicks.name}"
    shown = [worker.call("PUT", f"{path}/config", clicks.config | secrets)]
    worker.process.wait_until(lambda: b"catalog" in worker.ask("GET", "/readyz").body, "the catalog's failure")
    shown.append(worker.call("PUT", VALIDATE, clicks.config | secrets))
    paths = [path, f"{path}/config", f"{path}/tasks", "/connectors?expand=info&expand=status", "/status", "/readyz"]
    text = json.dumps(shown) + "".join(worker.ask("GET", path).body.decode() for path in paths)
    for secret in ("from-the-environment", "written-in-place", "inside-a-url"):
        assert secret not in text + worker.process.output()

    worker.call("PUT", f"{path}/config", worker.call("GET", f"{path}/config") | {"tasks.max": "2"})
    stored = json.loads(kafka.read(config_topic)[-1].value())
    assert stored == clicks.config | secrets | {"tasks.max": "2", "name": clicks.name}
