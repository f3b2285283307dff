"""The files of docker/, checked with their formats' own tools and against the binary. No image is built or run."""

import json
import re
import subprocess

import kubernetes_validate
import psycopg
import pytest
import yaml

from bed.api import EVERY_ADDRESS
from bed.cache import CHECKOUT
from bed.install import conda
from bed.servers import prometheus

DOCKER = CHECKOUT / "docker"
MONITORING = DOCKER / "monitoring"
COMPOSE = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]
MANIFESTS = {
    each["metadata"]["name"] if each["kind"] == "Job" else each["kind"]: each
    for path in sorted(DOCKER.glob("kubernetes/*.yaml"))
    for each in yaml.safe_load_all(path.read_text())
}
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
# For each alert, series that raise it and series that do not.
CASES = {
    "FrazilAbsent": ({"other": "1+0x90"}, {"frazil_info": "1+0x90"}),
    "FrazilConnectorFailed": (
        {'frazil_connector_state{state="failed"}': "1+0x90"},
        {'frazil_connector_state{state="failed"}': "0+0x90", 'frazil_connector_state{state="paused"}': "1+0x90"},
    ),
    "FrazilTableStuck": (
        {'frazil_table_state{state="stuck"}': "1+0x90"},
        {'frazil_table_state{state="stuck"}': "0+0x75 1+0x15"},
    ),
    "FrazilNotReady": ({"frazil_ready": "0+0x90"}, {"frazil_ready": "1+0x90"}),
    "FrazilTableBehind": (
        {
            'frazil_lag_seconds{connector="c"}': "0+60x90",
            'frazil_connector_state{connector="c",state="paused"}': "0x90",
        },
        {
            'frazil_lag_seconds{connector="c"}': "0+60x90",
            'frazil_connector_state{connector="c",state="paused"}': "1x90",
        },
    ),
    "FrazilTableStale": (
        {'frazil_table_staleness_seconds{connector="c",table="t"}': "0+60x90"},
        {'frazil_table_staleness_seconds{connector="c",table="t"}': "10x90", "frazil_freshness_seconds": "0+60x90"},
    ),
    "FrazilReloadFailed": ({"frazil_config_reload_failed": "1x90"}, {"frazil_config_reload_failed": "1x70 0x20"}),
    "FrazilTopicMissing": ({"frazil_missing_topics": "1x90"}, {"frazil_missing_topics": "1x70 0x20"}),
    "FrazilDeadLetters": ({"frazil_dead_letters_total": "0+0x75 1+0x15"}, {"frazil_dead_letters_total": "7+0x90"}),
    "FrazilDeleteFilesPileUp": (
        {"frazil_delete_files": "500+0x90", "frazil_data_files": "10+0x90"},
        {"frazil_delete_files": "500+0x90", "frazil_data_files": "500+0x90"},
    ),
    "FrazilMemoryHigh": (
        {"frazil_memory_resident_bytes": "20+0x90", 'frazil_memory_limit_bytes{connector="c"}': "10+0x90"},
        {"frazil_memory_resident_bytes": "11+0x90", 'frazil_memory_limit_bytes{connector="c"}': "10+0x90"},
    ),
}


def check(*command):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def promtool():
    return prometheus.program("promtool")


def test_the_dockerfile_is_clean_and_copies_what_is_there():
    check("hadolint", DOCKER / "Dockerfile")
    text = (DOCKER / "Dockerfile").read_text()
    copied = {path for paths in re.findall(r"^COPY ([^-].*) \S+$", text, re.MULTILINE) for path in paths.split()}
    assert copied == set(re.findall(r"^!(.*)", (DOCKER / "Dockerfile.dockerignore").read_text(), re.MULTILINE))
    assert all((CHECKOUT / path).exists() for path in copied)
    assert f'rust-version = "{re.search("FROM rust:([0-9.]+)", text)[1]}"' in (CHECKOUT / "Cargo.toml").read_text()


def test_compose_takes_the_stack_and_its_files_are_there():
    [compose] = [path for path in conda("docker-compose", "5.5.1").rglob("docker-compose") if path.is_file()][:1]
    check(compose, "--file", DOCKER / "compose.yaml", "--profile", "monitoring", "config", "--quiet")
    for service in COMPOSE.values():
        assert all((DOCKER / volume.split(":")[0]).is_file() for volume in service.get("volumes", []))
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))


def test_the_stacks_shop_trades(postgres):
    with psycopg.connect(postgres.uri(postgres.create_database("compose")), autocommit=True) as shop:
        shop.execute((DOCKER / "compose/shop.sql").read_text())
        shop.execute("CALL trade(25)")
        assert shop.execute("SELECT count(*), count(*) FILTER (WHERE status = 'shipped') FROM orders").fetchone() == (
            24,
            5,
        )


def test_the_stacks_settings_run(kafka, frazil, start):
    local = {"catalog.type": "sql", "catalog.uri": "sqlite:catalog.db", "kafka.brokers": kafka.brokers}
    # Other tests have a shop too.
    local |= {"name": "compose", "kafka.topics_regex": "compose"}
    settings = [word for name, value in local.items() for word in ("--set", f"{name}={value}")]
    token = frazil.env["API_TOKEN"] = re.fullmatch(r"\$\{\w+:-(.+)}", COMPOSE["frazil"]["environment"]["API_TOKEN"])[1]
    arguments = [*COMPOSE["frazil"]["command"], "--config", DOCKER / "compose/frazil.toml", *settings]
    worker = start(*arguments, host=EVERY_ADDRESS, token=token)
    worker.wait_for_answer("/readyz")
    [target] = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())["scrape_configs"][0]["static_configs"]
    assert worker.ask_without_token("GET", "/metrics", headers={"host": target["targets"][0]}).status == 200
    assert (worker.ask_without_token("GET", "/ui").status, worker.ask("GET", "/ui").status) == (401, 200)


