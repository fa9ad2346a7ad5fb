"""A serving engine whose model only waits. Raise STEP_SECONDS to see the gate fail."""

STEP_SECONDS = 0.05  # for each token generated, or for each 100 tokens of a prompt
