"""One module for each page, or for a few that belong together. `app.VIEWS` lists them all."""
