from django.db import migrations, models


def key():
    return models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")


class Migration(migrations.Migration):
    operations = (
        migrations.CreateModel(
            "Team", [("id", key()), ("name", models.TextField()), ("slug", models.TextField(null=True))]
        ),
        migrations.CreateModel(
            "Order",
            [
                ("id", key()),
                ("team", models.ForeignKey("shop.Team", models.CASCADE)),
                ("total", models.IntegerField()),
            ],
        ),
    )
