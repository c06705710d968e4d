from django.utils.text import slugify

import bgops
from shop.models import Team


@bgops.handler(table="shop_team", where="slug IS NULL")
def fill_slugs(batch):
    for team in Team.objects.filter(pk__in=[row["id"] for row in batch.rows()]):
        team.slug = slugify(team.name)
        team.save(update_fields=["slug"])
