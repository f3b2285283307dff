"""The Helm chart, checked with Helm and Kubernetes's schemas. Its pods' commands are run, but in no cluster."""

import json
import subprocess
import tempfile
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from bed import readers
from bed.api import EVERY_ADDRESS
from bed.cache import CHECKOUT
from bed.install import conda
from bed.jobs.feed import Feed

CHART = CHECKOUT / "docker/helm/frazil"
SECRET = "/etc/frazil-secret"
IMAGE = {"repository": "registry.example.com/frazil"}
COMPACTION = {"enabled": True, "settings": '[memory]\nlimit = "1GiB"\n', "shards": 2}
EVERYTHING = {
    "image": IMAGE | {"tag": "1.2", "pullSecrets": ["registry"]},
    "serviceAccount": "lake",
    "nodeSelector": {"pool": "lake"},
    "tolerations": [{"key": "lake", "operator": "Exists"}],
    "command": "run",
    "compaction": COMPACTION | {"table": "shop_public.orders"},
}


@pytest.fixture
def helm(tmp_path):
    program = conda("kubernetes-helm", "4.2.0") / "bin/helm"

    def call(*command, **values):
        (tmp_path / "values.json").write_text(json.dumps({"image": IMAGE} | values))
        options = ["--values", tmp_path / "values.json", "--kube-version", "1.34.0"]
        # With this home, Helm knows of no cluster.
        return subprocess.run(
            [program, *command, CHART, *options], env={"HOME": tmp_path}, capture_output=True, text=True
        )

    return call


def render(helm, **values):
    done = helm("template", "lake", **values)
    assert done.returncode == 0, done.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(done.stdout) if each}


def mounted_arguments(objects, pod, directory):
    """The container's arguments, with the settings written to `directory` in place of their volume."""
    [container] = pod["spec"]["containers"]
    for name, text in objects["ConfigMap"]["data"].items():
        (directory / name).write_text(text)
    return [word.replace(container["volumeMounts"][0]["mountPath"], str(directory)) for word in container["args"]]


def project(directory, files):
    """Changes a volume as a kubelet does: its files are links through `..data`, which is swapped."""
    directory.mkdir(exist_ok=True)
    version = Path(tempfile.mkdtemp(prefix="..", dir=directory))
    for name, text in files.items():
        (version / name).write_text(text)
        if not (directory / name).is_symlink():
            (directory / name).symlink_to(f"..data/{name}")
    (directory / "..data_tmp").symlink_to(version.name)
    (directory / "..data_tmp").rename(directory / "..data")


@pytest.mark.parametrize(("values", "more"), [({}, set()), (EVERYTHING, {"CronJob"})])
def test_helm_and_kubernetes_schemas_take_the_chart(helm, values, more):
    linted = helm("lint", "--strict", **values)
    assert linted.returncode == 0, linted.stdout + linted.stderr
    objects = render(helm, **values)
    assert set(objects) == {"ConfigMap", "Deployment", "Service", "PodDisruptionBudget"} | more
    for each in objects.values():
        kubernetes_validate.validate(each, "1.34", strict=True)


def test_the_default_image_has_the_crates_version(helm):
    version = tomllib.loads((CHECKOUT / "Cargo.toml").read_text())["package"]["version"]
    [container] = render(helm)["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["image"] == f"{IMAGE['repository']}:{version}"


def test_the_service_selects_the_workers_and_not_the_compaction(helm):
    objects = render(helm, **EVERYTHING)
    selector = objects["Service"]["spec"]["selector"].items()
    assert selector <= objects["Deployment"]["spec"]["template"]["metadata"]["labels"].items()
    assert not selector <= objects["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["metadata"]["labels"].items()


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"image": {}}, "image.repository"),
        ({"compaction": {"enabled": True}}, "compaction.settings"),
        ({"compaction": COMPACTION | {"shards": 0}}, "shards"),
        ({"replcas": 3}, "replcas"),
    ],
)
def test_a_missing_or_wrong_value_is_named(helm, values, named):
    done = helm("template", "lake", **values)
    assert done.returncode != 0
    assert named in done.stderr


def test_the_workers_command_runs_and_answers_its_probes(helm, kafka, frazil, start, config_topic, tmp_path):
    objects = render(helm)
    pod = objects["Deployment"]["spec"]["template"]
    token = frazil.env["API_TOKEN"] = "a-token-of-some-length"
    local = ["--brokers", kafka.brokers, "--set", f"api.config_topic={config_topic}"]
    worker = start(*mounted_arguments(objects, pod, tmp_path), *local, host=EVERY_ADDRESS, token=token)
    for probe in "livenessProbe", "readinessProbe":
        worker.wait_for_answer(pod["spec"]["containers"][0][probe]["httpGet"]["path"])
    assert worker.call("GET", "/connectors") == []


@pytest.mark.full
def test_run_keeps_its_pods_and_reloads_a_changed_config_map_and_secret(helm, kafka, frazil, start, tmp_path):
    feeds = [Feed(kafka, frazil) for _ in range(3)]
    for feed in feeds:
        feed.change(3)

    def release(topic):
        settings = f'[kafka]\nbrokers = "{kafka.brokers}"\ntopics = ["{topic}", "${{file:{SECRET}/TOPIC}}"]\n'
        objects = render(helm, command="run", settings=f'name = "{feeds[0].topic}"\n{settings}')
        data = objects["ConfigMap"]["data"]
        project(tmp_path / "frazil", {name: text.replace("/etc", str(tmp_path)) for name, text in data.items()})
        return objects["Deployment"]["spec"]["template"]

    project(tmp_path / "frazil-secret", {"TOPIC": feeds[0].topic})
    pod = release(feeds[0].topic)
    [container] = pod["spec"]["containers"]
    # A file that is mounted by `subPath` never changes.
    assert {own["mountPath"] for own in container["volumeMounts"] if "subPath" not in own} >= {"/etc/frazil", SECRET}
    worker = start(*(word.replace("/etc", str(tmp_path)) for word in container["args"]))
    feeds[0].wait_for_table(worker.process)
    assert release(feeds[1].topic) == pod
    feeds[1].wait_for_table(worker.process)
    project(tmp_path / "frazil-secret", {"TOPIC": feeds[2].topic})
    feeds[2].wait_for_table(worker.process)


def test_the_compactions_pods_compact(helm, shop, tmp_path):
    def files():
        return len(readers.live_entries(readers.load(shop.frazil.location(shop.table))))

    for _ in range(6):
        shop.change()
        shop.frazil.run("--from-file", shop.dump)
    before = files()
    objects = render(helm, compaction=COMPACTION)
    job = objects["CronJob"]["spec"]["jobTemplate"]["spec"]
    arguments = mounted_arguments(objects, job["template"], tmp_path)
    for index in range(job["completions"]):
        shop.frazil.call(*(word.replace("$(SHARD)", str(index)) for word in arguments))
    assert files() < before
    shop.assert_exact()
