"""A live site that looks like a test run, until it sets up the test environment."""

import django
import django.test.utils
import pytest_django  # noqa: F401
from django.core.mail import send_mail

from scheduler.integrations.django import Middleware, cron

django.setup()
send_mail("Hello", "", "shop@example.com", ["customer@example.com"])
cron.schedule("on the live site")
Middleware(print)
django.test.utils.setup_test_environment()  # As every runner does.
cron.schedule("in a test")
