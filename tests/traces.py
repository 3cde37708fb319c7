"""Rows of traces."""

import json
from random import Random


def row(timestamp, num_in, num_out, hash_ids, **more):
    return {"timestamp": timestamp, "input_length": num_in, "output_length": num_out, "hash_ids": list(hash_ids)} | more


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def shared_prefixes(num_rows):
    rng = Random(0)
    return [
        row(40 * at, 2400, 30, [group := rng.randrange(12), group, group, group, 100 + at]) for at in range(num_rows)
    ]
