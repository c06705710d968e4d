from django.db import migrations, models

from bgops.django import Enqueue


class Migration(migrations.Migration):
    dependencies = (("shop", "0001_initial"),)
    operations = (
        migrations.AddField("order", "cents", models.BigIntegerField(null=True)),
        Enqueue("UPDATE shop_order SET cents = total * 100 WHERE cents IS NULL", name="cents"),
    )
