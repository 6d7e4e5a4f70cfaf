"""The site that the real servers serve. Its hooks keep a journal of their own, in the working directory."""

import asyncio
import json
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scheduler import Scheduler, current_run
from scheduler.app import services_of
from scheduler.web import ASGIMiddleware, WSGIMiddleware, create_app

logging.basicConfig(format="%(levelname)s %(process)d %(message)s")
cron = Scheduler(**json.loads(os.environ["SHOP_SCHEDULER"]))
options = json.loads(os.environ["SHOP_MIDDLEWARE"])
state = {}


def note(what, **details):
    with open("journal", "a") as journal:
        journal.write(json.dumps({"what": what, "pid": os.getpid(), **details}) + "\n")


@cron.hook(every=json.loads(os.environ["SHOP_EVERY"]))
def beat():
    due = current_run().due_at.timestamp()
    note("beat", due=due)
    time.sleep(0.05)
    note("beat over", due=due)


@cron.hook
def quick():
    note("quick")


@cron.hook
def slow(label):
    note("slow", label=label)
    while not Path("release").exists():
        time.sleep(0.02)
    note("slow over", label=label)


@cron.hook
def until_shutdown():
    note("until_shutdown")
    while not services_of(cron).dispatcher.stopped:
        time.sleep(0.02)
    time.sleep(0.3)
    with ThreadPoolExecutor() as pool:  # It takes no work once Python is exiting.
        pool.submit(note, "until_shutdown over").result()


@cron.hook
def newsletter(readers):
    for reader in current_run().each(range(readers)):
        note("sent", reader=reader)
        while not (current_run().stopping or Path("release").exists()) and reader % 3 == 2:
            time.sleep(0.02)


@cron.hook
async def pooled():
    note("pooled", on_app_loop=asyncio.get_running_loop() is state["loop"])
    while not services_of(cron).dispatcher.stopped:
        await asyncio.sleep(0.02)
    await asyncio.sleep(0.3)
    note("pooled over")


def wsgi_pages(environ, start_response):
    start_response("200 OK", [("Content-Type", "text/plain")])
    return wsgi_stream() if environ["PATH_INFO"] == "/stream" else [str(os.getpid()).encode()]


def wsgi_stream():
    yield b"first\n"
    while not Path("release").exists():
        time.sleep(0.02)
    yield b"second\n"


async def asgi_pages(scope, receive, send):
    state["loop"] = asyncio.get_running_loop()
    if scope["type"] == "lifespan":
        for step in ("startup", "shutdown"):
            note((await receive())["type"])
            await send({"type": f"lifespan.{step}.complete"})
    elif scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        while (message := await receive())["type"] == "websocket.receive":
            await send({"type": "websocket.send", "text": message["text"].upper()})
    else:
        await send({"type": "http.response.start", "status": 200, "headers": []})
        body = str(os.getpid()).encode()
        if scope["path"] == "/stream":
            await send({"type": "http.response.body", "body": b"first\n", "more_body": True})
            while not Path("release").exists():
                await asyncio.sleep(0.02)
            body = b"second\n"
        await send({"type": "http.response.body", "body": body})


if "SHOP_STARTS" in os.environ:
    wsgi, asgi = wsgi_pages, asgi_pages
    if os.environ["SHOP_STARTS"] == "on import":
        cron.start(0.1)
elif "SHOP_TOKEN" in os.environ:
    wsgi = create_app(cron, token=os.environ["SHOP_TOKEN"])
else:
    wsgi = WSGIMiddleware(wsgi_pages, cron, **options)
    asgi = ASGIMiddleware(asgi_pages, cron, **options)