@pytest.mark.parametrize("kind", MANIFESTS)
def test_kubernetes_schemas_take_the_manifests(kind):
    kubernetes_validate.validate(MANIFESTS[kind], "1.34", strict=True)


def test_the_deployments_command_runs_and_answers_its_probes(kafka, frazil, start, config_topic, tmp_path):
    [container] = MANIFESTS["Deployment"]["spec"]["template"]["spec"]["containers"]
    for name, text in MANIFESTS["ConfigMap"]["data"].items():
        (tmp_path / name).write_text(text)
    token = frazil.env["API_TOKEN"] = "a-token-of-some-length"
    arguments = [word.replace(container["volumeMounts"][0]["mountPath"], str(tmp_path)) for word in container["args"]]
    arguments += ["--brokers", kafka.brokers, "--set", f"api.config_topic={config_topic}"]
    worker = start(*arguments, host=EVERY_ADDRESS, token=token)
    scraped = MANIFESTS["Deployment"]["spec"]["template"]["metadata"]["annotations"]["prometheus.io/path"]
    for path in (*(container[probe]["httpGet"]["path"] for probe in ("livenessProbe", "readinessProbe")), scraped):
        worker.wait_for_answer(path)
        assert worker.ask_without_token("GET", path).status == 200
    assert worker.ask_without_token("DELETE", "/connectors/any").status == 401
    assert worker.ask_without_token("GET", "/connectors").status == 401
    assert worker.call("GET", "/connectors") == []


def test_each_pod_of_the_jobs_runs_its_command(shop, kafka):
    shop.publish_to(kafka)
    shop.change()
    for name in "rebuild", "rebuild-finish", "verify", "maintain":
        job = MANIFESTS[f"frazil-{name}"]["spec"]
        command, _, *flags = job["template"]["spec"]["containers"][0]["args"]
        flags = [flag for flag in flags if not flag.startswith(("--set=catalog.", "--brokers", "--topics"))]
        if "completions" in job:
            assert f"--shard=$(SHARD)/{job['completions']}" in flags
        for index in range(job.get("completions", 1)):
            shop.frazil.call(command, shop.table, *(flag.replace("$(SHARD)", str(index)) for flag in flags))
    shop.assert_exact()


def test_prometheus_takes_its_settings_and_the_dashboards_queries(promtool, tmp_path):
    check(promtool, "check", "config", MONITORING / "prometheus.yaml")
    queries = [re.sub(r"\[\$__\w+]", "[5m]", target["expr"]) for panel in PANELS for target in panel["targets"]]
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "queries.yaml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    check(promtool, "check", "rules", tmp_path / "queries.yaml")


def check_firing(promtool, directory, alert, *cases):
    """A case is series, and how many alerts of that name they must raise."""
    firing = f'count(ALERTS{{alertname="{alert}",alertstate="firing"}}) or vector(0)'
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {"expr": firing, "eval_time": "80m", "exp_samples": [{"labels": "{}", "value": count}]}
            ],
        }
        for series, count in cases
    ]
    (directory / "cases.yaml").write_text(json.dumps({"rule_files": [str(MONITORING / "alerts.yaml")], "tests": tests}))
    check(promtool, "test", "rules", directory / "cases.yaml")


@pytest.mark.parametrize("alert", [rule["alert"] for rule in RULES])
def test_an_alert_fires_only_when_it_should(promtool, tmp_path, alert):
    bad, good = CASES[alert]
    check_firing(promtool, tmp_path, alert, (bad, 1), (good, 0))


@pytest.mark.parametrize(
    ("alert", "gauge"),
    [("FrazilTableStale", "frazil_table_staleness_seconds"), ("FrazilTableBehind", "frazil_lag_seconds")],
)
def test_a_pause_silences_only_what_was_paused(promtool, tmp_path, alert, gauge):
    behind = {f'{gauge}{{connector="c",table="{table}"}}': "0+60x90" for table in "ab"}
    table = {'frazil_table_state{connector="c",table="a",state="paused"}': "1x90"}
    connector = {'frazil_connector_state{connector="c",state="paused"}': "1x90"}
    check_firing(promtool, tmp_path, alert, (behind, 2), (behind | table, 1), (behind | connector, 0))


def test_the_manual_says_what_to_do_about_each_alert():
    headings = re.findall(r"^### `(Frazil\w+)`$", (CHECKOUT / "docs/monitoring.md").read_text(), re.MULTILINE)
    assert headings == [rule["alert"] for rule in RULES]


def test_the_dashboard_and_the_alerts_use_metrics_that_a_worker_has(feed, start):
    feed.send(feed.orders.snapshot(10))
    worker = start("run")
    worker.wait_for_offsets(feed.group, feed.ends())
    worker.process.wait_until(lambda: worker.metric("frazil_materialize_seconds_count"), "a timed cut")
    worker.process.wait_until(lambda: worker.metric("frazil_table_staleness_seconds") is not None, "a staleness", 30)
    queries = " ".join(each["expr"] for each in RULES + [target for panel in PANELS for target in panel["targets"]])
    samples = worker.samples()
    assert set(re.findall(r"frazil_\w+", queries)) <= {sample.name for sample in samples}
    for name, states in re.findall(r'(frazil_\w+)\{state=~?"([^"]+)"', queries):
        assert set(states.split("|")) <= {sample.labels["state"] for sample in samples if sample.name == name}
