"""One client for GitHub and Gitea, and a reader of their webhooks.

The bot uses `client`, `webhooks`, `values` and `errors`. Beneath the client, `api` signs in and
pages, `transport` sends a request and judges its answer, and `wire` holds the forges' JSON.
"""
