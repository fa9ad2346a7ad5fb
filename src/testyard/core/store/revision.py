"""Names that a reader needs, apart from the modules that import SQLAlchemy."""

FILE = "testyard.db"
REVISION = "0004"  # of the latest migration
