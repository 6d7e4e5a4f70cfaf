"""An app factory with Flask-SQLAlchemy. Each sign-up gets one welcome, from a hook."""

from flask import Flask, current_app, request
from flask_sqlalchemy import SQLAlchemy

from scheduler.integrations.flask import HookCron

db = SQLAlchemy()
cron = HookCron()


class Member(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    name = db.Column(db.String(100), nullable=False)
    welcome = db.Column(db.String(200))


@cron.hook(retries=3)
def welcome(member_id):
    member = db.session.get_one(Member, member_id)
    member.welcome = f"Welcome to {current_app.config['SITE_NAME']}, {member.name}"
    db.session.commit()


def create_app():
    app = Flask(__name__)
    app.config.update(SITE_NAME="the club", SQLALCHEMY_DATABASE_URI="sqlite:///club.db")
    app.config.from_prefixed_env()  # Such as FLASK_SQLALCHEMY_DATABASE_URI and FLASK_HOOKCRON_SPAWN.
    db.init_app(app)
    cron.init_app(app)

    @app.cli.command("create-tables")
    def create_tables():
        db.create_all()

    @app.post("/members")
    def sign_up():
        member = Member(name=request.form["name"])
        db.session.add(member)
        db.session.commit()
        cron.schedule(welcome, [member.id])
        return {"id": member.id}, 201

    @app.get("/members")
    def members():
        return [{"name": member.name, "welcome": member.welcome} for member in db.session.scalars(db.select(Member))]

    return app
