import asyncio
from collections.abc import Awaitable
from typing import Any


async def first(*jobs: Awaitable[Any]) -> None:
    """Run until one returns or raises. The rest are cancelled, and have tidied up when this returns."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()


async def every(*jobs: Awaitable[Any]) -> None:
    """Run until all return, or one raises. The rest are then cancelled."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
