from alembic import context

# A migration that is killed half-way must leave nothing behind, on SQLite too.
context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
with context.begin_transaction():
    context.run_migrations()
