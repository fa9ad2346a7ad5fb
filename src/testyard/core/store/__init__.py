"""The state: a database of runs, attempts, results and history, and a folder of artifacts.

The engine writes it, and the planner, the reports and the features read it. `schema` has every
table, also those that only one feature queries. Importing this package alone does not import
SQLAlchemy, so a command can look for the file cheaply.
"""

DATABASE_FILE = "testyard.db"
