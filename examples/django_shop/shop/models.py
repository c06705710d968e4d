from django.db import models


class Team(models.Model):
    name = models.TextField()
    slug = models.TextField(null=True)


class Order(models.Model):
    team = models.ForeignKey(Team, models.CASCADE)
    total = models.IntegerField()
    cents = models.BigIntegerField()
