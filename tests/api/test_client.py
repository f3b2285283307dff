"""kafka-connect-py, a published client of Kafka Connect, drives Frazil."""

import pytest
from kafka_connect import KafkaConnect
from requests import HTTPError

from bed.api import EVERY_ADDRESS, SINK


def test_a_connector_from_creation_to_deletion(serve, clicks):
    worker, name = serve(host=EVERY_ADDRESS), clicks.name
    client = KafkaConnect(worker.url, auth=f"anyone:{worker.token()}")
    assert tuple(map(int, client.get_cluster_info()["version"].split(".")[:2])) >= (3, 7)
    assert SINK in [plugin["class"] for plugin in client.list_connector_plugins()]
    assert client.validate_connector_config(SINK, {**clicks.config, "name": name})["error_count"] == 0

    clicks.send(20)
    assert client.create_connector({"name": name, "config": clicks.config})["name"] == name
    worker.wait_for_offsets(name, clicks.ends())
    assert client.list_connectors(state="running") == [name]
    assert client.list_connector_topics(name) == {name: {"topics": [clicks.topic]}}
    assert [task["id"]["task"] for task in client.list_connector_tasks(name)] == [0]

    client.pause_connector(name)
    worker.wait_for_states(name, "PAUSED", "PAUSED")
    assert client.list_connectors(state="running") == []
    client.update_connector(name, {**clicks.config, "tasks.max": "3"})
    assert client.get_connector_config(name)["tasks.max"] == "3"
    client.resume_connector(name)
    client.restart_connector(name, include_tasks=True)
    clicks.send(20)
    worker.wait_for_offsets(name, clicks.ends())
    clicks.assert_stored_once()

    clicks.send_junk()
    worker.wait_for_states(name, "RUNNING", "FAILED")
    assert f"topic {clicks.topic} partition 0 offset 20" in client.get_connector_task_status(name, 0)["trace"]

    client.delete_connector(name)
    assert client.list_connectors() == []
    with pytest.raises(HTTPError, match="404"):
        client.get_connector(name)
