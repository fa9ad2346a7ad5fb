"""GitHub and Gitea: one client for both, and their webhooks."""
