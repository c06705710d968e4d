import os
import signal

from django.db import transaction

import bgops
from club.models import Team


@bgops.handler(table="club_team")
def bump(batch):
    for team in Team.objects.filter(pk__in=[row["id"] for row in batch.rows()]).order_by("pk").iterator():
        team.n += 1
        with transaction.atomic():
            team.save()
        if str(team.pk) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
