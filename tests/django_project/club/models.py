from django.db import models


class Team(models.Model):
    n = models.IntegerField(default=0)
    text = models.TextField(default="")
    data = models.JSONField(null=True)
    at = models.DateTimeField(null=True)
    captain = models.ForeignKey("Member", models.SET_NULL, null=True, related_name="+")


class Member(models.Model):
    team = models.ForeignKey(Team, models.CASCADE)
    boss = models.ForeignKey("self", models.CASCADE, null=True, related_name="+")
    mentor = models.ForeignKey("self", models.SET_NULL, null=True, related_name="+")
    likes = models.ManyToManyField(Team, related_name="fans")


class Coach(Member):
    pass


class Note(models.Model):
    team = models.ForeignKey(Team, models.CASCADE, null=True, db_constraint=False)
    author = models.ForeignKey(Member, models.SET_NULL, null=True, db_constraint=False)


class Contract(models.Model):
    team = models.ForeignKey(Team, models.CASCADE)
    member = models.ForeignKey(Member, models.RESTRICT, null=True, related_name="+")
    witness = models.ForeignKey(Member, models.PROTECT, null=True, related_name="+")


class Plan(models.Model):
    pass


class Seat(models.Model):
    plan = models.ForeignKey(Plan, models.SET_DEFAULT, default=1)


class Bank(models.Model):
    pass


class Loan(models.Model):
    bank = models.ForeignKey(Bank, models.PROTECT, db_constraint=False)


class Log(models.Model):
    n = models.IntegerField(default=0)
