"""Requests and an async hook share one async pool. DATABASE_URL is postgresql+psycopg://..."""

import os
from contextlib import asynccontextmanager

import sqlalchemy as sa
from fastapi import FastAPI
from sqlalchemy.ext.asyncio import create_async_engine

from scheduler import Scheduler, current_run
from scheduler.integrations.asgi import running

engine = create_async_engine(os.environ["DATABASE_URL"])
cron = Scheduler(os.environ["DATABASE_URL"])

notes = sa.Table(
    "notes",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("text", sa.Text),
    sa.Column("words", sa.Integer),
)


@cron.hook(timeout="1m")
async def count_words(note_id):
    async with engine.begin() as connection:
        await current_run().afence(connection)
        text = await connection.scalar(sa.select(notes.c.text).where(notes.c.id == note_id))
        await connection.execute(notes.update().where(notes.c.id == note_id).values(words=len(text.split())))


@asynccontextmanager
async def lifespan(app):
    async with engine.begin() as connection:
        await connection.run_sync(notes.metadata.create_all)
    async with running(cron):  # Hooks start after the pool is ready, and drain before it is closed.
        yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


@app.post("/notes", status_code=201)
async def add_note(text: str):
    async with engine.begin() as connection:  # The note and its event commit together.
        note_id = await connection.scalar(notes.insert().values(text=text).returning(notes.c.id))
        await cron.aschedule(count_words, [note_id], connection=connection)
    return {"id": note_id}


@app.get("/notes")
async def list_notes():
    async with engine.connect() as connection:
        return [row._asdict() for row in await connection.execute(notes.select().order_by(notes.c.id))]
