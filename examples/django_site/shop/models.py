from django.db import models


class Order(models.Model):
    item = models.CharField(max_length=100)
    reminders = models.IntegerField(default=0)
    confirmed = models.BooleanField(default=False)
