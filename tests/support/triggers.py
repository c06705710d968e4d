"""The triggers that applications usually have."""


def trigger(name: str, event: str, body: str, each: str = "ROW") -> str:
    """SQL that creates it. `event` is such as `BEFORE UPDATE ON t`, and `body` is PL/pgSQL with no last semicolon."""
    return f"""CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; END $$;
               CREATE TRIGGER {name} {event} FOR EACH {each} EXECUTE FUNCTION {name}();"""


def touch(table: str) -> str:
    """It needs a column `touched`."""
    return trigger(f"touch_{table}", f"BEFORE UPDATE ON {table}", "NEW.touched := now(); RETURN NEW")


def audit(table: str) -> str:
    row = "(to_jsonb(coalesce(NEW, OLD)) - '{touched, at}'::text[])::text"
    body = f"INSERT INTO audit VALUES (TG_TABLE_NAME, TG_OP, {row}); RETURN NULL"
    created = "CREATE TABLE IF NOT EXISTS audit (source text, verb text, cells text);"
    return created + trigger(f"audit_{table}", f"AFTER INSERT OR UPDATE OR DELETE ON {table}", body)


def counter(child: str, column: str, parent: str) -> str:
    """It keeps the parent's column `children`."""
    body = f"""IF TG_OP = 'INSERT' THEN UPDATE {parent} SET children = children + 1 WHERE id = NEW.{column};
               ELSE UPDATE {parent} SET children = children - 1 WHERE id = OLD.{column}; END IF; RETURN NULL"""
    return trigger(f"count_{child}_{column}", f"AFTER INSERT OR DELETE ON {child}", body)


def soft_delete(table: str) -> str:
    """It needs a column `is_deleted`."""
    body = f"UPDATE {table} SET is_deleted = true WHERE id = OLD.id; RETURN NULL"
    return trigger(f"keep_{table}", f"BEFORE DELETE ON {table}", body)
