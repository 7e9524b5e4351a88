import os
import tempfile

from tests.census import survey

print("| Pipeline | Captured whole | Captured by block | Share | Falls back |\n|---|---|---|---|---|")
for name in survey.NAMES:
    with tempfile.TemporaryDirectory() as os.environ["SDGRAPH_CACHE_DIR"]:
        print(survey.row(name, survey.run(name)[-1]), flush=True)
