"""--batch-invariant at Llama-3.1-8B's shape: its saturated rate, and `invariance.py`'s count with it and without."""

import sys
import tempfile
from functools import partial

from scripts.bench import gpu_cases as cases
from scripts.bench.configs import write_config
from scripts.bench.invariance import SLOTS, count_results
from scripts.bench.load import overall_rate
from scripts.bench.saturated import CLIENTS, send, serve


def main() -> int:
    arguments = cases.make_parser(__doc__).parse_args()
    work, record = cases.sizes(arguments.toy), partial(cases.record, arguments.figures)
    with tempfile.TemporaryDirectory() as folder:
        model = write_config(folder, work.config), "--load-format", "dummy", "--tensor-parallel-size", 1
        with serve(*model, *work.flags, "--log-requests", "off", "--batch-invariant") as (server, _):
            record(cases.INVARIANT, cases.OURS, overall_rate(send(server, work.saturated, CLIENTS)), "tokens/s")
        distinct = []
        for side in "--batch-invariant", "--no-batch-invariant":
            with serve(*model, "--max-num-seqs", SLOTS, "--log-requests", "off", side) as (server, _):
                distinct.append(count_results(server.address, 10 if arguments.toy else 100).distinct)
            record("distinct results", side, distinct[-1], "results")
    return int(not distinct[0] == 1 < distinct[1])


if __name__ == "__main__":
    sys.exit(main())
