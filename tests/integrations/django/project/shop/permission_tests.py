from io import StringIO

from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from django.test import TestCase

from scheduler import ConfigurationError
from scheduler.integrations.django import cron
from scheduler.web.dashboard import ROUTES


class Permissions(TestCase):
    def setUp(self):
        self.addCleanup(cron.cancel, "job")
        self.cancel = f"/cron/events/{cron.schedule('job', ['a secret'], delay='1h').id}/cancel"

    def sign_in(self, *codenames, is_staff=True):
        user = User.objects.create(username=f"user {User.objects.count()}", is_staff=is_staff)
        user.user_permissions.set(Permission.objects.get(codename=name) for name in codenames)
        self.client.force_login(user)
        return self.client.get("/cron/events")

    def post(self, path, **options):
        return self.client.post(path, {"csrf": self.client.cookies["hookcron_csrf"].value}, **options)

    def test_it_takes_staff_and_a_permission(self):
        self.assertContains(self.sign_in(), "hookcron.view_scheduler", status_code=403)
        assert self.sign_in("operate_scheduler", is_staff=False).status_code == 403

    def test_a_viewer_can_search_and_change_nothing(self):
        page = self.sign_in("view_scheduler")
        self.assertContains(page, "a secret")
        self.assertNotContains(page, "/cancel")
        paths = {rule.rule.replace("<number>", "1") for rule in ROUTES if "POST" in rule.methods} - {"/sign-out"}
        allowed = {path for path in paths if self.post(f"/cron{path}").status_code != 403}
        assert allowed == {"/events/search", "/runs/search"}
        self.assertContains(self.post(self.cancel), "hookcron.operate_scheduler", status_code=403)
        assert cron.events("job")

    def test_an_operator_can_view_and_act(self):
        self.assertContains(self.sign_in("operate_scheduler"), self.cancel)
        assert self.post("/cron/pause?hook=job").status_code == 303
        self.assertContains(self.client.get("/cron/"), "Resume")
        cron.resume("job")

    def test_they_are_offered_in_the_admin(self):
        self.client.force_login(User.objects.create(is_staff=True, is_superuser=True))
        self.assertContains(self.client.get("/admin/auth/group/add/"), "Can view events and runs")

    def test_they_can_be_turned_off(self):
        with self.settings(HOOKCRON={"PERMISSIONS": False}):
            self.assertContains(self.sign_in(), self.cancel)
        with self.settings(HOOKCRON={"PERMISSIONS": "False"}), self.assertRaisesRegex(ConfigurationError, "True or"):
            self.sign_in()

    def test_the_migrations_are_complete_and_their_model_needs_no_table(self):
        call_command("makemigrations", "--check", "--dry-run", stdout=StringIO())
        for options in ([], ["--all"]):
            call_command("dumpdata", *options, stdout=StringIO())
        call_command("remove_stale_contenttypes", "--noinput")
        assert Permission.objects.filter(content_type__app_label="hookcron").count() == 2
