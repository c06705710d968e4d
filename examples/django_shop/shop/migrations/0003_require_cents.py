from django.db import migrations, models

from bgops.django import EnsureFinished


class Migration(migrations.Migration):
    dependencies = (("shop", "0002_add_cents"),)
    operations = (
        EnsureFinished("cents", verify=True),
        migrations.AlterField("order", "cents", models.BigIntegerField()),
    )
