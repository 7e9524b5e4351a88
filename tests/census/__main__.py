import os
import tempfile

from tests.census import survey

for name in survey.NAMES:
    with tempfile.TemporaryDirectory() as os.environ["SDGRAPH_CACHE_DIR"]:
        print(survey.row(name, survey.run(name)[-1]), flush=True)
