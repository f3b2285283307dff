"""`frazil serve`: connectors that outlive a worker, and reach all of them."""

import pytest
from confluent_kafka.admin import ConfigResource


def create(worker, clicks, **more):
    worker.call("PUT", f"/connectors/{clicks.name}/config", clicks.config | more)


def test_a_connector_and_its_pause_survive_a_kill(serve, clicks, kafka, config_topic):
    first = serve()
    clicks.send(10)
    create(first, clicks)
    first.wait_for_offsets(clicks.name, clicks.ends())
    first.call("PUT", f"/connectors/{clicks.name}/pause")
    first.wait_for_states(clicks.name, "PAUSED", "PAUSED")
    first.process.kill()
    clicks.send(6)

    second = serve()
    second.wait_for_states(clicks.name, "PAUSED", "PAUSED")
    second.wait_for_metric("frazil_lag_records", 6, connector=clicks.name)
    assert second.metric("frazil_records_total") is None
    second.call("PUT", f"/connectors/{clicks.name}/resume")
    second.wait_for_offsets(clicks.name, clicks.ends())
    assert second.process.stop() == 0
    clicks.assert_stored_once()
    [described] = kafka.admin.describe_configs([ConfigResource("topic", config_topic)]).values()
    assert described.result()["cleanup.policy"].value == "compact"


def test_two_workers_share_a_connector_and_follow_each_others_orders(serve, clicks):
    one, other = workers = serve(), serve()
    create(one, clicks)

    def both_read():
        clicks.send(2)
        return all(worker.metric("frazil_records_total", table=clicks.table) for worker in workers)

    other.process.wait_until(both_read, "both workers to read records")
    other.call("PUT", f"/connectors/{clicks.name}/stop")
    one.wait_for_states(clicks.name, "STOPPED")
    one.call("PUT", f"/connectors/{clicks.name}/resume")
    other.wait_for_states(clicks.name, "RUNNING", "RUNNING")
    other.wait_for_offsets(clicks.name, clicks.ends())
    other.call("DELETE", f"/connectors/{clicks.name}")
    one.wait_for_states(clicks.name)
    assert one.metric("frazil_connector_state") is None
    clicks.assert_stored_once()


def test_a_failed_connector_leaves_the_others_alone_and_an_update_mends_it(serve, new_clicks, kafka):
    worker, good, bad = serve(), new_clicks(), new_clicks()
    bad.send(4)
    bad.send_junk()
    create(worker, good)
    create(worker, bad)
    worker.wait_for_states(bad.name, "RUNNING", "FAILED")
    good.send(4)
    worker.wait_for_offsets(good.name, good.ends())
    not_ready = worker.ask("GET", "/readyz")
    assert not_ready.status == 503
    assert f"connector {bad.name}: table {bad.table} stopped" in not_ready.body.decode()
    assert worker.ask("GET", "/health").status == 200

    letters = kafka.create_topic(f"{bad.name}-letters")
    tolerant = {"errors.tolerance": "all", "errors.deadletterqueue.topic.name": letters}
    worker.call("PATCH", f"/connectors/{bad.name}/config", tolerant)
    worker.wait_for_offsets(bad.name, bad.ends())
    worker.wait_for_answer("/readyz")
    assert len(kafka.read(letters)) == 1


def test_a_worker_that_ends_with_a_failed_connector_exits_with_1(serve, clicks):
    worker = serve()
    clicks.send_junk()
    create(worker, clicks)
    worker.process.wait_until(lambda: "waits for a restart" in worker.process.output(), "the connector to fail")
    assert worker.process.stop() == 1


def test_a_restart_reads_a_connectors_files_again(serve, clicks, tmp_path):
    values = tmp_path / "values.properties"
    values.write_text(f"topic={clicks.topic}\n")
    worker = serve(allow_files=[values])
    create(worker, clicks, topics=f"${{file:{values}:topic}}")
    worker.wait_for_states(clicks.name, "RUNNING", "RUNNING")

    moved = values.rename(tmp_path / "moved")
    worker.call("POST", f"/connectors/{clicks.name}/restart")
    worker.wait_for_states(clicks.name, "FAILED")
    assert values.name in worker.call("GET", f"/connectors/{clicks.name}/status")["connector"]["trace"]

    moved.rename(values)
    worker.call("POST", f"/connectors/{clicks.name}/restart?onlyFailed=true")
    worker.wait_for_states(clicks.name, "RUNNING", "RUNNING")


def test_a_workers_properties_give_the_brokers(frazil, start, kafka, clicks, config_topic, tmp_path):
    properties = tmp_path / "worker.properties"
    properties.write_text(f"bootstrap.servers={kafka.brokers}\ngroup.id=connect-cluster\n")
    frazil.configure(api={"config_topic": config_topic, "allow_files": [frazil.warehouse]})
    worker = start("serve", "--worker", properties)
    worker.wait_for_answer("/health")
    clicks.send(4)
    create(worker, clicks)
    worker.wait_for_offsets(clicks.name, clicks.ends())


@pytest.mark.parametrize(
    ("partitions", "policy", "flaw"), [(1, "delete", "cleanup.policy=compact"), (2, "compact", "one partition")]
)
def test_a_topic_that_would_lose_connectors_is_refused(frazil, kafka, config_topic, partitions, policy, flaw):
    kafka.create_topic(config_topic, partitions, {"cleanup.policy": policy})
    frazil.configure(api={"config_topic": config_topic, "listen": "0"})
    assert flaw in frazil.call("serve", "--brokers", kafka.brokers, status=2).stderr


def test_without_kafka_it_is_alive_and_does_not_claim_to_have_no_connectors(start, dead_address):
    worker = start("serve", "--brokers", dead_address)
    worker.process.wait_until(lambda: b"the connectors' topic" in worker.ask("GET", "/readyz").body, "the cause")
    statuses = [worker.ask("GET", path).status for path in ("/healthz", "/readyz", "/health", "/connectors")]
    assert statuses == [200, 503, 503, 503]
    assert worker.process.stop() == 0
