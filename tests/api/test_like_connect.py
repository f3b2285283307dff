"""One series of calls goes to a Kafka Connect worker and to Frazil, and must get the same statuses and shapes."""

import re

from bed.servers import connect_cluster

# Connect leaves these null where it has nothing to say.
OPTIONAL_TEXT = {"default_value", "documentation", "group", "value", "version"}


def shape(value, key=None):
    """The names and types, without the values. A list has the distinct shapes of its items."""
    if isinstance(value, dict):
        if key == "config":
            return {"*": sorted({shape(item) for item in value.values()})}
        return {name: shape(item, name) for name, item in sorted(value.items())}
    if isinstance(value, list) and key not in ("errors", "recommended_values", "dependents"):
        return sorted({repr(shape(item)) for item in value})
    return "str" if value is None and key in OPTIONAL_TEXT else type(value).__name__


class Series:
    def __init__(self, server, clicks, config):
        self.server, self.clicks, self.config = server, clicks, config
        self.plugin = f"/connector-plugins/{config['connector.class']}"
        self.answers = []

    def ask(self, method, path, body=None, headers=None, outline=shape):
        def settled():
            """Connect turns requests away while its workers rebalance."""
            answer = self.server.ask(method, path.replace("PLUGIN", self.plugin), body, headers)
            return None if answer.status in (409, 500) and re.search(b"rebalanc|stale", answer.body) else answer

        response = self.server.process.wait_until(settled, "the end of a rebalance")
        content = response.json() if response.body else None
        if response.status >= 400:
            assert content["error_code"] == response.status
            outline = shape
        self.answers.append((method, path, response.status, "location" in response.headers, outline(content)))

    def edit(self, method, path, body):
        """Whether the answer lists tasks yet is a race, in Connect too."""
        self.ask(method, path, body, outline=lambda info: shape({**info, "tasks": type(info["tasks"])}))

    def settle(self, *states):
        self.server.wait_for_states("twin", *states)

    def run(self):
        for part in (self.worker, self.unknown, self.refused, self.running, self.steered, self.failed, self.deleted):
            part()
        return self.answers

    def worker(self):
        for path in ("/", "/health", "/connectors", "/connectors/", "/connectors?expand=status", "/nowhere"):
            self.ask("GET", path)
        self.ask("GET", "/connector-plugins")
        self.ask("GET", "/connector-plugins/Nothing/config")
        self.ask("GET", "PLUGIN/config")
        self.ask("DELETE", "/connectors")

    def unknown(self):
        for path in ("", "/config", "/status", "/tasks", "/tasks/0/status", "/topics", "/offsets"):
            self.ask("GET", f"/connectors/twin{path}")
        for path in ("pause", "resume", "stop", "topics/reset"):
            self.ask("PUT", f"/connectors/twin/{path}")
        for path in ("restart", "restart?includeTasks=true", "tasks/0/restart"):
            self.ask("POST", f"/connectors/twin/{path}")
        self.ask("PATCH", "/connectors/twin/config", {"tasks.max": "1"})
        self.ask("DELETE", "/connectors/twin")

    def refused(self):
        def verdict(content):
            return shape(content), content["error_count"] > 0

        named = {**self.config, "name": "twin"}
        for config in (named, {**named, "errors.tolerance": "some"}, self.config):
            self.ask("PUT", "PLUGIN/config/validate", config, outline=verdict)
        self.ask("PUT", "PLUGIN/config/validate", {**named, "connector.class": "org.example.Other"})
        self.ask("POST", "/connectors", {"name": "twin", "config": {**self.config, "errors.tolerance": "some"}})
        self.ask("POST", "/connectors", {"name": "twin", "config": {"topics": "t"}})
        self.ask("POST", "/connectors", {"config": self.config})
        self.ask("POST", "/connectors", b"name=twin", {"content-type": "text/plain"})
        self.ask("PUT", "/connectors/other/config", named)

    def running(self):
        self.clicks.send(10)
        self.edit("POST", "/connectors", {"name": "twin", "config": self.config})
        self.settle("RUNNING", "RUNNING")
        self.server.wait_for_offsets("twin", self.clicks.ends())
        self.server.process.wait_until(
            lambda: self.server.call("GET", "/connectors/twin/topics")["twin"]["topics"], "the topic to be listed"
        )
        self.ask("POST", "/connectors", {"name": "twin", "config": self.config})
        for query in ("", "?expand=status", "?expand=info&expand=status", "?expand=nothing"):
            self.ask("GET", f"/connectors{query}")
        for path in ("", "/status", "/tasks", "/tasks/0/status", "/tasks/7/status", "/topics", "/offsets"):
            self.ask("GET", f"/connectors/twin{path}")
        self.ask("GET", "/connectors/twin/config", outline=lambda config: config == {**self.config, "name": "twin"})
        self.ask("DELETE", "/connectors/twin/offsets")

    def steered(self):
        for verb, states in (("pause", ["PAUSED"] * 2), ("stop", ["STOPPED"]), ("resume", ["RUNNING"] * 2)):
            self.ask("PUT", f"/connectors/twin/{verb}")
            self.settle(*states)
            self.ask("GET", "/connectors/twin/status")
        for path in ("restart", "restart?includeTasks=true", "restart?onlyFailed=true", "tasks/0/restart"):
            self.ask("POST", f"/connectors/twin/{path}")
            self.settle("RUNNING", "RUNNING")
        self.ask("POST", "/connectors/twin/tasks/7/restart")
        self.edit("PUT", "/connectors/twin/config", {**self.config, "tasks.max": 2})
        self.settle("RUNNING", "RUNNING")
        self.edit("PATCH", "/connectors/twin/config", {"tasks.max": None})
        self.settle("RUNNING", "RUNNING")

    def failed(self):
        self.clicks.send_junk()
        self.settle("RUNNING", "FAILED")
        self.ask("GET", "/connectors/twin/status")
        self.ask("GET", "/connectors/twin/tasks/0/status")

    def deleted(self):
        self.ask("DELETE", "/connectors/twin")
        self.settle()
        self.ask("GET", "/connectors/twin")
        self.edit("POST", "/connectors", {"name": "idle", "config": self.config, "initial_state": "STOPPED"})
        self.server.wait_for_states("idle", "STOPPED")
        self.ask("GET", "/connectors/idle")
        self.edit("PUT", "/connectors/new/config", self.config)


def test_frazil_answers_as_connect_does(kafka, serve, new_clicks, tmp_path):
    clicks = new_clicks()
    with connect_cluster.start(tmp_path / "connect", kafka) as connect:
        theirs = Series(connect, clicks, {"connector.class": connect_cluster.SINK, "topics": clicks.topic}).run()

    clicks = new_clicks()
    ours = Series(serve(), clicks, clicks.config).run()

    assert [pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]] == []
    assert {status for _, _, status, _, _ in theirs} == {200, 201, 202, 204, 400, 404, 405, 409, 415}
