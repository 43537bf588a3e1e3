"""Push a job for each file, one that is flaky, one that fails, and one that waits for the rest."""

from indexer import LIBRARY

import callq

names = sorted(
    str(path.relative_to(LIBRARY)) for folder in ("json", "logging") for path in (LIBRARY / folder).glob("*.py")
)
files = callq.push_many({"callback": "indexer.index_file", "args": [name]} for name in names)
mirror = callq.push({"callback": "indexer.check_mirror", "backoff": "1s"})
callq.push({"callback": "indexer.index_file", "args": ["missing.py"], "max_tries": 1})
callq.push({"callback": "indexer.write_index", "args": ["index.txt"], "depends_on": [*files, mirror]})

# How many runs that makes, with the flaky job's second.
print(len(files) + 4)
