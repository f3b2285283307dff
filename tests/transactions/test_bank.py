"""A real database through real Debezium, while both Frazil and Debezium are killed. The four balances must agree."""

import contextlib
import json
import random
import time
import uuid

import pyarrow.compute as pc
import pytest

from bed.jobs.feed import follow
from bed.servers.connect import Connect
from bed.servers.hive import Hive
from bed.servers.mysql import MySQL
from bed.servers.nessie import Nessie
from transactions.bank import AMOUNTS, MySQLBank, PostgresBank, connector_settings
from transactions.lakes import HiveLake, NessieLake, SqlLake

FULL = pytest.mark.full
STATES = 200


class Debezium:
    def __init__(self, directory, kafka, bank):
        self._directory, self._kafka, self._bank = directory, kafka, bank
        directory.mkdir()
        self.start()

    def start(self):
        (self._directory / "connect.log").unlink(missing_ok=True)
        self.worker = Connect(self._directory, self._kafka, self._bank.connector)
        self.worker.call("PUT", f"/connectors/{self._bank.name}/config", connector_settings(self._bank))

    def close(self):
        self.worker.process.kill()


def balances(state, known):
    """The number of rows in the history, and each table's sum. A table that does not exist yet has no rows."""

    def total(table):
        scan = state.get(f"pgbench_{table}")
        if not (snapshot := scan and scan.snapshot()):
            return 0, 0
        if snapshot.snapshot_id not in known:
            amounts = scan.select(AMOUNTS[table]).to_arrow()[0]
            known[snapshot.snapshot_id] = len(amounts), pc.sum(amounts).as_py() or 0
        return known[snapshot.snapshot_id]

    return total("history")[0], tuple(total(table)[1] for table in AMOUNTS)


def replicate(frazil, kafka, bank, lake, commits, lives, is_on=True):
    """Returns the lake's distinct states, once it has about `commits` of them and has caught up."""
    group, history = f"{bank.name}.transaction", f"{bank.name}_{bank.namespace}.pgbench_history"
    kafka.create_topic(group)
    follow(frazil, kafka, bank.name, topics_regex=rf"{bank.name}\.{bank.namespace}\..*")
    frazil.configure(maintenance={"expire": False}, transactions={"topics": [group] if is_on else []})
    seen, dice = set(), random.Random(0)

    def rows():
        status = json.loads(frazil.call("status", "--json").stdout)
        return next((table["rows"] for table in status["tables"] if table["name"] == history), 0)

    def wait_for_commits(worker, count):
        wanted = len(seen) + count
        worker.wait_until(lambda: seen.add(rows()) or len(seen) >= wanted, "more commits", 300)

    with lake.watched(), contextlib.closing(Debezium(frazil.directory / "connect", kafka, bank)) as debezium:
        with bank.trading():
            for life in range(lives):
                with frazil.start() as worker:
                    wait_for_commits(worker, commits // lives // 2 + 1)
                    if life % 2:
                        debezium.close()
                        debezium.start()
                    wait_for_commits(worker, commits // lives // 2 + 1)
                    time.sleep(dice.uniform(0, 0.5))
        with frazil.start() as worker:
            worker.wait_until(lambda: rows() == bank.history()[0], "the last transaction", 180)
            assert worker.stop() == 0, worker.output()
    known = {}
    return list(dict.fromkeys(balances(state, known) for state in lake.states()))


def assert_all_agree(states, bank, at_least):
    torn = [state for state in states if len(set(state[1])) > 1]
    print(f"{len(states) - len(torn)} of {len(states)} states agree")
    rows, total = bank.history()
    assert not torn
    assert len(states) >= at_least
    assert states[-1] == (rows, (total,) * 4)


@pytest.fixture
def bank(postgres, tmp_path):
    return PostgresBank(postgres, f"bank{uuid.uuid4().hex[:8]}", tmp_path)


@pytest.mark.parametrize(("states", "lives"), [(20, 2), pytest.param(STATES, 6, marks=FULL)])
def test_on_the_sql_catalog(frazil, kafka, bank, states, lives):
    lake = SqlLake(frazil, f"{bank.name}_public")
    assert_all_agree(replicate(frazil, kafka, bank, lake, states + 10, lives), bank, states)


@FULL
def test_without_the_setting_they_disagree(frazil, kafka, bank):
    states = replicate(frazil, kafka, bank, SqlLake(frazil, f"{bank.name}_public"), 20, 1, is_on=False)
    with pytest.raises(AssertionError, match="assert not "):
        assert_all_agree(states, bank, 20)
    assert len(set(states[-1][1])) == 1


@FULL
def test_on_nessie(frazil, kafka, bank, s3, tmp_path):
    with Nessie(tmp_path / "nessie", s3, signs=False) as nessie:
        lake = NessieLake(frazil, f"{bank.name}_public", nessie, s3)
        assert_all_agree(replicate(frazil, kafka, bank, lake, STATES, 4), bank, STATES)


@FULL
def test_by_recorded_points_on_a_hive_metastore(frazil, kafka, bank, tmp_path):
    with Hive(tmp_path / "hive") as hive:
        assert_all_agree(replicate(frazil, kafka, bank, HiveLake(frazil, hive), STATES + 10, 4), bank, STATES)


@FULL
def test_from_mysql(frazil, kafka, tmp_path):
    with MySQL(tmp_path / "mysql") as server:
        bank = MySQLBank(server, f"bank{uuid.uuid4().hex[:8]}", tmp_path)
        lake = SqlLake(frazil, f"{bank.name}_{bank.name}")
        assert_all_agree(replicate(frazil, kafka, bank, lake, STATES + 10, 6), bank, STATES)
