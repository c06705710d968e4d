from django.db import connection, transaction
from django.db.models import F

import bgops
from bgops.django import delete, update
from shop.models import Order, Team
from shop.operations import fill_slugs


def populate():
    """Writes rows as the application did before it had `cents`."""
    Team.objects.bulk_create(Team(pk=n, name=f"Team {n}") for n in (1, 2, 3))
    with connection.cursor() as cursor:
        cursor.execute(
            "INSERT INTO shop_order (team_id, total) SELECT n % 3 + 1, n FROM generate_series(1, 3000) n"
        )


@transaction.atomic
def queue():
    delete(Team.objects.filter(pk=3), name="close-team-3")
    update(Order.objects.filter(team__name="Team 1"), {"total": F("total") * 2, "cents": F("cents") * 2})
    bgops.enqueue(connection, fill_slugs, name="slugs")
