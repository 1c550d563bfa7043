"""Serves `UpdateWeights`: holds new requests back, finishes or pauses the open ones, and loads new weights."""

import asyncio
import logging
import os
import posixpath
from functools import partial

from msgspec.structs import replace

from jaxserve.core.messages import Update, Weights
from jaxserve.core.params import check_update
from jaxserve.engine_client.kv_transfer import KVTransferClient
from jaxserve.engine_client.router import Router
from jaxserve.processing.served_model import ServedModel, find_update
from jaxserve.utils.errors import Error, InvalidArgument
from jaxserve.utils.files import user_path
from jaxserve.utils.storage import BUCKET

logger = logging.getLogger(__name__)

LONGEST_PATH = 4096


class WeightUpdater:
    def __init__(self, model: ServedModel, router: Router, kv_transfer: KVTransferClient) -> None:
        self._weights = model.start.weights
        self._model = model
        self._router = router
        self._kv_transfer = kv_transfer
        self._one_at_a_time = asyncio.Lock()
        self._passable = asyncio.Event()
        self._passable.set()
        self._loading: asyncio.Task[str] | None = None

    @property
    def version(self) -> int:
        return self._weights.version

    async def current_weights(self) -> Weights:
        """Returns the weights that a new engine must load, once the other engines have answered an update."""
        if self._loading:
            await asyncio.wait([self._loading])
        return self._weights

    async def wait_for_turn(self) -> None:
        while not self._passable.is_set():
            await self._passable.wait()

    async def load(self, path: str, pause: bool, version: int | None) -> int:
        """Loads a checkpoint, and returns its version. A caller that leaves before loading begins calls it off."""
        version = check_update(pause, version)
        locate = partial(resolve, allowed=self._model.start.options.allow_weight_updates)
        location = locate(path)
        weights = await asyncio.to_thread(find_update, location, self._model, locate)
        self._router.check_all_up()
        await self._one_at_a_time.acquire()
        self._passable.clear()
        try:
            # A handoff holds KV outside any request, so even an update that pauses must wait for it.
            while self._kv_transfer.busy or (self._router.transfers_kv if pause else self._router.busy):
                await asyncio.sleep(0.01)
        except BaseException:
            self._reopen()
            raise
        weights = replace(weights, version=self.version + 1 if version is None else version)
        self._loading = asyncio.create_task(self._update_engines(weights, location))
        if refusal := await asyncio.shield(self._loading):
            raise InvalidArgument(refusal)
        return weights.version

    async def _update_engines(self, weights: Weights, location: str) -> str:
        try:
            if not (refusal := await self._router.control(Update(weights))):
                self._weights = weights
                self._model.adapters.base_weights = weights
                logger.info("Serving new weights", extra={"fields": {"path": location, "version": weights.version}})
            return refusal
        finally:
            self._reopen()

    def _reopen(self) -> None:
        self._passable.set()
        self._one_at_a_time.release()


def resolve(path: str, allowed: str | None) -> str:
    """Returns where `path` is. It must be under the allowed folder, or relative to it, and no link may lead out."""
    if not allowed:
        raise Error("start the server with --allow-weight-updates DIR to use this call", "FAILED_PRECONDITION")
    if not path or len(path) > LONGEST_PATH or "\0" in path:
        raise InvalidArgument(f"path must name a checkpoint's folder, in 1 to {LONGEST_PATH} characters")
    if in_bucket := allowed.startswith(BUCKET):
        root = posixpath.normpath("/" + allowed.removeprefix(BUCKET))
        location = posixpath.normpath(posixpath.join(root, path.replace(BUCKET, "/", 1)))
    else:
        root = os.path.realpath(user_path(allowed))
        location = os.path.realpath(os.path.join(root, path))
    if os.path.commonpath([root, location]) != root:
        raise Error("path is not under the folder of --allow-weight-updates", "PERMISSION_DENIED")
    return BUCKET + location[1:] if in_bucket else location
