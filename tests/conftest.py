import os

# Set before JAX or libtpu loads. With these, libtpu compiles for a described slice and asks no metadata server.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_LOG_DIR="disabled",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
)
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
