"""An app that knows nothing of hookcron. Nothing imports this module by name on a worker."""

import asyncio
import threading

from reusable.interface import task

order = []
meeting = threading.Barrier(3)


class Odd(Exception):
    pass


@task
def echo(*args, **kwargs):
    order.append(args)
    return [args, kwargs]


@task(takes_context=True)
async def awaited(context, value):
    await asyncio.sleep(0)
    return [value, context.task_result.id, context.attempt, context.task_result.status]


@task
def broken():
    try:
        raise KeyError("the cause")
    except KeyError as error:
        raise Odd("first line\nos.system: second line") from error


@task
def unstorable():
    return object()


@task(takes_context=True)
def flaky(context):
    if context.attempt < 3:
        raise ValueError(f"attempt {context.attempt}")
    return [context.task_result.id, len(context.task_result.errors)]


@task(queue_name="mail", priority=5)
def mail():
    return "sent"


@task
def meet():
    meeting.wait(20)


@task(backend="immediate")
def elsewhere():
    return "moved"
