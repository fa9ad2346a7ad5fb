- id: testyard-check
  name: testyard check
  description: Finds stale entries and waivers, and tests that run nowhere.
  entry: testyard check
  language: python
  pass_filenames: false
  # Deleting a test can make a list stale, and pre-commit matches no deleted file.
  always_run: true
