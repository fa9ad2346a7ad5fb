from services.forges import *  # noqa: F403
