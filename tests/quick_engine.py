"""The real engine for tests that start many servers. It starts sooner, and tries every draft."""

import os

from jaxserve import launch
from jaxserve.core import shapes
from jaxserve.runtime.startup import invariance
from scripts.bench.eager import try_every_draft

ONE_BUCKET = "QUICK_ENGINE_ONE_BUCKET"  # a variable


def server_settings(env, *, one_bucket):
    """Returns the keywords for a `ForkedServer`. With `one_bucket`, every step is padded to the largest."""
    if one_bucket:  # the compile cache cannot tell that the buckets differ
        folder = os.path.join(env["JAXSERVE_COMPILATION_CACHE_DIR"], "one-bucket")
        env = {**env, ONE_BUCKET: "1", "JAXSERVE_COMPILATION_CACHE_DIR": folder}
    return {"engine": __file__, "env": env}


def start_sooner(*, one_bucket, replace=setattr):
    replace(invariance, "VALUES", 2**12)  # in float32, another order of summing shows at once
    if one_bucket:
        replace(shapes, "_buckets", lambda limit: [limit])


if __name__ == "__main__":
    start_sooner(one_bucket=ONE_BUCKET in os.environ)
    try_every_draft()
    launch.main()
