"""A topic on the broker that takes the same records as a dump."""

import uuid

from bed.jobs.feed import follow
from bed.stream.dump import flatten, wire


class Live:
    """Names are unique, since all tests share one broker."""

    def __init__(self, frazil, kafka, partitions=1):
        self._frazil, self._kafka, self._producer = frazil, kafka, kafka.producer()
        self.group = f"t{uuid.uuid4().hex[:8]}"
        self.topic = kafka.create_topic(f"{self.group}.public.items", partitions)
        follow(frazil, kafka, self.group, topics=[self.topic])

    def send(self, *records, topic=None):
        for record in flatten(records):
            place = {"partition": record.partition, "timestamp": record.timestamp, "headers": record.headers}
            self._kafka.send(topic or self.topic, [(wire(record.key), wire(record.value))], self._producer, **place)

    def ends(self):
        """The end of each partition that is not empty."""
        return {partition: end for partition, end in self._kafka.end_offsets(self.topic).items() if end}

    def group_offsets(self):
        return self._kafka.group_offsets(self.group, self.topic)

    def wait_for(self, worker, *tables):
        ends = self.ends()
        for table in tables:
            worker.wait_until(lambda table=table: self._frazil.offsets(table, self.topic) == ends, f"{table} at {ends}")
